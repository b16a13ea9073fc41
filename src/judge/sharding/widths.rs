//! Infers from the widths in a trace which columns each rank holds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};

use crate::judge::recording::{OTHER_MODEL, Record, Recording};
use crate::reference::{Axis, AxisKind, Graph, NodeId, Placement};
use crate::replay::{EarlyResidual, Layout};
use crate::support::limits;

/// Engines pad the vocabulary to a multiple of at most this many tokens on each rank.
const VOCABULARY_PADDING: usize = 256;

#[derive(Debug, Clone)]
pub struct Sharding {
    pub ranks: usize,
    /// One for each section of the graph.
    pub layouts: Vec<Layout>,
    /// By section.
    pub early_residuals: BTreeMap<usize, EarlyResidual>,
    /// Checkpoints whose shards do not add up to the model's width.
    pub misfits: BTreeSet<NodeId>,
    /// Checkpoints whose columns cannot be told, and which are neither compared nor replayed from.
    pub unplaced: BTreeSet<NodeId>,
    /// Checkpoints that the engine keeps in another form, likewise.
    pub set_aside: BTreeSet<NodeId>,
    /// Of products whose input may go unquantised: the rows that did.
    pub spared_rows: BTreeMap<NodeId, Vec<bool>>,
}

impl Sharding {
    pub fn planned(recording: &Recording, ranks: usize) -> Self {
        let layout = |axis: Option<Axis>| match axis {
            Some(axis) => Layout::planned(axis, ranks),
            None => Layout::contiguous(vec![0; ranks], 0),
        };
        let layouts = recording
            .graph
            .sections
            .iter()
            .map(|section| layout(section.axis))
            .collect();
        Self {
            ranks,
            layouts,
            early_residuals: BTreeMap::new(),
            misfits: BTreeSet::new(),
            unplaced: BTreeSet::new(),
            set_aside: BTreeSet::new(),
            spared_rows: BTreeMap::new(),
        }
    }

    pub fn infer(recording: &Recording) -> Result<Self> {
        let graph = recording.graph;
        let mut split: BTreeMap<usize, Vec<(NodeId, &Record)>> = BTreeMap::new();
        for (id, record) in recording
            .records()
            .filter(|(id, _)| graph.nodes[*id].placement == Placement::Split)
        {
            split
                .entry(graph.nodes[id].section)
                .or_default()
                .push((id, record));
        }
        // Keys and values that several heads share follow from the queries, and set nothing.
        let is_grouped = |id: NodeId| graph.nodes[id].is_derived();
        let shards = || {
            let all = split.values().flatten().filter(|(id, _)| !is_grouped(*id));
            all.filter_map(|&(id, record)| {
                graph
                    .section(id)
                    .axis
                    .filter(|&axis| !is_whole(record, axis))
                    .map(|axis| (record, axis))
            })
        };
        let ranks = implied_ranks(recording, shards()).unwrap_or(recording.stages.ranks());
        let heads = graph
            .sections
            .iter()
            .filter_map(|section| section.axis)
            .filter(|axis| axis.kind == AxisKind::Heads);
        let heads = heads.map(|axis| axis.units).min().unwrap_or(ranks);
        // An engine that pads its heads can have more ranks than those.
        ensure!(
            ranks <= heads || recording.trace.missing_ranks().is_empty(),
            "it has {ranks} ranks, more than the model's {heads} attention heads: record one \
             tensor-parallel group, and check its world_size and --model"
        );
        refuse_other_model(shards(), ranks)?;

        // A section that shows no widths of its own is dealt like the others of its kind.
        let complete =
            || shards().filter_map(|(record, axis)| Some((axis, all_widths(record, axis, ranks)?)));
        let usual = |axis: Axis| {
            complete()
                .find(|(other, widths)| *other == axis && adds_up(widths, axis))
                .map(|(_, widths)| widths)
        };

        let mut sharding = Self::planned(recording, ranks);
        for (index, section) in graph.sections.iter().enumerate() {
            let Some(axis) = section.axis else { continue };
            let records = split.get(&index).map_or(&[][..], Vec::as_slice);
            let (mut whole, parts): (Vec<_>, Vec<_>) = records
                .iter()
                .partition(|(id, record)| is_whole(record, graph.axis(*id).unwrap_or(axis)));
            whole.retain(|(id, _)| !is_grouped(*id));

            let own = || {
                parts
                    .iter()
                    .filter(|(id, _)| !is_grouped(*id))
                    .filter_map(|(_, record)| all_widths(record, axis, ranks))
            };
            let fits = |widths: &Vec<usize>| {
                parts
                    .iter()
                    .all(|&(id, record)| is_dealt(graph, id, record, widths))
            };
            let widths = own()
                .find(|widths| adds_up(widths, axis))
                .or_else(|| own().find(|widths| widths.iter().sum::<usize>() < axis.width()))
                .or_else(|| {
                    usual(axis)
                        .into_iter()
                        .chain(customary_widths(axis, ranks))
                        .find(fits)
                });

            let mut reported = Vec::new();
            for &(id, record) in &parts {
                let own = all_widths(record, axis, ranks)
                    .filter(|own| !is_grouped(id) && !adds_up(own, axis));
                // The rest of the section only inherits a wrong width.
                if own.is_some() && !reported.contains(&own) {
                    sharding.misfits.insert(id);
                    reported.push(own);
                }
                if !widths
                    .as_ref()
                    .is_some_and(|widths| is_dealt(graph, id, record, widths))
                {
                    // How engines cut a fused or uneven projection of any model is only a guess.
                    match graph.nodes[id].parts.is_empty() {
                        true => sharding.unplaced.insert(id),
                        false => sharding.set_aside.insert(id),
                    };
                }
            }
            match widths {
                Some(widths) => sharding.layouts[index] = Layout::contiguous(widths, axis.width()),
                // Nor can a partial sum be replayed without its rank's columns.
                None => sharding.unplaced.extend(
                    parts
                        .iter()
                        .take(1)
                        .flat_map(|(id, _)| graph.siblings(*id))
                        .filter(|&id| {
                            graph.nodes[id].placement == Placement::Partial
                                && recording.record(id).is_some()
                        }),
                ),
            }
            // Gathered columns are the same on every rank; copies that differ were computed apart.
            if let ([(id, _), ..], []) = (&whole[..], &parts[..]) {
                let shards = recording.shards(*id)?;
                sharding.layouts[index].replicated = shards
                    .windows(2)
                    .any(|pair| !Arc::ptr_eq(&pair[0].values, &pair[1].values));
            }
        }
        Ok(sharding)
    }
}

