//! Each node of a graph, computed from its inputs.

use std::ops::Range;

use anyhow::{Result, bail};
use ndarray::{ArrayView2, Axis, s};

use super::attention::{Keys, attend};
use super::batch::Batch;
use super::graph::{Graph, NodeId, Op};
use super::ops::{self, Matrix};
use crate::model::Weights;
use crate::support::dtype::Dtype;

/// Rows of a weight that are read at a time, since a head can take gigabytes.
const BAND: usize = 1024;

pub struct Reference<'a> {
    pub graph: &'a Graph,
    pub batch: &'a Batch,
    pub weights: &'a Weights,
    /// The format that weights are rounded to.
    pub dtype: Dtype,
}

impl Reference<'_> {
    /// The given `rows` of a node, `[rows, C]`, from all rows of its inputs. A row-parallel layer's
    /// bias comes with its all-reduce, which here has one term.
    pub fn node(&self, id: NodeId, inputs: &[ArrayView2<f32>], rows: &[usize]) -> Result<Matrix> {
        let (node, graph) = (&self.graph.nodes[id], self.graph);
        let sequence = &self.batch.sequences[node.sequence];
        let place = |i: usize| {
            [
                rows[i] / sequence.ids.ncols(),
                rows[i] % sequence.ids.ncols(),
            ]
        };
        let input = |i: usize| inputs[i].select(Axis(0), rows);
        let y = match &node.op {
            Op::Embed { weight, scale } => {
                let mut y = Matrix::zeros((rows.len(), node.width));
                for i in 0..rows.len() {
                    let token = sequence.ids[place(i)] as usize;
                    y.row_mut(i)
                        .assign(&self.rows(weight, token..token + 1)?.row(0));
                }
                y * *scale
            }
            Op::RmsNorm {
                weight,
                epsilon,
                offset,
            } => {
                let gain = self.whole(weight)? + *offset;
                ops::rms_norm(input(0).view(), gain.row(0), *epsilon)
            }
            Op::ColumnLinear { weight, scale } => self.linear(input(0) * *scale, weight)?,
            Op::RowLinear { weight } => return self.linear(input(0), weight),
            Op::Attend(attention) => {
                let table = attention
                    .bias
                    .as_ref()
                    .map(|bias| self.whole(&bias.table))
                    .transpose()?;
                let keys = Keys {
                    live: self.batch.sequences[graph.nodes[node.inputs[1]].sequence]
                        .live
                        .view(),
                    prefill: self.batch.prefill,
                    table: table.as_ref().map(|table| table.view()),
                };
                attend(attention, [0, 1, 2].map(|i| inputs[i].view()), &keys, rows)
            }
            Op::Activate(activation) => {
                let y = input(0).mapv(|x| ops::activate(*activation, x));
                if inputs.len() == 2 { y * input(1) } else { y }
            }
            Op::Module { .. } | Op::Choose | Op::Experts { .. } => {
                bail!("{} is computed by transformers alone", node.name())
            }
            Op::AllReduce => input(0),
            Op::Add => input(0) + input(1),
            Op::SoftCap(cap) => input(0).mapv(|x| ops::soft_cap(x, *cap)),
            Op::LogProb => Matrix::from_shape_fn((rows.len(), 1), |(i, _)| {
                let logits = inputs[0].row(rows[i]);
                let token = self.batch.chosen[place(i)].map(|token| token as usize);
                let token = token.filter(|&token| token < logits.len());
                token.map_or(0.0, |token| ops::log_probability(logits, token))
            }),
        };
        Ok(match &node.bias {
            Some(bias) => y + self.whole(bias)?,
            None => y,
        })
    }

    /// The whole forward pass: every node's value, `[B·T, C]`.
    #[cfg(test)]
    pub fn forward(&self) -> Result<Vec<Matrix>> {
        let mut values: Vec<Matrix> = Vec::new();
        for (id, node) in self.graph.nodes.iter().enumerate() {
            let inputs = Vec::from_iter(node.inputs.iter().map(|&input| values[input].view()));
            let rows = Vec::from_iter(0..self.batch.sequences[node.sequence].ids.len());
            values.push(self.node(id, &inputs, &rows)?);
        }
        Ok(values)
    }

    /// `x [R, in]` times the transpose of the weight `[out, in]`.
    fn linear(&self, x: Matrix, weight: &str) -> Result<Matrix> {
        let [outputs, _] = self.weights.shape(weight)?;
        let mut y = Matrix::zeros((x.nrows(), outputs));
        for first in (0..outputs).step_by(BAND) {
            let band = first..outputs.min(first + BAND);
            let product = ops::linear(x.view(), self.rows(weight, band.clone())?.view());
            y.slice_mut(s![.., band]).assign(&product);
        }
        Ok(y)
    }

    /// A vector is one row.
    pub fn whole(&self, weight: &str) -> Result<Matrix> {
        self.rows(weight, 0..self.weights.shape(weight)?[0])
    }

    fn rows(&self, weight: &str, rows: Range<usize>) -> Result<Matrix> {
        let columns = 0..self.weights.shape(weight)?[1];
        Ok(self
            .weights
            .read(weight, rows, columns)?
            .mapv(|x| self.dtype.round(x)))
    }
}
