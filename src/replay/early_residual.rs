//! A residual that is added before the all-reduce, and yet counted once.
//!
//! One rank may add all of it, or every rank an equal share. Either saves a kernel, and is no bug.

use anyhow::Result;

use super::step::{Call, Step, sum};
use super::value::Value;
use super::variants::OpOverride;
use crate::reference::{Graph, NodeId, Op};

#[derive(Debug, Clone, PartialEq)]
pub struct EarlyResidual {
    /// The partial sum or all-reduce that first holds it.
    pub first: NodeId,
    /// The addition that is then left out.
    pub add: NodeId,
    /// The rank that adds it. `None` if each adds a share.
    pub holder: Option<usize>,
}

impl EarlyResidual {
    /// `None` unless `first` is a partial sum or an all-reduce.
    pub fn at(graph: &Graph, first: NodeId, holder: Option<usize>) -> Option<Self> {
        let add = graph.residual_add(first)?;
        matches!(graph.nodes[first].op, Op::RowLinear { .. } | Op::AllReduce).then_some(Self {
            first,
            add,
            holder,
        })
    }
}

impl OpOverride for EarlyResidual {
    fn replaces(&self, id: NodeId) -> bool {
        id == self.first || id == self.add
    }

    fn extra_input(&self, graph: &Graph, id: NodeId) -> Option<NodeId> {
        graph.section(id).residual
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        if step.id == self.add {
            return Ok(calls.iter().map(|call| call.inputs[1].clone()).collect());
        }
        let with_residual = |(call, value): (&Call, Value)| {
            let share = |rank: usize| {
                let own = self.holder.map_or(1.0 / step.ranks() as f32, |holder| {
                    f32::from(holder == rank)
                });
                call.jitter.round_all(call.input(1, rank) * own)
            };
            let shares: Vec<_> = (0..step.ranks()).map(share).collect();
            match step.node().op {
                Op::AllReduce => Value::shared(sum(
                    &[&**value.rank(0)]
                        .into_iter()
                        .chain(&shares)
                        .collect::<Vec<_>>(),
                    call.jitter.at(0),
                )),
                _ => Value::by_rank(
                    shares
                        .iter()
                        .enumerate()
                        .map(|(rank, share)| sum(&[value.rank(rank), share], call.jitter.at(0))),
                ),
            }
        };
        Ok(calls
            .iter()
            .zip(step.run(calls)?)
            .map(with_residual)
            .collect())
    }
}