/// Whether each rank that recorded a split value holds all of it.
pub fn is_whole(record: &Record, axis: Axis) -> bool {
    // A gathered vocabulary may carry the padding of several ranks.
    record
        .widths()
        .all(|(_, width)| width == axis.width() || is_padded(width, axis, 8))
}

fn is_padded(width: usize, axis: Axis, ranks: usize) -> bool {
    axis.kind == AxisKind::Vocabulary
        && width > axis.width()
        && width - axis.width() <= VOCABULARY_PADDING * ranks
}

fn adds_up(widths: &[usize], axis: Axis) -> bool {
    let total = widths.iter().sum();
    total == axis.width() || is_padded(total, axis, widths.len())
}

/// Ranks without a shard hold nothing if the others have all of the model's columns.
fn all_widths(record: &Record, axis: Axis, ranks: usize) -> Option<Vec<usize>> {
    let mut widths = vec![0; ranks];
    record
        .widths()
        .for_each(|(rank, width)| widths[rank] = width);
    (record.ranks.len() == ranks || widths.iter().sum::<usize>() == axis.width()).then_some(widths)
}

fn has_widths(record: &Record, widths: &[usize]) -> bool {
    record.widths().all(|(rank, width)| widths[rank] == width)
}

/// Whether a node has the widths that follow from its section's.
fn is_dealt(graph: &Graph, id: NodeId, record: &Record, widths: &[usize]) -> bool {
    match graph.section(id).axis {
        Some(axis) if graph.nodes[id].is_derived() => {
            let layout = Layout::contiguous(widths.iter().copied(), axis.width());
            let mut found = record.widths();
            found.all(|(rank, width)| layout.of_node(graph, id, rank).len() == width)
        }
        _ => has_widths(record, widths),
    }
}

fn customary_widths(axis: Axis, ranks: usize) -> [Vec<usize>; 3] {
    Layout::customary(axis, ranks).map(|layout| layout.widths())
}

/// A trace that does not declare its size and lacks its last ranks looks like a smaller one whose
/// shards are all too narrow. This is the rank count that would make them fit.
fn implied_ranks<'a>(
    recording: &Recording,
    shards: impl Iterator<Item = (&'a Record, Axis)> + Clone,
) -> Option<usize> {
    let trace = recording.trace;
    if recording.knows_ranks() {
        return None;
    }
    let fits = |ranks: usize| {
        let fits = |(record, axis): (&Record, Axis)| {
            customary_widths(axis, ranks)
                .iter()
                .any(|widths| has_widths(record, widths))
        };
        shards.clone().all(fits)
    };
    let is_short = |(record, axis): (&Record, Axis)| record.total_width() < axis.width();
    let most = shards
        .clone()
        .map(|(_, axis)| axis.units)
        .min()?
        .min(limits::RANKS);
    shards
        .clone()
        .all(is_short)
        .then(|| (trace.world_size..=most).find(|&ranks| fits(ranks)))?
}

/// One sublayer's wrong width is a bug. Another vocabulary, or more heads or hidden columns in
/// every sublayer, is another model.
fn refuse_other_model<'a>(
    shards: impl Iterator<Item = (&'a Record, Axis)> + Clone,
    ranks: usize,
) -> Result<()> {
    for kind in [AxisKind::Heads, AxisKind::Hidden, AxisKind::Vocabulary] {
        let mut of_kind = shards
            .clone()
            .filter(|(record, axis)| axis.kind == kind && record.ranks.len() == ranks)
            .peekable();
        let Some(&(record, axis)) = of_kind.peek() else {
            continue;
        };
        let is_foreign = |(record, axis): (&Record, Axis)| {
            let total = record.total_width();
            // A split that loses its remainder loses less than one unit for each rank.
            let is_far_short = total + ranks * axis.unit_width <= axis.width();
            is_far_short || (total > axis.width() && !is_padded(total, axis, ranks))
        };
        if of_kind.all(is_foreign) {
            bail!(
                "{} is {} wide over {ranks} rank(s), and this model's is {}, as is every checkpoint like it, so {OTHER_MODEL}. If the engine pads, cuts or gathers this tensor, record it at the model's width on all ranks, or leave it out",
                record.name,
                record.total_width(),
                axis.width()
            );
        }
    }
    Ok(())
}
