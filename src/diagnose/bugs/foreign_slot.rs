//! One slot of the cache that holds a key and a value which are nowhere in the trace.
//!
//! Every query then gives some weight to one unknown value, and the rest to the right ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use ndarray::{Array1, Zip, s};

use super::bug::{Bug, Bugs, Description, boxed};
use super::cache::{ADVICE, CAUSE};
use super::lookup;
use super::queries::{self, Head};
use crate::diagnose::clues::Clues;
use crate::diagnose::passes::Passes;
use crate::reference::NodeId;
use crate::replay::{Call, Step, Value};

const ROUNDS: usize = 40;
/// Fewer queries leave too little to check the unknown value on.
const LEAST_QUERIES: usize = 4;
/// The slot's own token must be missed: with it seen too, this many times the error must remain.
const MISSED: f64 = 4.0;

/// By batch row, column and head: the weight of the unknown value, and that value, `[D]`.
type Mixture = BTreeMap<(usize, usize, usize), (f32, Array1<f32>)>;

struct ForeignSlot {
    site: NodeId,
    /// For a request, the slot's column.
    slots: Arc<BTreeMap<usize, usize>>,
    mixture: Arc<Mixture>,
    passes: Arc<Passes>,
}

pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let Some(keys) = queries::keys(clues)? else {
        return Ok(Vec::new());
    };
    let (mut slots, mut mixture) = (BTreeMap::new(), Mixture::new());
    for b in BTreeSet::from_iter(clues.wrong.iter().map(|&(b, _)| b)) {
        let first = (clues.wrong.range((b, 0)..).next()).and_then(|&(b, t)| keys.query(b, t));
        let (places, cached) = (keys.places(b), first.map_or(0, |query| query.pass.start));
        let at = Vec::from_iter(places[cached..].iter().map(|&t| (b, t)));
        let tokens = Vec::from_iter(places.iter().map(|t| Some(b * keys.length + t)));
        let heads = queries::heads(clues, &keys, &at, |_| tokens.clone())?;
        if heads.len() < LEAST_QUERIES {
            return Ok(Vec::new());
        }
        let without = |slot: Option<usize>| {
            let mut groups = BTreeMap::<usize, Vec<Rest>>::new();
            for (&(b, t), heads) in &heads {
                let seen = keys.query(b, t).map_or(0..0, |query| query.right);
                for head in heads {
                    let (sum, total) = head.sums(seen.clone().filter(|&key| Some(key) != slot));
                    let (at, gap) = ((b, t, head.head), sum / total);
                    groups
                        .entry(head.shared)
                        .or_default()
                        .push(Rest { at, head, gap });
                }
            }
            let mut mixture = Mixture::new();
            let left: f64 = groups.values().map(|rests| fit(rests, &mut mixture)).sum();
            (left, mixture)
        };
        let fits = (0..cached).map(|slot| (slot, without(Some(slot))));
        let finite = fits.filter(|(_, (left, _))| left.is_finite());
        match finite.min_by(|a, b| a.1.0.total_cmp(&b.1.0)) {
            Some((slot, (left, own))) if MISSED * left < without(None).0 => {
                slots.insert(b, places[slot]);
                mixture.extend(own);
            }
            _ => return Ok(Vec::new()),
        }
    }
    Ok(boxed([ForeignSlot {
        site: clues.assessment.id,
        slots: Arc::new(slots),
        mixture: Arc::new(mixture),
        passes: Arc::clone(&clues.passes),
    }]))
}

/// What a head makes of the other slots: that result less the engine's, scaled as its gaps are.
struct Rest<'h> {
    at: (usize, usize, usize),
    head: &'h Head,
    gap: Array1<f64>,
}

/// Fits one value and each head's weight of it, in turns. Gives the squared error that is left.
fn fit(rests: &[Rest], mixture: &mut Mixture) -> f64 {
    let d = rests[0].gap.len();
    let (mut weights, mut value) = (vec![0.5; rests.len()], Array1::<f64>::zeros(d));
    let mut left = 0.0;
    for _ in 0..ROUNDS {
        // The error is (1 − w)·gap + w·scale·(value − observed).
        let (mut sums, mut squares) = (Array1::<f64>::zeros(d), Array1::<f64>::zeros(d));
        for (Rest { head, gap, .. }, w) in rests.iter().zip(&weights) {
            let (channels, own) = (Zip::from(&mut sums).and(&mut squares), &head.observed);
            (channels.and(&head.scale).and(own).and(gap)).for_each(|sum, square, s, x, gap| {
                *sum += w * s * (w * s * x - (1.0 - w) * gap);
                *square += (w * s).powi(2);
            });
        }
        value = sums / (squares + f64::MIN_POSITIVE);
        left = 0.0;
        for (Rest { head, gap, .. }, w) in rests.iter().zip(&mut weights) {
            let toward = (&value - &head.observed) * &head.scale - gap;
            *w = (-toward.dot(gap) / (toward.dot(&toward) + f64::MIN_POSITIVE)).clamp(0.0, 1.0);
            left += (toward * *w + gap).pow2().sum();
        }
    }
    let value = value.mapv(|x| x as f32);
    let pairs = rests.iter().zip(weights);
    mixture.extend(pairs.map(|(rest, w)| (rest.at, (w as f32, value.clone()))));
    left
}

impl Bug for ForeignSlot {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        "foreign"
    }

    fn is_flexible(&self) -> bool {
        true
    }

    fn reweighs(&self) -> bool {
        false
    }

    fn applies(&self, step: &Step) -> bool {
        step.id == self.site
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let slots = Arc::clone(&self.slots);
        let rests = lookup::attend(step, calls, &self.passes, move |query| {
            let mut seen = query.slots(query.right.clone());
            seen.retain(|slot| slots.get(&query.b) != Some(&slot.column));
            seen
        })?;
        let (d, length) = (step.head_width(), step.sequence().ids.ncols());
        let mix = |((right, rest), call): ((Value, Value), &Call)| {
            Value::for_ranks(&[right.clone(), rest.clone()], |rank| {
                let mut result = (**right.rank(rank)).clone();
                for (&(b, t, head), (weight, value)) in &*self.mixture {
                    let at = s![b * length + t, head * d..(head + 1) * d];
                    let mixed = &rest.rank(rank).slice(at) * (1.0 - weight) + value * *weight;
                    result
                        .slice_mut(at)
                        .assign(&mixed.mapv(|x| call.jitter.round(x)));
                }
                result
            })
        };
        let pairs = step.run(calls)?.into_iter().zip(rests);
        Ok(pairs.zip(calls).map(mix).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let places = (self.slots.iter()).map(|(b, t)| format!("position {t} of batch row {b}"));
        let does = format!(
            "reads from its cache, at {}, a key and a value that are not that token's",
            Vec::from_iter(places.take(4)).join(" and ")
        );
        Description::of_engine(step, does, ADVICE)
    }
}
