//! What was quantised, how, and at what cost.

use std::collections::BTreeSet;

use anyhow::Result;
use ndarray::Axis;

use crate::judge::context::ReplayContext;
use crate::judge::statistics::relative_gap;
use crate::outcome::Quantisation;
use crate::quantisation::{Manner, Scheme};
use crate::replay::{F32Pass, Recorded};

/// `None` for a run with no quantisation. `passes` are the f32 pass, and that with the context's
/// scheme unless that is empty. Neither has gone past the logits.
pub fn of(
    context: &ReplayContext,
    declared: Scheme,
    passes: &mut [F32Pass],
) -> Result<Option<Quantisation>> {
    let (scheme, weights) = (context.scheme, &context.model.weights);
    if scheme.is_empty() && declared.is_empty() && !weights.is_quantised() {
        return Ok(None);
    }
    let mut activations = BTreeSet::new();
    for step in (0..context.graph.nodes.len()).map(|id| context.step(id)) {
        let quantisers = step
            .factors()
            .into_iter()
            .filter_map(|weight| step.input_quantiser(weight));
        activations.extend(quantisers.map(|(quantiser, _)| quantiser.to_string()));
    }
    let formats = BTreeSet::from_iter(weights.quantised_ones().map(|weight| weight.format.clone()));
    Ok(Some(Quantisation {
        weights: formats.into_iter().collect(),
        activations: activations.into_iter().collect(),
        kv_cache: scheme.cache.map(|cache| cache.to_string()),
        variants: variants(context, declared),
        cost: match passes {
            [plain, quantised] => cost(context, plain, quantised)?,
            _ => scheme.is_empty().then_some(0.0),
        },
    }))
}

fn cost(
    context: &ReplayContext,
    plain: &mut F32Pass,
    quantised: &mut F32Pass,
) -> Result<Option<f64>> {
    let (logits, recording) = (context.graph.logits(), context.recording);
    let (live, (_, positions)) = (recording.live_rows(logits), recording.shape(logits));
    let first = recording.first_logits();
    let rows = Vec::from_iter((0..live.len()).filter(|&row| live[row] && row % positions >= first));
    if rows.is_empty() {
        return Ok(None);
    }
    let [plain, quantised] = [plain.walk_to(logits)?, quantised.walk_to(logits)?]
        .map(|x| x.rank(0).select(Axis(0), &rows));
    Ok(relative_gap(quantised.view(), plain.view()))
}

fn variants(context: &ReplayContext, declared: Scheme) -> Vec<String> {
    let (scheme, cache) = (context.scheme, context.scheme.cache.unwrap_or_default());
    let manner = scheme.activations.unwrap_or_default().manner;
    let all = [
        (
            declared.activations.is_some() && scheme.activations.is_none(),
            "does not quantise activations, although that is declared",
        ),
        (
            manner == Manner::SharedScale,
            "gives fused layers and experts the largest of their input scales",
        ),
        (
            manner == Manner::PowerOfTwo,
            "rounds activations' scales up to powers of two",
        ),
        (
            matches!(manner, Manner::Narrow(_)),
            "scales activations in the run's format, and not in f32",
        ),
        (
            context
                .sharding
                .spared_rows
                .values()
                .flatten()
                .any(|&is_spared| is_spared),
            "leaves the activations of some passes unquantised",
        ),
        (
            scheme.requantisation.is_some(),
            "quantises fused weights again, to the largest of their scales",
        ),
        (
            declared.cache.is_some() && scheme.cache.is_none(),
            "does not quantise its cache, although that is declared",
        ),
        (
            cache.keys.or(cache.values).is_some_and(|x| x.toward_zero),
            "cuts keys and values toward zero",
        ),
        (
            scheme.has_more_digits,
            "quantises more digits than it records, so that a bug must be larger to show",
        ),
        (cache.queries, "quantises the queries too"),
        (cache.hadamard, "turns heads by a Hadamard matrix first"),
        (
            cache.spares_prompt,
            "attends to unquantised keys and values in the prompt's pass",
        ),
    ];
    let found = all.into_iter().filter(|(holds, _)| *holds);
    found
        .map(|(_, does)| format!("The engine {does}."))
        .collect()
}
