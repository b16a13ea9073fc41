//! The layouts of other engines. Each passes, and a bug in it is still found and named.

use super::*;

type Layout<'a> = &'a dyn Fn(Dump) -> Dump;

const DOWN: &str = "model.layers.1.mlp.down_proj";

/// `note` is part of what the report says of the layout, and `ranks` are those of the last block.
#[track_caller]
fn check(overrides: &str, tp: usize, layout: Layout, note: &str, ranks: &[usize]) {
    let report = layout(llama(overrides, tp, &[])).judge();
    assert_consistent(&report);
    assert!(report.notes.concat().contains(note), "{:?}", report.notes);
    assert_eq!(
        report.coverage.operations_judged,
        report.coverage.operations
    );

    let faulty = layout(llama(overrides, tp, &["gate-up-swapped@model.layers.1"]));
    let report = faulty.judge();
    let findings = Vec::from_iter(report.findings.iter().map(brief));
    assert_eq!(
        findings,
        [format!("{DOWN}.input {ranks:?} gate-up-swapped")]
    );
    assert_eq!(report.findings[0].blamed_ranks, ranks);
    assert_eq!(faulty.reproduced(), report.findings[0]);
}

/// Block 1 and all after it go to the ranks that `second` gives.
fn in_two_stages(
    mut dump: Dump,
    first: fn(usize) -> usize,
    second: &dyn Fn(usize) -> usize,
) -> Dump {
    dump.metadata.world_size = dump.metadata.world_size.map(|ranks| 2 * ranks);
    dump.moved(|name, rank| {
        let is_first = name.contains("embed") || name.starts_with("model.layers.0");
        (
            name.to_owned(),
            if is_first { first(rank) } else { second(rank) },
        )
    })
}

#[test]
fn pipeline_stages() {
    let note = "2 pipeline stages";
    check(
        "",
        1,
        &|dump| in_two_stages(dump, |_| 0, &|_| 1),
        note,
        &[1],
    );
    check(
        "",
        2,
        &|dump| in_two_stages(dump, |rank| 2 * rank, &|rank| 2 * rank + 1),
        note,
        &[1, 3],
    );
    // More ranks in all than the model has heads.
    let consecutive = |dump| in_two_stages(dump, |rank| rank, &|rank| 4 + rank);
    check("", 4, &consecutive, note, &[4, 5, 6, 7]);

    let dropped = consecutive(llama("", 4, &["dropped-rank:rank=1@model.layers.1.mlp"]));
    for dump in [dropped.clone(), dropped.keep(|name, _| is_block(name))] {
        let finding = dump.reproduced();
        assert_eq!(finding.blamed_ranks, [5]);
        assert!(finding.explanation.unwrap().mistake.starts_with("Rank 5's"));
    }
    assert_inconclusive(
        &consecutive(llama("", 4, &[])).keep(|_, rank| rank != 6),
        "nothing from rank 6",
    );

    let logits = consecutive(llama("", 4, &[])).keep(|name, _| name == "lm_head");
    assert_consistent(&logits.judge());
}

#[test]
fn the_shards_of_one_stage_show_its_size() {
    let is_kept = |name: &str, _| name.starts_with("model.layers.1.mlp") || name == "lm_head";
    let thinned = |faults| {
        let mut dump = in_two_stages(llama("", 4, faults), |rank| rank, &|rank| 4 + rank);
        dump.metadata.world_size = Some(12);
        let last = |name: &str, rank| (name.to_owned(), rank + 4 * usize::from(name == "lm_head"));
        dump.keep(is_kept).moved(last)
    };
    assert_consistent(&thinned(&[]).judge());
    let finding = thinned(&["dropped-rank:rank=1@model.layers.1.mlp"]).first_finding();
    assert_eq!(finding.blamed_ranks, [5]);
}

