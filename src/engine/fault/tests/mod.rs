mod attention;
mod formulas;
mod refusals;

use std::collections::HashSet;

use ndarray::{Axis, s};

use super::Fault;
use super::bug::HeadOrder;
use super::parse::CAUSES;
use crate::engine::tests::{Recorded, assert_close, prompts, settings, tiny};
use crate::model::Config;

const ATTENTION: &str = "encoder.block.0.layer.0.SelfAttention";
const CACHED: &str = "decoder.block.0.layer.0.SelfAttention";
const FEED_FORWARD: &str = "encoder.block.0.layer.1.DenseReluDense";

/// The columns of each line of a table.
fn rows<const N: usize>(table: &str) -> impl Iterator<Item = [&str; N]> {
    let lines = table.trim().lines();
    lines.map(|line| {
        Vec::from_iter(line.split('|').map(str::trim))
            .try_into()
            .unwrap()
    })
}

fn record(tp: usize, faults: &[&str]) -> Recorded {
    Recorded::new(&tiny(""), &settings(tp, faults), &prompts()).unwrap()
}

/// The checkpoints in the order that they are computed.
fn checkpoints(config: &Config) -> Vec<String> {
    let mut names = Vec::new();
    for stack in &config.stacks {
        names.push(stack.embedding());
        for sublayer in &stack.sublayers {
            names.push(sublayer.norm.name.clone());
            names.extend(sublayer.inputs.iter().map(|input| input.name.clone()));
            let output = &sublayer.output.name;
            names.extend([".input", ".partial", ""].map(|end| format!("{output}{end}")));
            names.extend(sublayer.post_norm.iter().map(|norm| norm.name.clone()));
            names.push(sublayer.results[0].clone());
        }
        names.push(stack.final_norm.name.clone());
    }
    names.push("lm_head".into());
    names
}

