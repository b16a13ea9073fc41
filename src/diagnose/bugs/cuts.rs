//! Wrong ways to cut a rank's shard out of a weight.

use anyhow::Result;
use ndarray::{ArrayView2, Axis as Dimension};

use super::bug::{Bug, Bugs, Description, boxed, in_words};
use super::key_heads;
use super::weights::{axis, multiply};
use crate::model::shard::share;
use crate::reference::{Axis, AxisKind, Matrix, NodeId, Op, Placement};
use crate::replay::{Call, Step, Value, put_columns, take_columns};
use crate::support::words::numbered;

pub fn all(ranks: usize) -> Bugs {
    if ranks == 1 {
        return Vec::new();
    }
    // Among many ranks there are too many pairs: keep the first rank's slice and the neighbours'.
    let is_likely = |rank: usize, from: usize| ranks <= 8 || from == 0 || rank.abs_diff(from) == 1;
    let pairs = (0..ranks).flat_map(|rank| (0..ranks).map(move |from| (rank, from)));
    let pairs = pairs.filter(|&(rank, from)| rank != from && is_likely(rank, from));
    let pairs = pairs.map(|(rank, from)| Cut::Another {
        rank: Some(rank),
        from,
    });
    let everyone = (ranks > 2).then_some(Cut::Another {
        rank: None,
        from: 0,
    });
    let cuts = [
        Cut::OtherAxis,
        Cut::RoundRobin,
        Cut::WithinHeads,
        Cut::Fused,
        Cut::KeyHeadByRank,
    ]
    .into_iter()
    .chain(pairs)
    .chain(everyone);
    let parts = [Part::Both, Part::Weight, Part::Bias];
    boxed(cuts.flat_map(|cut| parts.map(|part| Miscut { cut, part })))
}

/// The weight's last two segments but `weight`, such as `SelfAttention.q`.
fn short_name(weight: &str) -> String {
    let weight = weight.trim_end_matches(".T");
    let segments: Vec<&str> = weight.split('.').rev().skip(1).take(2).collect();
    segments.into_iter().rev().collect::<Vec<_>>().join(".")
}

/// A wrong way to take a rank's shard of a weight.
#[derive(Clone, Copy, PartialEq)]
enum Cut {
    OtherAxis,
    RoundRobin,
    WithinHeads,
    Fused,
    /// Rank r's key/value heads begin at r modulo their number.
    KeyHeadByRank,
    /// This rank, or every rank, takes the slice that begins where another's does.
    Another {
        rank: Option<usize>,
        from: usize,
    },
}

/// What is cut wrongly of a column-parallel layer that has a bias.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Both,
    Weight,
    Bias,
}

struct Miscut {
    cut: Cut,
    part: Part,
}

/// The projections that an engine would stack into one weight with this one, in order.
fn fused_with(step: &Step) -> Vec<NodeId> {
    let nodes = &step.graph.nodes;
    let is_fused = |&id: &NodeId| {
        matches!(nodes[id].op, Op::ColumnLinear { .. })
            && nodes[id].placement == Placement::Split
            && nodes[id].inputs == step.node().inputs
    };
    step.graph.siblings(step.id).filter(is_fused).collect()
}

