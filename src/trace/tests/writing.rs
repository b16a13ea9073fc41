use std::path::Path;

use ndarray::array;

use super::*;
use crate::support::dtype::Precision;

fn write_run(folder: &Path, ranks: usize) {
    for rank in 0..ranks {
        let mut writer = RankWriter::create(folder, rank, &Metadata::default()).unwrap();
        writer.record_ids("input_ids", None, &array![[1]]).unwrap();
        writer.finish().unwrap();
    }
}

#[test]
fn what_is_written_reads_back() {
    let folder = TempDir::new().unwrap();
    let metadata = Metadata {
        model: Some("org/modèle".into()),
        revision: Some("abc".into()),
        engine: Some("ours".into()),
        world_size: Some(2),
        recorded_ranks: Some(vec![0]),
        compute_dtype: Some(Precision::Tf32),
        weight_dtype: Some(Dtype::F16),
        arithmetic: crate::trace::arithmetic::Arithmetic(
            [("kv_cache".into(), "q8_0".into())].into(),
        ),
        decoding: Decoding::Sampled,
        layers: "1,4-5".parse().ok(),
        run_id: Some("7".into()),
        marks_done: true,
        doubts: vec!["It stopped, \"early\".".into()],
    };
    // Larger than the reader's buffer, and not in row-major order.
    let values = Array3::from_shape_fn([9000, 3, 2], |(a, b, c)| {
        (a + 7 * b) as f32 / 3.1 - c as f32
    })
    .reversed_axes();
    let formats = [Dtype::Bf16, Dtype::F16, Dtype::F32];
    let mut writer = RankWriter::create(folder.path(), 0, &metadata).unwrap();
    for dtype in formats {
        writer
            .record(&dtype.to_string(), Some(4), dtype, values.view())
            .unwrap();
    }
    assert_fails(
        writer.record("f32", Some(4), Dtype::F32, values.view()),
        &["twice"],
    );
    writer.finish().unwrap();

    let trace = Trace::open(folder.path()).unwrap();
    assert_eq!(trace.metadata, metadata);
    assert!(trace.is_done(0) && trace.missing_ranks().is_empty());
    for dtype in formats {
        assert_eq!(
            first_piece(&trace, &dtype.to_string()),
            values.mapv(|x| dtype.round(x))
        );
    }
    assert_fails(RankWriter::create(folder.path(), 0, &metadata), &["rank0"]);
}

#[test]
fn a_writer_that_stops_leaves_thousands_of_usable_files() {
    let folder = TempDir::new().unwrap();
    let mut writer = RankWriter::create(folder.path(), 0, &Metadata::default()).unwrap();
    for step in 0..=2000 {
        writer.flush().unwrap();
        writer
            .record_ids("output_ids", Some(step), &array![[step as i64]])
            .unwrap();
    }
    drop(writer);
    let trace = Trace::open(folder.path()).unwrap();
    assert!(!trace.is_done(0) && !trace.is_torn());
    assert!(trace.inputs.output_ids.unwrap().into_iter().eq(0..2000));
}

#[test]
fn an_earlier_trace_is_replaced_whole() {
    let folder = folder_of(&[(".DS_Store", vec![1])]);
    write_run(Destination::keep(folder.path()).unwrap().path(), 3);
    write_run(Destination::keep(folder.path()).unwrap().path(), 2);
    assert_eq!(Trace::open(folder.path()).unwrap().world_size, 2);
    assert!(folder.path().join(".DS_Store").exists());
}

#[test]
fn a_folder_with_anything_else_is_left_alone() {
    for name in [
        "notes.txt",
        "trace.json",
        "rank1.safetensors",
        "rank7.done",
        "rank0/notes.txt",
        "rank0/000002.safetensors",
    ] {
        let folder = TempDir::new().unwrap();
        write_run(folder.path(), 1);
        fs::write(folder.path().join(name), single("x")).unwrap();
        assert_fails(Destination::keep(folder.path()), &[name, "did not write"]);
        for kept in [name, "rank0.done", "rank0/000001.safetensors"] {
            assert!(folder.path().join(kept).exists());
        }
    }
}

#[cfg(unix)]
#[test]
fn a_link_to_another_trace_is_not_followed() {
    let (folder, other) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    write_run(other.path(), 1);
    std::os::unix::fs::symlink(other.path().join("rank0"), folder.path().join("rank0")).unwrap();
    assert_fails(Destination::keep(folder.path()), &["did not write"]);
}

#[cfg(unix)]
#[test]
fn two_runs_cannot_share_a_folder() {
    let folder = TempDir::new().unwrap();
    let _first = Destination::keep(folder.path()).unwrap();
    assert_fails(Destination::keep(folder.path()), &["another run"]);
}

#[test]
fn a_scratch_folder_is_removed() {
    let scratch = Destination::scratch().unwrap();
    let path = scratch.path().to_owned();
    write_run(&path, 1);
    drop(scratch);
    assert!(!path.exists());
}