#[test]
fn each_fault_first_shows_at_its_checkpoint_and_ranks() {
    // The fault, the model, the number of ranks, the checkpoint, and the ranks that differ there.
    let table = "
        position-bias-offset | | 3 | A.o.input | 12
        position-bias-offset:variant=batch | | 2 | A.o.input | 01
        position-bias-offset:variant=batch-rank0 | | 2 | A.o.input | 0
        wrong-split-axis | | 2 | A.q | 01
        wrong-split-axis:weight=wo | | 2 | F.wo.partial | 01
        wrong-split-axis:variant=round-robin,weight=o | | 3 | A.o.partial | 012
        wrong-split-axis:variant=head-dim,weight=v | | 2 | A.v | 01
        wrong-shard | | 4 | A.q | 3
        wrong-shard:rank=0,weight=wi | ,ff=relu | 2 | F.wi | 0
        fused-split | | 4 | A.q | 123
        fused-split@encoder.block.0.layer.1 | | 2 | F.wi_0 | 1
        uneven-split | | 4 | A.q | 0123
        uneven-split | ,d_ff=37 | 2 | F.wi_0 | 01
        head-order | | 4 | A.o.input | 01
        head-order:variant=interleaved,rank=1 | | 2 | A.o.input | 1
        gate-up-swapped:rank=0 | | 2 | F.wo.input | 0
        missing-all-reduce@encoder.block.1.layer.0 | | 2 | encoder.block.1.layer.0.SelfAttention.o | 01
        missing-all-reduce:rank=1 | | 3 | A.o | 1
        double-all-reduce@encoder.block.0.layer.1.DenseReluDense.wo | | 2 | F.wo | 01
        averaged-all-reduce | | 2 | A.o | 01
        dropped-rank | | 2 | A.o | 01
        incomplete-all-reduce:above=100 | | 2 | A.o | 01
        residual-before-reduce | | 2 | A.o | 01
        vocab-mask | | 2 | encoder.embed_tokens | 01
        vocab-mask:variant=clamp@decoder | | 2 | decoder.embed_tokens | 01
        cache-position | | 1 | decoder.block.0.layer.0.SelfAttention.o.input | 0
        bucket-direction | | 1 | decoder.block.0.layer.0.SelfAttention.o.input | 0
        mask-ignored | | 1 | A.o.input | 0
        mask-ignored@decoder.block.0 | | 1 | decoder.block.0.layer.1.EncDecAttention.o.input | 0
        output-scale | | 2 | lm_head | 01
        output-scale:variant=inverted | ,tied=true | 1 | lm_head | 0
        partial-norm:over=part | | 2 | encoder.block.0.layer.0.layer_norm | 01
        partial-norm:variant=last,size=9@encoder.final_layer_norm | | 1 | encoder.final_layer_norm | 0
        kv-head-mapping | -llama | 1 | L.self_attn.o_proj.input | 0
        kv-head-mapping | -llama,kv_heads=3 | 2 | L.self_attn.o_proj.input | 01
        kv-head-mapping:variant=shard | -llama | 6 | L.self_attn.k_proj | 14
        rope-position:by=-1 | -llama | 2 | L.self_attn.o_proj.input | 01
        rope-position:variant=interleaved@model.layers.1.self_attn | -llama | 1 | model.layers.1.self_attn.o_proj.input | 0
        cache-position | -llama | 1 | L.self_attn.o_proj.input | 0
        row-bias-repeated | -llama,bias=true | 2 | L.self_attn.o_proj | 01
        row-bias-repeated:variant=n-1 | -llama,bias=mlp | 3 | L.mlp.down_proj | 012
        partial-norm@model.layers.0.mlp | -llama | 2 | L.post_attention_layernorm | 01
        wrong-shard:weight=k_proj | -qwen2 | 2 | L.self_attn.k_proj | 1
        output-scale | -qwen2 | 1 | lm_head | 0
        qk-permutation | -llama | 2 | L.self_attn.q_proj | 01
        qk-permutation:weight=k,rank=1 | -qwen2 | 2 | L.self_attn.k_proj | 1
        missing-bias:rank=0 | -qwen2 | 2 | L.self_attn.q_proj | 0
        missing-bias:weight=wo | -llama,bias=true | 2 | L.mlp.down_proj | 01
        wrong-weight | | 1 | A.q | 0
        wrong-weight:weight=wo,from=0,rank=1 | | 2 | encoder.block.1.layer.1.DenseReluDense.wo.partial | 1
        unloaded-weights | | 2 | A.q | 1
        unloaded-weights:weight=v,axis=columns | | 2 | A.v | 01
        unloaded-weights:weight=o,axis=columns,start=14,count=4 | | 3 | A.o.partial | 01
        attention-scale | | 2 | A.o.input | 01
        attention-scale:factor=0.5,rank=1,steps=cached | | 2 | D.o.input | 1
        attention-mask | | 2 | D.o.input | 01
        attention-mask:size=8,rank=0 | -mistral | 2 | L.self_attn.o_proj.input | 0
        attention-mask:variant=top-left | | 1 | D.o.input | 0
        attention-mask:variant=acausal | -llama | 1 | L.self_attn.o_proj.input | 0
        attention-mask:variant=missing,start=0,count=18446744073709551615 | | 1 | D.o.input | 0
        kv-cache | | 2 | D.o.input | 01
        kv-cache:variant=nan,rank=1 | | 2 | D.o.input | 1
        kv-cache:variant=row | -mistral | 2 | L.self_attn.o_proj.input | 01
        kv-cache:variant=shifted | | 1 | D.o.input | 0
        rope-frequencies | -llama | 2 | L.self_attn.o_proj.input | 01
        rope-frequencies:variant=linear,rank=1 | -llama | 2 | L.self_attn.o_proj.input | 1
        rope-frequencies:variant=share | -phi3,rope_scaling=longrope | 1 | L.self_attn.o_proj.input | 0
        norm-epsilon:rank=1 | | 2 | encoder.block.0.layer.0.layer_norm | 1
        norm-offset:rank=1 | | 2 | encoder.block.0.layer.0.layer_norm | 1
        partial-norm:variant=shards | | 5 | encoder.block.0.layer.0.layer_norm | 01234
        stale-buffer | | 2 | F.wo | 01
        stale-buffer:variant=term,rank=0 | -llama | 3 | L.mlp.down_proj | 012
        head-order:variant=swapped | | 4 | A.o.input | 01
        head-order:variant=shuffled,seed=7,rank=2 | | 3 | A.o.input | 2
        mask-ignored:rank=1 | | 2 | A.o.input | 1
        cache-position:rank=0 | | 2 | D.o.input | 0
        bucket-direction:rank=1 | | 2 | D.o.input | 1
        rope-position:rank=1 | -llama | 2 | L.self_attn.o_proj.input | 1
        kv-head-mapping:rank=1 | -llama,kv_heads=3 | 2 | L.self_attn.o_proj.input | 1
        partial-norm:variant=last,size=9,rank=0 | | 2 | encoder.block.0.layer.0.layer_norm | 0
        output-scale:rank=1 | | 2 | lm_head | 1";
    let mut untested: HashSet<_> = CAUSES.iter().map(|(cause, _)| *cause).collect();
    // These change no value, and are tested through the binary.
    untested.retain(|cause| !["crash", "hang", "abort-at-exit"].contains(cause));
    for [fault, overrides, tp, checkpoint, ranks] in rows(table) {
        let (model, tp) = (tiny(overrides), tp.parse().unwrap());
        let run = |faults| Recorded::new(&model, &settings(tp, faults), &prompts()).unwrap();
        let faults = [fault];
        let (healthy, faulty) = (run(&[]), run(&faults));
        // A fault in the decoder can change the tokens that later steps are fed.
        let fed = |run: &Recorded| {
            let inputs = run.trace.inputs.clone();
            inputs.decoder_input_ids.or(inputs.input_ids).unwrap()
        };
        let (a, b) = (fed(&healthy), fed(&faulty));
        let steps = a
            .columns()
            .into_iter()
            .zip(b.columns())
            .take_while(|(a, b)| a == b)
            .count();
        let first = checkpoints(&model.config).into_iter().find_map(|name| {
            let end = if name.starts_with("encoder") {
                usize::MAX
            } else {
                steps
            };
            let values = |run: &Recorded, rank| {
                Vec::from_iter(
                    run.on(rank, &name)
                        .axis_iter(Axis(1))
                        .take(end)
                        .map(|x| x.to_owned()),
                )
            };
            let wrong = (0..tp).filter(|&rank| values(&healthy, rank) != values(&faulty, rank));
            let wrong = String::from_iter(wrong.map(|rank| rank.to_string()));
            (!wrong.is_empty()).then_some((name, wrong))
        });
        let checkpoint = match checkpoint.split_once('.') {
            Some(("A", part)) => format!("{ATTENTION}.{part}"),
            Some(("F", part)) => format!("{FEED_FORWARD}.{part}"),
            Some(("D", part)) => format!("{CACHED}.{part}"),
            Some(("L", part)) => format!("model.layers.0.{part}"),
            _ => checkpoint.into(),
        };
        assert_eq!(first, Some((checkpoint, ranks.into())), "{fault}");
        untested.remove(fault.parse::<Fault>().unwrap().cause);
    }
    assert_eq!(
        untested,
        HashSet::from(["token-selection", "ranks-disagree"])
    );
}

