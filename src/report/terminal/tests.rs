use unicode_width::UnicodeWidthStr;

use super::render;
use crate::outcome::*;
use crate::support::dtype::Precision;

const ATTENTION: &str = "layer.0.SelfAttention.o.input";
const REDUCE: &str = "layer.1.DenseReluDense.wo";

/// The text without colour, held to the width.
fn plain(report: &Report) -> String {
    let text = anstream::adapter::strip_str(&render(report)).to_string();
    for line in text.lines() {
        assert!(line.width() <= 100 && !line.ends_with(' '), "{line:?}");
    }
    text
}

fn checkpoints(blocks: usize, ranks: usize) -> Vec<Checkpoint> {
    let mut all = Vec::new();
    let mut add = |stack: &str, name: String, block, operation: &str| {
        let result = |rank| RankResult {
            rank,
            status: Status::Ok,
            error_over_noise: Some(0.3),
            error: Some(0.002),
            noise: Some(0.006),
        };
        all.push(Checkpoint {
            drift: Some(if name.contains("wo") { 0.046 } else { 0.012 }),
            name,
            stack: stack.into(),
            block,
            operation: operation.into(),
            stretch: 1,
            ranks: (0..ranks).map(result).collect(),
        });
    };
    for stack in ["encoder", "decoder"] {
        add(stack, format!("{stack}.embed_tokens"), None, "embedding");
        for block in 0..blocks {
            let name = |rest| format!("{stack}.block.{block}.{rest}");
            add(stack, name(ATTENTION), Some(block), "self-attention, heads");
            add(stack, name(REDUCE), Some(block), "feed-forward, all-reduce");
        }
        add(
            stack,
            format!("{stack}.final_layer_norm"),
            None,
            "final norm",
        );
    }
    add("decoder", "lm_head".into(), None, "logits");
    all
}

pub fn healthy(blocks: usize, ranks: usize) -> Report {
    let side = |tokens: &[u32], score| Continuation {
        tokens: tokens.into(),
        score: Some(score),
    };
    Report {
        version: VERSION,
        verdict: Verdict::Consistent,
        doubts: vec![],
        run: Run {
            reference: Default::default(),
            python: None,
            model: "google/flan-t5-small".into(),
            revision: Some("0123456789".repeat(4)),
            engine: Some("difftest (cpu, threads)".into()),
            dtype: Precision::Bf16,
            is_dtype_guessed: false,
            world_size: ranks,
        },
        outputs: Outputs {
            reference: vec!["john w. bush".into()],
            engine: vec!["john f kennedy".into()],
        },
        generations: vec![Generation {
            prompt: Some("Who is president of united states?".into()),
            prompt_tokens: vec![2645, 19, 1],
            reference: side(&[3, 27341, 210, 1], -7.214),
            engine: side(&[3, 27341, 89, 1], -6.9),
            fork: Some(Fork {
                position: 2,
                margin: 0.031,
                drift: Some(0.094),
            }),
        }],
        findings: vec![],
        checkpoints: checkpoints(blocks, ranks),
        coverage: Coverage {
            operations_judged: 380,
            operations: 380,
            typical_detectable_error: Some(0.0062),
            worst_detectable_error: Some(0.024),
            least_sensitive_checkpoint: Some(format!("encoder.block.1.{ATTENTION}")),
            untried: vec!["padding".into(), "a batch above one".into()],
            ..Coverage::default()
        },
        unknown_names: vec![],
        notes: vec![],
        quantisation: None,
        closeup: None,
    }
}

fn mark(report: &mut Report, name: &str, ranks: &[usize], status: Status) {
    let checkpoint = report.checkpoints.iter_mut().find(|c| c.name == name);
    let results = &mut checkpoint.unwrap().ranks;
    ranks.iter().for_each(|&rank| results[rank].status = status);
}

/// Adds an unexplained finding.
pub fn wrong<'a>(
    report: &'a mut Report,
    name: &str,
    ranks: &[usize],
    ratio: f64,
) -> &'a mut Finding {
    mark(report, name, ranks, Status::Wrong);
    report.verdict = Verdict::Diverged;
    report.findings.push(Finding {
        kind: FindingKind::Tensor,
        checkpoint: Some(name.into()),
        ranks: ranks.into(),
        error_over_noise: Some(ratio),
        cause: "unexplained".into(),
        candidates: vec![],
        blamed_ranks: vec![],
        symptom: "The values are 61% off, where rounding explains 0.34%.".into(),
        when: None,
        keys: None,
        replayed_from: vec![],
        extent: Extent {
            experts: Vec::new(),
            heads: vec![],
            columns: vec![[192, 383]],
            positions: vec![[0, 7]],
            batch_rows: vec![0],
        },
        explanation: None,
        evidence: vec![],
        process: None,
    });
    report.findings.last_mut().unwrap()
}

#[test]
fn consistent_with_other_words() {
    insta::assert_snapshot!(plain(&healthy(8, 2)));
}

#[test]
fn rounding_is_not_credited_with_words_that_it_does_not_explain() {
    for (verdict, drift) in [
        (Verdict::Consistent, Some(0.001)),
        (Verdict::Consistent, None),
        (Verdict::Inconclusive, Some(0.094)),
    ] {
        let mut report = Report {
            verdict,
            ..healthy(2, 2)
        };
        report.generations[0].fork.as_mut().unwrap().drift = drift;
        assert!(!plain(&report).contains("other words"));
    }
}

