//! A bug at some places, and the test of whether it reproduces the engine's tensor.

use std::sync::Arc;

use anyhow::Result;
use ndarray::Zip;

use super::bugs::{Bug, Description};
use super::confinement::Confinement;
use crate::judge::{Assessment, Comparator, ReplayContext, Test, in_order_of, relative_size};
use crate::outcome::Status;
use crate::reference::{Graph, NodeId};
use crate::replay::{Call, OpOverride, Recorded, ReplayVariant, Step, Value};

/// Where a bug changes the tensor, it must leave at most this share of the error.
const LEFT_OVER: f64 = 1.0 / 3.0;
/// If it changes fewer elements than this, a near miss could be chance, and it may leave only
/// the square of that share.
const LEAST_CHANGED: usize = 4;
/// Where the bug makes the stretch too noisy to judge, at most this share of the whole error.
const LEFT_OVER_IF_NOISY: f64 = 0.15;
/// The RMS of z that may remain. The judge's limit can be far wider, because a false alarm costs
/// more than a miss; here a wrong name costs more than none.
const MOST_RMS: f64 = 1.5;

#[derive(Clone)]
pub struct Hypothesis {
    pub bug: Arc<dyn Bug>,
    /// In order, and never empty.
    pub sites: Vec<NodeId>,
    pub confinement: Confinement,
}

impl OpOverride for Hypothesis {
    fn replaces(&self, id: NodeId) -> bool {
        self.sites.binary_search(&id).is_ok()
    }

    fn extra_input(&self, graph: &Graph, id: NodeId) -> Option<NodeId> {
        self.bug.extra_input(graph, id)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        self.confinement.run(&*self.bug, step, calls)
    }
}

impl Hypothesis {
    pub fn new(bug: Arc<dyn Bug>, sites: Vec<NodeId>) -> Self {
        let confinement = Confinement::default();
        Self {
            bug,
            sites,
            confinement,
        }
    }

    pub fn with(&self, bug: Arc<dyn Bug>) -> Self {
        Self {
            bug,
            ..self.clone()
        }
    }

    pub fn confined(&self, confinement: Confinement) -> Self {
        Self {
            confinement,
            ..self.clone()
        }
    }

    pub fn describe(&self, context: &ReplayContext) -> Description {
        let step = context.step(self.sites[0]);
        self.confinement.qualify(&step, self.bug.describe(&step))
    }

    /// Judges the checkpoint again with the bug in the reference, and gives the error over noise
    /// that remains, if it passes.
    pub fn prove(&self, context: &ReplayContext, before: &Assessment) -> Result<Option<f64>> {
        let mut after = Comparator::new(context, Some(self)).assess(context, before.id)?;
        if let Some(scope) = &before.scope {
            after = after.within(scope);
        }
        let gap = |assessment: &Assessment| {
            let gaps = assessment.comparisons.iter().filter_map(|c| {
                relative_size(&(&*c.view.observed - &*c.expected), &c.view.observed)
            });
            gaps.fold(0.0, f64::max)
        };
        let is_close = after
            .comparisons
            .iter()
            .all(|comparison| comparison.scores.rms <= MOST_RMS && !comparison.view.summed);
        let passes = match after.status() {
            Some(Status::Ok) => true,
            // A bug can make the model so sensitive that its noise proves nothing. Then the match
            // must speak for itself.
            Some(Status::Unjudged) => gap(&after) <= LEFT_OVER_IF_NOISY * gap(before).min(1.0),
            _ => false,
        };
        Ok(after.error_over_noise().filter(|_| is_close && passes))
    }

    /// The operations that it is in, as one name with `*` where they differ.
    pub fn site(&self, context: &ReplayContext) -> String {
        let names: Vec<Vec<&str>> = self
            .sites
            .iter()
            .map(|&id| context.graph.nodes[id].name().split('.').collect())
            .collect();
        let length = names.iter().map(Vec::len).max().unwrap_or(0);
        let segment = |i: usize| {
            names[0]
                .get(i)
                .copied()
                .filter(|first| names.iter().all(|name| name.get(i) == Some(first)))
        };
        let mut segments: Vec<&str> = (0..length).map(|i| segment(i).unwrap_or("*")).collect();
        segments.dedup_by(|a, b| *a == "*" && *b == "*");
        segments.join(".")
    }
}

/// Each change's value for a checkpoint, without rounding.
pub fn replay_exactly(
    context: &ReplayContext,
    assessment: &Assessment,
    changes: &[&impl OpOverride],
) -> Result<Vec<Value>> {
    let variants = changes.iter().map(|&change| ReplayVariant {
        seed: None,
        change: Some(change),
    });
    (assessment.replay(variants.collect())).compute(context, assessment.id)
}

/// The RMS of z between the engine's tensor and `value`, if `value` is clearly closer to it than
/// the replay with no bug.
pub fn distance(assessment: &Assessment, value: &Value) -> Option<f64> {
    let (mut count, mut squares) = (0, 0.0);
    let (mut changed, mut before, mut after) = (0, 0.0, 0.0);
    for comparison in &assessment.comparisons {
        let (observed, mut own) = (&comparison.view.observed, comparison.view.of(value));
        if comparison.test == Test::Choice {
            own = in_order_of(observed, &own);
        }
        let (error, change) = (comparison.z(observed), comparison.z(&own));
        Zip::from(&error).and(&change).for_each(|&error, &change| {
            let left = f64::from(error - change).powi(2);
            (count, squares) = (count + 1, squares + left);
            if change.abs() > 1.0 {
                (changed, before, after) =
                    (changed + 1, before + f64::from(error).powi(2), after + left);
            }
        });
    }
    let share = LEFT_OVER.powi(if changed < LEAST_CHANGED { 2 } else { 1 });
    let is_closer = changed > 1 && after <= share * share * before && squares.is_finite();
    is_closer.then(|| (squares / f64::from(count)).sqrt())
}