#[test]
fn sequence_parallelism() {
    let is_whole = |name: &str| {
        is_block(name)
            || ["norm", "norm.input", "o_proj", "down_proj"]
                .iter()
                .any(|end| name.ends_with(end))
    };
    let shared = |dump: Dump| {
        dump.at(|name, rank| {
            is_whole(name).then(|| [vec![(0, 6), (11, 14)], vec![(6, 11)]][rank].clone())
        })
    };
    check("", 2, &shared, "sequence parallelism", &[0, 1]);
    assert_consistent(&shared(llama("", 2, &[]).keep(|name, _| is_block(name))).judge());
    let unreduced = shared(llama("", 2, &["missing-all-reduce@model.layers.1.mlp"]));
    assert_eq!(
        brief(&unreduced.reproduced()),
        format!("{DOWN} [0, 1] missing-all-reduce")
    );
    let lost = shared(llama("", 2, &[]).keep(|name, _| is_block(name)))
        .at(|_, rank| (rank == 1).then(|| vec![(6, 10)]));
    assert_inconclusive(&lost, "position 10");

    // Plain hooks do not say where a share begins, and the last one may be padded.
    let hooked = Dump::healthy(2).edit_all(&[LAYER], |x, rank| {
        x.append(Axis(1), Array3::zeros((2, 1, x.dim().2)).view())
            .unwrap();
        x.slice_collapse(s![.., 6 * rank..6 * rank + 6, ..]);
    });
    assert_consistent(&hooked.judge());
}

fn pad(x: &mut Array3<f32>, columns: usize) {
    x.append(
        Axis(2),
        Array3::zeros((x.dim().0, x.dim().1, columns)).view(),
    )
    .unwrap();
}

#[test]
fn padding_with_zeros() {
    let hidden = ["gate_proj", "up_proj", "down_proj.input"];
    check(
        "",
        2,
        &|dump| dump.edit_all(&hidden, |x, _| pad(x, 16)),
        "pads",
        &[0, 1],
    );
    check(
        "",
        2,
        &|dump| dump.edit_all(&hidden, |x, rank| pad(x, 32 * rank)),
        "pads",
        &[0, 1],
    );
    check(
        "",
        3,
        &|dump| dump.edit_all(&["lm_head"], |x, _| pad(x, 40)),
        "pads",
        &[0, 1, 2],
    );
    // Each group of three query heads gets a fourth.
    let heads =
        |dump: Dump| dump.edit_all(&["q_proj", "o_proj.input"], |x, _| pad(x, x.dim().2 / 3));
    check("", 2, &heads, "pads", &[0, 1]);
    check(
        "",
        2,
        &|dump| dump.edit_all(&["q_proj", "o_proj.input"], |x, _| pad(x, x.dim().2)),
        "pads",
        &[0, 1],
    );
    // A padding head may attend to real values, since the output projection drops its result.
    let unclear = heads(llama("", 2, &[])).edit_all(&["o_proj.input"], |x, _| {
        x.mapv_inplace(|x| if x == 0.0 { 1.0 } else { x })
    });
    assert_consistent(&unclear.judge());
    assert_consistent(&unclear.keep(|name, _| !name.ends_with("q_proj")).judge());
}

#[test]
fn keys_and_values_repeated_for_each_query_head() {
    let repeat = |dump: Dump, heads: &'static [usize]| {
        let d = crate::model::Model::open(&dump.model, None)
            .unwrap()
            .config
            .sizes
            .d_kv;
        let columns = Vec::from_iter(heads.iter().flat_map(|head| head * d..(head + 1) * d));
        dump.edit_all(&["k_proj", "v_proj"], |x, _| {
            *x = x.select(Axis(2), &columns)
        })
    };
    check(
        "",
        1,
        &|dump| repeat(dump, &[0, 0, 0, 1, 1, 1]),
        "repeats",
        &[0],
    );
    check("", 2, &|dump| repeat(dump, &[0, 0, 0]), "repeats", &[0, 1]);
    let in_turns = repeat(
        llama("", 1, &["kv-head-mapping:variant=modulo"]),
        &[0, 1, 0, 1, 0, 1],
    );
    assert_eq!(in_turns.first_finding().cause, "kv-head-mapping");
}

