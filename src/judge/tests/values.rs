//! Healthy and wrong values.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn any_case() -> impl Strategy<Value = Case> {
    let shape = (
        1..=7_usize,
        1..=12_usize,
        8..=80_usize,
        7..=90_usize,
        1..=3_usize,
        any::<[bool; 2]>(),
        0..1000_u32,
    );
    let prompts = prop::collection::vec(prop::collection::vec(0..264_u32, 1..24), 1..4);
    let dtype = prop::sample::select(vec![Precision::Bf16, Precision::F16, Precision::F32]);
    (shape, 0..7_usize, prompts, dtype, 1..12_usize, any::<bool>()).prop_map(|(shape, rank, prompts, dtype, steps, ignore_eos)| {
        let (heads, d_kv, d_model, d_ff, blocks, [is_gated, tied], seed) = shape;
        let ff = if is_gated { "gated-gelu" } else { "relu" };
        let model = format!("tiny,heads={heads},d_kv={d_kv},d_model={d_model},d_ff={d_ff},blocks={blocks},ff={ff},tied={tied},seed={seed}");
        Case {
            prompts: Some(Prompts::Tokens(prompts)),
            dtype: Some(dtype),
            max_new_tokens: Some(steps),
            ignore_eos: Some(ignore_eos),
            ..case(&model, 1 + rank % heads, &[])
        }
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1708), failure_persistence: None, max_shrink_iters: 32, ..ProptestConfig::default() })]

    #[test]
    fn a_healthy_engine_raises_no_alarm(case in any_case()) {
        assert_consistent(&run(&case).unwrap());
    }

    #[test]
    fn no_subset_of_a_healthy_trace_raises_an_alarm(case in any_case(), keeps in prop::collection::vec(prop::bool::weighted(0.2), 37)) {
        let hash = |name: &str| name.bytes().fold(0, |hash, byte| (hash * 31 + usize::from(byte)) % 37);
        let report = Dump::of(case).keep(|name, _| keeps[hash(name)]).judge();
        prop_assert!(report.findings.is_empty(), "{:?}", report.findings[0]);
    }
}

#[test]
fn equal_rows_do_not_add_up_to_a_bias() {
    let prompts = Some(Prompts::Tokens(vec![vec![9; 150]; 4]));
    assert_consistent(
        &run(&Case {
            prompts,
            ..case("tiny", 3, &[])
        })
        .unwrap(),
    );
}

/// A run in f32 of a one-block model, on one prompt.
fn in_f32(model: &str, prompt: Vec<u32>) -> Case {
    Case {
        prompts: Some(Prompts::Tokens(vec![prompt])),
        dtype: Some(Precision::F32),
        max_new_tokens: Some(1),
        ..case(&format!("{model},blocks=1"), 1, &[])
    }
}

#[test]
fn long_sums_over_equal_keys_are_rounding() {
    for length in [301, 512, 1000] {
        assert_consistent(&run(&in_f32("tiny", vec![7; length])).unwrap());
    }
}

#[test]
fn a_long_prompt_of_varied_tokens_keeps_attention_tight() {
    const MIXED: &str = "encoder.block.0.layer.0.SelfAttention.o.input";
    let dump = Dump::of(in_f32("tiny", (0..256).map(|i| 3 + i).collect()));
    assert_consistent(&dump.judge());
    let scaled = dump.edit(MIXED, &[0], |x| *x *= 1.00002);
    assert_eq!(scaled.first_finding().checkpoint.unwrap(), MIXED);
}

