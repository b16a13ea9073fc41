//! Linear layers, as the ranks share them out.

use ndarray::{ArrayView2, Axis};

use super::call::{Call, Step};
use crate::reference::{Matrix, Placement};
use crate::replay::backend::Weight;
use crate::replay::jitter::Jitter;
use crate::replay::matrix::{put_columns, take_columns};
use crate::replay::sample::{self, Rows};
use crate::replay::value::Value;

impl Step<'_> {
    /// A column-parallel layer: each rank computes its columns from its own input.
    pub fn project<'w>(
        &self,
        calls: &[Call],
        weight: impl Into<Weight<'w>>,
        scale: f32,
    ) -> Vec<Value> {
        let weight: Weight = weight.into();
        let scaled = |call: &Call| {
            let (jitter, scale) = (call.jitter.at(0), call.jitter.round(scale));
            let inputs = vec![call.inputs[0].map(|x| x.mapv(|x| jitter.round(x * scale)))];
            Call {
                inputs,
                jitter: call.jitter,
            }
        };
        if scale != 1.0 {
            return self.project(&calls.iter().map(scaled).collect::<Vec<_>>(), weight, 1.0);
        }

        let (agreed, apart): (Vec<&Call>, Vec<&Call>) =
            calls.iter().partition(|call| call.inputs[0].is_shared());
        let on_rank = |calls: &[&Call], rank: usize, weight: &Weight| {
            let inputs: Vec<_> = calls
                .iter()
                .map(|call| (call.input(0, rank).view(), call.jitter))
                .collect();
            self.multiply(&inputs, weight)
        };
        let mut agreed = on_rank(&agreed, 0, &weight).into_iter().map(Value::shared);

        let is_whole = self.node().placement == Placement::Whole;
        let keeps_all = is_whole || self.layout.replicated || self.has_copies();
        let by_rank = (0..self.ranks()).map(|rank| {
            if keeps_all || apart.is_empty() {
                on_rank(&apart, rank, &weight)
            } else {
                on_rank(&apart, rank, &weight.rows(&self.columns(rank)))
            }
        });
        let mut apart = by_call(by_rank).into_iter().map(|parts| {
            if keeps_all {
                Value::by_rank(parts)
            } else {
                self.join(&parts)
            }
        });
        let next = |call: &Call| {
            if call.inputs[0].is_shared() {
                agreed.next()
            } else {
                apart.next()
            }
        };
        calls.iter().filter_map(next).collect()
    }

    /// The products, of the rows that are wanted of this node.
    pub(super) fn linear(
        &self,
        inputs: &[(ArrayView2<f32>, Jitter)],
        weight: &Weight,
    ) -> Vec<Matrix> {
        let Some(wanted) = self.wanted_rows() else {
            return self.backend.linear(inputs, weight);
        };
        let taken = Vec::from_iter(inputs.iter().map(|(x, _)| x.select(Axis(0), &wanted)));
        let inputs = Vec::from_iter(
            taken
                .iter()
                .zip(inputs)
                .map(|(x, (_, jitter))| (x.view(), *jitter)),
        );
        let products = self.backend.linear(&inputs, weight);
        products
            .iter()
            .map(|part| self.scatter(&wanted, part))
            .collect()
    }

    /// `f` of the rows of `x` that are wanted of this node.
    pub(super) fn on_wanted_rows(&self, x: &Matrix, f: impl Fn(&Matrix) -> Matrix) -> Matrix {
        match self.wanted_rows() {
            Some(wanted) => self.scatter(&wanted, &f(&x.select(Axis(0), &wanted))),
            None => f(x),
        }
    }

    /// `None` if all that its matrices have are.
    pub fn wanted_rows(&self) -> Option<Vec<usize>> {
        let (rows, positions) = self.sequence().ids.dim();
        let logits = (0..rows * positions).filter(|row| row % positions >= self.first_logits);
        match self.rows {
            Rows::Wanted(rows) => Some(rows.to_vec()),
            Rows::Only(_) => None,
            Rows::All => {
                (self.id >= self.graph.head() && self.first_logits > 0).then(|| logits.collect())
            }
        }
    }

    /// All of the node's rows, from some.
    pub(super) fn scatter(&self, rows: &[usize], part: &Matrix) -> Matrix {
        sample::scatter(rows, part, self.sequence().ids.len())
    }

    /// The node's value, from each rank's columns of it.
    pub fn join(&self, parts: &[Matrix]) -> Value {
        let put = |mut whole: Matrix, rank: usize| {
            put_columns(whole.view_mut(), &self.columns(rank), parts[rank].view());
            whole
        };
        let zeros = Matrix::zeros((parts[0].nrows(), self.node().width));
        let whole = (0..self.ranks()).fold(zeros, put);
        if self.has_copies() {
            Value::by_rank((0..self.ranks()).map(|rank| put(whole.clone(), rank)))
        } else {
            Value::shared(whole)
        }
    }

    /// A row-parallel layer before its all-reduce: each rank multiplies its own columns.
    pub fn partials<'w>(&self, calls: &[Call], weight: impl Into<Weight<'w>>) -> Vec<Value> {
        let weight: Weight = weight.into();
        let by_rank = self
            .layout
            .columns
            .iter()
            .enumerate()
            .map(|(rank, columns)| {
                let shards: Vec<_> = calls
                    .iter()
                    .map(|call| take_columns(call.input(0, rank).view(), columns))
                    .collect();
                let inputs: Vec<_> = shards
                    .iter()
                    .zip(calls)
                    .map(|(x, call)| (x.view(), call.jitter.at(rank as u64)))
                    .collect();
                self.multiply(&inputs, &weight.columns(columns))
            });
        by_call(by_rank).into_iter().map(Value::by_rank).collect()
    }
}

/// Turns `[rank][call]` into `[call][rank]`.
fn by_call(by_rank: impl Iterator<Item = Vec<Matrix>>) -> Vec<Vec<Matrix>> {
    let mut calls: Vec<Vec<Matrix>> = Vec::new();
    for results in by_rank {
        calls.resize_with(results.len(), Vec::new);
        calls
            .iter_mut()
            .zip(results)
            .for_each(|(call, result)| call.push(result));
    }
    calls
}
