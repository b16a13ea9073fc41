//! Recognises an engine whose blocks hand on their last update and the residual side by side, and
//! leave the addition to the next norm. A block's name then holds the update alone.

use anyhow::Result;

use crate::judge::context::ReplayContext;
use crate::judge::statistics::{Assessment, Comparator, View, relative_gap};
use crate::outcome::Status;
use crate::reference::{NodeId, Op};
use crate::replay::Replay;

/// One reading of a tensor beats another if it leaves at most this share of the other's error.
const CLEARLY_CLOSER: f64 = 1.0 / 3.0;

pub enum Shown {
    Yes,
    No,
    /// The tensor holds the update alone, and nothing shows what the engine made of that.
    Perhaps,
}

/// The recorded additions that could have made a checkpoint wrong by holding only their update.
pub fn suspects(context: &ReplayContext, wrong: &Assessment) -> Vec<NodeId> {
    let near = [wrong.id]
        .into_iter()
        .chain(wrong.stretch.starts.iter().copied());
    near.filter(|&id| context.graph.nodes[id].op == Op::Add)
        .collect()
}

/// Whether the trace is better read as `apart` has it, in which `add` holds its update, than as
/// `usual` does, in which `wrong` is the first wrong checkpoint.
pub fn is_shown(
    usual: &ReplayContext,
    apart: &ReplayContext,
    add: NodeId,
    wrong: NodeId,
) -> Result<Shown> {
    let nodes = &usual.graph.nodes;
    // The node that `apart` takes a tensor for.
    let moved = |id: NodeId| match apart.record(id) {
        None if nodes[id].op == Op::Add => nodes[id].inputs[1],
        _ => id,
    };
    let gap_apart = |id: NodeId| gap(apart, usual, id, moved(id));
    if gap_apart(wrong)? > CLEARLY_CLOSER * gap(usual, usual, wrong, wrong)? {
        return Ok(Shown::No);
    }
    let assessment = Comparator::new(apart, None).assess(apart, moved(wrong))?;
    if assessment.status() == Some(Status::Wrong) {
        return Ok(Shown::No);
    }
    // An engine that has lost the residual records the same, but then goes on from it.
    let Some(next) = (add + 1..nodes.len()).find(|&id| usual.is_comparable(id)) else {
        let is_alike = |id: NodeId| {
            nodes[id].op == Op::Add && usual.graph.section(id).kind == usual.graph.section(add).kind
        };
        let has_held_sums = (0..add).any(|id| is_alike(id) && usual.record(id).is_some());
        return Ok(
            match (
                has_held_sums,
                usual.recording.form.residual_apart.is_empty(),
            ) {
                (true, _) => Shown::No,
                (false, true) => Shown::Perhaps,
                (false, false) => Shown::Yes,
            },
        );
    };
    let is_lost = gap(usual, usual, next, moved(next))? <= CLEARLY_CLOSER * gap_apart(next)?;
    Ok(if is_lost { Shown::No } else { Shown::Yes })
}

/// How far the tensor that `holder` has for `recorded` is from `context`'s replay of `replayed`.
fn gap(
    context: &ReplayContext,
    holder: &ReplayContext,
    recorded: NodeId,
    replayed: NodeId,
) -> Result<f64> {
    let exact = Replay::exact().compute(context, replayed)?.remove(0);
    let views = View::all(
        holder,
        recorded,
        &holder.recording.shards(recorded)?,
        &exact,
    );
    let gaps = views
        .iter()
        .map(|view| relative_gap(view.observed.view(), view.part(&exact).view()));
    Ok(gaps
        .map(|gap| gap.unwrap_or(f64::INFINITY))
        .fold(0.0, f64::max))
}
