mod families;
mod fits;
mod llama;

use ndarray::s;

use crate::case::Case;
use crate::model::fixtures;
use crate::run::fixtures::{Dump, brief, case, is_block, run};
use crate::support::dtype::Precision;

const ALL: &[usize] = &[0, 1];

/// The model's overrides, the ranks, the fault, and where and on which ranks it first shows.
#[rustfmt::skip]
const CATALOGUE: &[(&str, usize, &str, &str, &[usize])] = &[
    ("", 2, "position-bias-offset", "encoder.block.0.layer.0.SelfAttention.o.input", &[1]),
    ("", 4, "position-bias-offset@decoder.block.1", "decoder.block.1.layer.0.SelfAttention.o.input", &[1, 2, 3]),
    ("", 2, "position-bias-offset:variant=batch", "encoder.block.0.layer.0.SelfAttention.o.input", ALL),
    ("", 2, "position-bias-offset:variant=batch-rank0", "encoder.block.0.layer.0.SelfAttention.o.input", &[0]),
    ("", 2, "wrong-split-axis", "encoder.block.0.layer.0.SelfAttention.q", ALL),
    ("", 2, "wrong-split-axis:weight=wo", "encoder.block.0.layer.1.DenseReluDense.wo.partial", ALL),
    ("", 2, "wrong-split-axis:variant=round-robin,weight=v", "encoder.block.0.layer.0.SelfAttention.v", ALL),
    ("", 2, "wrong-split-axis:variant=head-dim,weight=all", "encoder.block.0.layer.0.SelfAttention.q", ALL),
    ("", 3, "wrong-shard:rank=0,from=2,weight=o@encoder.block.1", "encoder.block.1.layer.0.SelfAttention.o.partial", &[0]),
    ("", 2, "fused-split", "encoder.block.0.layer.0.SelfAttention.q", &[1]),
    ("", 4, "uneven-split", "encoder.block.0.layer.0.SelfAttention.q", &[0, 1, 2, 3]),
    ("", 2, "head-order", "encoder.block.0.layer.0.SelfAttention.o.input", ALL),
    ("", 2, "head-order:variant=rotated,rank=1", "encoder.block.0.layer.0.SelfAttention.o.input", &[1]),
    ("", 1, "head-order:variant=interleaved", "encoder.block.0.layer.0.SelfAttention.o.input", &[0]),
    ("", 2, "gate-up-swapped", "encoder.block.0.layer.1.DenseReluDense.wo.input", ALL),
    ("", 2, "missing-all-reduce", "encoder.block.0.layer.0.SelfAttention.o", ALL),
    ("", 3, "missing-all-reduce:rank=1@decoder.block.0.layer.1", "decoder.block.0.layer.1.EncDecAttention.o", &[1]),
    ("", 2, "double-all-reduce", "encoder.block.0.layer.0.SelfAttention.o", ALL),
    ("", 2, "averaged-all-reduce", "encoder.block.0.layer.0.SelfAttention.o", ALL),
    ("", 2, "dropped-rank", "encoder.block.0.layer.0.SelfAttention.o", ALL),
    ("", 2, "incomplete-all-reduce", "encoder.block.0.layer.0.SelfAttention.o", ALL),
    ("", 2, "incomplete-all-reduce:start=31,count=40@decoder", "decoder.block.0.layer.0.SelfAttention.o", ALL),
    ("", 2, "residual-before-reduce", "encoder.block.0.layer.0.SelfAttention.o", ALL),
    ("", 2, "vocab-mask", "encoder.embed_tokens", ALL),
    ("", 3, "vocab-mask:variant=clamp", "encoder.embed_tokens", &[0, 1, 2]),
    ("", 2, "cache-position", "decoder.block.0.layer.0.SelfAttention.o.input", ALL),
    (",buckets=8", 2, "bucket-direction", "decoder.block.0.layer.0.SelfAttention.o.input", ALL),
    ("", 2, "mask-ignored", "encoder.block.0.layer.0.SelfAttention.o.input", ALL),
    ("", 2, "partial-norm", "encoder.block.0.layer.0.layer_norm", ALL),
    (",d_model=640", 1, "partial-norm:variant=last@encoder.block.1", "encoder.block.1.layer.0.layer_norm", &[0]),
    ("", 2, "partial-norm:variant=last,size=24,over=part", "encoder.block.0.layer.0.layer_norm", ALL),
    ("", 2, "output-scale", "lm_head", ALL),
    (",tied=true", 2, "output-scale", "lm_head", ALL),
    (",tied=true", 2, "output-scale:variant=inverted", "lm_head", ALL),
    ("", 2, "token-selection", "output_ids", ALL),
];

fn catalogue() -> impl Iterator<Item = (Case, &'static str, &'static str, &'static [usize])> {
    CATALOGUE
        .iter()
        .map(|&(model, tp, fault, checkpoint, ranks)| {
            let cause = fault.split([':', '@']).next().unwrap();
            (
                case(&format!("tiny{model}"), tp, &[fault]),
                cause,
                checkpoint,
                ranks,
            )
        })
}

