//! A replay of some tokens only, which takes about as long at any length.
//!
//! Its values have a row for each of those tokens. Only what leads to attention's keys and values
//! is computed for all of them, and that once, with no jitter.

use std::collections::BTreeSet;
use std::sync::Arc;

use ndarray::Axis;

use super::jitter::Jitter;
use super::matrix::copy_with;
use super::value::Value;
use super::variants::Recorded;
use crate::reference::{Matrix, NodeId, Op};

/// Past this many operations, a stretch is replayed as a whole.
const LONGEST: usize = 64;

/// Of a checkpoint's `B·T` rows, in order.
#[derive(Debug, Clone)]
pub struct Sample(pub Arc<[usize]>);

/// The tokens that an operation is computed for.
#[derive(Clone, Copy, Default)]
pub enum Rows<'a> {
    #[default]
    All,
    /// These, in matrices of all rows. The others may hold anything.
    Wanted(&'a [usize]),
    /// These, in matrices of no other rows. Keys and values have all rows.
    Only(&'a [usize]),
}

/// Whether every token of a node's input of this index bears on a token of its result.
pub fn is_attended(op: &Op, index: usize) -> bool {
    matches!(op, Op::Attend(_)) && (index == 1 || index == 2)
}

/// Those of some nodes, which end in the checkpoint, that a sampled replay computes for all tokens.
pub fn whole_nodes(
    run: &dyn Recorded,
    nodes: &[NodeId],
    inputs: impl Fn(NodeId) -> Vec<NodeId>,
) -> BTreeSet<NodeId> {
    let mut whole = BTreeSet::new();
    for &id in nodes.iter().rev() {
        let (op, is_last) = (&run.graph().nodes[id].op, nodes.last() == Some(&id));
        let needs_all = matches!(
            op,
            Op::Module { .. } | Op::Experts { .. } | Op::Choose | Op::LogProb
        );
        if needs_all || (run.is_recorded(id) && !is_last) {
            whole.insert(id);
        }
        let is_whole = whole.contains(&id);
        for (index, input) in inputs(id).into_iter().enumerate() {
            if (is_whole || is_attended(op, index)) && nodes.binary_search(&input).is_ok() {
                whole.insert(input);
            }
        }
    }
    whole
}

impl Sample {
    /// What a sample of a stretch computes for all tokens. `None` where that would leave out much
    /// of the noise, or where a quantiser's scale may depend on other tokens.
    pub fn fits(run: &dyn Recorded, stretch: &[NodeId]) -> Option<BTreeSet<NodeId>> {
        let nodes = &run.graph().nodes;
        let whole = whole_nodes(run, stretch, |id| nodes[id].inputs.clone());
        let is_plain = |&id: &NodeId| {
            let op = &nodes[id].op;
            op.is_linear()
                || matches!(
                    op,
                    Op::RmsNorm { .. } | Op::Embed { .. } | Op::Add | Op::AllReduce
                )
        };
        let is_quantised = |&id: &NodeId| !run.step(id).quantisation.scheme.is_empty();
        let is_apt = stretch.len() <= LONGEST
            && whole.iter().all(|id| is_plain(id) && !run.is_recorded(*id))
            && !stretch.iter().any(is_quantised);
        is_apt.then_some(whole)
    }

    pub fn cut(&self, value: &Value) -> Value {
        value.map(|x| x.select(Axis(0), &self.0))
    }

    /// A value of all `count` rows, with zeros in the others.
    pub fn expand(&self, value: &Value, count: usize) -> Value {
        value.map(|part| scatter(&self.0, part, count))
    }
}

/// `count` rows, of which `part` has these. Zeros that are never written to take no memory.
pub fn scatter(rows: &[usize], part: &Matrix, count: usize) -> Matrix {
    let mut all = Matrix::zeros((count, part.ncols()));
    for (&row, values) in rows.iter().zip(part.rows()) {
        all.row_mut(row).assign(&values);
    }
    all
}

/// Exact keys or values, moved about as far as their product would have been.
pub fn as_product(x: &Matrix, jitter: Jitter) -> Matrix {
    let jitter = jitter.covering_inputs();
    copy_with(x.view(), |_, row| {
        let typical = row.iter().map(|y| y.abs()).sum::<f32>() / row.len() as f32;
        for y in row {
            *y = jitter.round_sum(*y, typical * typical, 1);
        }
    })
}
