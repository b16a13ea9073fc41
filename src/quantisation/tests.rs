use ndarray::{Array2, array};

use super::*;

fn through(format: &str, mut x: Array2<f32>, stored: f32) -> Array2<f32> {
    let quantiser = activations(format).unwrap().unwrap().given.unwrap();
    quantiser.apply(&mut x, stored, |row| row / 2, &Exactly);
    x
}

#[test]
fn each_code_is_a_fixed_point_and_ties_go_to_the_even_one() {
    for (grid, width, codes) in [
        (Grid::E4m3, 8, 127),
        (Grid::E5m2, 8, 124),
        (Grid::E2m1, 4, 8),
    ] {
        let value = |code: u8| grid.decode(code, width);
        assert_eq!(value(codes - 1), grid.largest());
        assert_eq!(value(1 << (width - 1) | 3), -value(3));
        for code in 0..codes - 1 {
            let tie = (value(code) + value(code + 1)) / 2.0;
            assert_eq!(grid.round(value(code), false), value(code));
            assert_eq!(grid.round(-tie, false), -value(code + code % 2));
            assert_eq!(grid.round(tie, true), value(code));
        }
        assert_eq!(grid.round(f32::INFINITY, false), grid.largest());
    }
    assert!(Grid::E4m3.decode(0x7f, 8).is_nan());
}

#[test]
fn a_scale_spans_what_the_format_says() {
    let x = array![[127.0, 0.4], [0.127, 0.0504], [1.27, 0.004]];
    let close = |format, stored, expected: Array2<f32>| {
        let found = through(format, x.clone(), stored);
        assert!(
            (&found - expected).iter().all(|x| x.abs() < 1e-6),
            "{found}"
        );
    };
    close(
        "int8",
        1.0,
        array![[127.0, 0.0], [0.127, 0.05], [1.27, 0.0]],
    );
    close(
        "int8-tensor",
        1.0,
        array![[127.0, 0.0], [0.0, 0.0], [1.27, 0.0]],
    );
    close(
        "int8-static",
        0.5,
        array![[63.5, 0.5], [0.0, 0.0], [1.5, 0.0]],
    );
    close("int8-group1", 1.0, x.clone());
    assert_eq!(through("q4_1", Array2::zeros((1, 32)), 1.0).sum(), 0.0);
}

#[test]
fn a_format_is_shown_as_it_is_read() {
    for format in ["fp8", "fp8_e5m2", "q8_0,none", "q5_1", "int8-token", "f16"] {
        assert_eq!(cache(format).unwrap().unwrap().to_string(), format);
    }
    assert_eq!(cache("torch.float8_e4m3fn").unwrap(), cache("FP8").unwrap());
    assert_eq!(cache("f32").unwrap(), None);
    for unknown in ["fp6", "fp8-group0", "q8_0,", ""] {
        assert!(
            cache(unknown)
                .unwrap_err()
                .to_string()
                .contains("unknown format")
        );
    }
}
