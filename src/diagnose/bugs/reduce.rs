//! Bugs in the all-reduce after a row-parallel layer.

use std::collections::BTreeSet;

use anyhow::Result;

use super::bug::{Bug, Bugs, Description, all_or_one, boxed, in_words, who};
use crate::judge::UNEXPLAINED;
use crate::reference::{Graph, Matrix, NodeId, Op, kinds};
use crate::replay::{Call, Step, Value, each_rank, sum};

pub const MISSING: &str = "missing-all-reduce";
pub const AVERAGED: &str = "averaged-all-reduce";
pub const DROPPED: &str = "dropped-rank";

pub fn all(ranks: usize) -> Bugs {
    if ranks == 1 {
        return Vec::new();
    }
    let sums = all_or_one(ranks)
        .map(Sum::Missing)
        .chain([Sum::Doubled, Sum::Averaged])
        .chain((0..ranks).map(Sum::Dropped))
        .chain((ranks > 2).then_some(Sum::OnlyOn(0)));
    let residuals = [
        EarlyResidual::InReduce,
        EarlyResidual::InPartial,
        EarlyResidual::Summed,
    ];
    [boxed(sums), boxed(residuals), boxed([Unsharded])].concat()
}

#[derive(Clone, Copy)]
pub enum Sum {
    /// Every rank, or this one, keeps its partial sum.
    Missing(Option<usize>),
    /// Only this rank gets the sum, as from a reduce.
    OnlyOn(usize),
    Doubled,
    Averaged,
    Dropped(usize),
}

impl Bug for Sum {
    fn cause(&self) -> &'static str {
        match self {
            Self::Missing(_) | Self::OnlyOn(_) => MISSING,
            Self::Doubled => "double-all-reduce",
            Self::Averaged => AVERAGED,
            Self::Dropped(_) => DROPPED,
        }
    }

    fn applies(&self, step: &Step) -> bool {
        step.node().op == Op::AllReduce
    }

    fn suits(&self, graph: &Graph, sites: &[NodeId]) -> bool {
        let is_shared = |&id: &NodeId| graph.section(id).kind == kinds::SHARED_EXPERT;
        !(matches!(self, Self::Doubled) && sites.iter().all(is_shared))
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let (ranks, count) = (0..step.ranks(), step.ranks() as f32);
        let reduce = |call: &Call| match *self {
            Self::Missing(None) => call.inputs[0].clone(),
            Self::Missing(Some(one)) | Self::OnlyOn(one) => {
                let total = Value::shared(step.all_reduce(call));
                Value::by_rank(ranks.clone().map(|rank| {
                    if (rank == one) == matches!(self, Self::Missing(_)) {
                        &call.inputs[0]
                    } else {
                        &total
                    }
                    .rank(rank)
                    .clone()
                }))
            }
            Self::Doubled => Value::shared(sum(
                &vec![&step.all_reduce(call); ranks.len()],
                call.jitter.at(0),
            )),
            Self::Averaged => Value::shared(call.jitter.round_all(step.all_reduce(call) / count)),
            Self::Dropped(absent) => {
                let parts: Vec<&Matrix> = ranks
                    .clone()
                    .filter(|&rank| rank != absent)
                    .map(|rank| call.input(0, rank))
                    .collect();
                Value::shared(sum(&parts, call.jitter))
            }
        };
        step.add_bias(calls, calls.iter().map(reduce).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let ranks = step.ranks();
        match *self {
            Self::Missing(rank) => {
                let (blamed_ranks, subject) = who(step, rank);
                Description {
                    mistake: format!(
                        "{subject} keeps its own partial sum in place of the sum over ranks."
                    ),
                    blamed_ranks,
                    advice: "Look for an all-reduce that is skipped after this row-parallel layer, whose result is thrown away, or that is not waited for. If the tensor was recorded before the all-reduce, name it .partial.",
                }
            }
            Self::OnlyOn(root) => Description {
                mistake: format!(
                    "Only rank {} gets the sum over ranks. The others keep their own partial sums.",
                    step.global_rank(root)
                ),
                blamed_ranks: (0..ranks).filter(|&rank| rank != root).collect(),
                advice: "Look for a reduce in place of an all-reduce, or a missing broadcast after it.",
            },
            Self::Doubled => Description::of_all_ranks(
                step,
                format!("The result is {ranks} times the sum over ranks."),
                "Look for a second all-reduce: one in the layer and one in its caller.",
            ),
            Self::Averaged => Description::of_all_ranks(
                step,
                format!("The sum over ranks is divided by {ranks}."),
                "Reduce with SUM, not AVG, and look for a division by the world size.",
            ),
            Self::Dropped(rank) => Description {
                mistake: format!(
                    "Rank {}'s partial sum is absent from the sum.",
                    step.global_rank(rank)
                ),
                blamed_ranks: vec![rank],
                advice: "Check that this rank is in the group, and that its buffer is written before the all-reduce reads it.",
            },
        }
    }

    fn rarity(&self) -> usize {
        usize::from(matches!(self, Self::Missing(Some(_)) | Self::OnlyOn(_)))
    }
}

/// A decoy: the sublayer's result is lost altogether, which any of its operations could do.
pub struct Lost;

impl Bug for Lost {
    fn cause(&self) -> &'static str {
        UNEXPLAINED
    }

    fn applies(&self, step: &Step) -> bool {
        step.node().op == Op::AllReduce
    }

    fn run(&self, _step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let zeros = |call: &Call| Value::shared(Matrix::zeros(call.input(0, 0).dim()));
        Ok(calls.iter().map(zeros).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        Description::of_engine(step, "loses the sublayer's result", "")
    }
}

