//! Finds each node's value among a trace's tensors, in whatever layout the engine has it.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::names::Names;
use super::record::{Held, Record};
use super::stages::Stages;
use super::{extra_columns, fused, inputs, rows, shapes};
use crate::reference::{Batch, Graph, NodeId, Op, Placement, block};
use crate::support::layers::Layers;
use crate::support::words::{count, list};
use crate::trace::{Axes, HeadAxis, Trace};

/// How to read a trace, where its names and shapes do not tell.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Form {
    /// The kinds of sublayer whose result is recorded without the residual, which the engine
    /// carries beside it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub residual_apart: Vec<String>,
    /// `lm_head` holds the logits after their soft cap.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_head_capped: bool,
    /// Positions of the last stack from this one on are left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<usize>,
    /// In place of those that the trace shows.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stages: Option<Stages>,
    /// The only blocks that are judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layers: Option<Layers>,
}

pub struct Located {
    /// One entry for each node.
    pub records: Vec<Option<Record>>,
    pub stages: Stages,
    pub unknown_names: Vec<String>,
    pub notes: Vec<String>,
}

pub fn locate(trace: &Trace, graph: &Graph, batch: &Batch, form: &Form) -> Result<Located> {
    let names = Names::of(trace, graph);
    names.refuse_other_blocks(graph)?;
    // What lies within the blocks of any model may be in a form that nobody foresaw.
    let is_optional = |id: NodeId| {
        let is_block = |name: &String| name.rsplit('.').next().and_then(block).is_some();
        graph.transformers.is_some()
            && graph.section(id).block.is_some()
            && !graph.nodes[id].names.iter().any(is_block)
    };
    let (mut records, mut misshapen) = (Vec::new(), Vec::new());
    for (id, node) in graph.nodes.iter().enumerate() {
        let found = find(trace, graph, batch, &names, id);
        let is_left_out = found.is_err() && is_optional(id);
        misshapen.extend(is_left_out.then(|| node.name().to_owned()));
        records.push(if is_left_out { None } else { found? });
    }
    let stages = form.stages.clone();
    let stages = stages.unwrap_or_else(|| Stages::infer(graph, &records, trace));
    ensure!(
        stages.fit(graph, trace.world_size),
        "its pipeline stages are impossible"
    );

    let mut found: Vec<Option<Record>> = records.iter().map(|_| None).collect();
    let prompt = inputs::first_choices(trace, graph, batch)
        .into_iter()
        .max()
        .map(|last| last + 1);
    for (id, node) in graph.nodes.iter().enumerate() {
        let Some(mut record) = records[id].take() else {
            continue;
        };
        record.ranks = stages.within(node.section, record.ranks);
        if node.fused_in.as_ref() == Some(&record.name) {
            record = Record::new(
                node.name(),
                fused::part(graph, id, record.ranks, stages.ranks())?,
            );
        }
        if node.placement == Placement::Whole {
            let positions = batch.sequences[node.sequence].ids.ncols();
            let prompt = prompt
                .filter(|_| node.sequence + 1 == graph.stacks.len())
                .unwrap_or(positions);
            rows::arrange(trace, &mut record, positions, prompt)?;
        }
        if let Some(end) = form.end.filter(|_| node.sequence + 1 == graph.stacks.len()) {
            cut_off(&mut record.ranks, end);
        }
        if record.ranks.is_empty() {
            continue;
        }
        let checked = shapes::check(&record, graph, id, batch);
        // Without the ids, nothing tells which expert each weight is of.
        let is_unordered = graph.routed_by(id).is_some_and(|ids| found[ids].is_none());
        if is_unordered || (checked.is_err() && is_optional(id)) {
            misshapen.push(record.name);
            continue;
        }
        checked?;
        let is_update = node.op == Op::Add
            && form
                .residual_apart
                .iter()
                .any(|kind| kind == graph.section(id).kind);
        let place = match id {
            _ if is_update => node.inputs[1],
            _ if id == graph.head() && form.is_head_capped => graph.logits(),
            _ => id,
        };
        found[place].get_or_insert(record);
    }
    let mut records = found;
    let dropped = extra_columns::drop_all(trace, graph, &mut records, stages.ranks())?;
    records
        .iter_mut()
        .for_each(|record| drop(record.take_if(|record| record.ranks.is_empty())));

    let by_rows = records
        .iter()
        .flatten()
        .filter(|record| record.is_cut_by_rows);
    let by_rows = Vec::from_iter(by_rows.map(|record| record.name.clone()));
    let about = |names: &[String], text: &str| {
        (!names.is_empty()).then(|| text.replace("{}", &list(names)))
    };
    let notes = [
        names.prefix.map(|prefix| match prefix.restored {
            "" => format!(
                "The trace's names are read without their prefix {:?}.",
                prefix.dropped
            ),
            own => format!(
                "The trace's names are read with {own:?} in place of their prefix {:?}.",
                prefix.dropped
            ),
        }),
        (stages.count() > 1).then(|| {
            format!(
                "The ranks form {} of {} each.",
                count(stages.count(), "pipeline stage"),
                count(stages.ranks(), "rank")
            )
        }),
        about(
            &by_rows,
            "The ranks share out the positions of {}, as in sequence parallelism.",
        ),
        about(
            &dropped.padded,
            "The engine pads {}. The padding is not judged.",
        ),
        about(
            &dropped.repeated,
            "The engine repeats {} for each query head. The first copy is judged.",
        ),
        about(
            &dropped.unclear,
            "No zeros tell where the engine pads {}, so that is set aside, and the longer stretch is judged.",
        ),
        about(
            &misshapen,
            "difftest cannot tell how the values of {} are laid out, so that is left out, and the longer stretch is judged.",
        ),
        form.is_head_capped
            .then(|| "lm_head holds the logits after their soft cap.".to_owned()),
        about(
            &form.residual_apart,
            "The result of {} is recorded without the residual, which the engine carries beside it.",
        ),
    ];
    Ok(Located {
        records,
        stages,
        unknown_names: names.unknown.into_iter().map(str::to_owned).collect(),
        notes: notes.into_iter().flatten().collect(),
    })
}

