//! Faults of weights, settings, buffers and tokens, and the passes that a fault is confined to.

use ndarray::{Array3, Axis, s};

use super::{ATTENTION, FEED_FORWARD, record, rows};
use crate::engine::Settings;
use crate::engine::tests::{Recorded, assert_close, prompts, settings, tiny};
use crate::model::Model;
use crate::model::architecture::{Attention, Core};

fn run(model: &Model, tp: usize, faults: &[&str]) -> Recorded {
    Recorded::new(model, &settings(tp, faults), &prompts()).unwrap()
}

#[test]
fn misloaded_weights_give_the_projection_of_their_formula() {
    let model = tiny("-qwen2");
    let read = |block: usize, part: &str| {
        let name = format!("model.layers.{block}.self_attn.q_proj.{part}");
        model.weights.read_all(&name).unwrap()
    };
    let (weight, bias) = (read(0, "weight"), read(0, "bias"));
    let order =
        Vec::from_iter((0..6).flat_map(|head| [0, 4, 1, 5, 2, 6, 3, 7].map(|i| head * 8 + i)));
    let (mut no_rows, mut no_columns) = (weight.clone(), weight.clone());
    no_rows.slice_mut(s![20..30, ..]).fill(0.0);
    no_columns.slice_mut(s![.., 40..]).fill(0.0);
    for (fault, weight, bias) in [
        (
            "qk-permutation",
            weight.select(Axis(0), &order),
            bias.select(Axis(1), &order),
        ),
        ("missing-bias", weight.clone(), &bias * 0.0),
        ("wrong-weight", read(1, "weight"), bias.clone()),
        ("unloaded-weights:start=20,count=10", no_rows, bias.clone()),
        (
            "unloaded-weights:axis=columns,start=40",
            no_columns,
            bias.clone(),
        ),
    ] {
        let run = run(&model, 2, &[fault]);
        let x = run.on(0, "model.layers.0.input_layernorm");
        let expected = x.index_axis(Axis(0), 1).dot(&weight.t()) + bias;
        let actual = run.gathered("model.layers.0.self_attn.q_proj");
        assert_close(
            actual.slice(s![1.., .., ..]),
            expected.insert_axis(Axis(0)).view(),
            fault,
        );
    }
}

#[test]
fn a_wrong_setting_acts_as_a_model_that_has_it() {
    type Change = fn(&mut Attention);
    let cases: [(&str, &str, &str, Change); 5] = [
        ("attention-scale:factor=3", "-llama", "-llama", |own| {
            own.scale *= 3.0
        }),
        ("rope-frequencies:theta=77", "-llama", "-llama", |own| {
            own.rope.as_mut().unwrap().theta = 77.0
        }),
        (
            "rope-frequencies:variant=linear,factor=8",
            "-llama",
            "-llama,rope_scaling=linear",
            |_| {},
        ),
        (
            "rope-frequencies:variant=unscaled",
            "-llama,rope_scaling=yarn",
            "-llama",
            |_| {},
        ),
        (
            "rope-frequencies:variant=share",
            "-phi3",
            "-phi3,rotary_part=0.5",
            |_| {},
        ),
    ];
    for (fault, faulty, like, change) in cases {
        let mut like = tiny(like);
        for sublayer in &mut like.config.stacks[0].sublayers {
            if let Core::Attention(attention) = &mut sublayer.core {
                change(attention);
            }
        }
        let actual = run(&tiny(faulty), 2, &[fault]).gathered("lm_head");
        assert_close(
            actual.view(),
            run(&like, 2, &[]).gathered("lm_head").view(),
            fault,
        );
    }
}

#[test]
fn each_shard_is_normed_by_its_own_mean_square_and_the_wrong_epsilon() {
    let (model, name) = (tiny(""), "encoder.block.0.layer.0.layer_norm");
    let run = run(
        &model,
        3,
        &["partial-norm:variant=shards", "norm-epsilon:value=0.5"],
    );
    let mut expected = run.on(0, "encoder.embed_tokens");
    for mut shard in expected.exact_chunks_mut((1, 1, 16)) {
        let root = (shard.pow2().sum() / 16.0 + 0.5).sqrt();
        shard /= root;
    }
    expected *= &model.weights.read_all(&format!("{name}.weight")).unwrap();
    assert_close(run.on(2, name).view(), expected.view(), name);
}

