//! Runs of transformers in bf16, recorded by plain forward hooks, and judged without Python.

use std::path::{Path, PathBuf};

use difftest::{Case, Report, Verdict};

fn golden() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("golden/transformers")
}

fn judge(model: &Path, trace: &str) -> Report {
    let case = Case::new().model(model.to_str().unwrap());
    case.trace(model.join("traces").join(trace)).run().unwrap()
}

#[test]
fn every_family_is_consistent() {
    let models = golden()
        .read_dir()
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let models = Vec::from_iter(models.filter(|model| model.join("traces").exists()));
    assert_eq!(models.len(), 14);
    for model in models {
        let report = judge(&model, "healthy");
        assert_eq!(report.verdict(), Verdict::Consistent, "{report}");
        assert!(!report.limits().concat().contains("only part"), "{report}");
    }
}

#[test]
fn a_window_off_by_one_and_a_missing_soft_cap_are_located() {
    const WINDOW: &str = "window-off-by-one";
    for (model, trace, checkpoint) in [
        ("mistral", WINDOW, "model.layers.0.self_attn.o_proj"),
        ("phi3", WINDOW, "model.layers.0.self_attn.o_proj"),
        ("gemma2", WINDOW, "model.layers.0.self_attn.o_proj"),
        ("gemma3", WINDOW, "model.layers.0.self_attn.o_proj"),
        (
            "qwen3-yarn-window",
            WINDOW,
            "model.layers.1.self_attn.o_proj",
        ),
        ("gemma2", "no-score-cap", "model.layers.0.self_attn.o_proj"),
        ("gemma2", "no-logit-cap", "logits"),
    ] {
        let report = judge(&golden().join(model), trace);
        assert_eq!(report.verdict(), Verdict::Diverged, "{report}");
        let found = Vec::from_iter(
            report
                .findings()
                .map(|finding| (finding.checkpoint(), finding.cause())),
        );
        // A cap on the logits is an operation of its own, which no setting is tried for.
        let cause = if checkpoint == "logits" {
            "unexplained"
        } else {
            "config-setting"
        };
        assert_eq!(found, [(Some(checkpoint), cause)], "{report}");
    }
}
