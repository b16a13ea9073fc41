//! A projection whose columns are right ones in other places, as when its rows were loaded in another order.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use ndarray::{Axis, concatenate};

use super::bug::{Bug, Bugs, Description, boxed};
use super::head_map::HEAD_ORDER;
use crate::diagnose::clues::Clues;
use crate::judge::wrong_lines;
use crate::reference::{AxisKind, Matrix, NodeId, Op, Placement};
use crate::replay::{Call, Replay, Step, Value};
use crate::support::words::some_of;

const PERMUTATION: &str = "qk-permutation";
const PERMUTATION_ADVICE: &str = "The order of a head's rows in the query and key weights must be the one that the rotation pairs them in: reorder both for the interleaved form, and neither for rotate-half.";
/// Columns are matched on every other token, and on this many at least and at most.
const TOKENS: [usize; 2] = [3, 24];

pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let mut seeds = boxed([false, true].map(|undoes| Interleaved { undoes }));
    seeds.extend(boxed(Matched::fit(clues)?));
    Ok(seeds)
}

fn is_rotated(step: &Step) -> bool {
    let node = step.node();
    matches!(node.op, Op::ColumnLinear { .. })
        && ["q_proj", "k_proj"].contains(&node.leaf())
        && step
            .graph
            .axis(step.id)
            .is_some_and(|axis| axis.kind == AxisKind::Heads)
}

/// The two halves of each head alternate, as llama.cpp's converter has them; or that is undone.
struct Interleaved {
    undoes: bool,
}

impl Bug for Interleaved {
    fn cause(&self) -> &'static str {
        PERMUTATION
    }

    fn applies(&self, step: &Step) -> bool {
        is_rotated(step)
            && step.head_width().is_multiple_of(2)
            && step.node().width.is_multiple_of(step.head_width())
    }

    fn picks_weights(&self) -> bool {
        true
    }

    fn is_in_loading(&self) -> bool {
        true
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let (d, half) = (step.head_width(), step.head_width() / 2);
        let sources = Vec::from_iter((0..step.node().width).map(|column| match column % d {
            i if self.undoes => column - i + i % half * 2 + i / half,
            i => column - i + i / 2 + i % 2 * half,
        }));
        let values = step.run(calls)?.into_iter();
        Ok(Vec::from_iter(
            values.map(|value| value.map(|x| x.select(Axis(1), &sources))),
        ))
    }

    fn describe(&self, step: &Step) -> Description {
        let order = match self.undoes {
            true => "with each head's even channels first, and then its odd ones",
            false => "with the two halves of each head interleaved",
        };
        let does = format!("holds this projection {order}, and its rotation does not match");
        Description::of_engine(step, does, PERMUTATION_ADVICE)
    }
}

/// Each wrong column is matched with the closest of the projections that read the same input.
struct Matched {
    site: NodeId,
    cause: &'static str,
    /// For each rank's wrong columns: the projection and the column that it holds.
    sources: BTreeMap<(usize, usize), (NodeId, usize)>,
}

impl Matched {
    fn fit(clues: &Clues) -> Result<Option<Self>> {
        let (step, context) = (clues.step(), clues.context);
        let is_alike = |&id: &NodeId| {
            let node = &step.graph.nodes[id];
            matches!(node.op, Op::ColumnLinear { .. })
                && node.placement == Placement::Split
                && node.inputs == step.node().inputs
                && step.graph.section(id).block.is_some()
        };
        if !is_alike(&step.id) {
            return Ok(None);
        }
        let siblings = Vec::from_iter(step.graph.siblings(step.id).filter(is_alike));
        let compute = |&id: &NodeId| Ok(Replay::exact().compute(context, id)?.remove(0));
        let values: Vec<Value> = siblings.iter().map(compute).collect::<Result<_>>()?;
        let columns = siblings
            .iter()
            .flat_map(|&id| (0..step.graph.nodes[id].width).map(move |j| (id, j)));
        let columns = Vec::from_iter(columns);

        let mut sources = BTreeMap::new();
        for comparison in clues.assessment.wrong() {
            let (view, (rows, wrong)) = (&comparison.view, wrong_lines(comparison, 1));
            let rows = Vec::from_iter(rows.into_iter().step_by(2).take(TOKENS[1]));
            if rows.len() < TOKENS[0] {
                return Ok(None);
            }
            let tokens = Vec::from_iter(rows.iter().map(|&i| view.rows[i]));
            let parts = Vec::from_iter(
                values
                    .iter()
                    .map(|value| value.rank(view.ranks[0]).select(Axis(0), &tokens)),
            );
            let right: Matrix = concatenate(
                Axis(1),
                &Vec::from_iter(parts.iter().map(|part| part.view())),
            )?;
            let (observed, squares) = (
                view.observed.select(Axis(0), &rows),
                right.pow2().sum_axis(Axis(0)),
            );
            for j in wrong {
                let distances = &squares - 2.0 * observed.column(j).dot(&right);
                let nearest =
                    (0..columns.len()).min_by(|&a, &b| distances[a].total_cmp(&distances[b]));
                for &rank in &view.ranks {
                    sources
                        .extend(nearest.map(|nearest| ((rank, view.columns[j]), columns[nearest])));
                }
            }
        }
        Ok(cause(&step, &sources).map(|cause| Self {
            site: step.id,
            cause,
            sources,
        }))
    }
}

