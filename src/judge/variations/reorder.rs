//! Recognises heads or columns that are dealt to ranks in another order.

use anyhow::Result;
use ndarray::{Axis, s};

use crate::judge::context::ReplayContext;
use crate::reference::{Matrix, NodeId};
use crate::replay::{Layout, Recorded, Replay};

/// A unit is taken for one of the model's if it lies within this relative distance of it.
const NEAR: f32 = 0.1;

/// The layout in which each recorded head or column is the replayed one nearest to it, if that
/// makes a permutation. The section's projections are matched together, to tell units apart.
pub fn match_units(context: &ReplayContext, id: NodeId) -> Result<Option<Layout>> {
    let graph = context.graph;
    let Some(axis) = graph.section(id).axis else {
        return Ok(None);
    };
    // The section's first shards set its layout.
    if graph
        .siblings(id)
        .find(|&sibling| context.is_sharded(sibling))
        != Some(id)
        || !context.is_known(id)
        || graph.nodes[id].is_derived()
    {
        return Ok(None);
    }
    let usual = context.layout(id);
    let order: Vec<usize> = usual.columns.concat();
    if order.len() != axis.width()
        || usual
            .columns
            .iter()
            .any(|columns| columns.len() % axis.unit_width != 0)
    {
        return Ok(None);
    }

    let is_projection = |&sibling: &NodeId| {
        graph.nodes[sibling].inputs == graph.nodes[id].inputs
            && !graph.nodes[sibling].is_derived()
            && context.is_sharded(sibling)
            && context.is_known(sibling)
    };
    let mut replay = Replay::exact();
    // `[unit, feature]`: each unit's values in the first few rows.
    let mut features = [const { Vec::new() }; 2];
    for sibling in graph.siblings(id).filter(is_projection) {
        let live = context.recording.live_rows(sibling);
        let rows: Vec<usize> = (0..live.len()).filter(|&row| live[row]).take(32).collect();
        let values = [
            context.engine_value(sibling, None, &Clone::clone)?,
            replay.compute(context, sibling)?.remove(0),
        ];
        for (features, value) in features.iter_mut().zip(values) {
            let by_column = value.rank(0).select(Axis(0), &rows).reversed_axes();
            features.push(
                by_column
                    .to_shape((axis.units, axis.unit_width * rows.len()))?
                    .to_owned(),
            );
        }
    }
    let join = |parts: &[Matrix]| {
        ndarray::concatenate(
            Axis(1),
            &parts.iter().map(|part| part.view()).collect::<Vec<_>>(),
        )
    };
    let (observed, expected) = (join(&features[0])?, join(&features[1])?);

    let mut free: Vec<usize> = (0..axis.units).collect();
    let mut units = Vec::new();
    for unit in observed.rows() {
        let distance = |&candidate: &usize| {
            unit.iter()
                .zip(expected.slice(s![candidate, ..]))
                .map(|(a, b)| (a - b) * (a - b))
                .sum::<f32>()
        };
        let nearest = free
            .iter()
            .map(distance)
            .enumerate()
            .min_by(|a, b| a.1.total_cmp(&b.1));
        match nearest {
            Some((index, distance)) if distance <= NEAR * NEAR * unit.dot(&unit) => {
                units.push(free.remove(index))
            }
            _ => return Ok(None),
        }
    }
    let moved = |&column: &usize| {
        units[column / axis.unit_width] * axis.unit_width + column % axis.unit_width
    };
    let columns = usual
        .columns
        .iter()
        .map(|columns| columns.iter().map(moved).collect())
        .collect();
    let layout = Layout {
        columns,
        replicated: false,
        bias: usual.bias,
    };
    // Other heads may need more or fewer key/value heads than the ranks have recorded.
    let keeps_widths = |sibling: NodeId| {
        let held = |layout: &Layout, rank: usize| layout.of_node(graph, sibling, rank).len();
        !context.is_sharded(sibling)
            || (0..context.ranks()).all(|rank| held(&layout, rank) == held(usual, rank))
    };
    let fits = layout != *usual && graph.siblings(id).all(keeps_widths);
    Ok(fits.then_some(layout))
}