#[test]
fn every_fault_is_located_and_named_in_every_block() {
    for (case, cause, checkpoint, ranks) in catalogue() {
        let findings = run(&case).unwrap().findings;
        assert_eq!(
            findings.first().map(brief),
            Some(format!("{checkpoint} {ranks:?} {cause}")),
            "{:?}",
            case.inject
        );
        let other = findings.iter().find(|finding| finding.cause != cause);
        assert_eq!(other.map(brief), None, "{:?}", case.inject);
    }
}

#[test]
fn every_fault_in_a_block_is_named_from_block_outputs() {
    for (case, cause, ..) in
        catalogue().filter(|(_, _, checkpoint, _)| checkpoint.contains("coder."))
    {
        let finding = Dump::of(case.clone())
            .keep(|name, _| is_block(name))
            .first_finding();
        assert_eq!(finding.cause, cause, "{:?}: {finding:?}", case.inject);
    }
}

#[test]
fn the_channels_that_a_norm_covers_are_fitted() {
    let report = run(&case(
        "tiny",
        1,
        &["partial-norm:variant=last,size=19@encoder.block.1"],
    ))
    .unwrap();
    let mistake = &report.findings[0].explanation.as_ref().unwrap().mistake;
    assert!(mistake.contains("the last 19 of the 48"), "{mistake}");
}

#[test]
fn faults_are_named_from_logits_alone() {
    for (fault, site, blamed) in [
        (
            "position-bias-offset",
            "*.block.*.layer.0.SelfAttention.o.input",
            vec![1],
        ),
        (
            "dropped-rank:rank=0@decoder.block.1.layer.2",
            "decoder.block.1.layer.2.DenseReluDense.wo",
            vec![0],
        ),
        ("output-scale", "lm_head", vec![0, 1]),
    ] {
        let finding = Dump::of(case("tiny", 2, &[fault]))
            .keep(|name, _| name == "lm_head")
            .first_finding();
        assert!(fault.starts_with(&finding.cause), "{finding:?}");
        let explanation = finding.explanation.unwrap();
        assert_eq!(
            (explanation.site.as_str(), finding.blamed_ranks),
            (site, blamed)
        );
        assert!(
            explanation.error_over_noise_after.unwrap() < 1.0
                && finding.error_over_noise.unwrap() > 1.0
        );
    }
}

#[test]
fn causes_that_the_trace_cannot_tell_apart_are_ambiguous() {
    // What rank 0 holds is the same whether it kept its part or rank 1's was dropped.
    let mut dump = Dump::of(case("tiny", 2, &["dropped-rank@encoder.block.1.layer.1"]))
        .keep(|name, rank| is_block(name) && rank == 0);
    dump.metadata.recorded_ranks = Some(vec![0]);
    let mut finding = dump.first_finding();
    finding.candidates.sort();
    assert_eq!(finding.cause, "ambiguous");
    assert_eq!(finding.candidates, ["dropped-rank", "missing-all-reduce"]);
    assert!(
        finding
            .evidence
            .iter()
            .map(ToString::to_string)
            .collect::<String>()
            .contains("record encoder.block.1.layer.1.DenseReluDense.wo on every rank")
    );
}

#[test]
fn a_bug_at_one_place_that_mimics_another_everywhere_is_ambiguous() {
    // Doubling the first residual halves every later update in effect, and the last norm hides it.
    let fault = "residual-before-reduce@encoder.block.0.layer.0";
    let mut finding = Dump::of(case("small", 2, &[fault]))
        .keep(|name, _| name == "lm_head")
        .first_finding();
    finding.candidates.sort();
    assert_eq!(
        finding.candidates,
        ["averaged-all-reduce", "residual-before-reduce"]
    );
}

#[test]
fn only_a_true_value_out_of_range_is_overflow() {
    let mut dump = Dump::of(Case {
        dtype: Some(Precision::F16),
        ..case("tiny", 1, &[])
    });
    let (update, output) = (
        "encoder.block.0.layer.0.SelfAttention.o",
        "encoder.block.0.layer.0",
    );
    dump.get(output, 0)[[0, 1, 2]] = f32::INFINITY;
    assert_eq!(
        brief(&dump.first_finding()),
        format!("{output} [0] unexplained")
    );
    for input in ["encoder.embed_tokens", update] {
        dump.get(input, 0)[[0, 1, 2]] = 40_000.0;
    }
    // These inputs are wrong themselves, so the format is not to blame.
    let findings = dump.judge().findings;
    let sum = findings
        .iter()
        .find(|f| f.checkpoint.as_deref() == Some(output));
    assert_eq!(brief(sum.unwrap()), format!("{output} [0] unexplained"));
    assert!(
        sum.unwrap().evidence[0]
            .to_string()
            .contains("f16 ends at 65504")
    );

    let wo = "encoder.block.0.layer.1.DenseReluDense.wo";
    assert_eq!(
        first_in_f16("tiny", &[wo], 5e4),
        format!("{wo}.partial [0] overflow")
    );
}

