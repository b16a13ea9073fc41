//! A mask that follows no rule: each query's keys are chosen so that its heads' results fit.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use ndarray::{Array1, Array2, Axis, s};

use super::attention::attention;
use super::bug::{Bug, Bugs, Description, boxed};
use super::lookup::{self, Keys, is_self_attention};
use super::mask::CAUSE;
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::is_fitted;
use crate::diagnose::passes::Passes;
use crate::reference::NodeId;
use crate::replay::{Call, Replay, Step, Value};
use crate::support::words::{runs, spans};

/// Wrong queries times keys times columns: past this the fit takes more than a second or two.
const MOST_WORK: usize = 1 << 27;
/// A key is shown or hidden only if that lowers the query's squared error by this much, in σ².
const LEAST_GAIN: f64 = 2.0;

struct FreeMask {
    site: NodeId,
    /// The keys of the query at each batch row and column, counted among its request's tokens.
    seen: Arc<BTreeMap<(usize, usize), Vec<usize>>>,
    passes: Arc<Passes>,
}

/// What one head of one query should have given, and gave.
struct Head {
    /// `[keys]`, before they are divided by their sum.
    weights: Array1<f64>,
    /// `[keys, D]`: each key's value less the engine's result, over σ. It is 0 at held-out channels.
    gaps: Array2<f64>,
}

impl Head {
    fn sums(&self, is_seen: &[bool]) -> (Array1<f64>, f64) {
        let seen = Array1::from_iter(is_seen.iter().map(|&is| f64::from(is))) * &self.weights;
        (seen.dot(&self.gaps), seen.sum())
    }
}

/// Where the checkpoint is attention's own result. One head alone would fit many a mask.
pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let (step, context) = (clues.step(), clues.context);
    let (d, length) = (step.head_width(), step.sequence().ids.ncols());
    let columns: usize = clues
        .assessment
        .wrong()
        .map(|own| own.view.columns.len())
        .sum();
    if !is_self_attention(&step)
        || columns < 2 * d
        || clues.wrong.len() * length * columns > MOST_WORK
    {
        return Ok(Vec::new());
    }
    let plan = step.plan(attention(&step)?, step.visible_keys())?;
    let keys = Keys::new(&step, &clues.passes)?;
    let resolve = |&input: &NodeId| Ok(Replay::exact().resolve(context, input)?.remove(0));
    let inputs: Vec<Value> = step
        .node()
        .inputs
        .iter()
        .map(resolve)
        .collect::<Result<_>>()?;
    let group = inputs[0].rank(0).ncols() / inputs[1].rank(0).ncols();

    let mut heads = BTreeMap::<_, Vec<Head>>::new();
    for comparison in clues.assessment.wrong() {
        let view = &comparison.view;
        let [q, k, v] = [0, 1, 2].map(|i| &**inputs[i].rank(view.ranks[0]));
        let turned = step.backend.rotate(&plan, [q, k]);
        let [q, k] = turned.as_ref().map_or([q, k], |[q, k]| [q, k]);
        for (i, &row) in view.rows.iter().enumerate() {
            let at @ (b, column) = (row / length, row % length);
            let Some(query) = keys.query(b, column).filter(|_| clues.wrong.contains(&at)) else {
                continue;
            };
            let places = &keys.places(b)[..query.pass.end];
            for first in (0..view.columns.len() / d).map(|slot| slot * d) {
                let head = view.columns[first] / d;
                let (own, shared) = (head * d..(head + 1) * d, head / group * d);
                let bias = plan
                    .biases
                    .as_ref()
                    .map(|biases| biases.of(b, head, column));
                let scores = Array1::from_iter(places.iter().map(|&t| {
                    let key = k.slice(s![b * length + t, shared..shared + d]);
                    let score = plan.scale * q.slice(s![row, own.clone()]).dot(&key);
                    let score = plan
                        .soft_cap
                        .map_or(score, |cap| cap * (score / cap).tanh());
                    f64::from(score + bias.map_or(0.0, |bias| bias[t]))
                }));
                let largest = scores.fold(f64::MIN, |a, &b| a.max(b));
                let gap = |(key, c): (usize, usize)| {
                    let (value, at) = (v[[b * length + places[key], shared + c]], [i, first + c]);
                    let gap = (value - view.observed[at]) / comparison.sigma[at];
                    if is_fitted(i, first + c) {
                        gap.into()
                    } else {
                        0.0
                    }
                };
                heads.entry(at).or_default().push(Head {
                    weights: (scores - largest).exp(),
                    gaps: Array2::from_shape_fn((places.len(), d), gap),
                });
            }
        }
    }
    let seen = heads.into_iter().filter_map(|((b, column), heads)| {
        Some(((b, column), choose(&heads, keys.query(b, column)?.right)))
    });
    Ok(boxed([FreeMask {
        site: step.id,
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
            let (sum, total) = head.sums(&is_seen);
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
