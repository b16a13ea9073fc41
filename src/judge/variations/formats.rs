//! Finds the precision of a run whose trace does not declare it.

use std::collections::HashSet;

use anyhow::Result;

use crate::judge::context::Formats;
use crate::judge::recording::Recording;
use crate::quantisation::Scheme;
use crate::reference::{NodeId, Op};
use crate::support::dtype::{Dtype, Precision};

/// A tensor with fewer distinct values than this could fit a narrow format by chance.
const DISTINCT_VALUES: usize = 8;

/// The formats that the trace could have been computed in, the one that it suggests first. Any
/// other is tried only if that one finds something wrong.
pub fn candidates(
    recording: &Recording,
    declared: Option<Precision>,
    scheme: Scheme,
) -> Result<Vec<Formats>> {
    let suggested = declared.map_or_else(|| narrowest_fit(recording), Ok)?;
    let weight_dtype = recording.trace.metadata.weight_dtype;
    let usual = |compute: Precision| Formats {
        compute,
        weights: weight_dtype.unwrap_or(compute.storage()),
        scheme: scheme.beyond(compute),
    };

    // Weights that are wider than the run's format pass as noise. Narrower ones do not.
    let narrower = [Dtype::Bf16, Dtype::F16]
        .into_iter()
        .filter(|&dtype| weight_dtype.is_none() && Precision::from(dtype) < suggested);
    let coarser = [Precision::Tf32, Precision::F16, Precision::Bf16]
        .into_iter()
        .filter(|&precision| declared.is_none() && precision < suggested);
    let narrower = narrower.map(|weights| Formats {
        weights,
        ..usual(suggested)
    });
    Ok([usual(suggested)]
        .into_iter()
        .chain(narrower)
        .chain(coarser.map(usual))
        .collect())
}

/// Too fine a precision makes healthy checkpoints look wrong, so the candidate that stays right
/// the longest is taken for the engine's.
pub fn choose(
    recording: &Recording,
    candidates: &[Formats],
    first_wrong: impl Fn(Formats) -> Result<Option<NodeId>>,
) -> Result<Formats> {
    let (suggested, coarsest) = (candidates[0], candidates[candidates.len() - 1]);
    if candidates.len() == 1 {
        return Ok(suggested);
    }
    let (mut chosen, mut reached) = (suggested, None);
    for &formats in candidates {
        match first_wrong(formats)? {
            None => return Ok(formats),
            wrong if wrong > reached => (chosen, reached) = (formats, wrong),
            _ => {}
        }
    }
    // If nothing computed is right at any precision, nothing vouches for a fine one, and diagnosis
    // needs noise that is wide enough.
    let computed = recording
        .records()
        .find(|&(id, _)| !recording.graph.nodes[id].inputs.is_empty());
    let is_unvouched = suggested.compute == Precision::F32 && reached <= computed.map(|(id, _)| id);
    Ok(if is_unvouched && coarsest.compute != suggested.compute {
        coarsest
    } else {
        chosen
    })
}

/// The narrowest format that some checkpoint's values fit exactly.
fn narrowest_fit(recording: &Recording) -> Result<Precision> {
    let mut narrowest = Precision::F32;
    for (id, _) in recording.records() {
        let node = &recording.graph.nodes[id];
        // These can be mere copies of weights, or whole numbers.
        if node.inputs.is_empty() || node.op == Op::Choose || node.leaf() == "input" {
            continue;
        }
        let live = recording.live_rows(id);
        for shard in recording.shards(id)?.iter() {
            let values = || {
                shard
                    .rows
                    .iter()
                    .filter(|&&row| live[row])
                    .flat_map(|&row| shard.values.row(row))
                    .filter(|x| x.is_finite())
            };
            let mut distinct = HashSet::new();
            if values().any(|x| distinct.insert(x.to_bits()) && distinct.len() >= DISTINCT_VALUES) {
                let fit = [Dtype::Bf16, Dtype::F16]
                    .into_iter()
                    .find(|dtype| values().all(|&x| dtype.round(x) == x));
                narrowest = narrowest.min(fit.unwrap_or(Dtype::F32).into());
            }
        }
        if narrowest == Precision::Bf16 {
            break;
        }
    }
    Ok(narrowest)
}
