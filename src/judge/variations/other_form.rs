//! Recognises a value that the engine keeps in another form: permuted, scaled, or with a weight
//! folded into the next. It is grossly off, and yet what follows is right when replayed without it.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use anyhow::Result;
use ndarray::Zip;

use crate::judge::context::ReplayContext;
use crate::judge::statistics::{Assessment, Comparator, Comparison, Test, View, relative_gap};
use crate::outcome::Status;
use crate::reference::{Graph, Matrix, NodeId, Op, Placement};
use crate::replay::{Replay, Value, unit_roundoff};

/// An error is gross if it changes most rows by more than this share, as another form often does.
const GROSS: f32 = 0.15;
/// Checkpoints that are set aside on the word of one later tensor.
const MOST_AT_ONCE: usize = 8;
/// The engine did not go on from a value with which a later checkpoint is this much further off.
const FURTHER: f64 = 3.0;
/// A tensor in which a larger error could pass is no witness that nothing was affected.
const SHARP: f64 = 0.05;
/// A run with more real findings than this is not searched further.
const MOST_FAILURES: usize = 4;

/// Checkpoints that one line of the engine computes.
type Role = (&'static str, String);

fn role(graph: &Graph, id: NodeId) -> Role {
    (graph.section(id).kind, graph.nodes[id].role.clone())
}

/// What the rest of the trace says of a wrong checkpoint.
pub enum Sequel {
    /// The engine did not go on from it, nor from the others here.
    OtherForm(BTreeSet<NodeId>),
    /// The next whole tensor is right, with it and without.
    Unaffected,
    Unknown,
}

#[derive(Default)]
pub struct OtherForms {
    /// An engine that keeps a value in another form does so in every block.
    proved: HashSet<Role>,
    failures: usize,
}

impl OtherForms {
    pub fn sequel(&mut self, context: &ReplayContext, wrong: &Assessment) -> Result<Sequel> {
        let (graph, id) = (context.graph, wrong.id);
        let is_finite = |c: &Comparison| c.test != Test::Finite;
        if id >= graph.head() || !wrong.comparisons.iter().all(is_finite) {
            return Ok(Sequel::Unknown);
        }
        if is_reduced_later(context, wrong)? || self.is_folded_too(graph, wrong) {
            self.proved.insert(role(graph, id));
        }
        if !self.proved.contains(&role(graph, id)) && self.failures < MOST_FAILURES {
            // A real bug next to this one may hide the proof, which another block then gives.
            let is_alike = |&other: &NodeId| {
                role(graph, other) == role(graph, id) && context.is_comparable(other)
            };
            let alike = Vec::from_iter((id + 1..graph.head()).filter(is_alike));
            let others =
                BTreeSet::from_iter(alike.first().into_iter().chain(alike.last()).copied());
            let mut ahead = context.with(context.sharding.clone());
            let later = (id + 1..graph.head()).filter(|&later| context.record(later).is_some());
            ahead.set_aside(later.filter(|&later| self.proved.contains(&role(graph, later))));
            // A form can spare some ranks, but then does so in any other block that is recorded.
            let mut own = wrong
                .comparisons
                .iter()
                .all(|c| is_gross(&c.view.observed, &c.expected));

            own |= (0..graph.head()).filter(is_alike).count() == 1;
            for &other in &others {
                own = own || Exact::of(&ahead, other)?.is_gross();
            }
            let mut is_unaffected = false;
            for first in own.then_some(id).into_iter().chain(others) {
                match follow(&ahead, first)? {
                    Sequel::OtherForm(aside) => {
                        self.proved.extend(aside.iter().map(|&id| role(graph, id)));
                        return Ok(Sequel::OtherForm(if first == id {
                            aside
                        } else {
                            [id].into()
                        }));
                    }
                    Sequel::Unaffected => is_unaffected |= first == id,
                    Sequel::Unknown => {}
                }
            }
            if is_unaffected {
                return Ok(Sequel::Unaffected);
            }
            self.failures += 1;
        }
        Ok(match self.proved.contains(&role(graph, id)) {
            true => Sequel::OtherForm([id].into()),
            false => Sequel::Unknown,
        })
    }

    /// Whether it is a norm that is gross on every rank, in an engine that keeps another norm in
    /// another form. Weights are folded for all of them, and a thin trace may not prove it for each.
    fn is_folded_too(&self, graph: &Graph, wrong: &Assessment) -> bool {
        let is_norm = |id: NodeId| {
            let node = &graph.nodes[id];
            matches!(node.op, Op::RmsNorm { .. }) && node.placement == Placement::Whole
        };
        is_norm(wrong.id)
            && (wrong.comparisons.iter()).all(|c| is_gross(&c.view.observed, &c.expected))
            && (0..wrong.id).any(|id| is_norm(id) && self.proved.contains(&role(graph, id)))
    }
}

/// Whether the ranks hold different values for an all-reduce, and yet agree on the next whole tensor.
/// Then they did not go on from those, whatever else is wrong there.
fn is_reduced_later(context: &ReplayContext, wrong: &Assessment) -> Result<bool> {
    let nodes = &context.graph.nodes;
    let is_whole =
        |&id: &NodeId| nodes[id].placement == Placement::Whole && context.is_comparable(id);
    let is_off = |c: &Comparison| is_gross(&c.view.observed, &c.expected);
    let are_apart =
        wrong.comparisons.len() == context.ranks().max(2) && wrong.comparisons.iter().all(is_off);
    let next = (wrong.id + 1..context.graph.head()).find(is_whole);
    let Some(next) = next.filter(|_| nodes[wrong.id].op == Op::AllReduce && are_apart) else {
        return Ok(false);
    };
    let shards = context.recording.shards(next)?;
    if shards.len() < 2
        || shards
            .iter()
            .any(|shard| !Arc::ptr_eq(&shard.values, &shards[0].values))
    {
        return Ok(false);
    }
    let with_it = Replay::exact().compute(context, next)?.remove(0);
    let apart = relative_gap(with_it.rank(0).view(), with_it.rank(1).view());
    Ok(apart.is_some_and(|apart| apart > f64::from(unit_roundoff(context.precision))))
}

/// A checkpoint beside its exact replay.
struct Exact {
    views: Vec<View>,
    value: Value,
}

impl Exact {
    fn of(context: &ReplayContext, id: NodeId) -> Result<Self> {
        let value = Replay::exact().compute(context, id)?.remove(0);
        let views = View::all(context, id, &context.recording.shards(id)?, &value);
        Ok(Self { views, value })
    }

    /// The worst rank's relative error.
    fn gap(&self) -> f64 {
        let gap = |view: &View| relative_gap(view.observed.view(), view.part(&self.value).view());
        self.views.iter().filter_map(gap).fold(0.0, f64::max)
    }

    /// On any rank.
    fn is_gross(&self) -> bool {
        self.views
            .iter()
            .any(|view| is_gross(&view.observed, &view.of(&self.value)))
    }
}

/// Both are `[rows, columns]`.
fn is_gross(observed: &Matrix, expected: &Matrix) -> bool {
    let mut off = 0;
    Zip::from(observed.rows())
        .and(expected.rows())
        .for_each(|x, r| {
            off += usize::from((&x - &r).pow2().sum() > GROSS * GROSS * r.dot(&r));
        });
    2 * off > observed.nrows() && observed.iter().all(|x| x.is_finite())
}

/// Replays what follows a grossly wrong checkpoint without it, and without the next ones that are
/// so too. A later checkpoint that is far worse with one of them shows that the engine did not go on
/// from that.
fn follow(context: &ReplayContext, first: NodeId) -> Result<Sequel> {
    let graph = context.graph;
    let mut trial = context.with(context.sharding.clone());
    let mut is_right = true;
    let (mut aside, mut shown) = (BTreeSet::new(), BTreeSet::new());
    for id in (first..graph.nodes.len()).filter(|&id| context.is_comparable(id)) {
        let exact = Exact::of(&trial, id)?;
        if exact.is_gross() {
            // A whole tensor that follows from these values shows that the engine went on from them.
            let is_whole = id != first && graph.nodes[id].placement == Placement::Whole;
            if id >= graph.head()
                || aside.len() == MOST_AT_ONCE
                || (is_whole && !Exact::of(context, id)?.is_gross())
            {
                break;
            }
            trial.set_aside([id]);
            aside.insert(id);
            continue;
        } else if id == first {
            break;
        }
        let assessment = Comparator::new(&trial, None).assess(&trial, id)?;
        // The engine went on from all of them, such as a permuted q and k, though each alone
        // would make this worse.
        if assessment.status() == Some(Status::Wrong)
            && exact.gap() > FURTHER * Exact::of(context, id)?.gap()
        {
            break;
        }
        for &one in assessment
            .stretch
            .nodes
            .iter()
            .filter(|id| aside.contains(id))
        {
            let mut with_it = context.with(context.sharding.clone());
            with_it.set_aside(aside.iter().copied().filter(|&other| other != one));
            let with_it = Exact::of(&with_it, id)?;
            let is_further = with_it.gap() > FURTHER * exact.gap();
            // Ranks that agree without the value need not agree with it.
            let passes = |c: &Comparison| match c.view.summed {
                true => c.would_pass(&c.view.of(&with_it.value)),
                false => c
                    .view
                    .ranks
                    .iter()
                    .all(|&rank| c.would_pass(&c.view.cut(with_it.value.rank(rank)))),
            };
            let is_shown = match assessment.status() {
                Some(Status::Ok) => is_further || !assessment.comparisons.iter().all(passes),
                Some(Status::Wrong) => is_further,
                _ => false,
            };
            shown.extend(is_shown.then_some(one));
        }
        if shown.contains(&first) {
            return Ok(Sequel::OtherForm(shown));
        }
        is_right &= assessment.status() == Some(Status::Ok);
        // Nothing after a whole tensor depends on a value that has no later reader.
        let is_whole = graph.nodes[id].placement == Placement::Whole || id >= graph.head();
        if is_whole && graph.nodes[first].last_reader <= id {
            let is_sharp = assessment
                .comparisons
                .iter()
                .all(|c| c.detectable() < Some(SHARP));
            return Ok(if is_right && is_sharp {
                Sequel::Unaffected
            } else {
                Sequel::Unknown
            });
        }
    }
    Ok(Sequel::Unknown)
}
