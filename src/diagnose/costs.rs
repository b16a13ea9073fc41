//! What trying a hypothesis takes. It is counted, not timed, so that a diagnosis is the same on
//! every machine.

use std::collections::BTreeSet;

use super::hypothesis::Hypothesis;
use crate::judge::{Assessment, ReplayContext, rows_of, spread};
use crate::reference::{NodeId, Op};
use crate::replay::Sample;

/// A budget, in multiply-adds. This much takes a few seconds on two cores.
const BUDGET: f64 = 2e11;
/// On a sample of tokens, a budget is at least this many replays of the stretch, however wide it is.
const REPLAYS: f64 = 300.0;
/// A sample has as many tokens as this much work is enough for, and no fewer than the next.
const WORK_OF_SAMPLE: f64 = 5e7;
const LEAST_SAMPLE: usize = 12;

/// About how many multiply-adds an operation takes for one token.
fn work(context: &ReplayContext, id: NodeId) -> f64 {
    let nodes = &context.graph.nodes;
    let terms = match nodes[id].op {
        Op::ColumnLinear { .. } | Op::RowLinear { .. } => nodes[nodes[id].inputs[0]].width,
        Op::Attend(_) => 8 * context.recording.shape(nodes[id].inputs[1]).1,
        Op::Module { mixes: true, .. } => 8 * context.recording.shape(id).1,
        // A few experts, each of three products that are about as wide as the residual.
        Op::Experts { .. } => 3 * nodes[nodes[id].inputs[1]].width * nodes[id].width,
        _ => 0,
    };
    // Elementwise work is far slower than a matrix product's.
    nodes[id].width as f64 * (terms as f64 + 200.0)
}

/// The checkpoint at the tokens that hypotheses are tried on, if those are not all: the first of
/// the `wrong` rows, others from all over, and some that are right.
pub fn sampled(
    context: &ReplayContext,
    assessment: &Assessment,
    wrong: &BTreeSet<usize>,
) -> Option<Assessment> {
    let stretch = assessment.stretch.nodes.iter();
    let of_token: f64 = stretch.map(|&id| work(context, id)).sum();
    let count = ((WORK_OF_SAMPLE / of_token) as usize).max(LEAST_SAMPLE);
    let all = rows_of(assessment.comparisons.iter().map(|own| &own.view));
    let (wrong, right): (Vec<_>, Vec<_>) = all.iter().partition(|row| wrong.contains(row));
    let mut rows = &spread(&wrong, count / 2) | &spread(&right, count / 4);
    rows.extend(wrong.iter().take(count / 4));
    (all.len() > 2 * count).then(|| assessment.on(context, rows))?
}

/// What replaying a hypothesis on one stretch takes, in budgets.
pub struct Costs<'c> {
    context: &'c ReplayContext<'c>,
    stretch: &'c [NodeId],
    /// Of each of its operations.
    work: Vec<f64>,
    budget: f64,
}

impl<'c> Costs<'c> {
    pub fn new(context: &'c ReplayContext<'c>, assessment: &'c Assessment) -> Self {
        let (stretch, sample) = (&assessment.stretch.nodes, assessment.sample.as_ref());
        let whole = Sample::fits(context, stretch).unwrap_or_default();
        let of_node = |&id: &NodeId| {
            let (batch, positions) = context.recording.shape(id);
            let sample = sample.filter(|_| !whole.contains(&id));
            let tokens = sample.map_or(batch * positions, |sample| sample.0.len());
            let fixed = match context.graph.nodes[id].op {
                Op::Module { .. } | Op::Experts { .. } => 3e7,
                _ => 3e5,
            };
            tokens as f64 * work(context, id) + fixed
        };
        let tokens = sample.map_or(0, |sample| sample.0.len()) as f64;
        let of_sample: f64 = stretch.iter().map(|&id| tokens * work(context, id)).sum();
        Self {
            context,
            stretch,
            work: stretch.iter().map(of_node).collect(),
            budget: BUDGET.max(REPLAYS * of_sample),
        }
    }

    pub fn of(&self, hypothesis: &Hypothesis) -> f64 {
        let nodes = &self.context.graph.nodes;
        // A changed weight is copied, and shares its product with no other replay.
        let weights = (hypothesis.sites.iter())
            .filter_map(|&id| self.context.weights.shape(nodes[id].op.weight()?).ok());
        let mut total: f64 = weights
            .map(|[rows, columns]| 60.0 * (rows * columns) as f64)
            .sum();
        let mut changed = BTreeSet::from_iter(hypothesis.sites.iter().copied());
        let last = self.stretch.last();
        for (id, work) in self.stretch.iter().zip(&self.work) {
            let follows = nodes[*id].inputs.iter().any(|x| changed.contains(x));
            if follows || changed.contains(id) || Some(id) == last {
                changed.insert(*id);
                total += work;
            }
        }
        total / self.budget
    }

    /// Of the rounded replays that screen it.
    pub fn of_proof(&self, hypothesis: &Hypothesis) -> f64 {
        5.0 * self.of(hypothesis)
    }
}