#[test]
fn misloaded_rows_give_the_columns_of_their_formula() {
    let healthy = record(1, &[]);
    let stacked = ["q", "k", "v"].map(|name| healthy.on(0, &format!("{ATTENTION}.{name}")));
    let stacked = ndarray::concatenate(Axis(2), &stacked.each_ref().map(|x| x.view())).unwrap();
    let head_dim = (0..6).flat_map(|head| head * 8 + 4..head * 8 + 8);
    for (fault, tp, rank, name, columns) in [
        (
            "wrong-split-axis:variant=round-robin",
            3,
            1,
            "q",
            Vec::from_iter((1..48).step_by(3)),
        ),
        (
            "wrong-split-axis:variant=head-dim",
            2,
            1,
            "q",
            head_dim.collect(),
        ),
        ("wrong-shard:rank=1,from=2", 4, 1, "q", (32..48).collect()),
        ("fused-split", 4, 3, "k", (128..136).collect()),
        ("fused-split", 5, 1, "q", (48..56).collect()),
        ("uneven-split", 4, 2, "q", (16..24).collect()),
    ] {
        let actual = record(tp, &[fault]).on(rank, &format!("{ATTENTION}.{name}"));
        assert_close(
            actual.view(),
            stacked.select(Axis(2), &columns).view(),
            fault,
        );
    }
}

#[test]
fn misloaded_key_heads_take_their_biases_along() {
    let run = |tp, faults| Recorded::new(&tiny("-qwen2"), &settings(tp, faults), &prompts());
    let name = |name| format!("model.layers.0.self_attn.{name}_proj");
    let healthy = run(1, &[]).unwrap();
    let stacked = ["q", "k", "v"].map(|part| healthy.on(0, &name(part)));
    let stacked = ndarray::concatenate(Axis(2), &stacked.each_ref().map(|x| x.view())).unwrap();
    let faults = [["fused-split"], ["kv-head-mapping:variant=shard"]];
    for (fault, tp, rank, part, columns) in [
        (0, 2, 0, "v", 32..40),
        (0, 2, 1, "q", 40..64),
        (0, 3, 1, "v", 48..64),
        (1, 6, 4, "v", 64..72),
    ] {
        let actual = run(tp, &faults[fault]).unwrap().on(rank, &name(part));
        let expected = stacked.slice(s![.., ..7, columns]);
        assert_close(actual.slice(s![.., ..7, ..]), expected, faults[fault][0]);
    }
}

#[test]
fn a_repeated_bias_is_added_as_often_as_its_variant_says() {
    let (model, name) = (tiny("-llama,bias=true"), "model.layers.0.self_attn.o_proj");
    let bias = model.weights.read_all(&format!("{name}.bias")).unwrap();
    let prompt = |faults: &[&str]| {
        let run = Recorded::new(&model, &settings(4, faults), &prompts()).unwrap();
        run.on(0, name).slice_move(s![.., ..7, ..])
    };
    for (fault, extra) in [
        ("row-bias-repeated", 3.0),
        ("row-bias-repeated:variant=n-1", 2.0),
    ] {
        let expected = prompt(&[]) + &bias * extra;
        assert_close(prompt(&[fault]).view(), expected.view(), fault);
    }
}

