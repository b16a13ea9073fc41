//! Explains a NaN in attention's result that no value between operations accounts for.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ndarray::s;

use super::bugs::{cache, mask};
use super::clues::Clues;
use super::overflow::{self, F16_MAX};
use crate::outcome::Explanation;
use crate::reference::Op;

/// A score this near a limit may have been rounded to either side of it.
const MARGIN: f32 = 0.02;

/// One head of one query.
struct Head {
    b: usize,
    t: usize,
    head: usize,
    is_finite: bool,
    /// The largest product with a key that it sees, and with any key.
    products: [f32; 2],
}

/// The cause and its explanation, where the checkpoint is attention's own result and is right
/// wherever it is finite.
pub fn explain(clues: &Clues) -> Result<Option<(&'static str, Explanation)>> {
    let Op::Attend(attention) = &clues.step().node().op else {
        return Ok(None);
    };
    let Some(heads) = heads(clues)? else {
        return Ok(None);
    };
    let explanation = |mistake: String, advice: &str| Explanation {
        mistake,
        site: clues.context.name(clues.assessment.id).to_owned(),
        error_over_noise_after: None,
        advice: advice.to_owned(),
    };
    let spoilt_rows = heads.iter().filter(|head| !head.is_finite);
    if BTreeSet::from_iter(spoilt_rows.map(|head| head.b)) == spoilt_padding(clues)? {
        let mistake = "The keys or values of padding are not finite, and the mask does not keep them out: just the requests with such padding are not finite.";
        let advice = "A weight of 0 times NaN is NaN. Padding turns NaN where all of its keys are masked with -inf: let each padded position see itself, or zero its result.";
        return Ok(Some((mask::CAUSE, explanation(mistake.to_owned(), advice))));
    }
    let limits = [
        (F16_MAX, "before they are scaled", "the scores"),
        (
            F16_MAX / attention.scale,
            "once they are scaled",
            "the scores",
        ),
        (
            F16_MAX.ln() / attention.scale,
            "in f16, with the largest not subtracted first",
            "the exponentials",
        ),
        (
            f32::MAX.ln() / attention.scale,
            "with the largest not subtracted first",
            "the exponentials",
        ),
    ];
    for (limit, how, what) in limits {
        // Infinity at a masked key spoils the query only where the mask is added.
        let fits = |head: &Head| {
            let [seen, any] = head.products.map(|product| product / limit);
            match head.is_finite {
                true => seen < 1.0 + MARGIN,
                false => any > 1.0 - MARGIN || (limit >= F16_MAX && seen < MARGIN - 1.0),
            }
        };
        // Where all is lost, any low limit fits.
        if heads.iter().all(fits) && (limit >= F16_MAX || heads.iter().any(|head| head.is_finite)) {
            let largest = heads.iter().fold(0.0, |largest: f32, head| {
                largest.max(head.products[0].abs())
            });
            let mistake = format!(
                "Products of queries and keys reach {largest:.0}, and just the queries for which {what} overflow, {how}, are not finite."
            );
            let advice = "Compute the scores and the softmax in f32, or scale the queries before the product, and subtract the largest score.";
            return Ok(Some((overflow::CAUSE, explanation(mistake, advice))));
        }
    }

    // What is in a cache stays there, and spoils every later step of that head.
    let (passes, spoilt) = (clues.own_passes(), || {
        heads.iter().filter(|head| !head.is_finite)
    });
    let mut firsts = BTreeMap::new();
    for head in spoilt() {
        let first = firsts.entry((head.b, head.head)).or_insert(head.t);
        *first = head.t.min(*first);
    }
    let lasts = |head: &Head| {
        firsts
            .get(&(head.b, head.head))
            .is_none_or(|&first| head.t < first || !head.is_finite)
    };
    let first = firsts.values().copied().min().unwrap_or(0);
    let is_in_cache = !attention.is_cross
        && heads.iter().all(lasts)
        && spoilt().all(|head| passes[[head.b, head.t]].is_cached)
        && spoilt().any(|head| head.t > first);
    let mistake = format!(
        "From position {first} on, every cached step of these heads reads NaN, although all keys and values were finite as they were computed."
    );
    Ok(is_in_cache.then(|| (cache::CAUSE, explanation(mistake, cache::ADVICE))))
}

/// The batch rows in whose padding a recorded key or value is not finite.
fn spoilt_padding(clues: &Clues) -> Result<BTreeSet<usize>> {
    let (recording, mut rows) = (clues.context.recording, BTreeSet::new());
    for &id in &clues.step().node().inputs[1..3] {
        let (live, (_, length)) = (recording.live_rows(id), recording.shape(id));
        for shard in recording.shards(id)?.iter() {
            let is_spoilt = |&&row: &&usize| shard.values.row(row).iter().any(|x| !x.is_finite());
            let padding = shard.rows.iter().filter(|&&row| !live[row]);
            rows.extend(padding.filter(is_spoilt).map(|row| row / length));
        }
    }
    Ok(rows)
}

/// Those of the wrong ranks, unless some head is finite and wrong.
fn heads(clues: &Clues) -> Result<Option<Vec<Head>>> {
    let step = clues.step();
    let (Op::Attend(attention), true) = (
        &step.node().op,
        clues.steps().all(|own| !own.node().op.is_linear()),
    ) else {
        return Ok(None);
    };
    let (plan, d) = (
        step.plan(attention, step.visible_keys())?,
        step.head_width(),
    );
    let inputs = clues.values(&step.node().inputs[..2])?;
    let (queries, keys) = (step.sequence().ids.ncols(), plan.visible.ncols());
    let mut found = Vec::new();
    for comparison in clues.assessment.wrong() {
        let (view, z) = (&comparison.view, comparison.z(&comparison.view.observed));
        let [q, k] = [0, 1].map(|i| &**inputs[i].rank(view.ranks[0]));
        let turned = step.backend.rotate(&plan, [q, k]);
        let [q, k] = turned.as_ref().map_or([q, k], |[q, k]| [q, k]);
        for (i, &row) in view.rows.iter().enumerate() {
            let (b, t) = (row / queries, row % queries);
            for first in (0..view.columns.len() / d).map(|slot| slot * d) {
                let (head, z) = (view.columns[first] / d, z.slice(s![i, first..first + d]));
                let is_finite = z.iter().all(|z| z.is_finite());
                if is_finite && z.iter().any(|&z| comparison.is_past_peak(z)) {
                    return Ok(None);
                }
                let shared = head / (q.ncols() / k.ncols()) * d;
                let all = k.slice(s![b * keys..(b + 1) * keys, shared..shared + d]);
                let all = all.dot(&q.slice(s![row, head * d..(head + 1) * d]));
                let is_seen = |&key: &usize| plan.visible[[b, key]] && (key <= t || !plan.causal);
                let seen = || (0..keys).filter(is_seen).map(|key| all[key]);
                let products = [
                    seen().fold(f32::MIN, f32::max),
                    all.fold(f32::MIN, |a, &b| a.max(b)),
                ];
                found.push(Head {
                    b,
                    t,
                    head,
                    is_finite,
                    products,
                });
            }
        }
    }
    Ok(Some(found))
}
