//! Bugs in a mixture of experts.

use anyhow::Result;
use ndarray::{Axis, Zip};

use super::bug::{Bug, Bugs, Description, all_or_one, boxed, who};
use super::reduce::Sum;
use crate::reference::ops::softmax;
use crate::reference::{Matrix, Op, kinds};
use crate::replay::{Call, Layout, Step, Value};

/// `suspects` are the experts that every wrong token chose.
pub fn all(ranks: usize, suspects: &[usize]) -> Bugs {
    let offsets = all_or_one(ranks).flat_map(|rank| [Mapping::Loaded(rank), Mapping::Ids(rank)]);
    let dealt = offsets.chain([Mapping::InTurn, Mapping::Remainder]);
    let lost = suspects.iter().map(|&expert| Mapping::Lost(expert));
    let scores = [Scores::AsGiven, Scores::Softmax, Scores::Sigmoid];
    let raw = scores.into_iter().flat_map(|scores| {
        [false, true].map(|is_scaled| Weighting::NotRenormalised { scores, is_scaled })
    });
    let weightings = [Weighting::SumToOne, Weighting::Twice, Weighting::Ignored];
    [
        boxed((ranks > 1).then_some(SharedRepeated { in_partials: false })),
        boxed((ranks > 1).then_some(SharedRepeated { in_partials: true })),
        boxed(dealt.filter(|_| ranks > 1).chain(lost)),
        boxed(raw.chain(weightings)),
    ]
    .concat()
}

/// Every rank brings the whole of the shared expert to the all-reduce.
struct SharedRepeated {
    /// It was never sharded, so the recorded partial sums are whole already.
    in_partials: bool,
}

impl Bug for SharedRepeated {
    fn cause(&self) -> &'static str {
        "shared-expert-repeated"
    }

    fn applies(&self, step: &Step) -> bool {
        step.graph.section(step.id).kind == kinds::SHARED_EXPERT
            && match step.node().op {
                Op::RowLinear { .. } => self.in_partials,
                Op::AllReduce => !self.in_partials,
                _ => false,
            }
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        if !self.in_partials {
            return Sum::Doubled.run(step, calls);
        }
        let whole = |(call, partial): (&Call, Value)| {
            let (inputs, jitter) = (vec![partial], call.jitter);
            Value::shared(step.all_reduce(&Call { inputs, jitter }))
        };
        Ok(calls.iter().zip(step.run(calls)?).map(whole).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        Description::of_all_ranks(
            step,
            format!(
                "The shared expert is counted {} times: every rank adds all of it before the all-reduce.",
                step.ranks()
            ),
            "Add a shared expert that is replicated, or reduced already, after the all-reduce of the routed experts.",
        )
    }
}

/// Ranks run other experts than those that were chosen.
#[derive(Clone, Copy)]
enum Mapping {
    /// Every rank, or this one, has loaded the first experts in place of its own.
    Loaded(Option<usize>),
    /// It takes a token's ids for indices among its own experts.
    Ids(Option<usize>),
    /// Ids are dealt to ranks in turn, and the weights in runs.
    InTurn,
    /// No rank has the experts that the division leaves over.
    Remainder,
    Lost(usize),
}

impl Mapping {
    fn route(self, step: &Step, rank: usize, id: usize) -> Option<usize> {
        let (own, ranks) = (&step.layout.columns[rank], step.ranks());
        match self {
            Self::Loaded(one) if one.is_none_or(|one| one == rank) => {
                own.iter().position(|&expert| expert == id)
            }
            Self::Ids(one) if one.is_none_or(|one| one == rank) => own.get(id).copied(),
            Self::InTurn => own.get(id / ranks).copied().filter(|_| id % ranks == rank),
            Self::Remainder => Some(id).filter(|_| id / each(step.layout).max(1) == rank),
            Self::Lost(expert) if expert == id => None,
            _ => step.right_route(rank, id),
        }
    }
}

/// The experts of each rank, rounded down.
fn each(layout: &Layout) -> usize {
    layout.widths().iter().sum::<usize>() / layout.columns.len()
}

impl Bug for Mapping {
    fn cause(&self) -> &'static str {
        "expert-mapping"
    }

    fn applies(&self, step: &Step) -> bool {
        matches!(step.node().op, Op::Experts { .. })
            && (matches!(self, Self::Lost(_)) || !step.cuts_experts())
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        step.experts(calls, |rank, id| self.route(step, rank, id))
    }

    fn describe(&self, step: &Step) -> Description {
        let experts = step.graph.axis(step.id).map_or(0, |axis| axis.units);
        let is_wrong = |rank, id| self.route(step, rank, id) != step.right_route(rank, id);
        let blamed = (0..step.ranks()).filter(|&rank| (0..experts).any(|id| is_wrong(rank, id)));
        let blamed_ranks = Vec::from_iter(blamed);
        let subject = match blamed_ranks[..] {
            [rank] => who(step, Some(rank)).1,
            _ => "Each rank but the first".to_owned(),
        };
        let (mistake, advice) = match self {
            Self::Loaded(_) => (
                format!("{subject} runs the model's first experts in place of its own."),
                "Add the rank's first expert to each local index when the experts' weights are loaded.",
            ),
            Self::Ids(_) => (
                format!("{subject} takes the router's ids for indices among its own experts."),
                "Subtract the rank's first expert from each id, and leave out the ids that are then out of range.",
            ),
            Self::InTurn => (
                "Ids go to the ranks in turn, but each rank holds a run of consecutive experts."
                    .to_owned(),
                "Use one map from experts to ranks, for loading and for dispatch.",
            ),
            Self::Remainder => (
                format!(
                    "Each rank takes {} of the {experts} experts, and no rank runs the rest.",
                    each(step.layout)
                ),
                "Give the remainder of the division to some ranks, or refuse a world size that does not divide the experts.",
            ),
            Self::Lost(expert) => (
                format!("Expert {expert} adds nothing for the tokens that choose it."),
                "Check that this expert's weights are loaded, and that it has a place in the map from experts to ranks.",
            ),
        };
        Description {
            mistake,
            blamed_ranks,
            advice,
        }
    }

    fn rarity(&self) -> usize {
        usize::from(!matches!(self, Self::Loaded(None) | Self::Ids(None)))
    }
}

