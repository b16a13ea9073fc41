//! The gate and up projections, each computed with the other's weights.

use anyhow::Result;

use super::bug::{Bug, Bugs, Description, all_or_one, boxed, who};
use crate::judge::{Assessment, ReplayContext, relative_gap};
use crate::reference::{Matrix, NodeId, Op};
use crate::replay::{Call, Step, Value, put_columns, take_columns};

pub const CAUSE: &str = "gate-up-swapped";
/// Projections that are closer than this are one weight, loaded twice.
const SAME: f64 = 0.05;

/// Tried where both projections are recorded. Otherwise the swap shows after the activation.
pub fn all(context: &ReplayContext, assessment: &Assessment) -> Result<Bugs> {
    let (nodes, site) = (&context.graph.nodes, assessment.id);
    let is_recorded_projection = |&id: &NodeId| {
        matches!(nodes[id].op, Op::ColumnLinear { .. })
            && nodes[id].width == nodes[site].width
            && context.record(id).is_some()
    };
    let other = context.graph.siblings(site).find_map(|id| {
        let inputs = &nodes[id].inputs;
        let is_gated = nodes[id].role == "activation" && inputs.iter().all(is_recorded_projection);
        match inputs[..] {
            [a, b] if is_gated && (a == site || b == site) => Some(a + b - site),
            _ => None,
        }
    });
    let Some(other) = other else {
        return Ok(Vec::new());
    };
    let (own, theirs) = (
        context.recording.shards(site)?,
        context.recording.shards(other)?,
    );
    let is_loaded_twice = own.iter().zip(theirs.iter()).any(|(a, b)| {
        a.values.dim() == b.values.dim()
            && relative_gap(a.values.view(), b.values.view()).is_some_and(|gap| gap < SAME)
    });
    let ranks = all_or_one(context.ranks()).filter(|_| !is_loaded_twice);
    Ok(boxed(ranks.map(|rank| Swapped { site, other, rank })))
}

/// `right`, with these of its columns taken from `wrong`.
pub fn with_columns(right: &Value, columns: &[usize], wrong: &Matrix) -> Value {
    let wrong = take_columns(wrong.view(), columns);
    right.map(|right| {
        let mut mixed = right.clone();
        put_columns(mixed.view_mut(), columns, wrong.view());
        mixed
    })
}

struct Swapped {
    site: NodeId,
    other: NodeId,
    /// Or every rank.
    rank: Option<usize>,
}

impl Bug for Swapped {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn applies(&self, step: &Step) -> bool {
        step.id == self.site
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let id = self.other;
        let swapped = Step { id, ..*step }.run(calls)?;
        let Some(rank) = self.rank else {
            return Ok(swapped);
        };
        let columns = &step.layout.columns[rank];
        let mix =
            |(right, swapped): (Value, Value)| with_columns(&right, columns, swapped.rank(rank));
        Ok(step.run(calls)?.into_iter().zip(swapped).map(mix).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let (blamed_ranks, subject) = who(step, self.rank);
        Description {
            mistake: format!("{subject} has the gate and up projections in each other's places."),
            blamed_ranks,
            advice: "Check the order in which the two halves are loaded into the fused weight.",
        }
    }
}