#[test]
fn repeated_values_show_their_own_padding() {
    // Six query heads on four ranks, two a rank: each share is as wide as all key/value heads.
    let values = "model.layers.1.self_attn.v_proj";
    let thin = llama("", 4, &[]).keep(|name, _| name == values || name == "model.layers.0");
    let padded = thin.edit_all(&["v_proj"], |x, rank| {
        let (d, head) = (x.dim().2, x.clone());
        match rank {
            0 => x.append(Axis(2), head.view()).unwrap(),
            1 => {}
            _ => pad(x, d),
        }
    });
    let report = padded.judge();
    assert_consistent(&report);
    assert!(report.notes.concat().contains("pads"), "{:?}", report.notes);

    let wrong = padded.edit_all(&["v_proj"], |x, rank| {
        *x *= if rank == 2 { 2.0 } else { 1.0 }
    });
    let finding = wrong.first_finding();
    assert_eq!(finding.checkpoint.as_deref(), Some(values));
    assert_eq!(finding.ranks, [2]);
}

#[test]
fn a_residual_that_is_carried_beside_the_hidden_state() {
    let apart = |mut dump: Dump| {
        for ((name, rank), update) in dump.tensors.clone() {
            if let Some(block) = name.strip_suffix(".mlp.down_proj") {
                *dump.get(block, rank) = update;
            }
        }
        dump
    };
    check("", 2, &apart, "without the residual", &[0, 1]);
    let blocks = |faults| apart(llama(",blocks=10", 2, faults)).keep(|name, _| is_block(name));
    let mut healthy = blocks(&[]);
    assert_inconclusive(
        &healthy.clone().keep(|name, _| name == "model.layers.9"),
        "either lost or carries",
    );
    healthy.options.require = vec!["model.layers.?".to_owned()];
    assert_consistent(&healthy.judge());
    assert_eq!(
        brief(&blocks(&["gate-up-swapped@model.layers.3"]).reproduced()),
        "model.layers.3 [0, 1] gate-up-swapped"
    );
}

/// The same records as an engine that carries its residual apart, but for what follows.
#[test]
fn a_lost_residual_is_not_taken_for_one_that_is_carried_apart() {
    let mut dump = llama("", 1, &[]).until("model.layers.1.input_layernorm");
    let update = dump.get("model.layers.0.mlp.down_proj", 0).clone();
    let weights = crate::model::fixtures::seeded("tiny-llama").weights;
    let gain = weights
        .read_all("model.layers.1.input_layernorm.weight")
        .unwrap();
    let size = update
        .pow2()
        .mean_axis(Axis(2))
        .unwrap()
        .sqrt()
        .insert_axis(Axis(2));
    *dump.get("model.layers.1.input_layernorm", 0) = &update / &size * &gain;
    *dump.get("model.layers.0", 0) = update;
    assert_eq!(
        brief(&dump.first_finding()),
        "model.layers.0 [0] unexplained"
    );
}

#[test]
fn a_wrappers_prefix() {
    let wrapped = |dump: Dump| {
        dump.moved(|name, rank| {
            (
                if name.contains("embed") {
                    name.to_owned()
                } else {
                    format!("module.{name}")
                },
                rank,
            )
        })
    };
    check("", 2, &wrapped, "prefix \"module.\"", &[0, 1]);
}

#[test]
fn a_wrapper_may_take_the_place_of_the_models_own_prefix() {
    for prefix in ["", "model.language_model."] {
        let wrapped = |dump: Dump| dump.moved(|name, rank| (name.replace("model.", prefix), rank));
        check("", 2, &wrapped, "in place of their prefix", &[0, 1]);
    }
}

#[test]
fn another_form_may_be_recorded_at_some_steps_or_on_some_ranks() {
    let dump = llama("", 2, &[]).edit_all(&["q_proj", "k_proj"], |x, _| x.invert_axis(Axis(2)));
    assert_consistent(
        &dump
            .clone()
            .at(|name, _| (!is_block(name) && name != "lm_head").then(|| vec![(0, 11)]))
            .judge(),
    );
    let mut first_rank = dump.keep(|_, rank| rank == 0);
    first_rank.metadata.recorded_ranks = Some(vec![0]);
    assert_consistent(&first_rank.judge());
}

