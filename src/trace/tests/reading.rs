use ndarray::array;

use super::*;
use crate::support::dtype::Precision;

const RANK0: &str = "rank0.safetensors";

#[test]
fn reads_each_float_format() {
    let (trace, _folder) = open(&[(
        RANK0,
        plain(&[
            ("a", "BF16", &[1, 1], vec![0xc0, 0xbf]),
            ("b", "F16", &[1, 1], vec![0x00, 0xbe]),
            ("c", "F32", &[1, 1], f32s(&[-1.5])),
            ("d", "F64", &[1, 1], (-1.5f64).to_le_bytes().into()),
        ]),
    )]);
    let formats = [Dtype::Bf16, Dtype::F16, Dtype::F32, Dtype::F32];
    assert_eq!(trace.names(), ["a", "b", "c", "d"]);
    for (name, dtype) in trace.names().into_iter().zip(formats) {
        assert_eq!(trace.pieces(0, name).unwrap()[0].dtype, dtype);
        assert_eq!(first_piece(&trace, name), array![[[-1.5]]]);
    }
}

#[test]
fn reads_npy_in_any_order_and_endianness() {
    let columns = [1.0f32, 4.0, 2.0, 5.0, 3.0, 6.0];
    let big: Vec<u8> = columns.iter().flat_map(|x| x.to_be_bytes()).collect();
    let rows = f32s(&[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    let (trace, _folder) = open(&[
        ("rank0/a.b.npy", npy_file("'<f4'", "False", "(2, 3)", &rows)),
        ("rank0/c.npy", npy_file("'>f4'", "True", "(1, 2, 3)", &big)),
        (
            "rank0/d@2.npy",
            npy_file("'<V2'", "False", "(1, 1)", &[0xc0, 0x3f]),
        ),
        (
            "rank0/input_ids.npy",
            npy_file("'>i2'", "False", "(2,)", &[1, 0, 0, 7]),
        ),
    ]);
    let expected = array![[[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]];
    assert_eq!(first_piece(&trace, "a.b"), expected);
    assert_eq!(first_piece(&trace, "c").as_slice(), expected.as_slice());
    assert_eq!(first_piece(&trace, "d"), array![[[1.5]]]);
    assert_eq!(trace.pieces(0, "d").unwrap()[0].start, 2);
    assert_eq!(trace.inputs.input_ids, Some(array![[256, 7]]));
}

#[test]
fn log_probabilities_keep_their_batch_axis() {
    let file = plain(&[("token_logprobs", "F32", &[2, 1], f32s(&[-1.0, -2.0]))]);
    let (trace, _folder) = open(&[(RANK0, file)]);
    assert_eq!(
        first_piece(&trace, "token_logprobs"),
        array![[[-1.0]], [[-2.0]]]
    );
}

#[test]
fn odd_tensors_fail_only_when_asked_for() {
    let odd = plain(&[
        ("scalar", "F32", &[], f32s(&[1.0])),
        ("empty", "F32", &[0, usize::MAX], vec![]),
        ("future", "F3_E1M1", &[8], vec![0; 3]),
        ("counts", "I8", &[1, 1], vec![1]),
        ("late@99999999999999999999999", "F32", &[1, 1], f32s(&[1.0])),
    ]);
    let (trace, _folder) = open(&[
        ("rank0/1.safetensors", odd),
        (
            "rank0/objects.npy",
            npy_file("'|O'", "False", "(9,)", b"pickle"),
        ),
        (
            "rank0/rows.npy",
            npy_file("[('shape', '<f4')]", "False", "()", &[0; 4]),
        ),
    ]);
    assert_eq!(trace.names().len(), 7);
    for name in trace.names() {
        assert_fails(trace.pieces(0, name), &[name, "rank0"]);
    }
}

#[test]
fn pieces_come_in_order_and_may_leave_gaps() {
    let (trace, _folder) = open(&[
        ("rank0/a.safetensors", single("x@10")),
        ("rank0/b.safetensors", single("x@2")),
        ("rank0/c.safetensors", single("x")),
        ("rank0/d.safetensors", single("x@last")),
    ]);
    let pieces = trace.pieces(0, "x").unwrap();
    let starts: Vec<_> = pieces.iter().map(|piece| piece.start).collect();
    assert_eq!(starts, [0, 2, 10]);
    assert_eq!(trace.names(), ["x", "x@last"]);
    assert!(trace.pieces(1, "x").unwrap().is_empty());
}

#[test]
fn pieces_that_overlap_or_disagree_are_errors() {
    let cases: [(&str, &[usize], &str); 4] = [
        ("x", &[2, 1], "twice"),
        ("x@1", &[2, 1], "twice"),
        ("x@2", &[1, 2], "may differ only"),
        ("x@2", &[2, 1, 1], "may differ only"),
    ];
    for (name, shape, words) in cases {
        let two = f32s(&[0.0, 0.0]);
        let file = plain(&[
            ("x", "F32", &[2, 1], two.clone()),
            (name, "F32", shape, two),
        ]);
        assert_fails(open(&[(RANK0, file)]).0.pieces(0, "x"), &[words, name]);
    }
}

#[test]
fn inputs_are_joined_and_come_from_the_lowest_rank() {
    let first = plain(&[
        ("output_ids@1", "U8", &[2, 2], vec![2, 3, 5, 200]),
        ("output_ids@0", "I8", &[2, 1], vec![1, 255]),
        ("attention_mask", "F32", &[2], f32s(&[1.0, 0.0])),
    ]);
    let second = plain(&[
        ("output_ids", "U8", &[1], vec![9]),
        ("decoder_attention_mask", "BOOL", &[1, 2], vec![1, 0]),
    ]);
    let (trace, _folder) = open(&[(RANK0, first), ("rank1.safetensors", second)]);
    let expected = Inputs {
        output_ids: Some(array![[1, 2, 3], [-1, 5, 200]]),
        attention_mask: Some(array![[1, 0]]),
        decoder_attention_mask: Some(array![[1, 0]]),
        ..Inputs::default()
    };
    assert_eq!(trace.inputs, expected);
    assert!(trace.names().is_empty());
}

#[test]
fn bad_inputs_are_refused() {
    let (rows, positions) = (limits::BATCH + 1, limits::POSITIONS + 1);
    let cases: [(Raw, &str); 6] = [
        (("input_ids", "F32", &[1], f32s(&[1.0])), "integers"),
        (
            ("input_ids", "U8", &[1, 1, 1], vec![1]),
            "[batch, position]",
        ),
        (("output_ids@1", "U8", &[1], vec![1]), "position 0"),
        (("attention_mask", "F32", &[1], f32s(&[-1e9])), "additive"),
        (("input_ids", "U8", &[rows, 1], vec![1; rows]), "limit"),
        (
            ("input_ids", "U8", &[positions], vec![1; positions]),
            "limit",
        ),
    ];
    for (tensor, words) in cases {
        let name = tensor.0;
        assert_refused(&[(RANK0, plain(&[tensor]))], &[RANK0, name, words]);
    }
}

#[test]
fn metadata_is_merged_across_spellings() {
    let json = "\u{feff}{\"world_size\": 4, \"recorded_ranks\": [2, 0], \"revision\": null, \
                \"compute_dtype\": \"torch.bfloat16\", \"modle\": \"m\"}";
    let header = json!({
        "world_size": "4", "recorded_ranks": "0,2", "compute_dtype": "BF16", "rank": "0",
        "decoding": "Greedy", "format": "pt",
    });
    let file = safetensors_file(&[("x", "U8", &[1], vec![0])], header);
    let (trace, _folder) = open(&[("trace.json", json.into()), (RANK0, file)]);
    let expected = Metadata {
        world_size: Some(4),
        recorded_ranks: Some(vec![0, 2]),
        compute_dtype: Some(Precision::Bf16),
        decoding: Decoding::Greedy,
        ..Metadata::default()
    };
    assert_eq!(trace.metadata, expected);
    assert_eq!(trace.missing_ranks(), [2]);
    assert!(matches!(&trace.notes[..], [note] if note.contains("modle")));
}

#[test]
fn bad_metadata_is_refused() {
    for (json, words) in [
        (r#"{"model": "b"}"#, "model is b"),
        (r#"{"difftest_trace": 3, "decoding": "beam"}"#, "upgrade"),
        (r#"{"decoding": "beam"}"#, "greedy"),
        (r#"{"world_size": 1}"#, "world_size is 1"),
        (r#"{"world_size": 99999999999}"#, "limit"),
        (r#"{"world_size": -2}"#, "whole number"),
        (r#"{"recorded_ranks": []}"#, "at least one"),
        (r#"{"weight_dtype": "int8"}"#, "weight_dtype"),
        ("[1]", "JSON object"),
    ] {
        let rank1 = safetensors_file(&[], json!({"model": "a"}));
        let files = [("trace.json", json.into()), ("rank1.safetensors", rank1)];
        assert_refused(&files, &[words]);
    }
    let misnamed = safetensors_file(&[], json!({"rank": "1"}));
    assert_refused(&[(RANK0, misnamed)], &["named for rank 0"]);
}

#[test]
fn ranks_are_found_among_stray_files() {
    let (trace, _folder) = open(&[
        ("rank0/x.safetensors", single("x")),
        ("rank0/._x.safetensors", b"resource fork".into()),
        ("rank0/README", vec![]),
        ("rank0.log", vec![]),
        ("._rank1.safetensors", vec![]),
        (".DS_Store", vec![]),
        ("rank2.safetensors", single("x")),
        ("rank2.done", vec![]),
    ]);
    assert_eq!((trace.world_size, trace.missing_ranks()), (3, vec![1]));
    assert!(trace.is_done(2) && !trace.is_done(0));
    assert!(trace.notes.is_empty());
    assert_eq!(open(&[]).0.missing_ranks(), [0]);
}

#[test]
fn ranks_that_are_doubled_or_too_many_are_refused() {
    let both = [(RANK0, single("x")), ("rank0/y.safetensors", single("y"))];
    assert_refused(&both, &["both"]);
    assert_refused(&[("rank1024.safetensors", single("x"))], &["limit"]);
}
