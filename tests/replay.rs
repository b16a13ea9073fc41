//! Reproducers and `difftest replay`, and the library that writes them too.

mod bench;

use std::fs;

use bench::{Bench, finish, mentions, scale};
use difftest::{Case, Precision, Verdict};
use serde_json::Value;

const TINY: &str = "layer-by-layer --model seeded:tiny --input-ids 5,6,7,9,11,1 --max-new-tokens 3";
const MANIFEST: &str = "report/reproducer/reproducer.json";

fn first_finding(json: &str) -> Value {
    serde_json::from_str::<Value>(json).unwrap()["findings"][0].take()
}

/// Runs with `--report`, and gives the first finding once replay has reached all of it.
#[track_caller]
fn reproduce(bench: &Bench, arguments: &str) -> Value {
    let run = format!("{arguments} --report report --format json");
    let found = first_finding(&finish(&mut bench.with_hub(&run), 1).0);
    let replayed = first_finding(&bench.run("replay report --format json", 1));
    assert_eq!(replayed, found, "{arguments}");
    found
}

fn size(bench: &Bench) -> u64 {
    let files = bench.files("report");
    files.iter().map(|x| x.metadata().unwrap().len()).sum()
}

#[test]
fn every_fault_is_reached_again() {
    let bench = Bench::new();
    bench.copy("cases", "cases");
    let mut faults = 0;
    for path in bench.files("cases") {
        let name = path.file_stem().unwrap().to_str().unwrap();
        if fs::read_to_string(&path)
            .unwrap()
            .contains("expect: diverged")
            && path.parent().unwrap().ends_with("cases")
            // It has no tensor to replay.
            && name != "ranks-disagree"
        {
            let finding = reproduce(&bench, &format!("layer-by-layer cases/{name}.yaml"));
            assert_eq!(finding["cause"], name);
            faults += 1;
        }
    }
    assert!(faults >= 20);
}

#[test]
fn faults_of_a_llama_are_reached_again() {
    const LLAMA: &str = "layer-by-layer --model seeded:tiny-llama,bias=true \
                         --input-ids 5,6,7,9,11 --input-ids 8,4 --max-new-tokens 3";
    for (tp, cause, keys) in [
        (3, "row-bias-repeated", ""),
        (6, "kv-head-mapping", ":variant=shard"),
        (3, "rope-position", ":variant=offset,by=2"),
        (2, "fused-split", ""),
        (2, "vocab-mask", ""),
        (2, "token-selection", ""),
    ] {
        let run = format!("{LLAMA} --tp {tp} --inject {cause}{keys}");
        assert_eq!(reproduce(&Bench::new(), &run)["cause"], cause);
    }
}

#[test]
fn the_resolved_case_runs_to_the_same_finding() {
    let bench = Bench::new();
    let prompt = "--prompt \"\\é:#\u{1b}\u{202e}[ --prompt b";
    let found = reproduce(
        &bench,
        &format!("layer-by-layer {prompt} --tp 4 --inject mask-ignored"),
    );
    let again = bench.run(
        "layer-by-layer report/reproducer/case.yaml --format json",
        1,
    );
    assert_eq!(first_finding(&again), found);
}

#[test]
fn sparse_traces_are_reached_again() {
    let keeps: [fn(&str) -> bool; 3] = [
        |name| name == "lm_head",
        |name| name.split('.').count() == 5,
        |name| name.ends_with(".o") || name.ends_with(".partial"),
    ];
    for keep in keeps {
        for fault in [
            "head-order@encoder.block.1",
            "double-all-reduce@decoder.block.0.layer.1",
        ] {
            let bench = Bench::new();
            bench.run(
                &format!("{TINY} --dtype f32 --inject {fault} --save-trace trace"),
                1,
            );
            bench.rewrite("trace", |name, _| keep(name) || name.ends_with("_ids"));
            reproduce(&bench, "layer-by-layer --trace trace");
        }
    }
}

