//! Some blocks alone.

use super::*;
use crate::model::fixtures;

fn only(layers: &str, case: Case) -> Case {
    let layers = Some(layers.parse().unwrap());
    Case { layers, ..case }
}

fn blocks(report: &Report) -> Vec<usize> {
    let mut blocks = Vec::from_iter(report.checkpoints.iter().map(|own| own.block.unwrap()));
    blocks.dedup();
    blocks
}

#[test]
fn the_engine_runs_only_those_and_its_trace_says_so() {
    for (model, judged) in [
        ("tiny-llama,blocks=6", &[0, 3, 4][..]),
        ("tiny,blocks=6", &[0, 3, 4, 0, 3, 4]),
    ] {
        let dump = Dump::of(only("0,3-4", case(model, 2, &[])));
        assert!(
            dump.tensors
                .keys()
                .all(|(name, _)| !name.contains("s.1") && !name.contains("k.1"))
        );
        let report = dump.judge();
        assert_consistent(&report);
        assert_eq!(blocks(&report), judged);
        assert!(report.coverage.limits[0].contains("only blocks 0, 3-4"));
    }
}

#[test]
fn a_stack_that_has_none_of_them_is_not_missed() {
    let case = case("tiny,encoder_blocks=4,decoder_blocks=2", 2, &[]);
    assert_consistent(&run(&only("3", case)).unwrap());
}

#[test]
fn a_bug_is_found_in_those_blocks_and_in_no_other() {
    let mut dump = Dump::of(case(
        "tiny-llama,blocks=4",
        2,
        &["head-order@model.layers.2"],
    ));
    for mut dump in [dump.clone(), dump.clone().keep(|name, _| is_block(name))] {
        dump.options.layers = Some("1,3".parse().unwrap());
        assert_consistent(&dump.judge());
        dump.options.layers = Some("2".parse().unwrap());
        assert_eq!(dump.first_finding().cause, "head-order");
    }
    dump.options.layers = Some("4".parse().unwrap());
    assert!(
        dump.try_judge()
            .unwrap_err()
            .to_string()
            .contains("4 blocks")
    );
}

#[test]
fn a_block_without_its_input_or_its_output_is_inconclusive() {
    let mut dump = Dump::of(case("tiny-llama,blocks=4", 2, &[]));
    dump.options.layers = Some("2".parse().unwrap());
    for (lacking, words) in [
        ("model.layers.1", "lacks model.layers.1"),
        ("model.layers.2", "all of block 2"),
    ] {
        let report = dump.clone().keep(|name, _| name != lacking).judge();
        assert_eq!(report.verdict, Verdict::Inconclusive);
        assert!(
            report.doubts.concat().contains(words),
            "{:?}",
            report.doubts
        );
    }
}

#[test]
fn only_the_files_with_their_weights_are_read() {
    let model = fixtures::seeded("tiny-llama,blocks=3");
    let (mut files, mut tensors) = (fixtures::files(&model), fixtures::tensors(&model));
    let file = |name: &str| {
        if name.contains("layers.1.") {
            "own"
        } else {
            "absent"
        }
    };
    let map = serde_json::Map::from_iter(tensors.keys().map(|x| (x.clone(), file(x).into())));
    let index = serde_json::json!({"weight_map": map}).to_string();
    tensors.retain(|name, _| file(name) == "own");
    files.remove("model.safetensors");
    files.insert(
        "own".into(),
        fixtures::archive(&tensors, safetensors::Dtype::F32),
    );
    files.insert("model.safetensors.index.json".into(), index.into());
    let (folder, trace) = (fixtures::save(&files), tempfile::tempdir().unwrap());
    Dump::of(case("tiny-llama,blocks=3", 2, &["gate-up-swapped"])).write(trace.path());
    let whole = Case {
        model: Some(folder.path().display().to_string()),
        trace: Some(trace.path().into()),
        ..Case::default()
    };
    assert!(format!("{:#}", run(&whole).unwrap_err()).contains("absent"));
    let findings = run(&only("1", whole.clone())).unwrap().findings;
    assert_eq!(
        Vec::from_iter(findings.iter().map(brief)),
        ["model.layers.1.mlp.down_proj.input [0, 1] gate-up-swapped"]
    );

    // With a wrong first checkpoint, the block's input might have been read in another way.
    let trace = tempfile::tempdir().unwrap();
    Dump::of(only("1", case("tiny-llama,blocks=3", 2, &["norm-offset"]))).write(trace.path());
    let trace = Some(trace.path().into());
    let report = run(&only(
        "1",
        Case {
            trace,
            ..whole.clone()
        },
    ))
    .unwrap();
    assert_eq!(report.findings[0].cause, "norm-offset");

    // Diagnosis looks further afield for what it cannot name.
    for name in [
        "model.layers.1.self_attn.q_proj",
        "model.layers.1.input_layernorm",
        "model.layers.1",
    ] {
        let trace = tempfile::tempdir().unwrap();
        Dump::of(case("tiny-llama,blocks=3", 2, &[]))
            .edit(name, &[0, 1], |x| x.mapv_inplace(|x| x + 0.1 * x.sin()))
            .write(trace.path());
        let trace = Some(trace.path().into());
        let report = run(&only(
            "1",
            Case {
                trace,
                ..whole.clone()
            },
        ))
        .unwrap();
        assert_eq!(report.findings[0].checkpoint.as_deref(), Some(name));
    }
}