/// A layer that every rank holds whole, and that is all-reduced all the same.
struct Unsharded;

impl Bug for Unsharded {
    fn cause(&self) -> &'static str {
        Sum::Doubled.cause()
    }

    fn applies(&self, step: &Step) -> bool {
        matches!(step.node().op, Op::RowLinear { .. })
    }

    fn suits(&self, graph: &Graph, sites: &[NodeId]) -> bool {
        Sum::Doubled.suits(graph, sites)
    }

    /// On some ranks it is no different from a sum that counts the others' terms again.
    fn is_on_all_ranks(&self) -> bool {
        true
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let whole = |(terms, call): (Value, &Call)| {
            let terms = Vec::from_iter((0..step.ranks()).map(|rank| &**terms.rank(rank)));
            Value::shared(sum(&terms, call.jitter))
        };
        Ok(step.run(calls)?.into_iter().zip(calls).map(whole).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        Description::of_all_ranks(
            step,
            format!(
                "Every rank computes the whole product in place of its own term, so the all-reduce counts it {} times.",
                step.ranks()
            ),
            "Shard this layer's weights, or leave out the all-reduce after it.",
        )
    }

    fn rarity(&self) -> usize {
        2
    }
}

/// Every rank adds the residual before the all-reduce. The variants give the same sublayer output,
/// and differ in which checkpoints already hold the residual.
#[derive(Clone, Copy, PartialEq)]
enum EarlyResidual {
    InPartial,
    InReduce,
    /// The recorded all-reduce is of the partial sums alone.
    Summed,
}

impl Bug for EarlyResidual {
    fn cause(&self) -> &'static str {
        "residual-before-reduce"
    }

    fn applies(&self, step: &Step) -> bool {
        step.graph.residual_add(step.id).is_some()
            && match step.node().op {
                Op::RowLinear { .. } => *self == Self::InPartial,
                Op::AllReduce => *self == Self::InReduce,
                Op::Add => true,
                _ => false,
            }
    }

    fn is_sequel(&self, first: &Step) -> bool {
        // Alone, an addition that is left out is just a lost residual.
        first.node().op == Op::Add && *self != Self::Summed
    }

    fn reads_residual(&self) -> bool {
        true
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let residual = step.node().inputs.len();
        let with_residuals = |call: &Call, parts: Vec<&Matrix>| {
            let residuals = (0..step.ranks()).map(|rank| call.input(residual, rank));
            sum(
                &parts.into_iter().chain(residuals).collect::<Vec<_>>(),
                call.jitter,
            )
        };
        Ok(match step.node().op {
            Op::RowLinear { .. } => {
                let add = |(call, partial): (&Call, Value)| {
                    Value::by_rank((0..step.ranks()).map(|rank| {
                        sum(
                            &[partial.rank(rank), call.input(residual, rank)],
                            call.jitter,
                        )
                    }))
                };
                calls.iter().zip(step.run(calls)?).map(add).collect()
            }
            Op::AllReduce => {
                let reduce = |call: &Call| {
                    with_residuals(
                        call,
                        (0..step.ranks()).map(|rank| call.input(0, rank)).collect(),
                    )
                };
                step.add_bias(calls, calls.iter().map(reduce).map(Value::shared).collect())?
            }
            _ if *self == Self::Summed => each_rank(calls, |call, rank| {
                with_residuals(call, vec![call.input(1, rank)])
            }),
            _ => calls.iter().map(|call| call.inputs[1].clone()).collect(),
        })
    }

    fn describe(&self, step: &Step) -> Description {
        Description::of_all_ranks(
            step,
            format!(
                "Every rank adds the residual before the all-reduce, so it is counted {} times.",
                step.ranks()
            ),
            "Add the residual after the all-reduce, or on one rank only.",
        )
    }

    fn rarity(&self) -> usize {
        usize::from(*self != Self::InReduce)
    }
}

/// The sum lacks the terms of several ranks.
pub struct DroppedRanks(pub BTreeSet<usize>);

impl Bug for DroppedRanks {
    fn cause(&self) -> &'static str {
        Sum::Dropped(0).cause()
    }

    fn form(&self) -> &'static str {
        "several"
    }

    fn applies(&self, step: &Step) -> bool {
        step.node().op == Op::AllReduce && (2..step.ranks()).contains(&self.0.len())
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let reduce = |call: &Call| {
            let present = (0..step.ranks()).filter(|rank| !self.0.contains(rank));
            let parts = Vec::from_iter(present.map(|rank| call.input(0, rank)));
            Value::shared(sum(&parts, call.jitter))
        };
        step.add_bias(calls, calls.iter().map(reduce).collect())
    }

    fn moved(&self, step: &Step, level: u32) -> Bugs {
        let ranks = (0..step.ranks()).filter(|_| level == 0);
        let others = ranks.map(|rank| Self(&self.0 ^ &BTreeSet::from([rank])));
        boxed(others.filter(|other| other.applies(step)))
    }

    fn describe(&self, step: &Step) -> Description {
        let blamed_ranks = Vec::from_iter(self.0.iter().copied());
        Description {
            mistake: format!(
                "The partial sums of {} are absent from the sum.",
                in_words(step, &blamed_ranks)
            ),
            blamed_ranks,
            ..Sum::Dropped(0).describe(step)
        }
    }
}
