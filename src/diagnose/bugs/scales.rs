//! Quantised weights that are dequantised with the wrong scales or zero points.

use anyhow::Result;
use ndarray::{Axis, Zip};

use super::bug::{Bug, Bugs, Description, boxed};
use super::weights::{axis, multiply};
use crate::judge::ReplayContext;
use crate::model::Part;
use crate::model::transformers::{ExpertWeights, ScaleChange};
use crate::reference::{Matrix, Op};
use crate::replay::{Call, Step, Value};

pub fn all(context: &ReplayContext) -> Bugs {
    if !context.model.weights.is_quantised() {
        return Vec::new();
    }
    let ranks = context.ranks();
    // The first rank's on one or all of the others, and a neighbour's.
    let pairs = (1..ranks).flat_map(|rank| [(Some(rank), 0), (Some(rank - 1), rank)]);
    let pairs = pairs.chain((2..ranks).map(|rank| (Some(rank), rank - 1)));
    let shards = pairs
        .chain((ranks > 2).then_some((None, 0)))
        .flat_map(|(rank, from)| {
            [
                Which::All,
                Which::Scales,
                Which::Zeros,
                Which::Inward,
                Which::Outward,
            ]
            .map(|which| Mistake::Shard { rank, from, which })
        });
    let fused = [Fused::First, Fused::Last, Fused::Largest].map(Mistake::Fused);
    boxed(
        shards
            .chain([Mistake::Inverted, Mistake::InvertedGlobal])
            .chain(fused),
    )
}

#[derive(Clone, Copy)]
enum Mistake {
    /// This rank, or every rank, has those of another's shard.
    Shard {
        rank: Option<usize>,
        from: usize,
        which: Which,
    },
    Inverted,
    /// Only the factor of the whole tensor, beside those of its blocks.
    InvertedGlobal,
    /// One weight's factor serves all that are fused with it.
    Fused(Fused),
}

#[derive(Clone, Copy, PartialEq)]
enum Which {
    All,
    Scales,
    Zeros,
    /// Of the experts' first projections, or of their last.
    Inward,
    Outward,
}

#[derive(Clone, Copy)]
enum Fused {
    First,
    Last,
    Largest,
}

fn tensor_scale(step: &Step) -> Option<f32> {
    step.factors().first().copied()??.tensor_scale
}

impl Fused {
    /// Among the projections of one input.
    fn scale(self, step: &Step) -> Option<f32> {
        let siblings = step.graph.siblings(step.id).map(|id| Step { id, ..*step });
        let fused =
            siblings.filter(|x| x.node().op.is_linear() && x.node().inputs == step.node().inputs);
        let mut scales = fused.filter_map(|x| tensor_scale(&x));
        match self {
            Self::First => scales.next(),
            Self::Last => scales.last(),
            Self::Largest => scales.reduce(f32::max),
        }
    }
}

impl Mistake {
    fn takers(self, step: &Step) -> Vec<usize> {
        let takes = |&own: &usize| match self {
            Self::Shard { rank, from, .. } => own != from && rank.is_none_or(|rank| rank == own),
            _ => true,
        };
        (0..step.ranks()).filter(takes).collect()
    }

    /// Of a linear layer, `[out, in]`.
    fn weight(self, step: &Step) -> Result<Matrix> {
        let (name, source) = (step.weight()?, step.weights.source());
        let mut weight = source.read_whole(name, Part::Values)?;
        let (scales, own) = (
            source.read_whole(name, Part::Scales)?,
            tensor_scale(step).unwrap_or(1.0),
        );
        let (from, which) = match self {
            Self::Shard { from, which, .. } => (from, which),
            Self::Inverted => return Ok(weight / &scales / &scales),
            Self::InvertedGlobal => return Ok(weight / own / own),
            Self::Fused(fused) => return Ok(weight * (fused.scale(step).unwrap_or(own) / own)),
        };
        let zeros = source.read_whole(name, Part::Zeros)?;
        let along = Axis(usize::from(matches!(step.node().op, Op::RowLinear { .. })));
        for rank in self.takers(step) {
            for (&own, &other) in step.columns(rank).iter().zip(&*step.columns(from)) {
                let of = |spared: Which| if which == spared { own } else { other };
                Zip::from(weight.index_axis_mut(along, own))
                    .and(scales.index_axis(along, own))
                    .and(zeros.index_axis(along, own))
                    .and(scales.index_axis(along, of(Which::Zeros)))
                    .and(zeros.index_axis(along, of(Which::Scales)))
                    .for_each(|w, &scale, zero, used_scale, used_zero| {
                        let code = if scale == 0.0 { 0.0 } else { *w / scale } + zero;
                        *w = (code - used_zero) * used_scale;
                    });
            }
        }
        Ok(weight)
    }