/// What such an order of columns is called, if anything.
fn cause(step: &Step, sources: &BTreeMap<(usize, usize), (NodeId, usize)>) -> Option<&'static str> {
    let d = step.head_width();
    let all = |holds: &dyn Fn(usize, usize, usize) -> bool| {
        (sources.iter()).all(|(&(rank, column), &(_, source))| holds(rank, column, source))
    };
    let shifts = sources
        .iter()
        .map(|(&(rank, column), &(id, source))| (rank, id, source.wrapping_sub(column)));
    let shifts = BTreeSet::from_iter(shifts);
    let ranks = BTreeSet::from_iter(shifts.iter().map(|shift| shift.0));
    // Runs of columns that stay together. Chance matches do not.
    let is_in_runs = 4 * shifts.len() <= sources.len();
    if sources.values().any(|&(id, _)| id != step.id) {
        return is_in_runs.then_some("fused-split");
    }
    let held = Vec::from_iter(
        (0..step.ranks()).map(|rank| BTreeSet::from_iter(step.columns(rank).into_owned())),
    );
    if is_rotated(step) && all(&|_, column, source| column / d == source / d) {
        Some(PERMUTATION)
    } else if d > 1
        && all(&|rank, column, source| column % d == source % d && held[rank].contains(&source))
    {
        let distinct = BTreeSet::from_iter(sources.iter().map(|(at, source)| (at.0, source.1)));
        Some(HEAD_ORDER).filter(|_| distinct.iter().eq(sources.keys()))
    } else {
        (step.ranks() > 1 && is_in_runs && shifts.len() == ranks.len()).then_some("wrong-shard")
    }
}

impl Bug for Matched {
    fn cause(&self) -> &'static str {
        self.cause
    }

    fn form(&self) -> &'static str {
        "matched"
    }

    fn is_flexible(&self) -> bool {
        true
    }

    fn is_in_loading(&self) -> bool {
        true
    }

    fn applies(&self, step: &Step) -> bool {
        step.id == self.site
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let ids = BTreeSet::from_iter(self.sources.values().map(|&(id, _)| id).chain([self.site]));
        let product = |id: NodeId| Ok((id, Step { id, ..*step }.run(calls)?));
        let products: BTreeMap<_, _> = ids.into_iter().map(product).collect::<Result<_>>()?;
        let on_rank = |call: usize, rank: usize| {
            let mut own = Matrix::clone(products[&self.site][call].rank(rank));
            for (&(_, column), (id, source)) in self.sources.range((rank, 0)..(rank + 1, 0)) {
                own.column_mut(column)
                    .assign(&products[id][call].rank(rank).column(*source));
            }
            own
        };
        let of_call = |call| Value::by_rank((0..step.ranks()).map(|rank| on_rank(call, rank)));
        Ok((0..calls.len()).map(of_call).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let moves = Vec::from_iter(&self.sources);
        let runs =
            moves.chunk_by(|(a, x), (b, y)| (a.0, a.1 + 1, x.0, x.1 + 1) == (b.0, b.1, y.0, y.1));
        let runs = runs.map(|run| {
            let (&(_, column), &(id, source)) = run[0];
            let span =
                |first: usize| crate::diagnose::fit::free::span("row", &(first..first + run.len()));
            format!(
                "{} of {} for {}",
                span(source),
                step.graph.nodes[id].leaf(),
                span(column)
            )
        });
        let advice = match self.cause {
            PERMUTATION => PERMUTATION_ADVICE,
            _ => {
                "Check the offsets and the order in which the loader cuts, fuses and splits this weight."
            }
        };
        let does = format!(
            "computes {} with {}",
            step.node().leaf(),
            some_of(&Vec::from_iter(runs), 3)
        );
        let mut description = Description::of_engine(step, does, advice);
        (description.blamed_ranks).retain(|&rank| {
            self.sources
                .range((rank, 0)..(rank + 1, 0))
                .next()
                .is_some()
        });
        description
    }
}