#[test]
fn a_reduction_after_the_module_is_not_called_missing_when_it_is_wrong() {
    let deferred = |mut dump: Dump| {
        for ((name, rank), partial) in dump.tensors.clone() {
            if let Some(module) = name.strip_suffix(".partial") {
                *dump.get(module, rank) = partial;
            }
        }
        dump.keep(|name, _| !name.ends_with(".partial"))
    };
    assert_consistent(&deferred(llama("", 2, &[])).judge());
    assert_eq!(
        deferred(llama("", 2, &["averaged-all-reduce"]))
            .first_finding()
            .cause,
        "averaged-all-reduce"
    );
    assert_eq!(
        deferred(llama("", 2, &["missing-all-reduce"]))
            .first_finding()
            .cause,
        "missing-all-reduce"
    );
}

#[test]
fn lm_head_may_hold_the_capped_logits() {
    let dump = Dump::of(case("tiny-gemma2", 2, &[])).keep(|name, _| name != "lm_head");
    let report = dump
        .moved(|name, rank| (name.replace("logits", "lm_head"), rank))
        .judge();
    assert_consistent(&report);
    assert_eq!(
        report.coverage.operations_judged,
        report.coverage.operations
    );
}

#[test]
fn values_in_another_form() {
    let reversed = |x: &mut Array3<f32>, _| x.invert_axis(Axis(2));
    let forms: [Layout; 3] = [
        &|dump| dump.edit_all(&["q_proj", "k_proj"], reversed),
        &|dump| dump.edit_all(&["layernorm", "model.norm"], reversed),
        &|dump| dump.edit_all(&["q_proj"], |x, _| *x *= 0.25),
    ];
    for form in forms {
        check("", 2, form, "in another form", &[0, 1]);
    }
    let on_one_rank = llama("", 2, &[]).edit_all(&["q_proj"], |x, rank| *x *= 1.0 + rank as f32);
    assert_consistent(&on_one_rank.judge());
    assert_consistent(
        &on_one_rank
            .keep(|name, _| name != "model.layers.1.self_attn.q_proj")
            .judge(),
    );
    // Attention to one token does not depend on its query. Only a known bug is a finding then.
    let one_token = |faults| {
        Dump::of(Case {
            prompts: Some(Prompts::Tokens(vec![vec![7]])),
            max_new_tokens: Some(1),
            ..case("tiny-llama", 2, faults)
        })
    };
    assert_consistent(&forms[2](one_token(&[])).judge());
    assert_eq!(
        one_token(&["wrong-split-axis"]).first_finding().cause,
        "wrong-split-axis"
    );
    // A slight bug right after it does not make the form a finding.
    let slight =
        forms[2](llama(",blocks=1", 2, &[])).until("model.layers.0.self_attn.o_proj.input");
    let slight = slight
        .edit_all(&["o_proj.input"], |x, _| *x *= 1.05)
        .first_finding();
    assert_eq!(
        slight.checkpoint.unwrap(),
        "model.layers.0.self_attn.o_proj.input"
    );
    // The first block cannot prove the form, and the second does.
    let hidden = forms[0](llama("", 2, &["rope-position@model.layers.0"]));
    assert_eq!(
        brief(&hidden.reproduced()),
        "model.layers.0.self_attn.o_proj.input [0, 1] rope-position"
    );
}

#[test]
fn an_error_that_only_an_inner_checkpoint_shows_is_still_a_finding() {
    let slight = llama("", 2, &[]).edit_all(&["q_proj"], |x, _| *x *= 1.05);
    assert_eq!(
        slight.first_finding().checkpoint.unwrap(),
        "model.layers.0.self_attn.q_proj"
    );
    // The sum follows from the wrong values, though the norm after it hides them.
    let scaled = Dump::of(case("tiny-gemma2", 2, &[])).edit_all(
        &["down_proj.input", "down_proj.partial", "down_proj"],
        |x, _| *x *= 0.5,
    );
    assert_eq!(
        scaled.first_finding().checkpoint.unwrap(),
        "model.layers.0.mlp.down_proj.input"
    );
    // Gemma's norm undoes any factor, so what follows is right either way.
    let doubled = Dump::of(case("tiny-gemma2", 2, &["double-all-reduce"]));
    assert_eq!(doubled.first_finding().cause, "double-all-reduce");
}