impl Cut {
    /// Along the right axis, which indices a rank takes. `Fused` counts through the stacked weights.
    fn indices(self, step: &Step, axis: Axis, rank: usize) -> Vec<usize> {
        let (own, ranks) = (step.columns(rank), step.ranks());
        let start = |step: &Step, rank: usize| step.columns(rank).first().copied().unwrap_or(0);
        match self {
            Self::RoundRobin => (0..own.len()).map(|i| rank + i * ranks).collect(),
            Self::WithinHeads => {
                let part = share(axis.unit_width, ranks, rank);
                (0..axis.units)
                    .flat_map(|head| part.clone().map(move |i| head * axis.unit_width + i))
                    .collect()
            }
            // The model itself has fused them.
            Self::Fused if step.node().parts.len() > 1 => {
                let before = (0..rank).map(|rank| step.columns(rank).len());
                (before.sum()..).take(own.len()).collect()
            }
            Self::Fused => {
                let fused = fused_with(step).into_iter().map(|id| Step { id, ..*step });
                let before = |other: Step| match other.id < step.id {
                    true => start(&other, rank) + other.columns(rank).len(),
                    false => start(&other, rank),
                };
                (fused.map(before).sum()..).take(own.len()).collect()
            }
            Self::KeyHeadByRank => (rank * axis.unit_width..)
                .take(own.len())
                .map(|index| index % axis.width())
                .collect(),
            Self::Another { rank: taker, from } if taker.is_none_or(|taker| taker == rank) => {
                match step.columns(from) {
                    other if other.len() == own.len() => other.into_owned(),
                    _ => (start(step, from)..).take(own.len()).collect(),
                }
            }
            Self::Another { .. } | Self::OtherAxis => own.into_owned(),
        }
    }

    /// The layers whose weights it takes a shard of, stacked.
    fn sources(self, step: &Step) -> Vec<NodeId> {
        match self {
            Self::Fused if step.node().parts.len() < 2 => fused_with(step),
            _ => vec![step.id],
        }
    }

    fn is_possible(self, step: &Step, axis: Axis) -> bool {
        let (nodes, ranks) = (&step.graph.nodes, step.ranks());
        let is_even = (0..ranks).all(|rank| step.columns(rank).len() * ranks == axis.width());
        let other_width = if matches!(step.node().op, Op::RowLinear { .. }) {
            step.node().width
        } else {
            nodes[step.node().inputs[0]].width
        };
        let sources = self.sources(step);
        let fits = match self {
            Self::OtherAxis => is_even && other_width % ranks == 0,
            Self::RoundRobin => is_even,
            Self::WithinHeads => {
                is_even && axis.kind == AxisKind::Heads && axis.unit_width.is_multiple_of(ranks)
            }
            Self::Fused => sources.len() > 1 || step.node().parts.len() > 1,
            Self::KeyHeadByRank => step.has_copies(),
            Self::Another { .. } => true,
        };
        let stacked = sources.iter().filter_map(|&id| step.graph.axis(id));
        let length: usize = stacked.map(|axis| axis.width()).sum();
        let mut indices = (0..ranks).flat_map(|rank| self.indices(step, axis, rank));
        fits && indices.all(|index| index < length)
    }

    /// A rank's shard of the stacked weights, which are rightly cut `along` that dimension.
    fn shard(
        self,
        step: &Step,
        axis: Axis,
        rank: usize,
        stacked: &Matrix,
        along: Dimension,
    ) -> Result<Matrix> {
        let shard = take_lines(stacked.view(), along, &self.indices(step, axis, rank));
        if self != Self::OtherAxis {
            return Ok(shard);
        }
        let other = Dimension(1 - along.0);
        let block = stacked.slice_axis(
            other,
            share(stacked.len_of(other), step.ranks(), rank).into(),
        );
        Ok(block.to_shape(shard.dim())?.into_owned())
    }

    /// The ranks that hold other lines of the weight than their own, and what the first one holds.
    fn example(self, step: &Step, noun: &str) -> (Vec<usize>, String) {
        let Some(axis) = axis(step) else {
            return Default::default();
        };
        let is_wrong = |&rank: &usize| self.indices(step, axis, rank) != *step.columns(rank);
        let wrong: Vec<usize> = (0..step.ranks()).filter(is_wrong).collect();
        let units = |lines: &[usize]| {
            let firsts = lines.iter().step_by(axis.unit_width);
            numbered(
                noun,
                &firsts
                    .map(|line| line / axis.unit_width)
                    .collect::<Vec<_>>(),
            )
        };
        let pairs = wrong.iter().map(|&rank| {
            (
                units(&self.indices(step, axis, rank)),
                units(&step.columns(rank)),
            )
        });
        // A rank may hold the right heads in the wrong order.
        let mut telling = pairs.filter(|(held, own)| held != own);
        let example = telling
            .next()
            .map(|(held, own)| format!(": {held} in place of {own}"));
        (wrong, example.unwrap_or_default())
    }
}

