//! Each kind of operation, handed to the back end.

use anyhow::{Result, bail};
use ndarray::{Array1, ArrayView1, Axis};
use rayon::prelude::*;

use super::call::{Call, Step, each_rank, sum};
use crate::reference::{Matrix, Op};
use crate::replay::backend::Norm;
use crate::replay::sample::Rows;
use crate::replay::value::Value;

impl Step<'_> {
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
        let backend = self.backend;
        Ok(match &self.node().op {
            Op::Embed { weight, .. } => {
                let mut ids = Vec::from_iter(self.sequence().ids.iter().map(|&id| id as usize));
                if let Rows::Only(rows) = self.rows {
                    ids = rows.iter().map(|&row| ids[row]).collect();
                }
                let rows = self.weights.rows(weight, ids.into_iter())?;
                each_rank(calls, |call, _| self.embedded(&rows, call))
            }
            Op::RmsNorm { weight, .. } => self.normalise(calls, &self.norm(weight)?),
            Op::ColumnLinear { weight, scale } => {
                (self.weights).with(weight, |weight| self.project(calls, weight, *scale))?
            }
            Op::Attend(attention) => {
                self.attend(calls, &self.plan(attention, self.visible_keys())?)
            }
            Op::Activate(activation) => each_rank(calls, |call, rank| {
                let up = (self.node().inputs.len() == 2).then(|| call.input(1, rank));
                backend.activate(*activation, call.input(0, rank), up, call.jitter)
            }),
            Op::RowLinear { weight } => {
                (self.weights).with(weight, |weight| self.partials(calls, weight))?
            }
            Op::SoftCap(cap) => each_rank(calls, |call, rank| {
                self.on_wanted_rows(call.input(0, rank), |x| {
                    backend.soft_cap(x, *cap, call.jitter)
                })
            }),
            Op::Module { .. } => self.own_code(calls)?,
            Op::Choose => each_rank(calls, |call, rank| self.choose(call.input(0, rank))),
            Op::Experts { .. } => self.experts(calls, |rank, id| self.right_route(rank, id))?,
            Op::AllReduce => calls
                .par_iter()
                .map(|call| Value::shared(self.all_reduce(call)))
                .collect(),
            Op::Add => each_rank(calls, |call, rank| {
                sum(&[call.input(0, rank), call.input(1, rank)], call.jitter)
            }),
            Op::LogProb => each_rank(calls, |call, rank| {
                let of_row = |(logits, token): (ArrayView1<f32>, &Option<u32>)| {
                    let token = token.map(|id| id as usize).filter(|&id| id < logits.len());
                    token.map_or(0.0, |token| {
                        backend.log_probability(logits, token, call.jitter)
                    })
                };
                let rows = call
                    .input(0, rank)
                    .rows()
                    .into_iter()
                    .zip(&self.batch.chosen);
                Array1::from_iter(rows.map(of_row)).insert_axis(Axis(1))
            }),
        })
    }

    /// An embedding's value, from the table's `rows`.
    pub fn embedded(&self, rows: &Matrix, call: &Call) -> Matrix {
        let rows = call.jitter.rounded(rows);
        match self.node().op {
            // transformers rounds the factor too.
            Op::Embed { scale, .. } if scale != 1.0 => call
                .jitter
                .at(1)
                .round_all(rows * call.jitter.at(0).round(scale)),
            _ => rows,
        }
    }

    /// The node's norm, with the weight of this name.
    pub fn norm(&self, weight: &str) -> Result<Norm> {
        let Op::RmsNorm {
            epsilon, offset, ..
        } = self.node().op
        else {
            bail!("{} is not a norm", self.node().name());
        };
        Ok(Norm::new(
            &self.weights.get(weight)?.row(0) + offset,
            epsilon,
        ))
    }

    pub fn normalise(&self, calls: &[Call], norm: &Norm) -> Vec<Value> {
        each_rank(calls, |call, rank| {
            self.on_wanted_rows(call.input(0, rank), |x| {
                self.backend.rms_norm(x, norm, call.jitter)
            })
        })
    }

    pub fn all_reduce(&self, call: &Call) -> Matrix {
        let parts: Vec<&Matrix> = (0..self.ranks()).map(|rank| call.input(0, rank)).collect();
        sum(&parts, call.jitter)
    }
}
