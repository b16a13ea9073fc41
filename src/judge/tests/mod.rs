mod account;
mod doubts;
mod engines;
mod layers;
mod layouts;
mod llama;
mod readings;
mod spoiled;
mod values;

use ndarray::{Array3, Axis, concatenate, s};

use crate::case::{Case, Prompts};
use crate::outcome::{Report, Status, Verdict};
use crate::run::fixtures::{Dump, brief, case, is_block, run};
use crate::support::dtype::{Dtype, Precision};
use crate::trace::Decoding;

const LAYER: &str = "encoder.block.1.layer.0";
const Q: &str = "encoder.block.1.layer.0.SelfAttention.q";
const O: &str = "encoder.block.1.layer.0.SelfAttention.o";
const PARTIAL: &str = "encoder.block.1.layer.0.SelfAttention.o.partial";

#[track_caller]
fn assert_consistent(report: &Report) {
    let findings: Vec<_> = report
        .findings
        .iter()
        .map(|finding| (brief(finding), &finding.symptom))
        .collect();
    assert_eq!(
        report.verdict,
        Verdict::Consistent,
        "{findings:?} {:?}",
        report.doubts
    );
}

#[track_caller]
fn assert_inconclusive(dump: &Dump, reason: &str) {
    let report = dump.judge();
    assert_eq!(
        report.verdict,
        Verdict::Inconclusive,
        "{:?}",
        report.findings.first()
    );
    assert!(
        report.doubts.concat().contains(reason),
        "{:?}",
        report.doubts
    );
}

#[track_caller]
fn assert_refused(dump: &Dump, reason: &str) {
    let error = format!("{:#}", dump.try_judge().unwrap_err());
    assert!(error.contains(reason), "{error}");
}

/// A run of a Llama of two blocks: 11 positions of prompt, and three cached steps.
fn llama(overrides: &str, tp: usize, faults: &[&str]) -> Dump {
    Dump::of(Case {
        max_new_tokens: Some(4),
        ..case(&format!("tiny-llama{overrides}"), tp, faults)
    })
}

/// A healthy T5 on one rank, with the log-probability of each token in place of all checkpoints.
fn only_log_probabilities() -> Dump {
    let mut dump = Dump::healthy(1);
    let (logits, chosen) = (
        dump.get("lm_head", 0).clone(),
        dump.inputs.output_ids.clone().unwrap(),
    );
    let logprobs = Array3::from_shape_fn((2, 11, 1), |(b, t, _)| {
        logits[[b, t, chosen[[b, t]] as usize]] - logits.slice(s![b, t, ..]).exp().sum().ln()
    });
    dump.tensors = [(("token_logprobs".to_owned(), 0), logprobs)].into();
    dump
}
