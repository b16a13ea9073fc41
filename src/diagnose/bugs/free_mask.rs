//! A mask that follows no rule: each query's keys are chosen so that its heads' results fit.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use ndarray::{Array1, Axis};

use super::bug::{Bug, Bugs, Description, boxed};
use super::lookup::{self, Keys};
use super::mask::CAUSE;
use super::queries::{self, Head};
use crate::diagnose::clues::Clues;
use crate::diagnose::passes::Passes;
use crate::reference::NodeId;
use crate::replay::{Call, Step, Value};
use crate::support::words::{runs, spans};

/// A key is shown or hidden only if that lowers the query's squared error by this much, in σ².
const LEAST_GAIN: f64 = 2.0;

struct FreeMask {
    site: NodeId,
    /// The keys of the query at each batch row and column, counted among its request's tokens.
    seen: Arc<BTreeMap<(usize, usize), Vec<usize>>>,
    passes: Arc<Passes>,
}

pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let Some(keys) = queries::keys(clues)? else {
        return Ok(Vec::new());
    };
    let wrong = Vec::from_iter(clues.wrong.iter().copied());
    let heads = queries::heads(clues, &keys, &wrong, |query| {
        let slots = query.slots(0..query.pass.end).into_iter();
        slots.map(|slot| slot.key).collect()
    })?;
    let seen = heads.into_iter().filter_map(|((b, column), heads)| {
        Some(((b, column), choose(&heads, keys.query(b, column)?.right)))
    });
    Ok(boxed([FreeMask {
        site: clues.assessment.id,
        seen: Arc::new(seen.collect()),
        passes: Arc::clone(&clues.passes),
    }]))
}

/// From the right keys, from all and from the best one alone, shows or hides a key at a time.
fn choose(heads: &[Head], right: std::ops::Range<usize>) -> Vec<usize> {
    let count = heads[0].weights.len();
    let alone = |key: usize| -> f64 {
        let gaps = heads.iter().map(|head| head.gaps.row(key));
        gaps.map(|gap| gap.dot(&gap)).sum()
    };
    let best = (0..count)
        .min_by(|&a, &b| alone(a).total_cmp(&alone(b)))
        .unwrap_or(0);
    let improved = [right, 0..count, best..best + 1].map(|start| {
        improve(
            heads,
            Vec::from_iter((0..count).map(|key| start.contains(&key))),
        )
    });
    let closest = improved
        .into_iter()
        .reduce(|a, b| if b.0 + LEAST_GAIN < a.0 { b } else { a });
    let is_seen = closest.map(|(_, is_seen)| is_seen).unwrap_or_default();
    (0..count).filter(|&key| is_seen[key]).collect()
}

fn improve(heads: &[Head], mut is_seen: Vec<bool>) -> (f64, Vec<bool>) {
    let mut left = f64::INFINITY;
    for _ in 0..2 * is_seen.len().min(64) {
        // The squared error with each key changed, from the sums as they are.
        let mut changed = Array1::<f64>::zeros(is_seen.len());
        left = 0.0;
        for head in heads {
            let (sum, total) = head.sums((0..is_seen.len()).filter(|&key| is_seen[key]));
            left += sum.dot(&sum) / (total * total);
            for (key, gap) in head.gaps.axis_iter(Axis(0)).enumerate() {
                let weight = head.weights[key] * if is_seen[key] { -1.0 } else { 1.0 };
                let squares = sum
                    .iter()
                    .zip(gap)
                    .map(|(sum, gap)| (sum + weight * gap).powi(2));
                changed[key] += squares.sum::<f64>() / (total + weight).powi(2);
            }
        }
        let finite = (0..is_seen.len()).filter(|&key| changed[key].is_finite());
        match finite.min_by(|&a, &b| changed[a].total_cmp(&changed[b])) {
            Some(key) if changed[key] + LEAST_GAIN < left => is_seen[key] ^= true,
            _ => break,
        }
    }
    (left, is_seen)
}

impl Bug for FreeMask {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        "free"
    }

    fn is_flexible(&self) -> bool {
        true
    }

    fn applies(&self, step: &Step) -> bool {
        step.id == self.site
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let seen = Arc::clone(&self.seen);
        lookup::attend(step, calls, &self.passes, move |query| {
            match seen.get(&(query.b, query.column())) {
                Some(seen) => query.slots(seen.iter().copied()),
                None => query.slots(query.right.clone()),
            }
        })
    }

    fn describe(&self, step: &Step) -> Description {
        let example = || {
            let (keys, (&(b, column), seen)) = (
                Keys::new(step, &self.passes).ok()?,
                self.seen.last_key_value()?,
            );
            let words = |indices: &mut dyn Iterator<Item = usize>| {
                spans(
                    "position",
                    &runs(&Vec::from_iter(indices.map(|i| keys.places(b)[i]))),
                    4,
                )
            };
            Some(format!(
                ": the query at position {column} of batch row {b} sees {} in place of {}",
                words(&mut seen.iter().copied()),
                words(&mut keys.query(b, column)?.right)
            ))
        };
        Description::of_engine(
            step,
            format!(
                "has another mask than the model's{}",
                example().unwrap_or_default()
            ),
            "Check how the mask is built, and its strides in the kernel. Keys that get no weight anyway may be listed either way.",
        )
    }
}