    fn of_experts(self, step: &Step, rank: usize) -> Option<ScaleChange> {
        let Self::Shard { from, which, .. } = self else {
            return Some(ScaleChange::Inverted);
        };
        self.takers(step)
            .contains(&rank)
            .then_some(ScaleChange::Shifted {
                by: rank as isize - from as isize,
                of: step.ranks(),
                weights: match which {
                    Which::Inward => ExpertWeights::Inward,
                    Which::Outward => ExpertWeights::Outward,
                    _ => ExpertWeights::All,
                },
            })
    }
}

impl Bug for Mistake {
    fn cause(&self) -> &'static str {
        "quantisation-scale"
    }

    fn applies(&self, step: &Step) -> bool {
        let Some(weight) = step.factors().into_iter().flatten().find(|x| x.has_scales) else {
            return false;
        };
        let is_experts = matches!(step.node().op, Op::Experts { .. });
        match *self {
            Self::Shard { which, .. } if is_experts => {
                ![Which::Scales, Which::Zeros].contains(&which)
            }
            Self::Inverted if is_experts => true,
            _ if !step.node().op.is_linear() => false,
            Self::Shard { which, from, .. } => {
                let is_alike = |&rank: &usize| step.columns(rank).len() == step.columns(from).len();
                (which == Which::All
                    || (weight.has_zeros && [Which::Scales, Which::Zeros].contains(&which)))
                    && axis(step).is_some()
                    && !(step.layout.replicated || step.has_copies())
                    && self.takers(step).iter().all(is_alike)
            }
            Self::Inverted => true,
            Self::InvertedGlobal => weight.format == "nvfp4",
            Self::Fused(fused) => {
                weight.tensor_scale.is_some() && fused.scale(step) != weight.tensor_scale
            }
        }
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        if matches!(step.node().op, Op::Experts { .. }) {
            let route = |rank, id| step.right_route(rank, id);
            return step.changed_experts(calls, route, |rank| self.of_experts(step, rank));
        }
        step.add_bias(calls, multiply(step, calls, &self.weight(step)?))
    }

    fn describe(&self, step: &Step) -> Description {
        let name = step.node().name().trim_end_matches(".partial");
        let (mistake, advice) = match *self {
            Self::Shard { from, which, .. } => {
                let has_zeros = step
                    .factors()
                    .iter()
                    .flatten()
                    .any(|weight| weight.has_zeros);
                let what = match which {
                    Which::All if has_zeros => "scales and zero points",
                    Which::Zeros => "zero points",
                    Which::Inward => "gate and up projections' scales",
                    Which::Outward => "down projections' scales",
                    _ => "scales",
                };
                let takers = super::bug::in_words(step, &self.takers(step));
                (
                    format!(
                        "Rank {}'s {what} of {name} are used on {takers}, with that shard's own codes.",
                        step.global_rank(from)
                    ),
                    "Cut the scales and zero points at the same offset as the weight, counted in blocks or groups.",
                )
            }
            Self::Inverted | Self::InvertedGlobal => (
                format!(
                    "The {} of {name} is inverted.",
                    if matches!(self, Self::Inverted) {
                        "scale"
                    } else {
                        "global scale"
                    }
                ),
                "weight_scale, weight_scale_2 and, despite its name, weight_scale_inv are factors. weight_global_scale is a divisor.",
            ),
            Self::Fused(fused) => (
                format!(
                    "{name} is dequantised with the {} scale of the weights that it is fused with, in place of its own.",
                    match fused {
                        Fused::First => "first",
                        Fused::Last => "last",
                        Fused::Largest => "largest",
                    }
                ),
                "Keep a scale for each part of a fused weight, or quantise the parts again to the one scale.",
            ),
        };
        Description {
            mistake,
            blamed_ranks: self.takers(step),
            advice,
        }
    }

    fn rarity(&self) -> usize {
        usize::from(
            matches!(self, Self::Shard { from, which, .. } if *from > 0 || *which != Which::All),
        )
    }

    fn picks_weights(&self) -> bool {
        !matches!(self, Self::Fused(_))
    }
}