#[test]
fn findings_are_reached_again_with_their_evidence() {
    const NORM: &str = "encoder.block.1.layer.0.layer_norm";
    for (factor, words) in [
        (f32::NAN, ["unexplained", "NaN"]),
        (1.01, ["unexplained", "1.01"]),
        (0.0, ["stale-buffer", "encoder.block.0.layer.0.layer_norm"]),
    ] {
        let bench = Bench::new();
        bench.run(&format!("{TINY} --dtype f32 --save-trace trace"), 0);
        let mut stale = Vec::new();
        bench.rewrite("trace", |name, bytes| {
            if name == "encoder.block.0.layer.0.layer_norm" {
                stale.clone_from(bytes);
            }
            true
        });
        bench.rewrite("trace", |name, bytes| {
            match name {
                NORM if factor == 0.0 => bytes.clone_from(&stale),
                NORM => scale(bytes, factor),
                _ => {}
            }
            // What follows is still right, and would show that the engine never used these values.
            name == NORM || name.starts_with("encoder.block.0") || name == "input_ids"
        });
        let finding = reproduce(&bench, "layer-by-layer --trace trace");
        assert_eq!(finding["checkpoint"], NORM);
        mentions(&finding.to_string(), &words);
    }
}

#[test]
fn replay_judges_the_tensors_and_does_not_repeat_the_report() {
    let bench = Bench::new();
    let finding = reproduce(
        &bench,
        &format!("{TINY} --dtype f32 --inject double-all-reduce"),
    );
    let expected = fs::read(bench.path("report/reproducer/expected.safetensors")).unwrap();
    let expected = safetensors::SafeTensors::deserialize(&expected).unwrap();
    bench.rewrite("report", |name, bytes| {
        if finding["checkpoint"] == name {
            *bytes = expected.tensor("rank0").unwrap().data().to_vec();
        }
        true
    });
    let text = bench.run("replay report/reproducer", 0);
    mentions(&text, &["CONSISTENT", "reported another finding"]);
}

#[test]
fn large_weights_go_by_hash_and_an_embedding_by_its_rows() {
    const LARGE: &str = "seeded:tiny,blocks=1,vocab=140000";
    let bench = Bench::new();
    let run = format!(
        "layer-by-layer --model {LARGE} --input-ids 5,6,7,9,11,1 --dtype f32 --max-new-tokens 1 --inject"
    );
    reproduce(&bench, &format!("{run} vocab-mask:variant=clamp"));
    assert!(bench.path("report/reproducer/weights.safetensors").exists());
    assert!(size(&bench) < 1_000_000);

    reproduce(&bench, &format!("{run} output-scale"));
    assert!(size(&bench) < 3_000_000);
    let other = format!("replay report --model {LARGE},seed=1");
    bench.refuses(&other, &["lm_head.weight", "hash"]);
    bench.refuses("replay report --model seeded:tiny", &["config.json"]);
    bench.edit(MANIFEST, LARGE, "./gone");
    bench.refuses("replay report", &["needs the model", "--model"]);
    bench.run(&format!("replay report --model {LARGE}"), 1);
}

#[test]
fn a_models_folder_is_neither_needed_nor_named() {
    let bench = Bench::new();
    bench.copy("golden/transformers/gated-untied", "model");
    let model = bench.path("model");
    let case = Case::new()
        .model(model.to_str().unwrap())
        .input_ids([[5, 6, 7, 1]]);
    let report = case.tp(3).inject("wrong-shard").run().unwrap();
    report.write(bench.path("report")).unwrap();
    fs::remove_dir_all(&model).unwrap();
    mentions(&bench.run("replay report", 1), &["wrong-shard"]);
    for file in [MANIFEST, "report/reproducer/case.yaml"] {
        assert!(!bench.read(file).contains(model.to_str().unwrap()));
    }
}

#[test]
fn says_why_there_is_nothing_to_replay() {
    let bench = Bench::new();
    bench.refuses("replay report", &["report", "--report"]);
    reproduce(&bench, &format!("{TINY} --inject head-order"));
    bench.run(&format!("{TINY} --report report"), 0);
    bench.refuses("replay report", &["nothing to replay", "nothing wrong"]);
    bench.run(
        &format!("{TINY} --report report --redact --inject head-order"),
        1,
    );
    bench.refuses("replay report", &["nothing to replay", "--redact"]);
    bench.run(&format!("{TINY} --report report --inject crash"), 1);
    bench.refuses("replay report", &["nothing to replay", "processes"]);
}