#[test]
fn a_stale_buffer_holds_the_sublayer_before() {
    let healthy = record(2, &[]);
    let (before, name) = (format!("{ATTENTION}.o"), format!("{FEED_FORWARD}.wo"));
    let partial = |run: &Recorded, rank, name| run.on(rank, &format!("{name}.partial"));

    let (mut expected, stretch) = (healthy.on(0, &name), s![0, 1, 2..7]);
    (expected.slice_mut(stretch)).assign(&healthy.on(0, &before).slice(stretch));
    let held = record(2, &["stale-buffer:start=50,count=5"]);
    assert_close(held.on(1, &name).view(), expected.view(), "held");

    let expected = partial(&healthy, 0, &name) + partial(&healthy, 1, &before);
    let term = record(2, &["stale-buffer:variant=term"]);
    assert_close(term.on(0, &name).view(), expected.view(), "term");
    assert_eq!(partial(&term, 1, &name), partial(&healthy, 1, &name));
}

#[test]
fn steps_confine_a_fault_to_their_passes() {
    // The model, the all-reduce, and the positions of the prefill.
    let table = "
        -llama | model.layers.1.mlp.down_proj | 7
        ,blocks=1 | decoder.block.0.layer.1.EncDecAttention.o | 1";
    for [overrides, name, width] in rows(table) {
        let (model, width) = (tiny(overrides), width.parse().unwrap());
        for (faults, prefill, cached) in [
            (&["double-all-reduce:steps=prefill"][..], 2.0, 1.0),
            (&["double-all-reduce:steps=cached"], 1.0, 2.0),
            (
                &[
                    "double-all-reduce:steps=cached",
                    "averaged-all-reduce:steps=prefill",
                ],
                0.5,
                2.0,
            ),
        ] {
            let run = run(&model, 2, faults);
            let partial = |rank| run.on(rank, &format!("{name}.partial"));
            let sum = partial(0) + partial(1);
            let factor = |(_, at, _)| if at < width { prefill } else { cached };
            let expected = Array3::from_shape_fn(sum.dim(), factor) * sum;
            assert_close(run.on(0, name).view(), expected.view(), faults[0]);
        }
    }
}

#[test]
fn the_head_of_a_prompt_belongs_to_the_prefill() {
    let model = tiny("-llama");
    let logits = |faults| run(&model, 1, faults).on(0, "lm_head");
    let (healthy, faulty) = (logits(&[]), logits(&["output-scale:steps=cached"]));
    let (first, second) = (s![.., 0, ..], s![.., 1, ..]);
    assert_eq!(healthy.slice(first), faulty.slice(first));
    assert_ne!(healthy.slice(second), faulty.slice(second));
}

#[test]
fn a_rank_that_disagrees_records_and_feeds_its_own_token() {
    let run = record(3, &["ranks-disagree:rank=1,step=2"]);
    let [first, second, third] = [0, 1, 2].map(|rank| run.trace.inputs_of(rank).unwrap());
    assert_eq!(first, third);
    for (name, step) in [("output_ids", 2), ("decoder_input_ids", 3)] {
        let (agreed, own) = (first.get(name).unwrap(), second.get(name).unwrap());
        assert!((own.indexed_iter()).all(|(at, &id)| (id != agreed[at]) == (at.1 == step)));
    }
}

#[test]
fn ranks_that_disagree_about_the_end_token_end_together() {
    let mut model = tiny("");
    model.config.eos_tokens = vec![record(2, &[]).trace.inputs.output_ids.unwrap()[[0, 0]] as u32];
    let settings = Settings {
        ignore_eos: false,
        ..settings(2, &["ranks-disagree"])
    };
    let run = Recorded::new(&model, &settings, &prompts()[..1]).unwrap();
    let [first, last] = [0, 1].map(|rank| run.trace.inputs_of(rank).unwrap().output_ids.unwrap());
    assert!(first != last && last.dim() == (1, 1));
}
