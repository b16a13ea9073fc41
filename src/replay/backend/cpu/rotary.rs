//! The rotation of queries and keys.

use ndarray::{ArrayView2, s};

use crate::quantisation::{Grid, RotationRounding};
use crate::reference::Matrix;
use crate::replay::backend::plan::{AttentionPlan, Positions, Rotation};
use crate::replay::jitter::Jitter;
use crate::replay::matrix::copy_with;
use crate::support::dtype::Dtype;
use crate::support::simd::vectorised;

/// `None` if the plan has no rotation.
pub fn rotate(plan: &AttentionPlan, [q, k]: [&Matrix; 2], jitter: Jitter) -> Option<[Matrix; 2]> {
    let rotation = plan.rotation.as_ref()?;
    // Keys at other positions would be quantised to other values.
    let counting = plan.cache.map_or(jitter.at(10), |_| Jitter::EXACT);
    let positions = recounted(&rotation.positions, plan.visible.view(), counting);
    let head_width = q.ncols() / plan.heads;
    let tokens = Vec::from_iter(positions.indexed_iter().map(|(place, _)| place));
    let both = [(q, &plan.places(q.nrows())), (k, &tokens)];
    Some(both.map(|(x, places)| {
        let at = places.iter().map(|&place| (place.1, positions[place]));
        turn(rotation, x, head_width, &Vec::from_iter(at), jitter.at(11))
    }))
}

/// Scores depend on differences of position alone, so an engine may count a row's leading padding
/// too. That changes how it rounds, and so half of the rounded replays do it.
fn recounted(positions: &Positions, live: ArrayView2<bool>, jitter: Jitter) -> Positions {
    let mut counted = positions.clone();
    if jitter.choose(2) == 1 {
        for (mut row, live) in counted.rows_mut().into_iter().zip(live.rows()) {
            row += live.iter().take_while(|live| !**live).count() as f64;
        }
    }
    counted
}

/// `x` is `[R, heads·D]`, and `places` has each row's column and position.
fn turn(
    rotation: &Rotation,
    x: &Matrix,
    d: usize,
    places: &[(usize, f64)],
    jitter: Jitter,
) -> Matrix {
    let [a, b, c, e] = [0, 1, 2, 3].map(|place| jitter.at(place));
    // Engines compute frequencies and angles in f32, whatever else they compute in. A power is off
    // by more last places the larger its logarithm is.
    let in_f32 = |x: f64, last_places: f64, jitter: Jitter| {
        x + f64::from(jitter.error(x as f32, x as f32, 0.0, last_places.powi(2) as f32))
    };
    let frequencies = rotation.frequencies.each_ref().map(|exact| {
        Vec::from_iter(exact.iter().map(|&frequency| {
            in_f32(
                frequency,
                4.0 + 8.0 * frequency.abs().max(1e-30).ln().abs(),
                a,
            )
        }))
    });

    copy_with(x.view(), |i, row| {
        let (column, position) = places[i];
        let frequencies = &frequencies[usize::from(column >= rotation.first_long)];
        let table = frequencies.iter().map(|frequency| {
            let angle = match rotation.angles {
                Some(to) => to
                    .round(to.round(position as f32) * to.round(*frequency as f32))
                    .into(),
                None => in_f32(position * frequency, 2.0, b),
            };
            let (sin, cos) = angle.sin_cos();
            [sin, cos]
                .map(|x| a.round((x * rotation.magnitude) as f32))
                .into()
        });
        let (sines, cosines): (Vec<f32>, Vec<f32>) = table.unzip();
        vectorised! {
            for head in row.chunks_exact_mut(d) {
                let (firsts, seconds) = head.split_at_mut(sines.len());
                for ((first, second), (sin, cos)) in
                    firsts.iter_mut().zip(seconds).zip(sines.iter().zip(&cosines))
                {
                    (*first, *second) = (
                        e.round(c.round(*first * cos) - c.round(*second * sin)),
                        e.round(c.round(*second * cos) + c.round(*first * sin)),
                    );
                }
            }
        }
    })
}

/// `x [B·T, heads·D]`, turned with just the roundings of one engine. At an `error` of -1 or 1, what
/// is computed in f32 is as far off as it can be, one way or the other.
pub fn as_rounded(
    rotation: &Rotation,
    x: &Matrix,
    d: usize,
    rounding: RotationRounding,
    dtype: Dtype,
    error: f64,
) -> Matrix {
    let last_place = error * f64::from(f32::EPSILON);
    let narrow = |x: f32, is_rounded: bool| if is_rounded { dtype.round(x) } else { x };
    let grid = if dtype == Dtype::Bf16 {
        Grid::Bf16
    } else {
        Grid::F16
    };
    let sum = |a: f32, b: f32| {
        // Products of narrow factors are exact in f32, with or without a fused multiply-add.
        let doubt = if rounding.tables {
            0.0
        } else {
            2.0 * last_place as f32 * (a.abs() + b.abs())
        };
        grid.round(
            narrow(a, rounding.products) + narrow(b, rounding.products) + doubt,
            rounding.toward_zero,
        )
    };
    let first = rotation.positions.ncols() - x.nrows() / rotation.positions.nrows();
    let positions = rotation.positions.slice(s![.., first..]);
    let mut y = x.clone();
    for (mut row, ((_, t), position)) in y.rows_mut().into_iter().zip(positions.indexed_iter()) {
        let frequencies = &rotation.frequencies[usize::from(first + t >= rotation.first_long)];
        for (pair, frequency) in frequencies.iter().enumerate() {
            let angle =
                position * frequency * (1.0 + last_place * (3.0 + 4.0 * frequency.ln().abs()));
            let magnitude = rotation.magnitude * (1.0 + 2.0 * last_place);
            let [sin, cos] =
                [angle.sin(), angle.cos()].map(|x| narrow((x * magnitude) as f32, rounding.tables));
            for i in (pair..row.len()).step_by(d) {
                let (a, b) = (row[i], row[i + frequencies.len()]);
                (row[i], row[i + frequencies.len()]) =
                    (sum(a * cos, -b * sin), sum(b * cos, a * sin));
            }
        }
    }
    y
}