/// The named weights, one after the other along a dimension.
fn stack<'n>(
    step: &Step,
    names: impl Iterator<Item = &'n str>,
    along: Dimension,
) -> Result<Matrix> {
    let weights = names.map(|name| step.weights.get(name));
    let weights = weights.collect::<Result<Vec<_>>>()?;
    let views: Vec<_> = weights.iter().map(|weight| weight.view()).collect();
    Ok(ndarray::concatenate(along, &views)?)
}

impl Miscut {
    /// How the weight or the bias is cut, if wrongly.
    fn of(&self, part: Part) -> Option<Cut> {
        // A vector has no other axis.
        let is_spared = part == Part::Bias && self.cut == Cut::OtherAxis;
        ([Part::Both, part].contains(&self.part) && !is_spared).then_some(self.cut)
    }

    /// A column-parallel layer, rank by rank: two may hold different copies of one head.
    fn project(&self, step: &Step, axis: Axis, calls: &[Call]) -> Result<Vec<Value>> {
        let shards = |part: Part, along: Dimension| -> Result<Vec<Matrix>> {
            let name = |id: NodeId| match part {
                Part::Bias => step.graph.nodes[id].bias.as_deref(),
                _ => step.graph.nodes[id].op.weight(),
            };
            let cut = self.of(part);
            let sources = cut.map_or(vec![step.id], |cut| cut.sources(step));
            let stacked = stack(step, sources.into_iter().filter_map(name), along)?;
            let shard = |rank: usize| match cut {
                Some(cut) => cut.shard(step, axis, rank, &stacked, along),
                None => Ok(take_lines(stacked.view(), along, &step.columns(rank))),
            };
            (0..step.ranks()).map(shard).collect()
        };
        let biases = step
            .node()
            .bias
            .as_ref()
            .map(|_| shards(Part::Bias, Dimension(1)));
        let biases = biases.transpose()?;

        let mut parts = vec![Vec::new(); calls.len()];
        for (rank, weight) in shards(Part::Weight, Dimension(0))?.into_iter().enumerate() {
            let bias = biases.as_ref().map(|biases| &biases[rank]);
            let own = |call: &Call| Call {
                inputs: vec![Value::by_rank([call.inputs[0].rank(rank).clone()])],
                jitter: call.jitter,
            };
            let products = multiply(step, &calls.iter().map(own).collect::<Vec<_>>(), &weight);
            for ((parts, product), call) in parts.iter_mut().zip(products).zip(calls) {
                parts.push(match &bias {
                    Some(bias) => step.plus_bias(product.rank(0), bias.row(0), call.jitter),
                    None => Matrix::clone(product.rank(0)),
                });
            }
        }
        Ok(parts.iter().map(|parts| step.join(parts)).collect())
    }
}

