//! The faults of a decoder-only model. It has 6 heads and 2 key/value heads, unless a row says so.

use super::*;
use crate::case::Prompts;

/// The model's overrides, the ranks, the fault, and where in the first block it first shows.
#[rustfmt::skip]
const CATALOGUE: &[(&str, usize, &str, &str, &[usize])] = &[
    ("", 1, "kv-head-mapping:variant=modulo", "self_attn.o_proj.input", &[0]),
    ("", 6, "kv-head-mapping:variant=shard", "self_attn.k_proj", &[1, 4]),
    ("", 2, "rope-position", "self_attn.o_proj.input", ALL),
    ("", 1, "rope-position:variant=offset,by=3", "self_attn.o_proj.input", &[0]),
    ("", 2, "rope-position:variant=restart", "self_attn.o_proj.input", ALL),
    ("", 2, "rope-position:variant=interleaved", "self_attn.o_proj.input", ALL),
    (",bias=true", 2, "row-bias-repeated", "self_attn.o_proj", ALL),
    (",bias=true", 3, "row-bias-repeated:variant=n-1", "self_attn.o_proj", &[0, 1, 2]),
    (",bias=true", 2, "wrong-shard", "self_attn.q_proj", &[1]),
    (",bias=true", 6, "wrong-shard:weight=k_proj", "self_attn.k_proj", &[5]),
    (",bias=true", 2, "wrong-split-axis", "self_attn.q_proj", ALL),
    (",bias=true", 2, "wrong-split-axis:variant=round-robin,weight=v_proj", "self_attn.v_proj", ALL),
    (",bias=true", 2, "wrong-split-axis:weight=down_proj", "mlp.down_proj.partial", ALL),
    (",bias=true", 2, "fused-split", "self_attn.q_proj", &[1]),
    ("", 3, "fused-split", "self_attn.q_proj", &[2]),
    ("", 4, "uneven-split", "self_attn.q_proj", &[0, 1, 2, 3]),
    ("", 3, "head-order", "self_attn.o_proj.input", &[0, 1, 2]),
    ("", 2, "mask-ignored", "self_attn.o_proj.input", ALL),
    ("", 2, "gate-up-swapped", "mlp.down_proj.input", ALL),
    (",bias=true", 3, "missing-all-reduce", "self_attn.o_proj", &[0, 1, 2]),
    (",bias=true", 2, "double-all-reduce", "self_attn.o_proj", ALL),
    (",bias=true", 2, "averaged-all-reduce", "self_attn.o_proj", ALL),
    (",bias=true", 2, "dropped-rank", "self_attn.o_proj", ALL),
    (",bias=true", 2, "incomplete-all-reduce", "self_attn.o_proj", ALL),
    (",bias=true", 2, "residual-before-reduce", "self_attn.o_proj", ALL),
    ("", 2, "partial-norm", "input_layernorm", ALL),
];

pub fn cause(fault: &str) -> &str {
    fault.split([':', '@']).next().unwrap()
}

fn short(model: &str, tp: usize, fault: &str) -> Case {
    Case {
        max_new_tokens: Some(4),
        ..case(&format!("tiny-llama{model}"), tp, &[fault])
    }
}