#[test]
fn a_norm_may_add_its_squares_in_one_loop_from_either_end() {
    const INPUT: &str = "encoder.block.0.layer.0";
    const NORM: &str = "encoder.block.0.layer.1.layer_norm";
    let dump = Dump::of(in_f32("tiny,d_model=4096", (3..19).collect()));
    let model = crate::model::Model::open(&dump.model, None).unwrap();
    let gain = model.weights.read_all(&format!("{NORM}.weight")).unwrap();
    for step in [1, -1] {
        // One huge channel comes first, and absorbs the squares of the others.
        let mut dump =
            (dump.clone().keep(|name, _| [INPUT, NORM].contains(&name))).edit(INPUT, &[0], |x| {
                x.slice_mut(s![.., .., ..;step])
                    .slice_mut(s![.., .., 0])
                    .fill(1e4)
            });
        let mut normed = dump.get(INPUT, 0).clone();
        for mut row in normed.rows_mut() {
            let squares: f32 = row.slice(s![..;step]).iter().map(|x| x * x).sum();
            row *= &(&gain.row(0) / (squares / 4096.0 + 1e-6).sqrt());
        }
        *dump.get(NORM, 0) = normed;
        let wrong = |dump: &Dump| {
            let names = dump.judge().findings.into_iter().flat_map(|f| f.checkpoint);
            Vec::from_iter(names.filter(|name| name.starts_with("encoder")))
        };
        assert_eq!(wrong(&dump), [INPUT]);
        assert_eq!(
            wrong(&dump.edit(NORM, &[0], |x| *x *= 1.002)),
            [INPUT, NORM]
        );
    }
}

#[test]
fn sparse_traces_are_consistent_and_say_what_they_cover() {
    let dump = Dump::healthy(2);
    let logits = dump.clone().keep(|name, _| name == "lm_head").judge();
    assert_consistent(&logits);
    assert_eq!(
        logits.coverage.operations_judged,
        logits.coverage.operations
    );
    let complete = dump.judge();
    assert!(complete.coverage.typical_detectable_error < logits.coverage.typical_detectable_error);
    assert!(
        complete
            .coverage
            .untried
            .contains(&"more than two ranks".to_owned())
    );
    assert!(!complete.coverage.untried.contains(&"padding".to_owned()));

    let encoder = dump
        .without_decoder()
        .keep(|name, _| name == "encoder.block.0.layer.1")
        .judge();
    assert_consistent(&encoder);
    assert!(encoder.coverage.operations_judged < encoder.coverage.operations / 4);
}

#[test]
fn a_later_fault_is_not_hidden_by_an_earlier_one() {
    let faults = [
        "missing-all-reduce@encoder.block.0.layer.0",
        "gate-up-swapped:rank=1@decoder.block.1",
    ];
    let found: Vec<String> = run(&case("tiny", 3, &faults))
        .unwrap()
        .findings
        .iter()
        .map(brief)
        .collect();
    let expected = [
        "encoder.block.0.layer.0.SelfAttention.o [0, 1, 2] missing-all-reduce",
        "decoder.block.1.layer.2.DenseReluDense.wo.input [1] gate-up-swapped",
    ];
    assert_eq!(found, expected);
}

#[test]
fn one_wrong_element_is_found_with_its_place() {
    let finding = Dump::healthy(2)
        .edit(Q, &[1], |q| {
            q[[1, 6, 9]] += 0.1 * q.pow2().mean().unwrap().sqrt()
        })
        .first_finding();
    assert_eq!(brief(&finding), format!("{Q} [1] unexplained"));
    let extent = finding.extent;
    assert_eq!((extent.heads, extent.columns), (vec![4], vec![[33, 33]]));
    assert_eq!(
        (extent.batch_rows, extent.positions),
        (vec![1], vec![[6, 6]])
    );
}

#[test]
fn a_partial_sum_that_is_one_percent_off_is_found() {
    let finding = Dump::healthy(2)
        .edit(PARTIAL, &[1], |partial| *partial *= 1.01)
        .first_finding();
    assert_eq!(brief(&finding), format!("{PARTIAL} [1] unexplained"));
}

#[test]
fn truncation_is_found() {
    let mut dump = Dump::healthy(1);
    let sum = dump.get("encoder.block.0.layer.1", 0).clone() + &*dump.get(O, 0);
    *dump.get(LAYER, 0) = sum.mapv(|x| f32::from_bits(x.to_bits() & 0xffff_0000));
    let finding = dump.first_finding();
    assert_eq!(finding.checkpoint.as_deref(), Some(LAYER));
    assert!(finding.symptom.contains("cut off"), "{}", finding.symptom);
    let arithmetic = &mut dump.metadata.arithmetic;
    arithmetic.set("rounding", "toward_zero").unwrap();
    let report = dump.judge();
    let mut findings = report.findings.iter();
    assert!(findings.all(|finding| finding.checkpoint.as_deref() != Some(LAYER)));
    assert!(report.notes.concat().contains("toward zero"));
}

