//! `difftest snapshot`, on this repository's cases and on a user's.

mod bench;
#[cfg(target_os = "linux")]
mod standin;

use std::fs;

use bench::{Bench, finish, mentions, scale};

const HEALTHY: &str = "model: seeded:tiny,blocks=1\ninput_ids: 5,6,7,1\nmax_new_tokens: 3\n";
const SNAPSHOT: &str = "golden/a.snapshot";

fn ours() -> Bench {
    let bench = Bench::new();
    bench.copy("cases", "cases");
    bench.copy("golden", "golden");
    bench
}

/// With one case, `a`, and its snapshot.
fn with_case(text: &str) -> Bench {
    let bench = Bench::new();
    bench.write("cases/a.yaml", text);
    bench.run("snapshot --update", 0);
    bench
}

fn with_fault(fault: &str) -> Bench {
    with_case(&format!("{HEALTHY}expect: diverged\ninject: {fault}\n"))
}

fn contents(bench: &Bench) -> Vec<Vec<u8>> {
    let files = bench.files("golden");
    files.iter().map(|path| fs::read(path).unwrap()).collect()
}

#[test]
fn our_cases_pass_unchanged_on_one_thread_and_on_two() {
    let bench = ours();
    let before = contents(&bench);
    for (threads, arguments) in [("1", "snapshot"), ("2", "snapshot --update")] {
        finish(
            bench.command(arguments).env("RAYON_NUM_THREADS", threads),
            0,
        );
    }
    assert!(before == contents(&bench));
    assert!(!bench.path("difftest-reports").exists());
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs g++, BLAS and NVRTC: tools/setup/cuda"]
fn our_cases_pass_on_the_cuda_stand_in() {
    let (bench, standin) = (ours(), standin::Standin::new());
    finish(
        bench.command("snapshot --device cuda").envs(standin.env()),
        0,
    );
    assert_eq!(standin.rejections(), [""; 0]);
    assert!(!standin.log().is_empty());
}

#[test]
#[ignore = "downloads google/flan-t5-small"]
fn the_cases_on_a_real_model_pass() {
    let bench = ours();
    finish(&mut bench.with_hub("snapshot cases/hub"), 0);

    // One rank and two give different answers, and only with the bug.
    let answer = |case: &str, code: i32| {
        let run = format!("layer-by-layer cases/hub/ctranslate2-1708-{case}.yaml --format json");
        let (json, _) = finish(&mut bench.with_hub(&run), code);
        serde_json::from_str::<serde_json::Value>(&json).unwrap()["outputs"]["engine"].take()
    };
    assert_ne!(answer("tp1", 0), answer("tp2", 1));
}

/// f32 rounds far less like bf16 than any CPU or device does.
#[test]
fn our_cases_pass_under_other_rounding() {
    let bench = ours();
    for path in bench.files("golden") {
        if path.extension().is_some_and(|x| x == "snapshot") {
            let text = fs::read_to_string(&path).unwrap();
            fs::write(path, text.replace("run bf16", "run f32")).unwrap();
        }
    }
    for path in bench.files("cases") {
        let text = fs::read_to_string(&path).unwrap();
        if !text.contains("dtype") {
            fs::write(path, text + "dtype: f32\n").unwrap();
        }
    }
    bench.run("snapshot", 0);
}

#[test]
fn a_near_tie_that_falls_the_other_way_passes_and_rewrites_nothing() {
    let case = "model: seeded:tiny\nprompts: [a, bc, def, ghij, klm, no, p, qr]\n\
                max_new_tokens: 24\nignore_eos: true\n";
    let bench = with_case(case);
    bench.write("cases/a.yaml", format!("{case}dtype: f32"));
    bench.edit(SNAPSHOT, "run bf16", "run f32");
    let before = bench.read(SNAPSHOT);
    let text = bench.run("snapshot --update", 0);
    mentions(&text, &["leaves the stored tokens", "1 matched"]);
    assert_eq!(bench.read(SNAPSHOT), before);
}

#[test]
fn a_weight_scaled_by_five_percent_fails_at_its_layer() {
    for (weight, checkpoint) in [
        ("encoder.block.1.layer.0.SelfAttention.k", ""),
        ("decoder.block.0.layer.2.DenseReluDense.wo", ".partial"),
        ("lm_head", ""),
    ] {
        let bench = Bench::new();
        bench.copy("golden/transformers/gated-untied", "model");
        bench.write("cases/a.yaml", "model: ../model\ninput_ids: 5,6,7,1\n");
        bench.run("snapshot --update", 0);
        let before = bench.read(SNAPSHOT);
        bench.rewrite("model", |name, bytes| {
            if name == format!("{weight}.weight") {
                scale(bytes, 1.05);
            }
            true
        });
        // Reference and engine still agree.
        bench.run("layer-by-layer cases/a.yaml", 0);
        let text = bench.run("snapshot --junit out/junit.xml", 1);
        let place = format!("% at {weight}{checkpoint} ");
        mentions(&text, &["FAILED", "reference moved", &place]);
        mentions(&bench.read("out/junit.xml"), &["<failure", &place]);
        mentions(&bench.read("difftest-reports/a/report.json"), &[&place]);
        assert_eq!(bench.read(SNAPSHOT), before);

        bench.run("snapshot --update", 0);
        bench.run("snapshot", 0);
        assert!(!bench.path("difftest-reports/a").exists());
    }
}

#[test]
fn a_fault_that_moves_or_changes_fails() {
    let bench = with_fault("head-order@encoder");
    bench.edit("cases/a.yaml", "@encoder", "@decoder");
    let gone = "encoder.block.0.layer.0.SelfAttention.o.input was head-order";
    mentions(&bench.run("snapshot", 1), &[gone, "is now none"]);
    bench.run("replay difftest-reports/a", 1);

    bench.edit(
        "cases/a.yaml",
        "head-order@decoder",
        "position-bias-offset@encoder",
    );
    mentions(
        &bench.run("snapshot", 1),
        &[gone, "now position-bias-offset"],
    );
    bench.edit("cases/a.yaml", "position-bias-offset", "head-order:rank=1");
    mentions(&bench.run("snapshot", 1), &[gone, "now head-order ranks=1"]);
}

#[test]
fn only_a_clear_finding_must_recur() {
    let bench = with_fault("head-order@encoder");
    let line = "[findings]\nencoder.embed_tokens unexplained faint=0\n";
    bench.edit(SNAPSHOT, "[findings]\n", line);
    bench.run("snapshot", 0);
    bench.edit(SNAPSHOT, "faint=0", "ranks=0");
    mentions(&bench.run("snapshot", 1), &["encoder.embed_tokens"]);
}

#[test]
fn changed_settings_fail() {
    for (from, to, words) in [
        ("5,6,7", "5,6,8", "prompts' tokens"),
        ("tokens: 3", "tokens: 2", "had 3 tokens"),
        ("tokens: 3", "tokens: 3\ntp: 3", "now bf16 on 3 ranks"),
        ("blocks=1", "blocks=2", "lacks"),
    ] {
        let bench = with_case(HEALTHY);
        bench.edit("cases/a.yaml", from, to);
        mentions(&bench.run("snapshot", 1), &[words]);
    }
}

#[test]
fn a_case_of_some_blocks_fails_when_it_judges_others() {
    let case = HEALTHY.replace("blocks=1", "blocks=2");
    let bench = with_case(&format!("{case}layers: 1\n"));
    bench.run("snapshot", 0);
    bench.edit("cases/a.yaml", "layers: 1", "layers: 0");
    mentions(&bench.run("snapshot", 1), &["is newly recorded"]);
}

#[test]
fn update_never_accepts_another_verdict() {
    let bench = with_case(HEALTHY);
    let before = bench.read(SNAPSHOT);
    bench.write("cases/a.yaml", format!("{HEALTHY}inject: head-order"));
    bench.write("cases/b.yaml", format!("{HEALTHY}expect: diverged"));
    let text = bench.run("snapshot --update", 1);
    mentions(&text, &["expects consistent", "head-order at", "2 failed"]);
    assert_eq!(contents(&bench), [before.into_bytes()]);
}

#[test]
fn a_recorded_trace_fails_when_it_loses_a_checkpoint() {
    let bench = Bench::new();
    bench.write("run.yaml", HEALTHY);
    bench.run("layer-by-layer run.yaml --save-trace trace", 0);
    bench.write("cases/a.yaml", "trace: ../trace");
    bench.run("snapshot --update --device cpu", 0);
    bench.rewrite("trace", |name, _| !name.ends_with("SelfAttention.v"));
    let lost = "encoder.block.0.layer.0.SelfAttention.v is no longer recorded";
    mentions(&bench.run("snapshot", 1), &[lost]);
}

#[test]
fn a_recorded_trace_fails_when_it_loses_its_tokens_a_rank_or_its_engine() {
    let bench = Bench::new();
    bench.write("run.yaml", HEALTHY);
    let record = || {
        let _ = fs::remove_dir_all(bench.path("trace"));
        bench.run("layer-by-layer run.yaml --save-trace trace", 0);
        bench.write("cases/a.yaml", "trace: ../trace");
    };
    record();
    bench.run("snapshot --update", 0);

    bench.write("cases/a.yaml", HEALTHY);
    mentions(
        &bench.run("snapshot", 1),
        &["The engine was external, and is now built-in"],
    );

    record();
    bench.rewrite("trace", |name, _| name != "output_ids");
    mentions(
        &bench.run("snapshot", 1),
        &["was greedy, and is now not recorded"],
    );

    record();
    for path in [bench.files("trace/rank0"), bench.files("trace/rank1")].concat() {
        let mut bytes = fs::read(&path).unwrap();
        let at = bytes.windows(8).position(|key| key == b"decoding").unwrap();
        bytes[at] = b'_';
        fs::write(path, bytes).unwrap();
    }
    mentions(
        &bench.run("snapshot", 1),
        &["was greedy, and is now forced"],
    );

    record();
    fs::remove_dir_all(bench.path("trace/rank1")).unwrap();
    bench.write("trace/trace.json", r#"{"recorded_ranks": [0]}"#);
    mentions(
        &bench.run("snapshot", 1),
        &["was ranks 0-1, and is now rank 0"],
    );
}

#[test]
fn missing_and_orphaned_snapshots_fail() {
    let bench = with_case(HEALTHY);
    bench.write("golden/notes.txt", "mine");
    fs::rename(bench.path("cases/a.yaml"), bench.path("cases/b.yml")).unwrap();
    let text = bench.run("snapshot", 1);
    mentions(
        &text,
        &["no golden/b.snapshot", "golden/a.snapshot has no case"],
    );

    // Named cases say nothing about the others.
    bench.run("snapshot b --update", 0);
    bench.run("snapshot cases/b.yml", 0);
    bench.run("snapshot", 1);
    bench.run("snapshot --update", 0);
    let left = ["golden/b.snapshot", "golden/notes.txt"].map(|name| bench.path(name));
    assert_eq!(bench.files("golden"), left);
}

#[test]
fn other_suites_and_results_stay_out_of_golden() {
    let bench = with_case(HEALTHY);
    let before = contents(&bench);
    bench.write("more/b.yaml", HEALTHY);
    bench.refuses("snapshot more --update", &["--golden"]);
    bench.run("snapshot more --golden more-golden --update", 0);
    bench.refuses(
        "snapshot --junit golden/results.xml",
        &["among the snapshots"],
    );
    bench.refuses("snapshot --report golden", &["among the snapshots"]);
    bench.refuses("snapshot --junit cases/a.yaml", &["no JUnit file"]);
    for _ in 0..2 {
        bench.run("snapshot --junit results.xml", 0);
    }
    assert_eq!(contents(&bench), before);
}

#[test]
fn no_case_is_an_error_and_removes_nothing() {
    let bench = with_case(HEALTHY);
    bench.refuses("snapshot nothing", &["nothing"]);
    fs::remove_file(bench.path("cases/a.yaml")).unwrap();
    bench.refuses("snapshot --update", &["holds no case"]);
    assert!(bench.path(SNAPSHOT).exists());
    Bench::new().refuses("snapshot", &["no folder", "cases"]);
}

#[test]
fn a_bad_case_does_not_stop_the_others() {
    let bench = with_case(HEALTHY);
    bench.write("cases/<\u{1b}.yaml", "tp: none");
    let (text, error) = finish(&mut bench.command("snapshot --junit junit.xml"), 2);
    mentions(&text, &["1 matched, 1 could not be checked"]);
    mentions(&error, &["line 1", "tp"]);
    let xml = bench.read("junit.xml");
    mentions(&xml, &["tests=\"2\"", "errors=\"1\"", "&lt;"]);
    assert!(![text, error, xml].concat().contains('\u{1b}'));
}

#[test]
fn odd_snapshots_are_read_or_refused_and_never_lost() {
    let bench = with_case(HEALTHY);
    let good = bench.read(SNAPSHOT);
    bench.write(SNAPSHOT, format!("\u{feff}{}", good.replace('\n', "\r\n")));
    bench.run("snapshot", 0);

    bench.write(SNAPSHOT, good.replace("[tokens]", "<<<<<<< HEAD\n[tokens]"));
    bench.refuses("snapshot", &[SNAPSHOT, "line 10", "--update"]);
    bench.run("snapshot --update", 0);
    assert_eq!(bench.read(SNAPSHOT), good);

    let newer = good.replace("snapshot 2", "snapshot 3");
    for (text, words) in [(&*newer, "version 3"), ("mine", "did not write")] {
        bench.write(SNAPSHOT, text);
        bench.refuses("snapshot --update", &[SNAPSHOT, words]);
        assert_eq!(bench.read(SNAPSHOT), text);
    }
}

/// Never write this fixture anew: every release must read it as it is.
#[test]
fn a_snapshot_of_format_1_still_matches() {
    let bench = Bench::new();
    bench.copy("tests/format-1/snapshot", "old");
    mentions(&bench.run("snapshot old --golden old", 0), &["1 matched"]);
}

#[test]
fn a_skipped_case_runs_only_when_it_is_named() {
    let bench = with_case(HEALTHY);
    bench.write("cases/b.yaml", format!("{HEALTHY}skip: too large"));
    let (printed, _) = finish(&mut bench.command("snapshot"), 0);
    assert!(printed.contains("too large") && printed.contains("1 matched, 1 skipped"));
    // It runs, and has no snapshot yet.
    bench.run("snapshot b", 1);
    bench.edit("cases/a.yaml", "model:", "skip: later\nmodel:");
    finish(&mut bench.command("snapshot"), 2);
}
