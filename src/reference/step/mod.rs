//! One operation, applied to the state of each rank.

mod heads;
mod projection;

use std::borrow::Cow;

use anyhow::Result;
use ndarray::{ArrayView1, Axis};
use rayon::prelude::*;

use super::batch::{Batch, Sequence};
use super::graph::{Graph, Node, NodeId, Op};
use super::ops;
use super::tap::Tap;
use super::value::{Layout, Matrix, Value};
use super::weights::HeldWeights;

/// One replay's inputs to an operation.
#[derive(Debug, Clone)]
pub struct Call {
    pub inputs: Vec<Value>,
    pub tap: Tap,
}

impl Call {
    pub fn input(&self, index: usize, rank: usize) -> &Matrix {
        self.inputs[index].rank(rank)
    }
}

/// An operation with all that it needs but its inputs. Each method takes several calls and gives
/// a value for each. Those besides [`Step::run`] take what a suspected bug would change.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    pub graph: &'a Graph,
    pub id: NodeId,
    pub batch: &'a Batch,
    pub weights: &'a HeldWeights<'a>,
    pub layout: &'a Layout,
    /// Logits before this position are left at zero: a prompt's are large, and seldom recorded.
    pub first_logits: usize,
}

impl<'a> Step<'a> {
    pub fn node(&self) -> &'a Node {
        &self.graph.nodes[self.id]
    }

    pub fn sequence(&self) -> &'a Sequence {
        &self.batch.sequences[self.node().sequence]
    }

    pub fn ranks(&self) -> usize {
        self.layout.columns.len()
    }

    /// A rank's columns of the node, or of a row-parallel layer's input.
    pub fn columns(&self, rank: usize) -> Cow<'a, [usize]> {
        let head_width = self.graph.axis(self.id).map_or(1, |axis| axis.unit_width);
        self.layout.grouped(rank, self.node().group, head_width)
    }

    /// Whether several ranks hold copies of one key/value head.
    pub fn has_copies(&self) -> bool {
        let held = (0..self.ranks()).map(|rank| self.columns(rank).len());
        self.node().group > 1 && held.sum::<usize>() > self.node().width
    }

    /// Loads the node's weight, so that threads which then need it do not each load their own.
    pub fn load(&self) -> Result<()> {
        match (&self.node().op, self.node().op.weight()) {
            // Only some rows of an embedding are read.
            (Op::Embed { .. }, _) | (_, None) => Ok(()),
            (_, Some(weight)) => self.weights.with(weight, |_| ()),
        }
    }

    pub fn run(&self, calls: &[Call]) -> Result<Vec<Value>> {
        self.add_bias(calls, self.run_without_bias(calls)?)
    }

    pub fn run_without_bias(&self, calls: &[Call]) -> Result<Vec<Value>> {
        Ok(match &self.node().op {
            Op::Embed { weight } => {
                let ids = self.sequence().ids.iter().map(|&id| id as usize);
                let rows = self.weights.rows(weight, ids)?;
                each_rank(calls, |call, _| call.tap.rounded(&rows))
            }
            Op::RmsNorm { weight, epsilon } => {
                let gain = self.weights.get(weight)?;
                each_rank(calls, |call, rank| {
                    ops::rms_norm(
                        call.input(0, rank),
                        gain.row(0),
                        *epsilon,
                        ops::mean_square,
                        call.tap,
                    )
                })
            }
            Op::Project { weight, scale } => {
                (self.weights).with(weight, |weight| self.project(calls, weight, *scale))?
            }
            Op::Attend(attention) => {
                let biases = self.biases(attention.bias.as_ref())?;
                let bias = |_, head, query| biases.as_ref().map(|biases| biases.of(head, query));
                let visible = self.visible_keys();
                self.attend(calls, attention, visible, &self.positions(), &bias)
            }
            Op::Relu => each_rank(calls, |call, rank| ops::relu(call.input(0, rank))),
            Op::GatedGelu => each_rank(calls, |call, rank| {
                ops::gated_gelu(call.input(0, rank), call.input(1, rank), call.tap)
            }),
            Op::GatedSilu => each_rank(calls, |call, rank| {
                ops::gated_silu(call.input(0, rank), call.input(1, rank), call.tap)
            }),
            Op::Partial { weight } => {
                (self.weights).with(weight, |weight| self.partials(calls, weight))?
            }
            Op::AllReduce => calls
                .par_iter()
                .map(|call| Value::shared(self.all_reduce(call)))
                .collect(),
            Op::Add => each_rank(calls, |call, rank| {
                ops::sum(&[call.input(0, rank), call.input(1, rank)], call.tap)
            }),
            Op::LogProb => each_rank(calls, |call, rank| {
                let of_row = |(logits, token): (ArrayView1<f32>, &Option<u32>)| {
                    let token = token.map(|id| id as usize).filter(|&id| id < logits.len());
                    token.map_or(0.0, |token| ops::log_probability(logits, token, call.tap))
                };
                let rows = call
                    .input(0, rank)
                    .rows()
                    .into_iter()
                    .zip(&self.batch.chosen);
                ndarray::Array1::from_iter(rows.map(of_row)).insert_axis(Axis(1))
            }),
        })
    }

    pub fn all_reduce(&self, call: &Call) -> Matrix {
        let parts: Vec<&Matrix> = (0..self.ranks()).map(|rank| call.input(0, rank)).collect();
        ops::sum(&parts, call.tap)
    }
}

/// Runs an operation that needs no communication, once for all ranks that agree.
pub fn each_rank(calls: &[Call], f: impl Fn(&Call, usize) -> Matrix + Sync) -> Vec<Value> {
    calls
        .par_iter()
        .map(|call| Value::for_ranks(&call.inputs, |rank| f(call, rank)))
        .collect()
}
