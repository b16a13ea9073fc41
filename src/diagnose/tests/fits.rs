//! Causes with free parts, and when and on which inputs they show.

use super::*;
use crate::case::Prompts;
use crate::outcome::{Finding, Verdict};

fn llama(model: &str, tp: usize, fault: &str) -> Case {
    Case {
        max_new_tokens: Some(7),
        ..case(&format!("tiny-llama{model}"), tp, &[fault])
    }
}

fn first(case: &Case) -> Finding {
    let mut findings = run(case).unwrap().findings.into_iter();
    (findings.next()).unwrap_or_else(|| panic!("{:?} passed", case.inject))
}

fn mistake(finding: &Finding) -> &str {
    (finding.explanation.as_ref()).map_or("", |explanation| &explanation.mistake)
}

/// The model's overrides, the ranks, the fault, and words of its mistake.
#[rustfmt::skip]
const FITTED: &[(&str, usize, &str, &str)] = &[
    (",d_kv=16", 2, "attention-scale:factor=4,rank=1", "Rank 1 scales its scores by 1.0; the model's factor is 0.25."),
    ("", 1, "attention-mask:variant=window,size=5", "a window of 5 keys"),
    ("", 1, "attention-mask:variant=top-left", "top left"),
    ("", 2, "attention-mask:variant=acausal", "no causal mask"),
    ("", 1, "attention-mask:variant=missing,start=3,count=4", "positions 3-6"),
    ("", 2, "kv-cache:variant=zeros,start=7,count=3", "zeros from its cache in place of the keys and values at positions 7-9"),
    ("", 1, "kv-cache:variant=row,start=8,count=3", "another request"),
    (",rope_theta=10000", 1, "rope-frequencies:variant=theta,theta=500", "rope_theta of 500; the model's is 10000"),
    ("", 1, "qk-permutation", "its rotation does not match"),
    (",bias=true", 2, "missing-bias:weight=v_proj", "does not add model.layers.0.self_attn.v_proj.bias"),
    ("", 1, "norm-epsilon:value=2", "an epsilon of 2;"),
    ("", 1, "norm-offset", "too large by 1"),
    ("", 3, "partial-norm:variant=shards", "each of 3 shards"),
    ("", 1, "wrong-weight:weight=up_proj,from=1@model.layers.0", "model.layers.1.mlp.up_proj.weight"),
    ("", 2, "unloaded-weights:weight=up_proj,axis=rows,start=5,count=9", "rows 5-13"),
    ("", 2, "stale-buffer:variant=term,rank=1@model.layers.1.mlp", "rank 1's earlier term"),
    ("", 1, "head-order:variant=swapped,first=0,second=4,steps=cached", "head 4 in place of 0"),
    ("", 2, "mask-ignored:rank=1", "only on rank 1"),
    ("", 3, "averaged-all-reduce:steps=cached", "only in cached steps"),
    ("", 3, "missing-all-reduce:rank=1,steps=cached", "Rank 1 keeps its own partial sum"),
    ("", 2, "vocab-mask:rank=0", "Rank 0"),
];