#[test]
fn wrong_sums_follow_their_formula() {
    let healthy = record(2, &[]);
    let name = format!("{ATTENTION}.o");
    let (sum, own) = (
        healthy.on(0, &name),
        healthy.on(0, &format!("{name}.partial")),
    );
    let residual = healthy.on(0, "encoder.embed_tokens");
    let mut gapped = sum.clone();
    gapped
        .slice_mut(s![0, 1, 2..7])
        .assign(&own.slice(s![0, 1, 2..7]));
    for (fault, expected) in [
        ("missing-all-reduce", own.clone()),
        ("dropped-rank", own),
        ("double-all-reduce", &sum * 2.0),
        ("averaged-all-reduce", &sum / 2.0),
        ("incomplete-all-reduce:start=50,count=5", gapped),
        ("residual-before-reduce", &sum + &residual * 2.0),
    ] {
        let run = record(2, &[fault]);
        assert_close(run.on(0, &name).view(), expected.view(), fault);
        let layer = if fault.starts_with("residual") {
            expected
        } else {
            expected + &residual
        };
        assert_close(
            run.on(0, "encoder.block.0.layer.0").view(),
            layer.view(),
            fault,
        );
    }
}

#[test]
fn heads_land_where_their_order_says() {
    assert_eq!(HeadOrder::Reversed.sources(3, 2), [4, 5, 2, 3, 0, 1]);
    assert_eq!(HeadOrder::Rotated.sources(3, 2), [4, 5, 0, 1, 2, 3]);
    assert_eq!(HeadOrder::Interleaved.sources(3, 2), [0, 2, 4, 1, 3, 5]);
    assert_eq!(HeadOrder::Swapped(1, 2).sources(3, 2), [0, 1, 4, 5, 2, 3]);
    assert_eq!(HeadOrder::Swapped(1, 2).sources(2, 1), [0, 1]);
    let orders = (0..60).map(|seed| HeadOrder::Shuffled(seed).sources(3, 1));
    let orders: HashSet<_> = orders.collect();
    assert!(orders.len() == 5 && !orders.contains(&vec![0, 1, 2]));
}

#[test]
fn a_forgotten_offset_leaves_the_token_local() {
    let first = |faults| {
        record(6, faults)
            .trace
            .inputs
            .output_ids
            .unwrap()
            .column(0)
            .to_owned()
    };
    let right = first(&[]);
    assert!(right.iter().any(|&id| id >= 44));
    assert_eq!(first(&["token-selection"]), right % 44);
}

#[test]
fn padding_wins_over_negative_logits_and_ends_its_row() {
    // With so few tokens, some row's logits are all negative.
    let prompts = Vec::from_iter((1..30).map(|n| Vec::from_iter((0..n).map(|i| (n + i * i) % 4))));
    let settings = settings(2, &["token-selection:variant=padding"]);
    let run = (0..20).find_map(|seed| {
        Recorded::new(&tiny(&format!(",vocab=4,seed={seed}")), &settings, &prompts).ok()
    });
    let run = run.unwrap();
    let (logits, inputs) = (run.gathered("lm_head"), run.trace.inputs);
    let live = inputs.decoder_attention_mask.unwrap();
    for ((row, step), &id) in inputs.output_ids.unwrap().indexed_iter() {
        let negative = logits.slice(s![row, step, ..]).iter().all(|&x| x < 0.0);
        assert_eq!(id == 4, negative && live[[row, step]] == 1);
        assert!(id < 4 || live.get((row, step + 1)) != Some(&1));
    }
}

#[test]
fn a_fault_prints_as_it_was_given() {
    let text = "wrong-shard:rank=0,weight=wi_0@encoder.block.1";
    assert_eq!(text.parse::<Fault>().unwrap().to_string(), text);
    let spaced = " wrong-shard: rank = 0, weight=wi_0 @ encoder.block.1 ";
    assert_eq!(spaced.parse::<Fault>().unwrap().to_string(), text);
}

#[test]
fn a_prefix_matches_whole_segments() {
    let fault: Fault = "head-order@encoder.block.1".parse().unwrap();
    assert!(fault.selects("encoder.block.1.layer.0") && fault.selects("encoder.block.1"));
    assert!(!fault.selects("encoder.block.10.layer.0"));
}

#[test]
fn the_manual_has_every_cause() {
    let manual = include_str!("../../../../docs/faults.md");
    for (cause, _) in CAUSES {
        assert!(manual.contains(&format!("| `{cause}` |")), "{cause}");
    }
}