impl Bug for Miscut {
    fn cause(&self) -> &'static str {
        match self.cut {
            Cut::OtherAxis | Cut::RoundRobin | Cut::WithinHeads => "wrong-split-axis",
            Cut::Fused => "fused-split",
            Cut::KeyHeadByRank => key_heads::CAUSE,
            Cut::Another { .. } => "wrong-shard",
        }
    }

    fn applies(&self, step: &Step) -> bool {
        let is_biased = |id: NodeId| {
            let node = &step.graph.nodes[id];
            matches!(node.op, Op::ColumnLinear { .. }) && node.bias.is_some()
        };
        let has_part = match self.part {
            Part::Both => true,
            _ if self.cut == Cut::OtherAxis => false,
            Part::Weight => step.graph.siblings(step.id).any(is_biased),
            Part::Bias => is_biased(step.id),
        };
        let axis = axis(step).filter(|_| has_part && !step.layout.replicated);
        axis.is_some_and(|axis| self.cut.is_possible(step, axis))
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let Some(axis) = axis(step) else {
            return step.run(calls);
        };
        let Op::RowLinear { weight } = &step.node().op else {
            return self.project(step, axis, calls);
        };
        let right = step.weights.get(weight)?;
        let mut wrong = Matrix::clone(&right);
        for (rank, own) in step.layout.columns.iter().enumerate() {
            let shard = self.cut.shard(step, axis, rank, &right, Dimension(1))?;
            put_columns(wrong.view_mut(), own, shard.view());
        }
        step.add_bias(calls, multiply(step, calls, &wrong))
    }

    fn describe(&self, step: &Step) -> Description {
        let weight = format!(
            "{} of {}",
            if self.part == Part::Bias {
                "bias"
            } else {
                "weight"
            },
            short_name(step.weight().unwrap_or(step.node().name()))
        );
        let is_row_parallel = matches!(step.node().op, Op::RowLinear { .. });
        let (lines, others) = if is_row_parallel {
            ("columns", "rows")
        } else {
            ("rows", "columns")
        };
        let (mistake, advice) = match self.cut {
            Cut::OtherAxis => (
                format!(
                    "The {weight}, [out, in], is cut by {others} and reshaped. It should be cut by {lines}."
                ),
                "Check the axis that the loader splits along, and whether the weight is stored transposed.",
            ),
            Cut::RoundRobin => (
                format!("The {lines} of the {weight} are dealt to ranks round-robin, not in runs."),
                "Give each rank one contiguous slice: look for a stride of the world size, or a reshape with the rank axis last.",
            ),
            Cut::WithinHeads => (
                format!(
                    "The {weight} is cut within each head, so every rank has a part of every head."
                ),
                "View the weight as [heads, d_kv, …] and split the first axis, so that ranks get whole heads.",
            ),
            Cut::Fused => (
                format!(
                    "The {weight} is stacked with its neighbours and the stack is cut as one block, so ranks get parts of the wrong matrix."
                ),
                "Split each of the fused matrices by rank first, and stack the shards afterwards.",
            ),
            Cut::KeyHeadByRank => {
                let (blamed_ranks, example) = self.cut.example(step, "key/value head");
                return Description {
                    mistake: format!(
                        "Key/value heads are dealt to ranks in turn, so the wrong one is loaded on {}{example}.",
                        in_words(step, &blamed_ranks)
                    ),
                    blamed_ranks,
                    advice: "Where ranks share key/value heads, neighbours hold the same one: rank r needs head r / (ranks / key/value heads), not r modulo their number.",
                };
            }
            Cut::Another { from, .. } => {
                let noun = match axis(step).map(|axis| axis.kind) {
                    Some(AxisKind::Heads) => "head",
                    _ => lines.trim_end_matches('s'),
                };
                let (blamed_ranks, example) = self.cut.example(step, noun);
                return Description {
                    mistake: format!(
                        "Rank {}'s slice of the {weight} is loaded on {}{example}.",
                        step.global_rank(from),
                        in_words(step, &blamed_ranks)
                    ),
                    blamed_ranks,
                    advice: "Check the rank that the loader computes its offset from: local or global, and set before the weights load.",
                };
            }
        };
        Description::of_all_ranks(step, mistake, advice)
    }

    fn rarity(&self) -> usize {
        usize::from(matches!(self.cut, Cut::Another { from, .. } if from > 0))
            + usize::from(self.part != Part::Both)
    }

    fn picks_weights(&self) -> bool {
        !matches!(self.cut, Cut::Fused | Cut::KeyHeadByRank)
    }
}

/// The given rows or columns of a matrix.
fn take_lines(matrix: ArrayView2<f32>, along: Dimension, indices: &[usize]) -> Matrix {
    match along.0 {
        0 => take_columns(matrix.t(), indices).t().to_owned(),
        _ => take_columns(matrix, indices).into_owned(),
    }
}