/// The first finding of a healthy f16 run, on a model with these layers' weights scaled.
fn first_in_f16(spec: &str, layers: &[&str], factor: f32) -> String {
    let model = fixtures::seeded(spec);
    let (mut files, mut tensors) = (fixtures::files(&model), fixtures::tensors(&model));
    for layer in layers {
        let (_, values) = tensors.get_mut(&format!("{layer}.weight")).unwrap();
        values.iter_mut().for_each(|x| *x *= factor);
    }
    let weights = fixtures::archive(&tensors, safetensors::Dtype::F32);
    files.insert("model.safetensors".into(), weights);
    let folder = fixtures::save(&files);
    let case = Case {
        model: Some(folder.path().to_str().unwrap().to_owned()),
        dtype: Some(Precision::F16),
        ..case(spec, 1, &[])
    };
    brief(&run(&case).unwrap().findings[0])
}

#[test]
fn a_bug_with_no_name_is_described() {
    let attention = |leaf: &str| format!("encoder.block.1.layer.0.SelfAttention.{leaf}");
    let (k, o) = (attention("k"), attention("o"));
    let mut dump = Dump::healthy(2);
    let partial = dump.get(&attention("o.partial"), 1).clone();
    let edited = |name: &str, ranks, edit: &dyn Fn(&mut ndarray::Array3<f32>)| {
        dump.clone().until(name).edit(name, ranks, edit)
    };
    for (dump, evidence) in [
        (
            edited(&k, &[1], &|x| *x *= 0.125),
            "0.1250 times the right ones",
        ),
        (edited(&k, &[1], &|x| *x += 0.5), "plus 0.50"),
        (
            edited(&k, &[1], &|x| x.slice_mut(s![1, 2..5, ..]).fill(0.0)),
            "all zero",
        ),
        (
            edited(&k, &[1], &|x| {
                x.iter_mut().take(371).skip(322).for_each(|x| *x = 9.0)
            }),
            "elements 322 to 370 of 528",
        ),
        (
            edited(&k, &[1], &|x| {
                *x = x.select(ndarray::Axis(1), &[1, 0, 2, 3, 4, 5, 6, 7, 8, 9, 10])
            }),
            "position 0 has those of batch row 0, position 1",
        ),
        (
            edited(&o, ALL, &|x| *x += &partial),
            "rank 1's partial sum times 2.00",
        ),
        (
            edited(&o, ALL, &|x| {
                x.mapv_inplace(|x| f32::from_bits((x.to_bits() + 0x8_0000) & 0xfff0_0000))
            }),
            "more than 4 significant bits",
        ),
    ] {
        let finding = dump.first_finding();
        assert_eq!(finding.cause, "unexplained", "{evidence}");
        assert!(
            Vec::from_iter(finding.evidence.iter().map(ToString::to_string))
                .concat()
                .contains(evidence),
            "{evidence}: {:?}",
            finding.evidence
        );
    }
}

#[test]
fn a_lost_residual_is_not_taken_for_an_early_one() {
    let (layer, mut dump) = ("encoder.block.1.layer.0", Dump::healthy(2));
    let update = dump.get(&format!("{layer}.SelfAttention.o"), 0).clone();
    let finding = dump
        .until(layer)
        .edit(layer, ALL, |x| x.assign(&update))
        .first_finding();
    assert_eq!(brief(&finding), format!("{layer} [0, 1] unexplained"));
}

#[test]
fn a_reduce_in_place_of_an_all_reduce_blames_the_ranks_without_the_sum() {
    let (o, mut dump) = ("encoder.block.1.layer.0.SelfAttention.o", Dump::healthy(3));
    for rank in 1..3 {
        *dump.get(o, rank) = dump.get(&format!("{o}.partial"), rank).clone();
    }
    let finding = dump.first_finding();
    assert_eq!(
        (finding.cause.as_str(), finding.blamed_ranks),
        ("missing-all-reduce", vec![1, 2])
    );
}

#[test]
fn quantised_weights_are_called_that() {
    use crate::model::fixtures::{archive, files, save, seeded, tensors};
    let model = seeded("tiny");
    let mut weights = tensors(&model);
    for (_, (_, values)) in weights.iter_mut().filter(|(name, _)| {
        name.contains("Attention.") && !name.contains("bias") || name.contains("Dense")
    }) {
        let step = values
            .iter()
            .fold(0.0_f32, |largest, x| largest.max(x.abs()))
            / 31.0;
        values
            .iter_mut()
            .for_each(|x| *x = (*x / step).round() * step);
    }
    let mut files = files(&model);
    files.insert(
        "model.safetensors".to_owned(),
        archive(&weights, safetensors::Dtype::F32),
    );
    let folder = save(&files);
    let dump = Dump::of(Case {
        model: Some(folder.path().display().to_string()),
        ..case("tiny", 2, &[])
    });
    let report = Dump {
        model: "seeded:tiny".to_owned(),
        ..dump
    }
    .judge();
    assert_eq!(report.findings, []);
    assert!(
        report.doubts[0].contains("as quantised weights would"),
        "{:?}",
        report.doubts
    );
}