#[test]
fn truncation_is_found_after_other_roundings() {
    let mut dump = Dump::of(case("tiny,d_model=256", 1, &[]));
    let name = "encoder.block.0.layer.1.layer_norm";
    let gain = crate::model::fixtures::seeded("tiny,d_model=256")
        .weights
        .read_all(&format!("{name}.weight"))
        .unwrap();
    let x = dump.get("encoder.block.0.layer.0", 0).clone();
    let round = |x: f32| Dtype::Bf16.round(x);
    let scale = x
        .pow2()
        .mean_axis(Axis(2))
        .unwrap()
        .mapv(|mean| round((mean + 1e-6).powf(-0.5)));
    let product = (x * scale.insert_axis(Axis(2))).mapv(round) * gain.mapv(round);
    let dump = dump
        .without_decoder()
        .keep(|other, _| other == name || other == "encoder.block.0.layer.0");
    assert_consistent(
        &dump
            .clone()
            .edit(name, &[0], |y| y.assign(&product.mapv(round)))
            .judge(),
    );
    let cut = product.mapv(|x| f32::from_bits(x.to_bits() & 0xffff_0000));
    assert!(
        dump.edit(name, &[0], |y| y.assign(&cut))
            .first_finding()
            .symptom
            .contains("cut off")
    );
}

#[test]
fn a_nan_is_one_finding_however_far_it_spreads() {
    let mut dump = Dump::healthy(2);
    for ((name, _), values) in &mut dump.tensors {
        let is_later = name.starts_with("encoder.block.1") || name == "encoder.final_layer_norm";
        if is_later || name == "encoder.block.0.layer.1" {
            values
                .slice_mut(s![1, if is_later { 0.. } else { 10.. }, ..])
                .fill(f32::NAN);
        }
    }
    let report = dump.keep(|name, _| name.starts_with("encoder")).judge();
    assert_eq!(
        report.findings.iter().map(brief).collect::<Vec<_>>(),
        ["encoder.block.0.layer.1 [0, 1] unexplained"]
    );
    assert_eq!(report.findings[0].extent.positions, [[10, 10]]);
}

#[test]
fn padding_may_hold_anything() {
    let mut dump = Dump::healthy(2);
    for ((name, _), values) in &mut dump.tensors {
        if name.starts_with("encoder")
            || name.ends_with("EncDecAttention.k")
            || name.ends_with("EncDecAttention.v")
        {
            values.slice_mut(s![0, 4.., ..]).fill(f32::NAN);
        }
    }
    dump.inputs.input_ids.as_mut().unwrap()[[0, 5]] = -100;
    assert_consistent(&dump.judge());
    assert_consistent(&dump.keep(|name, _| is_block(name)).judge());
}

#[test]
fn one_load_of_a_weight_serves_replay_noise_and_drift() {
    // No two of these weights fit in the cache together.
    let case = Case {
        prompts: Some(Prompts::Tokens(vec![vec![7, 1]])),
        max_new_tokens: Some(1),
        ..case("tiny,d_model=64,d_ff=100000,ff=relu,blocks=1", 2, &[])
    };
    let (dump, folder) = (Dump::of(case), tempfile::tempdir().unwrap());
    dump.write(folder.path());
    let model = crate::model::Model::open(&dump.model, None).unwrap();
    let trace = crate::trace::Trace::open(folder.path()).unwrap();
    let report = crate::judge::judge(
        &model,
        &trace,
        &dump.options,
        &mut |_, _, _| Ok(()),
        &|_, _| {},
    );
    assert_consistent(&report.unwrap());
    let read = model.weights.read.lock().unwrap();
    let large = read
        .iter()
        .filter(|(name, _)| name.contains("DenseReluDense"));
    assert_eq!(
        Vec::from_iter(large.map(|(_, &values)| values)),
        [6_400_000; 4]
    );
}