#[test]
fn a_named_fault_in_every_block() {
    let mut report = healthy(8, 2);
    for stack in ["encoder", "decoder"] {
        for block in 0..8 {
            let name = format!("{stack}.block.{block}.{ATTENTION}");
            let finding = wrong(&mut report, &name, &[1], 180.0 - f64::from(block));
            finding.cause = "position-bias-offset".into();
            finding.blamed_ranks = vec![1];
            finding.extent.heads = vec![3, 4, 5];
            finding.explanation = Some(Explanation {
                mistake: "Rank 1 uses position-bias heads 0-2 in place of 3-5.".into(),
                site: name,
                error_over_noise_after: Some(0.41),
                advice: "Slice the bias table by rank, as the heads are.".into(),
            });
        }
    }
    insta::assert_snapshot!(plain(&report));
}

#[test]
fn many_blocks_on_many_ranks() {
    let mut report = healthy(24, 64);
    for block in 3..15 {
        let name = format!("encoder.block.{block}.{REDUCE}");
        wrong(&mut report, &name, &[block * 4], 12.5);
    }
    let odd: Vec<usize> = (1..64).step_by(2).collect();
    let name = format!("decoder.block.23.{REDUCE}");
    mark(&mut report, &name, &odd, Status::Unjudged);
    mark(&mut report, "lm_head", &[12], Status::Inherited);
    report.findings[1].error_over_noise = None;
    report.findings[1].symptom = "17 values are NaN.".into();
    insta::assert_snapshot!(plain(&report));
}

#[test]
fn a_deep_model_wraps_its_map() {
    let text = plain(&healthy(80, 1024));
    let rows = text
        .lines()
        .filter(|line| line.starts_with("  ranks 0-1023"));
    let cells: usize = rows.map(|row| row.matches('.').count()).sum();
    assert_eq!(cells, 2 * (80 + 2) + 1);
}

#[test]
fn logits_alone_with_no_tokenizer() {
    let mut report = healthy(8, 2);
    report.checkpoints.retain(|c| c.name == "lm_head");
    report.checkpoints[0].ranks.truncate(1);
    report.checkpoints[0].stretch = 380;
    report.coverage.least_sensitive_checkpoint = Some("lm_head".into());
    report.outputs = Outputs::default();
    report.generations[0].prompt = None;
    report.generations = vec![report.generations[0].clone(); 2];
    let finding = wrong(&mut report, "lm_head", &[0], 50.0);
    finding.cause = "ambiguous".into();
    finding.candidates = vec!["dropped-rank".into(), "missing-all-reduce".into()];
    finding.evidence = vec!["Record rank 1 to tell them apart.".into()];
    insta::assert_snapshot!(plain(&report));
}

#[test]
fn nothing_to_judge() {
    let report = Report {
        verdict: Verdict::Inconclusive,
        doubts: vec!["Rank 1 left nothing: copy its files into the trace folder.".into()],
        checkpoints: vec![],
        generations: vec![],
        coverage: Coverage {
            operations: 380,
            ..Coverage::default()
        },
        unknown_names: (0..40).map(|n| format!("layers.{n}.out")).collect(),
        notes: vec!["Rank 0 stopped while writing 000007.safetensors.".into()],
        ..healthy(8, 2)
    };
    insta::assert_snapshot!(plain(&report));
}

#[test]
fn a_failed_process() {
    let mut report = healthy(2, 2);
    let finding = Finding {
        kind: FindingKind::Process,
        checkpoint: None,
        error_over_noise: None,
        cause: "abort-at-exit".into(),
        symptom: "Rank 1 got SIGABRT after it had finished its work.".into(),
        extent: Extent::default(),
        ..wrong(&mut report.clone(), "lm_head", &[1], 2.0).clone()
    };
    report.findings.push(finding);
    report.verdict = Verdict::Failed;
    insta::assert_snapshot!(plain(&report));
}

#[test]
fn a_wrong_token_shows_on_the_map() {
    let mut report = healthy(2, 1);
    let mut finding = wrong(&mut report.clone(), "lm_head", &[0], 2.0).clone();
    finding.checkpoint = Some("output_ids".into());
    report.findings.push(finding);
    assert!(
        plain(&report)
            .contains("head token\n  rank 0        .   . .  .       .   . .  .    .     X\n")
    );
}

#[test]
fn the_start_of_a_stretch_is_named_briefly() {
    let mut report = healthy(2, 1);
    report.checkpoints.last_mut().unwrap().stretch = 3;
    let names = ["a.b.q", "a.b.k", "a.c", "a.b.v"];
    wrong(&mut report, "lm_head", &[0], 2.0).replayed_from = names.map(String::from).into();
    assert!(plain(&report).contains("the 3 operations since a.b.q, .k, a.c, a.b.v\n"));
}

#[test]
fn users_text_stays_text() {
    let hostile = format!(
        "a\x1b[2J\r\n\u{202e}b{} {}",
        "語".repeat(300),
        "é ".repeat(300)
    );
    let mut report = healthy(2, 2);
    report.run.model = hostile.clone();
    report.run.revision = Some(hostile.clone());
    report.run.engine = Some(hostile.clone());
    report.generations[0].prompt = Some(hostile.clone());
    report.outputs.engine = vec![hostile.clone()];
    report.unknown_names = vec![hostile.clone()];
    report.notes = vec![hostile];
    let styled = render(&report);
    assert!(!styled.contains("\x1b[2J") && !styled.contains(['\r', '\u{202e}']));
    assert!(plain(&report).contains(r"a\u{1b}[2J\r\n\u{202e}b"));
}

#[test]
fn a_late_difference_in_a_long_text_is_shown() {
    let mut report = healthy(2, 2);
    let start = "word ".repeat(200);
    report.outputs.reference = vec![format!("{start}left")];
    report.outputs.engine = vec![format!("{start}right")];
    let text = plain(&report);
    assert!(text.contains("word left\"") && text.contains("word right\""));
}
