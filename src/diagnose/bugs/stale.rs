//! A buffer that still holds an earlier tensor: in place of the result, added to it, or as a rank's term.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use ndarray::Axis;

use super::bug::{Bug, Bugs, Description, boxed};
use crate::diagnose::clues::Clues;
use crate::diagnose::confinement::{run_rightly, splice};
use crate::diagnose::fit::{Target, free};
use crate::diagnose::passes::Passes;
use crate::outcome::Evidence;
use crate::reference::{Graph, NodeId, Op};
use crate::replay::{Call, Recorded, Replay, Step, Value, sum};

pub const CAUSE: &str = "stale-buffer";
/// The earlier tensors of the trace that the checkpoint's own values are compared with.
const MOST_SOURCES: usize = 256;
const WHOLE: Range<usize> = 0..usize::MAX;

pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let (context, ranks) = (clues.context, clues.context.ranks());
    let of = |source, how, run| Stale {
        source,
        how,
        run,
        passes: Arc::clone(&clues.passes),
    };
    let mut seeds = Vec::new();
    let runs = runs(clues);
    for (id, how) in closest_sources(clues)? {
        let source = Source::Node {
            site: clues.assessment.id,
            id,
        };
        seeds.extend(runs.iter().map(|run| of(source, how, run.clone())));
    }
    if (clues.own_passes().iter()).any(|pass| pass.columns.start > 0) {
        let site = clues.assessment.id;
        let sources = [Other::Previous, Other::Next, Other::FirstStep];
        seeds.extend(sources.map(|other| of(Source::Pass { site, other }, How::Held, WHOLE)));
    }
    let is_at_hand = |how: How| {
        let mut sources = clues
            .steps()
            .filter_map(|step| of(Source::LastSum, how, WHOLE).extra_input(step.graph, step.id));
        sources.all(|id| context.is_known(id) || context.has_weights(id))
    };
    for how in [How::Held, How::Added]
        .into_iter()
        .filter(|&how| is_at_hand(how))
    {
        seeds.extend(runs.iter().map(|run| of(Source::LastSum, how, run.clone())));
    }
    let terms = (0..ranks)
        .map(How::Term)
        .filter(|&how| ranks > 1 && is_at_hand(how));
    seeds.extend(terms.map(|how| of(Source::LastSum, how, WHOLE)));
    Ok(boxed(seeds))
}

/// The whole buffer, and the part of each length of buffer that its wrong values lie in.
fn runs(clues: &Clues) -> Vec<Range<usize>> {
    let (step, mut spans) = (
        clues.step(),
        std::collections::BTreeMap::<usize, [usize; 2]>::new(),
    );
    let mut width = 1;
    for comparison in clues.assessment.wrong() {
        let (view, z) = (&comparison.view, comparison.z(&comparison.view.observed));
        width = view.columns.len();
        let is_wrong = |&(_, z): &(_, &f32)| comparison.is_past_peak(*z);
        for ((i, j), _) in z.indexed_iter().filter(is_wrong) {
            let (row, rows) = place(&clues.passes, &step, view.rows[i]);
            let span = spans.entry(rows).or_insert([usize::MAX, 0]);
            *span = [
                span[0].min(row * width + j),
                span[1].max(row * width + j + 1),
            ];
        }
    }
    let mut runs = BTreeSet::from([(WHOLE.start, WHOLE.end)]);
    for [start, end] in spans.into_values() {
        runs.insert((start, end));
        // Later operations spread a few wrong values over their row.
        if end - start <= 2 * width && clues.assessment.stretch.nodes.len() > 1 {
            let pieces = free::pieces(end - start, 4).into_iter();
            runs.extend(pieces.map(|piece| (start + piece.start, start + piece.end)));
        }
    }
    runs.into_iter().map(|(start, end)| start..end).collect()
}

/// Which row of its pass's buffer a token is, and how many that has.
fn place(passes: &Passes, step: &Step, row: usize) -> (usize, usize) {
    let passes = &passes.0[step.node().sequence];
    let (b, t) = (row / passes.ncols(), row % passes.ncols());
    let columns = &passes[[b, t]].columns;
    (
        b * columns.len() + t - columns.start,
        passes.nrows() * columns.len(),
    )
}

