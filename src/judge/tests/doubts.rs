//! Traces that lack something, or do not fit the model.

use super::*;

#[test]
fn missing_data_is_never_consistent() {
    let dump = Dump::healthy(3);
    assert_inconclusive(&dump.clone().keep(|_, _| false), "no checkpoint");
    assert_inconclusive(
        &dump.clone().keep(|_, rank| rank != 1),
        "nothing from rank 1",
    );
    assert_inconclusive(
        &dump
            .clone()
            .keep(|name, rank| rank != 1 || name.starts_with("encoder")),
        "Rank 1 lacks",
    );
    let mut undeclared = dump.keep(|_, rank| rank < 2);
    undeclared.metadata.world_size = None;
    assert_inconclusive(&undeclared, "nothing from rank 2");
    let partials = undeclared.keep(|name, _| is_block(name) || name.ends_with("partial"));
    assert_inconclusive(&partials, "nothing from rank 2");
}

#[test]
fn required_checkpoints_must_be_judged() {
    let mut dump = Dump::healthy(2).keep(|name, _| is_block(name));
    dump.options.require = vec!["*.block.?".to_owned()];
    assert_consistent(&dump.judge());
    dump.options.require = vec!["*.SelfAttention.o".to_owned()];
    assert_inconclusive(&dump, "encoder.block.0.layer.0.SelfAttention.o");
    dump.options.require = vec!["encodr.*".to_owned()];
    assert_inconclusive(&dump, "matches no checkpoint");
}

#[test]
fn an_undeclared_precision_is_inferred_or_asked_for() {
    let mut dump = Dump::healthy(2);
    (dump.metadata.compute_dtype, dump.metadata.weight_dtype) = (None, None);
    let report = dump.judge();
    assert_consistent(&report);
    assert_eq!(report.run.dtype, Precision::Bf16);

    // Logits that no longer fit bf16, as from a head that is computed in f32.
    let mut wide = dump
        .keep(|name, _| name == "lm_head")
        .edit("lm_head", &[0, 1], |logits| *logits *= 1.0001);
    assert_inconclusive(&wide, "--dtype");
    let mut faulty = Dump::of(case("tiny", 2, &["head-order"])).keep(|name, _| name == "lm_head");
    (faulty.metadata.compute_dtype, faulty.metadata.weight_dtype) = (None, None);
    assert_eq!(
        faulty
            .edit("lm_head", &[0, 1], |logits| *logits *= 1.0001)
            .first_finding()
            .cause,
        "head-order"
    );
    wide.options.precision = Some(Precision::Bf16);
    assert_consistent(&wide.judge());
}

#[test]
fn an_f32_run_is_held_to_f32_unless_it_was_saved_narrower() {
    let mut dump = Dump::of(Case {
        dtype: Some(Precision::F32),
        ..case("tiny", 2, &[])
    });
    let finding = dump
        .clone()
        .edit(PARTIAL, &[0], |partial| *partial *= 1.0001)
        .first_finding();
    assert_eq!(finding.checkpoint.as_deref(), Some(PARTIAL));
    dump.dtype = Dtype::Bf16;
    assert_consistent(&dump.judge());
}

#[test]
fn a_stretch_that_rounding_could_scramble_is_unjudged() {
    let dump = Dump::of(case("tiny,blocks=40,d_model=8,d_ff=8,heads=1", 1, &[]))
        .keep(|name, _| name == "lm_head");
    assert_eq!(
        dump.judge().checkpoints[0].ranks[0].status,
        Status::Unjudged
    );
    assert_inconclusive(&dump, "record more checkpoints");
}

#[test]
fn a_trace_of_another_model_is_refused() {
    let dump = Dump::healthy(2);
    for other in [
        "d_model=64",
        "blocks=1",
        "heads=4",
        "d_ff=200",
        "vocab=4000",
        "seed=5",
    ] {
        let mut dump = Dump {
            model: format!("seeded:tiny,{other}"),
            ..dump.clone()
        };
        assert_refused(&dump, "another model");
        dump.metadata.model = None;
        assert_refused(&dump, "another model");
    }
}

#[test]
fn tensors_that_do_not_fit_the_tokens_are_refused() {
    let dump = Dump::healthy(2);
    assert_refused(
        &dump
            .clone()
            .edit(Q, &[0], |q| *q = q.slice(s![..1, .., ..]).to_owned()),
        "batch rows",
    );
    assert_refused(
        &dump
            .clone()
            .edit(Q, &[0], |q| *q = q.slice(s![.., 10.., ..]).to_owned()),
        "@<first position>",
    );
    let mut outside = dump.clone();
    outside.inputs.input_ids.as_mut().unwrap()[[1, 2]] = 264;
    assert_refused(&outside, "token 264 in row 1 at position 2");
    let mut masked = dump.clone();
    masked
        .inputs
        .decoder_attention_mask
        .as_mut()
        .unwrap()
        .fill(0);
    assert_refused(&masked, "decoder_attention_mask is all zeros");
    let mut crowded = dump.clone();
    crowded.metadata.world_size = Some(7);
    assert_refused(&crowded, "more than the model's 6 attention heads");
    let mut unfed = dump;
    unfed.inputs.decoder_input_ids = None;
    assert_refused(&unfed, "no decoder_input_ids");
}

#[test]
fn the_reference_goes_its_own_way_after_a_wrong_token() {
    let f32_case = |faults| Case {
        dtype: Some(Precision::F32),
        ..case("tiny", 2, faults)
    };
    let (healthy, faulty) = (
        run(&f32_case(&[])).unwrap(),
        run(&f32_case(&["head-order"])).unwrap(),
    );
    for (healthy, faulty) in healthy.generations.iter().zip(&faulty.generations) {
        assert_eq!(faulty.reference.tokens, healthy.engine.tokens);
        assert!((faulty.reference.score.unwrap() - healthy.engine.score.unwrap()).abs() < 1e-3);
        let fork = faulty.fork.as_ref().unwrap();
        assert!(healthy.fork.is_none() && fork.margin > 0.0 && fork.drift.unwrap() >= fork.margin);
    }
}

#[test]
fn a_quantised_run_is_neither_a_bug_nor_a_pass() {
    let declaring = |faults, key, formats| {
        let mut dump = llama("", 2, faults);
        dump.metadata.arithmetic.set(key, formats).unwrap();
        dump
    };
    assert_consistent(&declaring(&[], "weight_types", "f32,bf16").judge());
    assert_inconclusive(
        &declaring(&[], "weight_types", "f16,q8_0"),
        "weights: f16,q8_0",
    );
    assert_inconclusive(&declaring(&["head-order"], "kv_cache", "iq4_nl"), "iq4_nl");
    let unquantised = declaring(&[], "kv_cache", "fp8").judge();
    assert_consistent(&unquantised);
    assert!(unquantised.quantisation.unwrap().variants[0].contains("does not quantise"));
}
