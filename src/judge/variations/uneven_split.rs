//! How a sublayer is dealt to ranks, where no shard's width shows it.
//!
//! Engines give the remainder of an uneven split to different ranks. Sums do not depend on that,
//! but partial sums and most bugs do.

use anyhow::Result;

use super::bias;
use crate::judge::context::ReplayContext;
use crate::judge::sharding::Sharding;
use crate::judge::statistics::Comparator;
use crate::outcome::Status;
use crate::reference::{Axis, AxisKind, NodeId, Placement};
use crate::replay::Layout;

/// The axes of the blocks that no recorded shard shows.
fn hidden_axes(context: &ReplayContext) -> Vec<Axis> {
    let is_shown = |axis: Axis| {
        context
            .recording
            .records()
            .any(|(id, _)| context.graph.section(id).axis == Some(axis) && context.is_sharded(id))
    };
    let mut axes = Vec::new();
    for axis in context
        .graph
        .sections
        .iter()
        .filter_map(|section| section.axis)
    {
        if axis.kind != AxisKind::Vocabulary && !axes.contains(&axis) {
            axes.push(axis);
        }
    }
    axes.retain(|&axis| !is_shown(axis));
    axes
}

/// The context with `axes` dealt in each customary way that differs from `base` and from the others.
fn redealt<'a>(
    context: &ReplayContext<'a>,
    base: &Sharding,
    axes: &[Axis],
) -> Vec<ReplayContext<'a>> {
    let mut found: Vec<Sharding> = vec![base.clone()];
    for custom in 1..5 {
        let mut sharding = base.clone();
        for (section, layout) in context.graph.sections.iter().zip(&mut sharding.layouts) {
            if let Some(axis) = section
                .axis
                .filter(|axis| axes.contains(axis) && !layout.replicated)
            {
                let (ranks, is_experts) = (base.ranks, axis.kind == AxisKind::Experts);
                let in_turn = |rank| (rank..axis.units).step_by(ranks).collect();
                match Layout::customary(axis, ranks).get(custom) {
                    Some(other) => layout.columns.clone_from(&other.columns),
                    None if !is_experts || ranks == 1 => {}
                    // Experts may also be dealt in turn, or each be cut by tensor parallelism.
                    None if custom == 3 => layout.columns = (0..ranks).map(in_turn).collect(),
                    None => layout.replicated = true,
                }
            }
        }
        if found.iter().all(|other| other.layouts != sharding.layouts) {
            found.push(sharding);
        }
    }
    found
        .into_iter()
        .skip(1)
        .map(|sharding| context.with(sharding))
        .collect()
}

/// The other ways in which the engine may have dealt what the trace does not show, or added its
/// row-parallel biases.
pub fn alternatives<'a>(context: &ReplayContext<'a>) -> Vec<ReplayContext<'a>> {
    let mut axes = hidden_axes(context);
    axes.retain(|&axis| first_partial(context, axis).is_none());
    let mut found = redealt(context, &context.sharding, &axes);
    found.extend(bias::alternatives(context));
    found
}

fn first_partial(context: &ReplayContext, axis: Axis) -> Option<NodeId> {
    let mut ids = context.recording.records().map(|(id, _)| id);
    ids.find(|&id| {
        context.graph.nodes[id].placement == Placement::Partial
            && context.graph.section(id).axis == Some(axis)
    })
}

/// The sharding that the recorded partial sums fit best. If the trace does not declare its size,
/// that may be one with more ranks than it holds.
pub fn settle(mut context: ReplayContext) -> Result<Sharding> {
    let axes = hidden_axes(&context);
    let may_lack_ranks = !context.recording.knows_ranks()
        && !context
            .recording
            .records()
            .any(|(id, _)| context.is_sharded(id));
    let most_ranks = axes
        .iter()
        .map(|axis| axis.units)
        .min()
        .unwrap_or(0)
        .min(4 * context.ranks());
    for (index, &axis) in axes.iter().enumerate() {
        let Some(partial) = first_partial(&context, axis) else {
            continue;
        };
        let misfit = |context: &ReplayContext| -> Result<(f64, bool)> {
            let assessment = Comparator::new(context, None).assess(context, partial)?;
            let by_rank = assessment.comparisons.iter().map(|c| {
                if c.view.summed {
                    f64::MAX
                } else {
                    c.scores.rms
                }
            });
            Ok((
                by_rank.fold(0.0, f64::max),
                assessment.status() == Some(Status::Ok),
            ))
        };
        let others = redealt(&context, &context.sharding, &[axis]);
        if others.is_empty() && !(may_lack_ranks && index == 0) {
            continue;
        }
        let (mut least, mut fits) = misfit(&context)?;
        for other in others {
            let (rms, is_ok) = misfit(&other)?;
            if is_ok && (!fits || rms < least) {
                (context, least, fits) = (other, rms, is_ok);
            }
        }
        'more: for ranks in
            (context.ranks() + 1..=most_ranks).filter(|_| !fits && may_lack_ranks && index == 0)
        {
            let planned = Sharding::planned(context.recording, ranks);
            let others = redealt(&context, &planned, &[axis]);
            for other in [context.with(planned)].into_iter().chain(others) {
                if misfit(&other)?.1 {
                    context = other;
                    break 'more;
                }
            }
        }
    }
    Ok(context.sharding)
}