#[test]
fn damaged_and_newer_reproducers_are_refused() {
    let bench = Bench::new();
    reproduce(&bench, &format!("{TINY} --inject wrong-shard"));
    let good = bench.read(MANIFEST);
    let layout = |runs: &str| {
        let dealing = format!(r#"{{"columns": {runs}, "replicated": false}}"#);
        format!(r#""layouts": {{"encoder.block.0.layer.0": {dealing}}}"#)
    };
    for (from, to, words) in [
        ("\"version\": 1", "\"version\": 2", "version 2"),
        ("\"ranks\": 2", "\"ranks\": 0", "ranks is 0"),
        ("\"inferred\"", "\"other\"", "malformed"),
        ("SelfAttention.q\"", "SelfAttention.x\"", "no rank has"),
        (
            "\"layouts\": {}",
            &layout("[[[0, 9999999999]], []]"),
            "impossible",
        ),
        (
            "\"layouts\": {}",
            &layout("[[[0, 39]], [[40, 47]]]"),
            "40 columns",
        ),
    ] {
        bench.edit(MANIFEST, from, to);
        bench.refuses("replay report", &[words]);
        bench.write(MANIFEST, &good);
    }
    for name in [
        "rank0.safetensors",
        "rank1.safetensors",
        "weights.safetensors",
        "config.json",
    ] {
        let path = bench.path("report/reproducer").join(name);
        let bytes = fs::read(&path).unwrap();
        fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
        bench.refuses("replay report", &["damaged", name]);
        fs::remove_file(&path).unwrap();
        bench.refuses("replay report", &["damaged", name]);
        fs::write(&path, bytes).unwrap();
    }
}

#[test]
#[ignore = "downloads google/flan-t5-small"]
fn a_real_models_reports_are_small() {
    let bench = Bench::new();
    for (flags, cause) in [
        (
            "--inject position-bias-offset@encoder.block.3",
            "position-bias-offset",
        ),
        (
            "--inject fused-split@decoder.block.3.layer.0",
            "fused-split",
        ),
        (
            "--inject missing-all-reduce@decoder.block.7",
            "missing-all-reduce",
        ),
        ("--dtype f16", "overflow"),
    ] {
        let run = format!("layer-by-layer --model google/flan-t5-small --max-new-tokens 3 {flags}");
        assert_eq!(reproduce(&bench, &run)["cause"], cause);
        assert!(size(&bench) < 10_000_000);
    }
}

/// Never write this fixture anew: every release must read it as it is.
#[test]
fn a_report_of_format_1_still_replays() {
    let bench = Bench::new();
    bench.copy("tests/format-1/report", "report");
    let replayed = first_finding(&bench.run("replay report --format json", 1));
    let stored = first_finding(&bench.read("report/report.json"));
    assert_eq!(replayed["cause"], "position-bias-offset");
    for key in ["checkpoint", "ranks", "cause", "blamed_ranks"] {
        assert_eq!(replayed[key], stored[key]);
    }
    // It is still known as difftest's own, and so may be replaced.
    bench.run(&format!("{TINY} --report report"), 0);
}

#[test]
fn the_librarys_summary_does_not_follow_rounding() {
    let case = Case::load(format!("{}/cases/dropped-rank.yaml", bench::ROOT)).unwrap();
    let run = |precision| case.clone().dtype(precision).run().unwrap();
    let (coarse, fine) = (run(Precision::Bf16), run(Precision::F32));
    assert_eq!(coarse.summary().replace("bf16", "f32"), fine.summary());
    assert_eq!(fine.verdict(), Verdict::Diverged);
    assert_eq!(fine.findings().next().unwrap().blamed_ranks(), [2]);
}

#[test]
fn the_library_refuses_bad_settings() {
    let no_rows: [Vec<u32>; 0] = [];
    for (case, words) in [
        (Case::new().tp(0), "tp"),
        (Case::new().max_new_tokens(0), "max_new_tokens"),
        (Case::new().input_ids(no_rows), "prompt"),
        (Case::new().input_ids([[]]), "prompt"),
        (Case::new().inject("head-odrer"), "head-order"),
        (Case::new().inject("crash"), "crash"),
    ] {
        mentions(&case.run().unwrap_err().to_string(), &[words]);
    }
}

#[test]
fn the_library_runs_a_cases_command() {
    let bench = Bench::new();
    bench.write("a.yaml", "model: seeded:tiny\ncommand: [sh, -c, exit 7]");
    let report = Case::load(bench.path("a.yaml")).unwrap().run().unwrap();
    mentions(&report.summary(), &["verdict: failed", "cause: crash"]);
}