/// The recorded tensors that the checkpoint is most like, in place of its own and added to it. Its
/// sublayer's own do not count: a tensor that equals one of those has skipped an operation.
fn closest_sources(clues: &Clues) -> Result<Vec<(NodeId, How)>> {
    let (context, step, target) = (clues.context, clues.step(), Target::new(clues.assessment));
    let (node, starts) = (step.node(), &clues.assessment.stretch.starts);
    let is_source = |&id: &NodeId| {
        let other = &step.graph.nodes[id];
        (other.width, other.placement, other.sequence)
            == (node.width, node.placement, node.sequence)
            && other.section < node.section
            && context.is_known(id)
            && !starts.contains(&id)
            && step.graph.section(step.id).residual != Some(id)
    };
    let right = Replay::exact().compute(context, step.id)?.remove(0);
    let mut best = [(0.0, None); 2];
    for id in (0..step.id).rev().filter(is_source).take(MOST_SOURCES) {
        let held = context.engine_value(id, None, &Arc::clone)?;
        let added = Value::for_ranks(&[right.clone(), held.clone()], |rank| {
            &**right.rank(rank) + &**held.rank(rank)
        });
        for (best, (value, how)) in best
            .iter_mut()
            .zip([(held, How::Held), (added, How::Added)])
        {
            let likeness = target
                .misfit(&value)
                .map_or(0.0, |misfit| misfit.likeness());
            if likeness > best.0 {
                *best = (likeness, Some((id, how)));
            }
        }
    }
    Ok(best.into_iter().filter_map(|(_, found)| found).collect())
}

#[derive(Clone, Copy)]
enum Source {
    Node {
        site: NodeId,
        id: NodeId,
    },
    /// At an all-reduce, the one before it.
    LastSum,
    /// The same node in another pass.
    Pass {
        site: NodeId,
        other: Other,
    },
}

#[derive(Clone, Copy)]
enum Other {
    Previous,
    Next,
    FirstStep,
}

