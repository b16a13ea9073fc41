//! Each fast kernel against the naive reference, on random shapes and values.

use std::sync::Arc;

use approx::assert_abs_diff_eq;
use ndarray::{Array2, Axis, ShapeBuilder, s};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{AttentionPlan, Backend, Cpu, Lookup, Norm, Slot, Weight};
use crate::model::Model;
use crate::model::architecture::{Activation, Attention, PositionBias, Window};
use crate::model::rope::{Rope, Scaling};
use crate::reference::attention::{Keys, attend};
use crate::reference::{Matrix, ops};
use crate::replay::jitter::Jitter;
use crate::support::dtype::{Dtype, Precision};

/// Values in `[-2, 2)`. An odd seed lays them out by columns.
fn random(shape: (usize, usize), seed: u64) -> Matrix {
    let place = |i: usize| Jitter::rounding(Precision::F32, seed).at(i as u64);
    let value = |(i, j)| place(i * shape.1 + j).choose(1 << 20) as f32 / (1 << 18) as f32 - 2.0;
    Matrix::from_shape_fn(shape.set_f(seed % 2 == 1), value)
}

/// The exact kernel gives the naive result, and one with bf16's jitter comes near it.
#[track_caller]
fn assert_agrees(naive: &Matrix, fast: impl Fn(Jitter) -> Matrix) {
    let largest = naive.fold(1.0_f32, |largest, x| largest.max(x.abs()));
    for (jitter, bound) in [
        (Jitter::EXACT, 1e-5),
        (Jitter::rounding(Precision::Bf16, 7), 0.2),
    ] {
        let fast = fast(jitter);
        assert_eq!(fast.dim(), naive.dim());
        let gaps = fast - naive;
        assert!(
            gaps.iter().all(|gap| gap.abs() <= bound * largest),
            "{gaps}"
        );
    }
}

fn rope() -> impl Strategy<Value = Rope> {
    let scaling = prop_oneof![
        Just(Scaling::None),
        Just(Scaling::Linear { factor: 4.0 }),
        (1..40_usize).prop_map(|original| Scaling::LongRope {
            short: vec![1.0, 1.5, 2.0, 3.0],
            long: vec![2.0, 3.0, 5.0, 9.0],
            original
        }),
    ];
    (1..=4_usize, scaling, 1.0..1.3).prop_map(|(pairs, scaling, magnitude)| Rope {
        theta: 100.0,
        channels: 2 * pairs,
        scaling,
        magnitude,
    })
}