#[test]
fn every_fault_is_named_from_a_complete_trace_and_from_block_outputs() {
    let mut failures = Vec::new();
    for &(model, tp, fault, checkpoint, ranks) in CATALOGUE {
        let dump = Dump::of(short(model, tp, fault));
        let findings = dump.judge().findings;
        let expected = format!("model.layers.0.{checkpoint} {ranks:?} {}", cause(fault));
        let first = findings.first().map(brief);
        let from_blocks = dump.keep(|name, _| is_block(name)).first_finding();
        let mut all = findings.iter().chain([&from_blocks]);
        let other = all.find(|finding| finding.cause != cause(fault)).map(brief);
        if first != Some(expected) || other.is_some() {
            failures.push(format!("{fault} on {tp}: first {first:?}, then {other:?}"));
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[test]
fn faults_are_named_from_logits_alone() {
    for (model, tp, fault) in [
        ("", 1, "kv-head-mapping:variant=modulo"),
        ("", 2, "rope-position:variant=offset,by=2"),
        (",bias=true", 2, "row-bias-repeated"),
        ("", 2, "vocab-mask"),
        ("", 2, "incomplete-all-reduce"),
        ("", 2, "output-scale"),
        ("", 2, "token-selection"),
    ] {
        let dump = Dump::of(short(model, tp, fault));
        let finding = dump.keep(|name, _| name == "lm_head").first_finding();
        assert_eq!(finding.cause, cause(fault), "{finding:?}");
    }
}

#[test]
fn an_early_residual_is_named_where_the_trace_lacks_the_residual() {
    let dump = Dump::of(short("", 2, "residual-before-reduce"));
    let findings = dump
        .keep(|name, _| !name.ends_with("layernorm.input"))
        .judge()
        .findings;
    let causes: Vec<&str> = findings.iter().map(|finding| &*finding.cause).collect();
    assert_eq!(causes, ["residual-before-reduce"; 8]);
}

#[test]
fn a_wrong_partial_sum_is_named_though_it_holds_a_share_of_the_bias() {
    let findings = |fault: &str| {
        let dump = Dump::of(short(",bias=true", 2, fault)).with_early_biases(&[0.5, 0.5]);
        let dump = dump.keep(|name, _| !name.ends_with("o_proj"));
        Vec::from_iter(dump.judge().findings.iter().map(brief))
    };
    let in_both_blocks = |rest: &str| {
        [0, 1].map(|block| format!("model.layers.{block}.self_attn.o_proj.partial {rest}"))
    };
    assert_eq!(
        findings("wrong-shard:weight=o_proj"),
        in_both_blocks("[1] wrong-shard")
    );

    // With every rank wrong, nothing shows the bias before the first feed-forward layer.
    let mut named = findings("wrong-split-axis:weight=o_proj");
    named.retain(|finding| !finding.ends_with("unexplained"));
    assert_eq!(named, in_both_blocks("[0, 1] wrong-split-axis"));
}

#[test]
fn a_gated_product_out_of_range_is_overflow() {
    let layers = ["model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"];
    assert_eq!(
        first_in_f16("tiny-llama", &layers, 300.0),
        "model.layers.1.mlp.down_proj.input [0] overflow"
    );
}

#[test]
fn the_offset_of_cached_steps_is_fitted() {
    let findings = run(&short("", 1, "rope-position:variant=offset,by=5"))
        .unwrap()
        .findings;
    let mistake = &findings[0].explanation.as_ref().unwrap().mistake;
    assert!(
        mistake.contains("from position 11 on") && mistake.contains("5 positions later"),
        "{mistake}"
    );
}

#[test]
fn positions_in_bf16_are_named_past_256() {
    let case = Case {
        prompts: Some(Prompts::Tokens(vec![(3..263).collect()])),
        ..short(",blocks=1", 1, "rope-position:variant=bf16")
    };
    let finding = run(&case).unwrap().findings.remove(0);
    assert!(finding.explanation.unwrap().mistake.contains("bf16"));
    assert_eq!(finding.extent.positions[0][0], 257);
}

#[test]
fn another_rope_theta_is_named_with_both_values() {
    let mut dump = Dump::of(case("tiny-llama,rope_theta=10000", 2, &[]));
    dump.model = "seeded:tiny-llama,rope_theta=500000".to_owned();
    let finding = dump.first_finding();
    assert_eq!(finding.cause, "rope-frequencies");
    let mistake = finding.explanation.unwrap().mistake;
    assert!(
        mistake.contains("rope_theta of 10000; the model's is 500000"),
        "{mistake}"
    );
}

#[test]
fn a_lost_result_is_no_mean_over_many_ranks() {
    let (model, last) = (
        "tiny-llama,heads=8,kv_heads=8,d_kv=4,blocks=4",
        "model.layers.3",
    );
    let cause = |dump: Dump| dump.keep(|name, _| name == last).first_finding().cause;

    let mut healthy = Dump::of(case(model, 8, &[]));
    let update = healthy.get("model.layers.3.mlp.down_proj", 0).clone();
    let lost = healthy.edit(last, &Vec::from_iter(0..8), |x| *x -= &update);
    assert_eq!(cause(lost), "unexplained");

    let averaged = Dump::of(case(model, 8, &["averaged-all-reduce@model.layers.3.mlp"]));
    assert_eq!(cause(averaged), "averaged-all-reduce");
}
