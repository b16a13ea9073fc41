//! What a wrong checkpoint shows before any bug is tried on it.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use ndarray::Array2;

use super::costs;
use super::passes::{Pass, Passes};
use super::patterns::Region;
use crate::judge::{Assessment, Comparator, ReplayContext, wrong_lines};
use crate::outcome::Status;
use crate::reference::{NodeId, Op};
use crate::replay::{Recorded, Replay, Step, Value};

/// Fewer wrong tokens than this prove nothing alone.
const LEAST_IN_PASS: usize = 4;

pub struct Clues<'c> {
    pub context: &'c ReplayContext<'c>,
    pub assessment: &'c Assessment,
    sampled: Option<Assessment>,
    pub passes: Arc<Passes>,
    /// The batch row and column of each token that is wrong on some rank.
    pub wrong: BTreeSet<(usize, usize)>,
}

/// Those of the node's `B·T` that are wrong on some rank.
fn wrong_rows(assessment: &Assessment) -> BTreeSet<usize> {
    BTreeSet::from_iter(assessment.wrong().flat_map(|comparison| {
        (wrong_lines(comparison, 1).0.into_iter()).map(|i| comparison.view.rows[i])
    }))
}

impl<'c> Clues<'c> {
    pub fn new(context: &'c ReplayContext<'c>, assessment: &'c Assessment) -> Self {
        let (_, length) = context.recording.shape(assessment.id);
        let rows = wrong_rows(assessment);
        Self {
            context,
            assessment,
            sampled: costs::sampled(context, assessment, &rows),
            passes: Arc::new(Passes::new(context, assessment.id)),
            wrong: rows
                .iter()
                .map(|row| (row / length, row % length))
                .collect(),
        }
    }

    /// What hypotheses are tried on: the checkpoint, or some tokens of a long one.
    pub fn probe(&self) -> &Assessment {
        self.sampled.as_ref().unwrap_or(self.assessment)
    }

    /// The checkpoint's own operation.
    pub fn step(&self) -> Step<'c> {
        self.context.step(self.assessment.id)
    }

    pub fn steps(&self) -> impl Iterator<Item = Step<'c>> + '_ {
        (self.assessment.stretch.nodes.iter()).map(|&id| self.context.step(id))
    }

    /// The engine's values of these nodes, replayed exactly where the trace lacks them.
    pub fn values(&self, ids: &[NodeId]) -> Result<Vec<Value>> {
        let resolve = |&id: &NodeId| Ok(Replay::exact().resolve(self.context, id)?.remove(0));
        ids.iter().map(resolve).collect()
    }

    /// The next checkpoint that is compared.
    pub fn next(&self) -> Option<NodeId> {
        let mut later = self.assessment.id + 1..self.context.graph.nodes.len();
        later.find(|&id| self.context.is_comparable(id))
    }

    /// Whether that is wrong too, replayed from this one as the engine has it.
    pub fn is_next_wrong(&self) -> Result<bool> {
        let context = self.context;
        let Some(next) = self.next().filter(|&next| context.has_weights(next)) else {
            return Ok(false);
        };
        let assessment = Comparator::new(context, None).assess(context, next)?;
        Ok(assessment.status() == Some(Status::Wrong))
    }

    pub fn is_at_attention(&self) -> bool {
        matches!(self.step().node().op, Op::Attend(_))
    }

    /// `[B, T]`, of the checkpoint's stack.
    pub fn own_passes(&self) -> &Array2<Pass> {
        &self.passes.0[self.step().node().sequence]
    }

    /// The rows of the first wrong request, up to the end of its first wrong pass, if enough of
    /// them are wrong, and others are too.
    pub fn first_pass(&self) -> Option<Range<usize>> {
        let passes = self.own_passes();
        let at @ (b, _) = *(self.wrong.iter()).min_by_key(|&&at| passes[at].columns.start)?;
        let end = passes[at].columns.end;
        let count = self.wrong.range((b, 0)..(b, end)).count();
        let first = b * passes.ncols();
        ((LEAST_IN_PASS..self.wrong.len()).contains(&count)).then_some(first..first + end)
    }

    pub fn is_all_zero(&self) -> bool {
        let mut regions = self.assessment.wrong().map(Region::new);
        regions.all(|region| region.observed.iter().all(|&x| x == 0.0))
    }

    pub fn first_column(&self) -> usize {
        self.wrong.iter().map(|&(_, t)| t).min().unwrap_or(0)
    }

    /// The fewest tokens that precede a wrong one in its request.
    pub fn first_index(&self) -> usize {
        let sequence = self.step().sequence();
        let index = |&(b, t): &(usize, usize)| sequence.places(b).take_while(|&u| u < t).count();
        let rows = BTreeSet::from_iter(self.wrong.iter().map(|&(b, _)| b));
        let firsts = (rows.into_iter()).filter_map(|b| self.wrong.range((b, 0)..).next());
        firsts.map(index).min().unwrap_or(0)
    }
}
