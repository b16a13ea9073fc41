//! An operation, and one replay's inputs to it.

use std::borrow::Cow;

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::quantised::Quantisation;
use crate::reference::{Batch, Graph, Matrix, Node, NodeId, Sequence};
use crate::replay::backend::Backend;
use crate::replay::jitter::Jitter;
use crate::replay::layout::Layout;
use crate::replay::sample::Rows;
use crate::replay::value::Value;
use crate::replay::weights::HeldWeights;
use crate::support::dtype::Precision;
use crate::support::simd::combine;

/// One replay's inputs to an operation.
#[derive(Debug, Clone)]
pub struct Call {
    pub inputs: Vec<Value>,
    pub jitter: Jitter,
}

impl Call {
    pub fn exact(inputs: Vec<Value>) -> Self {
        let jitter = Jitter::EXACT;
        Self { inputs, jitter }
    }

    pub fn input(&self, index: usize, rank: usize) -> &Matrix {
        self.inputs[index].rank(rank)
    }
}

/// An operation with all that it needs but its inputs. Each method takes several calls and gives
/// a value for each. Those besides [`Step::run`] take what a suspected bug would change.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub backend: &'a dyn Backend,
    pub graph: &'a Graph,
    pub id: NodeId,
    pub batch: &'a Batch,
    pub weights: &'a HeldWeights<'a>,
    /// What the run was computed in.
    pub precision: Precision,
    pub layout: &'a Layout,
    /// The number in the trace of each of its ranks. With pipeline stages that is another.
    pub stage: &'a [usize],
    /// Logits before this position are left at zero: a prompt's are large, and seldom recorded.
    pub first_logits: usize,
    pub rows: Rows<'a>,
    pub sums_attention_in_f16: bool,
    pub quantisation: Quantisation<'a>,
}

impl<'a> Step<'a> {
    pub fn node(&self) -> &'a Node {
        &self.graph.nodes[self.id]
    }

    pub fn sequence(&self) -> &'a Sequence {
        &self.batch.sequences[self.node().sequence]
    }

    /// The name of the node's weight.
    pub fn weight(&self) -> Result<&'a str> {
        let node = self.node();
        node.op
            .weight()
            .with_context(|| format!("{} has no weight", node.name()))
    }

    pub fn ranks(&self) -> usize {
        self.layout.columns.len()
    }

    pub fn global_rank(&self, rank: usize) -> usize {
        self.stage.get(rank).copied().unwrap_or(rank)
    }

    /// A rank's columns of the node, or of a row-parallel layer's input.
    pub fn columns(&self, rank: usize) -> Cow<'a, [usize]> {
        self.layout.of_node(self.graph, self.id, rank)
    }

    /// 1 outside attention.
    pub fn head_width(&self) -> usize {
        self.graph.axis(self.id).map_or(1, |axis| axis.unit_width)
    }

    /// Whether several ranks hold copies of one key/value head.
    pub fn has_copies(&self) -> bool {
        let held = (0..self.ranks()).map(|rank| self.columns(rank).len());
        self.node().is_derived() && held.sum::<usize>() > self.node().width
    }
}

/// Runs an operation that needs no communication, once for all ranks that agree.
pub fn each_rank(calls: &[Call], f: impl Fn(&Call, usize) -> Matrix + Sync) -> Vec<Value> {
    calls
        .par_iter()
        .map(|call| Value::for_ranks(&call.inputs, |rank| f(call, rank)))
        .collect()
}

/// The elementwise sum of at least one term, in an order that the jitter picks.
pub fn sum(terms: &[&Matrix], jitter: Jitter) -> Matrix {
    let first = jitter.choose(terms.len());
    let mut total = terms[first].clone();
    for i in 1..terms.len() {
        let jitter = jitter.at(i as u64);
        let term = terms[(first + i) % terms.len()];
        combine(&mut total, term, move |sum, x| jitter.round(sum + x));
    }
    total
}