#[test]
fn free_parts_are_fitted_from_a_complete_trace_and_named_from_block_outputs() {
    let mut failures = Vec::new();
    for &(model, tp, fault, words) in FITTED {
        let (cause, dump) = (
            super::llama::cause(fault),
            Dump::of(llama(model, tp, fault)),
        );
        let complete = dump.first_finding();
        if complete.cause != cause || !mistake(&complete).contains(words) {
            failures.push(format!(
                "{fault}: {}: {}",
                complete.cause,
                mistake(&complete)
            ));
        }
        let sparse = dump.keep(|name, _| is_block(name)).first_finding();
        if sparse.cause != cause {
            failures.push(format!("{fault}, from blocks: {}", brief(&sparse)));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn a_slight_error_is_fitted_only_near_its_site() {
    let dump = Dump::of(llama("", 1, "norm-epsilon:value=0.5"));
    assert!(mistake(&dump.first_finding()).contains("an epsilon of 0.5;"));
    let far = dump.keep(|name, _| is_block(name)).first_finding();
    assert_eq!(far.cause, "unexplained");
    let evidence = Vec::from_iter(far.evidence.iter().map(ToString::to_string));
    assert!(
        matches!(&evidence[..], [only] if only.contains("too slight")),
        "{evidence:?}"
    );
}

#[test]
fn a_finding_says_when_it_goes_wrong() {
    for (fault, when) in [
        (
            "dropped-rank:steps=cached",
            "The prompt is right and every cached step is wrong.",
        ),
        (
            "dropped-rank:steps=prefill",
            "The prompt is wrong from the start. Every cached step is right.",
        ),
        (
            "attention-mask:variant=window,size=12",
            "Only the second request is wrong.",
        ),
    ] {
        let said = first(&llama("", 2, fault)).when.unwrap();
        assert!(said.starts_with(when), "{fault}: {said}");
    }
}

#[test]
fn the_keys_that_a_query_weighed_are_told_and_pictured() {
    let report = run(&llama("", 1, "attention-mask:variant=window,size=3")).unwrap();
    let evidence = report.findings[0].evidence[0].to_string();
    assert!(evidence.contains("0% in place of"), "{evidence}");
    let keys = report.closeup.unwrap().keys.unwrap();
    let (last, used) = (keys.queries.last().unwrap(), keys.used.last().unwrap());
    let (before, window) = used.split_at(last - 2);
    assert!(before.iter().all(|&weight| weight == 0.0), "{used:?}");
    approx::assert_abs_diff_eq!(window[..3].iter().sum::<f32>(), 1.0, epsilon = 1e-4);
    assert!(keys.right.last().unwrap()[..last - 2].iter().sum::<f32>() > 0.0);
}

#[test]
fn a_nan_in_the_cache_is_told_from_an_overflow() {
    let finding = first(&llama("", 1, "kv-cache:variant=nan,start=9,count=1"));
    assert_eq!(finding.cause, "kv-cache");
}

#[test]
fn a_fitted_cause_is_found_again_from_the_reproducer() {
    for fault in [
        "attention-scale:factor=3",
        "stale-buffer@model.layers.1.mlp",
    ] {
        let dump = Dump::of(llama("", 2, fault));
        assert_eq!(mistake(&dump.reproduced()), mistake(&dump.first_finding()));
        assert_eq!(dump.reproduced().cause, super::llama::cause(fault));
    }
}

#[test]
fn a_slight_factor_on_the_scores_is_found_within_attentions_noise() {
    // Softmax ignores a large common bias, but an engine that rounds its scores would not.
    let model = fixtures::seeded("tiny");
    let (mut files, mut tensors) = (fixtures::files(&model), fixtures::tensors(&model));
    let table = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight";
    tensors.get_mut(table).unwrap().1.fill(32.0);
    let weights = fixtures::archive(&tensors, safetensors::Dtype::F32);
    files.insert("model.safetensors".into(), weights);
    let folder = fixtures::save(&files);
    let finding = first(&Case {
        model: Some(folder.path().display().to_string()),
        ..case("tiny", 1, &["attention-scale:factor=1.1@encoder.block.0"])
    });
    assert_eq!(finding.cause, "attention-scale", "{finding:?}");
    assert!(finding.symptom.contains("another factor"), "{finding:?}");
}

/// 400 tokens: enough for noise and hypotheses to be taken on a sample.
fn long(faults: &[&str]) -> Case {
    Case {
        prompts: Some(Prompts::Tokens(vec![
            (0..400).map(|i| 3 + i * i % 251).collect(),
        ])),
        max_new_tokens: Some(4),
        ..case("tiny-llama", 2, faults)
    }
}

#[test]
fn a_long_run_is_judged_and_diagnosed_on_a_sample() {
    let sparse =
        |faults| Dump::of(long(faults)).keep(|name, _| is_block(name) || name == "lm_head");
    assert_eq!(run(&long(&[])).unwrap().verdict, Verdict::Consistent);
    assert_eq!(sparse(&[]).judge().verdict, Verdict::Consistent);
    let found = sparse(&["gate-up-swapped@model.layers.1"]).first_finding();
    assert_eq!(brief(&found), "model.layers.1 [0, 1] gate-up-swapped");
    let late = sparse(&["missing-all-reduce:steps=cached"]).first_finding();
    assert_eq!(late.cause, "missing-all-reduce");
    assert_eq!(late.extent.positions, [[400, 402]]);
}

#[test]
fn one_wrong_element_is_found_outside_the_sample() {
    let healthy = Dump::of(long(&[]));
    for name in [
        "model.layers.1.mlp.up_proj",
        "model.layers.1.input_layernorm",
    ] {
        let dump = healthy.clone().until(name).edit(name, &[1], |x| {
            let rms = x.slice(s![0, 123, ..]).pow2().mean().unwrap().sqrt();
            x[[0, 123, 5]] += 0.2 * rms;
        });
        let finding = dump.first_finding();
        assert_eq!(brief(&finding), format!("{name} [1] unexplained"));
        assert_eq!(finding.extent.positions, [[123, 123]]);
    }
}

#[test]
fn a_pass_says_which_bugs_its_inputs_could_not_show() {
    let unseen = |length: u32| {
        let case = Case {
            prompts: Some(Prompts::Tokens(vec![
                (0..length).map(|i| 3 + i % 200).collect(),
            ])),
            max_new_tokens: Some(1),
            ..case("tiny-llama,d_kv=4,rope_theta=1000000", 1, &[])
        };
        run(&case).unwrap().coverage.unseen.join("; ")
    };
    let short = unseen(3);
    let (_, after) = short
        .split_once("a rope_theta twice too large, which would show in a prompt of about ")
        .expect(&short);
    let length = after.split(' ').next().unwrap().parse().unwrap();
    assert!(!unseen(length).contains("rope_theta"), "{short}");
    assert!(short.contains("epsilon"), "{short}");
}
