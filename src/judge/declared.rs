//! What the flags, the trace and the model's files say that a run quantises, in that order.

use super::options::Options;
use crate::model::Model;
use crate::quantisation::{self, Activations, Cache, Scheme};
use crate::trace::Trace;

/// Or else the doubt that keeps the run from being judged.
pub fn scheme(model: &Model, trace: &Trace, options: &Options) -> Result<Scheme, String> {
    let (weights, arithmetic) = (&model.weights, &trace.metadata.arithmetic);
    if let Some(formats) = arithmetic
        .quantised_weights()
        .filter(|_| !weights.is_quantised())
    {
        return Err(format!(
            "The run is quantised (weights: {formats}), and the model that it is judged against is not. Give the quantised checkpoint or the GGUF as --model. If the engine quantises as it loads, run it on a checkpoint that is quantised already."
        ));
    }
    // Only llama.cpp names each type, as a GGUF does.
    let is_ggml =
        |format: &str| format.starts_with('q') && format.contains('_') && format.len() == 4;
    let held = Vec::from_iter(weights.quantised_ones().map(|weight| &*weight.format));
    let used = arithmetic
        .quantised_weights()
        .unwrap_or_default()
        .to_lowercase();
    let mut lacking = used.split(',').filter(|x| is_ggml(x) && !held.contains(x));
    if let Some(format) = lacking.next().filter(|_| held.iter().any(|x| is_ggml(x))) {
        return Err(format!(
            "The run has weights in {format}, and the model that it is judged against has none. Give the GGUF that the engine ran as --model."
        ));
    }
    let unknown = |what: &str, error: anyhow::Error| {
        format!(
            "The run's {what} cannot be replayed, so its error cannot be told from a bug's: {error}."
        )
    };
    let activations = match options.activations.as_deref().or(arithmetic.activations()) {
        Some(format) => {
            quantisation::activations(format).map_err(|error| unknown("activations", error))?
        }
        None => Some(Activations::default()),
    };
    let cache = match options.kv_cache.as_deref().or(arithmetic.kv_cache()) {
        Some(format) => {
            quantisation::cache(format).map_err(|error| unknown("key/value cache", error))?
        }
        None => weights.cache.format.map(|format| Cache {
            keys: Some(format),
            values: Some(format),
            ..Cache::default()
        }),
    };
    let has_inputs = weights
        .quantised_ones()
        .any(|weight| weight.input.is_some());
    Ok(Scheme {
        activations: activations.filter(|stated| stated.given.is_some() || has_inputs),
        cache,
        ..Scheme::default()
    })
}