/// What a router may make of the scores that its weights are computed from.
#[derive(Clone, Copy)]
enum Scores {
    AsGiven,
    Softmax,
    Sigmoid,
}

#[derive(Clone, Copy)]
enum Weighting {
    /// With `is_scaled`, times what the right weights add up to.
    NotRenormalised {
        scores: Scores,
        is_scaled: bool,
    },
    /// They lack the model's factor, or are renormalised where the model's are not.
    SumToOne,
    Twice,
    Ignored,
}

impl Weighting {
    /// The places, among a node's inputs, of the scores `[B·T, experts]` and of the ids, if the node
    /// is a router's weights.
    fn sources(step: &Step) -> Option<[usize; 2]> {
        let (nodes, node) = (&step.graph.nodes, step.node());
        let ids = (node.inputs.iter()).position(|&x| nodes[x].op == Op::Choose)?;
        let experts = nodes[nodes[node.inputs[ids]].inputs[0]].width;
        let scores = (node.inputs.iter()).position(|&x| nodes[x].width == experts)?;
        step.graph.routed_by(step.id).and(Some([scores, ids]))
    }

    /// From the `right` weights `[B·T, k]`, and the chosen experts' scores if they are known.
    fn weights(self, right: &Matrix, chosen: impl FnOnce(Scores) -> Matrix) -> Matrix {
        let sums = right.sum_axis(Axis(1)).insert_axis(Axis(1));
        match self {
            Self::NotRenormalised { scores, is_scaled } if is_scaled => chosen(scores) * sums,
            Self::NotRenormalised { scores, .. } => chosen(scores),
            Self::SumToOne => right / sums,
            Self::Twice => right * right,
            Self::Ignored => Matrix::ones(right.dim()),
        }
    }
}

/// Each token's scores for its `ids`.
fn gather(given: &Matrix, ids: &Matrix, scores: Scores) -> Matrix {
    let mut chosen = ids.clone();
    Zip::from(chosen.rows_mut())
        .and(given.rows())
        .for_each(|mut ids, given| {
            let all = match scores {
                Scores::AsGiven => given.to_owned(),
                Scores::Softmax => softmax(given),
                Scores::Sigmoid => given.mapv(|x| 1.0 / (1.0 + (-x).exp())),
            };
            ids.mapv_inplace(|id| all.get(id as usize).copied().unwrap_or(0.0));
        });
    chosen
}

impl Bug for Weighting {
    fn cause(&self) -> &'static str {
        "routing-weights"
    }

    /// A fused kernel may get the right weights, and still misuse them.
    fn applies(&self, step: &Step) -> bool {
        match self {
            Self::Twice | Self::Ignored => matches!(step.node().op, Op::Experts { .. }),
            Self::SumToOne | Self::NotRenormalised { .. } => Self::sources(step).is_some(),
        }
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let Some([scores, ids]) = Self::sources(step) else {
            let misused = |call: &Call| {
                let mut call = call.clone();
                call.inputs[2] = call.inputs[2].map(|right| self.weights(right, |_| right.clone()));
                call
            };
            return step.run(&Vec::from_iter(calls.iter().map(misused)));
        };
        let wrong = |(call, right): (&Call, Value)| {
            Value::for_ranks(&call.inputs, |rank| {
                let chosen = |kind| gather(call.input(scores, rank), call.input(ids, rank), kind);
                call.jitter
                    .round_all(self.weights(right.rank(rank), chosen))
            })
        };
        Ok(calls.iter().zip(step.run(calls)?).map(wrong).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let (mistake, advice) = match self {
            Self::NotRenormalised { .. } => (
                "The chosen experts' weights are not renormalised: they are shares among all experts, or bare scores.",
                "Divide each token's weights by their sum, or take the softmax after the choice, as the model does.",
            ),
            Self::SumToOne => (
                "Each token's routing weights add up to 1, and the model's do not.",
                "Apply routed_scaling_factor if the config has one, and renormalise only if it says so.",
            ),
            Self::Twice => (
                "The routing weights are applied twice.",
                "Weigh each expert's result once: in the kernel, or in the sum after it.",
            ),
            Self::Ignored => (
                "The chosen experts' results are added up without their weights.",
                "Multiply each expert's result by its routing weight before the sum.",
            ),
        };
        Description::of_all_ranks(step, mistake.to_owned(), advice)
    }
}