impl Other {
    /// The token, as a row of `B·T`, that has the place of `row` in this pass's buffer.
    fn token(self, passes: &Passes, step: &Step, row: usize) -> Option<usize> {
        let (index, all) = (place(passes, step, row).0, &passes.0[step.node().sequence]);
        let of_request = all.row(row / all.ncols());
        let own = &of_request[row % all.ncols()];
        let other = match self {
            Self::Previous => of_request.get(own.columns.start.checked_sub(1)?),
            Self::Next => of_request.get(own.columns.end),
            Self::FirstStep => of_request
                .iter()
                .find(|pass| pass.is_cached && own.is_cached),
        };
        let columns = &other?.columns;
        let (b, t) = (index / columns.len(), columns.start + index % columns.len());
        (b < all.nrows()).then(|| b * all.ncols() + t)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum How {
    Held,
    Added,
    /// This rank brings its earlier term to the sum.
    Term(usize),
}

#[derive(Clone)]
struct Stale {
    source: Source,
    how: How,
    /// Of each pass's flat buffer on a rank.
    run: Range<usize>,
    passes: Arc<Passes>,
}

impl Stale {
    fn longest(&self, step: &Step) -> usize {
        let rows = (0..step.sequence().ids.len()).map(|row| place(&self.passes, step, row).1);
        rows.max().unwrap_or(0) * step.node().width
    }
}

impl Bug for Stale {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        match self.how {
            How::Held => "held",
            How::Added => "added",
            How::Term(_) => "term",
        }
    }

    fn reweighs(&self) -> bool {
        false
    }

    fn applies(&self, step: &Step) -> bool {
        matches!(self.source, Source::Pass { site, .. } if site == step.id)
            || self.extra_input(step.graph, step.id).is_some()
    }

    fn extra_input(&self, graph: &Graph, at: NodeId) -> Option<NodeId> {
        let is_sum = |&id: &NodeId| {
            let [node, own] = [id, at].map(|id| &graph.nodes[id]);
            node.op == Op::AllReduce && (node.width, node.sequence) == (own.width, own.sequence)
        };
        match self.source {
            Source::Node { site, id } => (site == at).then_some(id),
            Source::Pass { .. } => None,
            Source::LastSum if !is_sum(&at) => None,
            Source::LastSum => (0..at).rfind(is_sum).map(|id| match self.how {
                How::Term(_) => graph.nodes[id].inputs[0],
                _ => id,
            }),
        }
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let earlier = step.node().inputs.len();
        let rights = run_rightly(step, calls)?;
        let wrongs = match self.how {
            _ if let Source::Pass { other, .. } = self.source => {
                let token = |row| other.token(&self.passes, step, row).unwrap_or(row);
                let rows = Vec::from_iter((0..step.sequence().ids.len()).map(token));
                Vec::from_iter((rights.iter()).map(|right| right.map(|x| x.select(Axis(0), &rows))))
            }
            How::Held => Vec::from_iter(calls.iter().map(|call| call.inputs[earlier].clone())),
            How::Added => Vec::from_iter(calls.iter().zip(&rights).map(|(call, right)| {
                let terms = [right.clone(), call.inputs[earlier].clone()];
                Value::for_ranks(&terms, |rank| {
                    sum(&[terms[0].rank(rank), terms[1].rank(rank)], call.jitter)
                })
            })),
            How::Term(late) => {
                let mix = |call: &Call| {
                    let term = |rank| {
                        Arc::clone(call.inputs[if rank == late { earlier } else { 0 }].rank(rank))
                    };
                    Call {
                        inputs: vec![Value::by_rank((0..step.ranks()).map(term))],
                        jitter: call.jitter,
                    }
                };
                step.run(&Vec::from_iter(calls.iter().map(mix)))?
            }
        };
        let taken = |_, row: usize, width: usize| {
            let first = place(&self.passes, step, row).0 * width;
            let [start, end] =
                [self.run.start, self.run.end].map(|at| at.saturating_sub(first).min(width));
            start..end
        };
        let pairs = rights.iter().zip(&wrongs);
        Ok(Vec::from_iter(
            pairs.map(|(right, wrong)| splice(step, right, wrong, taken)),
        ))
    }

    fn moved(&self, step: &Step, level: u32) -> Bugs {
        let runs = free::stretched(&self.run, self.longest(step), level).into_iter();
        boxed(runs.map(|run| Self {
            run,
            ..self.clone()
        }))
    }

    fn rounded(&self, _: &Step) -> Bugs {
        boxed([Self {
            run: WHOLE,
            ..self.clone()
        }])
    }

    fn rarity(&self) -> usize {
        1
    }

    fn describe(&self, step: &Step) -> Description {
        let source = match self.source {
            Source::Pass { other, .. } => match other {
                Other::Previous => "the previous pass's values",
                Other::Next => "the next pass's values",
                Other::FirstStep => "the first cached step's values",
            },
            _ => {
                (self.extra_input(step.graph, step.id)).map_or("", |id| step.graph.nodes[id].name())
            }
        };
        let part = match self.run == WHOLE {
            true => "the whole buffer".to_owned(),
            false => format!("{} of each pass's buffer", free::span("element", &self.run)),
        };
        let does = match self.how {
            How::Held => format!("has {source} in {part}"),
            How::Added => format!("adds its result to {source}, in {part}"),
            How::Term(rank) => format!(
                "sums rank {}'s earlier term, {source}, in {part}",
                step.global_rank(rank)
            ),
        };
        let mut description = Description::of_engine(
            step,
            does,
            "Look for a buffer that is reused: one that is read before its kernel or collective has finished, that a kernel fills only in part, or that is not zeroed before it is added to.",
        );
        if let How::Term(rank) = self.how {
            description.blamed_ranks = vec![rank];
        }
        description
    }

    fn evidence(&self, step: &Step) -> Option<Evidence> {
        let source = self.extra_input(step.graph, step.id)?;
        Some(Evidence::Earlier {
            checkpoint: step.graph.nodes[source].name().to_owned(),
        })
    }
}