prop_compose! {
    /// Of 4 heads that are 8 wide.
    fn attention()(
        causal: bool,
        scale in prop_oneof![Just(1.0), 0.1..0.5_f32],
        soft_cap in prop::option::of(1.0..8.0_f32),
        window in prop::option::of((1..20_usize, any::<bool>(), any::<bool>())),
        has_bias: bool,
        rope in prop::option::of(rope()),
    ) -> Attention {
        let window = window.filter(|_| causal).map(|(size, in_prefill, counts_padding)| Window { size, in_prefill, counts_padding });
        let bias = has_bias.then(|| PositionBias { table: String::new(), buckets: 8, max_distance: 20, two_sided: !causal });
        Attention { heads: 4, is_cross: false, causal, scale, soft_cap, window, bias, rope, head_norms: None }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 96,
        rng_seed: RngSeed::Fixed(13),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn products(rows in 1..90_usize, terms in 1..300_usize, outputs in 1..80_usize, narrow: bool, seed: u64) {
        let (x, other) = (random((rows, terms), seed), random((rows, terms), seed / 4));
        let (weight, dtype) = (random((outputs, terms), seed / 2), if narrow { Dtype::Bf16 } else { Dtype::F32 });
        let naive = ops::linear(x.view(), weight.mapv(|w| dtype.round(w)).view());
        let weight = Weight::held_in(&weight, dtype);
        assert_agrees(&naive, |jitter| Cpu.linear(&[(x.view(), jitter)], &weight).remove(0));
        assert_agrees(&naive, |jitter| {
            Cpu.linear(&[(other.view(), jitter), (x.view(), jitter)], &weight).remove(1)
        });
    }

    #[test]
    fn attentions(
        attention in attention(),
        length in prop_oneof![4 => 1..40_usize, 1 => 125..140_usize],
        key_heads in prop::sample::select(&[1, 2, 4][..]),
        prefill in 0..50_usize,
        seed: u64,
    ) {
        let live = random((2, length), seed / 8).mapv(|x| x > -1.5);
        let live = Array2::from_shape_fn(live.dim(), |(b, t)| live[[b, t]] || t + 1 == length);
        let [q, k, v] = [(32, 1), (8 * key_heads, 2), (8 * key_heads, 4)]
            .map(|(width, part)| random((2 * length, width), seed / part));
        let table = random((8, 4), seed / 16);
        let keys = Keys { live: live.view(), prefill, table: Some(table.view()) };
        let rows = Vec::from_iter((0..2 * length).filter(|row| live[[row / length, row % length]]));
        let naive = attend(&attention, [q.view(), k.view(), v.view()], &keys, &rows);
        let plan = AttentionPlan::new(&attention, &keys);
        assert_agrees(&naive, |jitter| Cpu.attend(&plan, [&q, &k, &v], jitter).select(Axis(0), &rows));

        let some = Vec::from_iter(rows.iter().copied().step_by(3));
        let queries = Some(some.iter().map(|row| (row / length, row % length)).collect());
        let (sampled, own) = (AttentionPlan { queries, ..plan.clone() }, q.select(Axis(0), &some));
        let naive_of_some = attend(&attention, [q.view(), k.view(), v.view()], &keys, &some);
        assert_agrees(&naive_of_some, |jitter| Cpu.attend(&sampled, [&own, &k, &v], jitter));

        // A query that is given just the keys that it sees anyway.
        let right = plan.clone();
        let lookup = Some(Lookup(Arc::new(move |b, t| {
            let first = right.first_keys.as_ref().map_or(0, |first| first[[b, t]]);
            let seen = (first..if right.causal { t + 1 } else { length }).filter(|&key| right.visible[[b, key]]);
            Some(seen.map(|column| Slot { column, key: Some(b * length + column), value: Some(b * length + column) }).collect())
        })));
        let by_slots = AttentionPlan { lookup, ..plan.clone() };
        assert_agrees(&naive, |jitter| Cpu.attend(&by_slots, [&q, &k, &v], jitter).select(Axis(0), &rows));

        // Fewer queries than keys are the last positions.
        let last = [length - 1, 2 * length - 1];
        let naive = attend(&attention, [q.view(), k.view(), v.view()], &keys, &last);
        assert_agrees(&naive, |jitter| Cpu.attend(&plan, [&q.select(Axis(0), &last), &k, &v], jitter));
    }

    #[test]
    fn norms(rows in 1..6_usize, heads in 1..4_usize, width in 1..200_usize, seed: u64) {
        let (x, gain) = (random((rows, heads * width), seed), random((1, width), seed / 2));
        let norm = Norm::new(gain.row(0).to_owned(), 0.01);
        assert_agrees(&ops::rms_norm(x.view(), gain.row(0), 0.01), |jitter| Cpu.rms_norm(&x, &norm, jitter));
    }

    #[test]
    fn activations_caps_and_log_probabilities(width in 1..70_usize, size in 0.01..60.0_f32, seed: u64) {
        let (x, up) = (random((3, width), seed) * size, random((3, width), seed / 2));
        for kind in [Activation::Relu, Activation::Silu, Activation::GeluTanh, Activation::GeluErf] {
            let naive = x.mapv(|x| ops::activate(kind, x));
            assert_agrees(&naive, |jitter| Cpu.activate(kind, &x, None, jitter));
            assert_agrees(&(naive * &up), |jitter| Cpu.activate(kind, &x, Some(&up), jitter));
        }
        assert_agrees(&x.mapv(|x| ops::soft_cap(x, 5.0)), |jitter| Cpu.soft_cap(&x, 5.0, jitter));
        let naive = ops::log_probability(x.row(0), width / 2);
        assert_abs_diff_eq!(Cpu.log_probability(x.row(0), width / 2, Jitter::EXACT), naive, epsilon = 1e-5);
    }
}

/// A noise that was shared out among the outputs would hide errors in the quiet ones.
#[test]
fn an_outlier_weight_lends_no_noise_to_other_outputs() {
    let wave = |shape, k| Matrix::from_shape_fn(shape, |(i, j)| ((k * i + j * j) as f32).sin());
    for rows in [8, 200] {
        let (mut x, mut weight) = (wave((rows, 96), 3), wave((64, 96), 5));
        x.column_mut(7).fill(100.0);
        weight.column_mut(7).fill(0.0);
        let jitter = Jitter::rounding(Precision::Bf16, 1).covering_inputs();
        let others = |weight: &Matrix| {
            let y = Cpu.linear(&[(x.view(), jitter)], &weight.into()).remove(0);
            y.slice_move(s![.., 1..])
        };
        let before = others(&weight);
        weight[[0, 7]] = 300.0;
        assert_eq!(others(&weight), before);
    }
}

#[test]
fn replays_that_share_a_product_are_as_noisy_as_those_that_move_its_input() {
    let model = Model::open("seeded:small", None).unwrap();
    let [x, weight] = ["q", "k"].map(|leaf| {
        let name = format!("encoder.block.0.layer.0.SelfAttention.{leaf}.weight");
        model.weights.read_all(&name).unwrap()
    });
    let product = |x: &Matrix, jitter| {
        Cpu.linear(&[(x.view(), jitter)], &(&weight).into())
            .remove(0)
    };
    let exact = product(&x, Jitter::EXACT);
    let noise = |y: Matrix| (y - &exact).pow2().sum().sqrt();
    let jitter = Jitter::rounding(Precision::Bf16, 1);
    let moved = noise(product(&jitter.at(0).round_all(x.clone()), jitter));
    let shared = noise(product(&x, jitter.covering_inputs()));
    assert_abs_diff_eq!(shared / moved, 1.0, epsilon = 0.03);
}