/// Under the innermost of a node's names that the trace has, or else that of its fused module. An
/// outer name that holds other values wins, since the engine went on from those.
fn find(
    trace: &Trace,
    graph: &Graph,
    batch: &Batch,
    names: &Names,
    id: NodeId,
) -> Result<Option<Record>> {
    let node = &graph.nodes[id];
    let axis = graph
        .axis(id)
        .filter(|axis| axis.unit_width > 1 && node.placement == Placement::Split);
    let own = graph.module(id).and_then(|module| module.head_width);
    let axes = Axes {
        heads: own
            .or(axis.map(|axis| axis.unit_width))
            .map(|width| HeadAxis {
                width,
                is_first: node.heads_first,
            }),
        flattened: (graph.transformers.as_ref())
            .map(|_| batch.sequences[node.sequence].ids.nrows()),
    };
    let read = |(name, stored): (&String, &&str)| {
        let mut held = Held::new();
        for rank in 0..trace.world_size {
            let pieces = trace.pieces_with(rank, stored, axes)?;
            held.extend((!pieces.is_empty()).then_some((rank, pieces)));
        }
        anyhow::Ok((!held.is_empty()).then(|| Record::new(name, held)))
    };
    let spellings = node.names.iter().chain(&node.fused_in);
    let mut stored = spellings.filter_map(|name| names.stored.get_key_value(name.as_str()));
    let Some(mut record) = stored.next().map(read).transpose()?.flatten() else {
        return Ok(None);
    };
    for outer in stored.filter_map(|name| read(name).ok()?) {
        if node.placement == Placement::Whole && is_changed(trace, &record, &outer)? {
            record = outer;
        }
    }
    Ok(Some(record))
}

/// Whether two records have the same ranks and shapes, and other values in some first piece.
fn is_changed(trace: &Trace, inner: &Record, outer: &Record) -> Result<bool> {
    let form = |record: &Record| {
        let pieces = record.pieces().map(|piece| (piece.start, piece.shape));
        (Vec::from_iter(record.widths()), Vec::from_iter(pieces))
    };
    if form(inner) != form(outer) {
        return Ok(false);
    }
    for ((_, inner), (_, outer)) in inner.ranks.iter().zip(&outer.ranks) {
        let (inner, outer) = (trace.read(&inner[0])?, trace.read(&outer[0])?);
        if inner
            .iter()
            .zip(&outer)
            .any(|(a, b)| a != b && !(a.is_nan() && b.is_nan()))
        {
            return Ok(true);
        }
    }
    Ok(false)
}

fn cut_off(held: &mut Held, end: usize) {
    for (_, pieces) in &mut *held {
        pieces.retain(|piece| piece.start < end);
        pieces
            .iter_mut()
            .for_each(|piece| piece.place(piece.start..end));
    }
    held.retain(|(_, pieces)| !pieces.is_empty());
}
