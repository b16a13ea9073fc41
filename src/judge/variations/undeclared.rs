//! Finds a quantiser that an engine uses, though nothing says so.

use anyhow::Result;

use super::quantisation::{
    Aspect, CLOSER, MUCH_CLOSER, caches, closest, closest_by, count_wrong, error, errors, probes,
    settle,
};
use crate::judge::context::ReplayContext;
use crate::judge::statistics::Assessment;
use crate::quantisation::{self, Activations, Cache, Manner, Scheme};
use crate::replay::{Recorded, ReplayVariant};

/// No usual scheme makes a larger error, or shows over a longer stretch.
const LARGEST_ERROR: f64 = 0.5;
const LONGEST_STRETCH: usize = 48;
const USUAL_ACTIVATIONS: [&str; 11] = [
    // As the checkpoint says.
    "ggml",
    "fp8-token",
    "fp8-group16",
    "fp8-group32",
    "fp8-group64",
    "fp8-group128",
    "fp8-tensor",
    "int8-token",
    "int8-tensor",
    "q8_0",
    "q8_k",
];
const USUAL_CACHES: [&str; 10] = [
    "f16",
    "bf16",
    "fp8",
    "fp8,none",
    "fp8-token",
    "fp8_e5m2",
    "int8-token",
    "q8_0",
    "q8_0,none",
    "q4_0",
];

/// A usual scheme that explains a wrong checkpoint and the others of its kind, though it is not the
/// declared one, with the doubt that this leaves.
pub fn find(context: &ReplayContext, wrong: &Assessment) -> Result<Option<(Scheme, String)>> {
    let is_small = wrong
        .wrong()
        .all(|x| x.error.is_some_and(|error| error < LARGEST_ERROR));
    if !is_small || wrong.stretch.nodes.len() > LONGEST_STRETCH {
        return Ok(None);
    }
    let (scheme, dtype) = (context.scheme, context.precision.storage());
    let (mut of_cache, mut of_products) = (Vec::new(), Vec::new());
    for format in USUAL_CACHES {
        let cache = quantisation::cache(format)?.and_then(|cache| cache.beyond(context.precision));
        let formats = |cache: Cache| {
            (
                cache.keys.map(|x| x.to_string()),
                cache.values.map(|x| x.to_string()),
            )
        };
        let cache = cache.filter(|&cache| scheme.cache.map(formats) != Some(formats(cache)));
        of_cache.extend(cache.into_iter().flat_map(caches).map(|cache| Scheme {
            cache: Some(cache),
            ..scheme
        }));
    }
    let has_inputs = (context.model.weights.quantised_ones()).any(|weight| weight.input.is_some());
    for format in USUAL_ACTIVATIONS {
        let Some(usual) = quantisation::activations(format)?.filter(|usual| {
            scheme
                .activations
                .is_none_or(|own| own.given != usual.given)
                && (usual.given.is_some() || has_inputs)
        }) else {
            continue;
        };
        for manner in [Manner::AsStated, Manner::PowerOfTwo, Manner::Narrow(dtype)] {
            of_products.push(Scheme {
                activations: Some(Activations { manner, ..usual }),
                ..scheme
            });
        }
    }
    let sampled = wrong.on_spread(context);

    for (schemes, aspect) in [
        (of_cache, Aspect::Cache),
        (of_products, Aspect::Activations),
    ] {
        let Some(first) = schemes.first().map(|&first| context.quantising(first)) else {
            continue;
        };
        if !wrong
            .stretch
            .nodes
            .iter()
            .any(|&id| aspect.bears_on(&first.step(id)))
        {
            continue;
        }
        let found = match &sampled {
            // A sample only suggests one, since a scale may depend on other tokens.
            Some(sampled) => closest_by(context, schemes, |context| {
                let value =
                    (sampled.replay(vec![ReplayVariant::default()])).compute(context, wrong.id)?;
                Ok(error(
                    sampled.comparisons.iter().map(|own| &own.view),
                    &value[0],
                ))
            })?,
            None => closest(context, schemes, &[wrong.id])?,
        };
        let Some((found, _)) = found.filter(|&(_, share)| share < CLOSER) else {
            continue;
        };
        let other = context.quantising(settle(&context.quantising(found))?);
        let mut ids = probes(&other, |step| aspect.bears_on(step));
        ids.extend((!ids.contains(&wrong.id)).then_some(wrong.id));
        let (before, after) = (errors(context, &ids)?, errors(&other, &ids)?);
        let closer = before
            .iter()
            .zip(after)
            .filter(|(before, after)| after - *before < MUCH_CLOSER.ln());
        let (what, flag, format) = match (aspect, other.scheme.cache, other.scheme.activations) {
            (Aspect::Cache, Some(cache), _) => {
                ("key/value cache", "kv-cache", Some(cache.to_string()))
            }
            (Aspect::Activations, _, Some(Activations { given, manner })) => (
                "products' inputs",
                "activations",
                given.map(|x| manner.of(x).to_string()),
            ),
            _ => continue,
        };
        if 2 * closer.count() > ids.len() && count_wrong(&other, &[wrong.id])? == 0 {
            let doubt = match format {
                Some(format) => format!(
                    "The engine keeps its {what} in {format}, which is not what was declared. The run was judged with that replayed: if it is meant, say so with --{flag} {format}."
                ),
                None => format!(
                    "The engine quantises its {what} as the checkpoint says, and not as was declared. The run was judged with that replayed: if it is meant, leave out --{flag}."
                ),
            };
            return Ok(Some((other.scheme, doubt)));
        }
    }
    Ok(None)
}
