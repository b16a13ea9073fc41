//! Makes the files of a reproducer.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::Result;

use super::needs::Needs;
use super::{MANIFEST, Manifest, VERSION, WEIGHTS, digest, held, public_name, rank_file};
use crate::judge::{Inferred, ReplayContext};
use crate::model::Selection;
use crate::outcome::Finding;
use crate::reference::NodeId;
use crate::replay::{Replay, take_columns};
use crate::report::files::Reproducer as Kind;
use crate::support::dtype::Dtype;
use crate::trace::{Metadata, Tensors};

/// The most that GitHub takes as an attachment, less a margin for the report's other files.
const MOST_BYTES: usize = 25_000_000 - 1_000_000;

type Files = BTreeMap<String, Vec<u8>>;

pub struct Reproducer {
    pub(super) files: Files,
    pub(super) kind: Kind,
}

impl Reproducer {
    pub(super) fn cut(context: &ReplayContext, finding: &Finding) -> Result<Self> {
        let checkpoint = finding.checkpoint.as_deref();
        let id = checkpoint.and_then(|name| context.recording.named(name));
        let needs = Needs::of(context, id, finding);

        let mut files = excerpt(context, &needs.nodes)?;
        if let Some(id) = id {
            files.insert("expected.safetensors".to_owned(), expected(context, id)?);
        }
        let room = MOST_BYTES.saturating_sub(files.values().map(Vec::len).sum());
        // transformers builds the whole model, or none of it. Only the model's files have its scales.
        let weights = &context.model.weights;
        let has_scales = weights.is_quantised() || !weights.cache.scales.is_empty();
        let fits = context.graph.transformers.is_none()
            && !has_scales
            && size(context, &needs.weights)? <= room;
        let (mut tensors, mut hashes) = (Tensors::default(), BTreeMap::new());
        for (name, rows) in &needs.weights {
            let weight = held(&context.weights, name, rows.as_deref())?;
            if fits {
                tensors.add(name, None, context.weights.dtype(), weight.view())?;
            } else {
                hashes.insert(name.clone(), digest(&weight));
            }
        }
        if fits {
            files.insert(WEIGHTS.to_owned(), tensors.to_bytes(header())?);
        }

        let manifest = Manifest {
            version: VERSION,
            model: public_name(&context.model.name),
            revision: context.model.revision.clone(),
            reference: context.model.reference(),
            finding: finding.clone(),
            inferred: Inferred::of(context, &needs.nodes),
            files_of_ranks: (0..context.world_size())
                .filter(|&rank| files.contains_key(&rank_file(rank)))
                .collect(),
            weights: needs.weights,
            sha256: (!fits).then_some(hashes),
        };
        let config = context.model.config.to_json();
        for (name, json) in [
            (MANIFEST, serde_json::to_string_pretty(&manifest)?),
            ("config.json", serde_json::to_string_pretty(&config)?),
        ] {
            files.insert(name.to_owned(), (json + "\n").into());
        }
        let kind = if fits {
            Kind::WithWeights
        } else {
            Kind::WeightsByHash
        };
        Ok(Self { files, kind })
    }
}

fn header() -> HashMap<String, String> {
    [("difftest_reproducer".to_owned(), VERSION.to_string())].into()
}

/// A trace that holds the run's tokens and these nodes.
fn excerpt(context: &ReplayContext, nodes: &BTreeSet<NodeId>) -> Result<Files> {
    let trace = context.recording.trace;
    let mut ranks = BTreeMap::<usize, Tensors>::new();
    for (name, ids) in trace.inputs.named() {
        ranks.entry(0).or_default().add_ids(name, None, ids)?;
    }
    for (id, record) in context
        .recording
        .records()
        .filter(|(id, _)| nodes.contains(id))
    {
        for (rank, pieces) in &record.ranks {
            for piece in pieces {
                let start = piece.is_step().then_some(piece.start);
                let tensors = ranks
                    .entry(context.recording.global_rank(id, *rank))
                    .or_default();
                tensors.add(&record.name, start, piece.dtype, trace.read(piece)?.view())?;
            }
        }
    }
    let metadata = Metadata {
        world_size: Some(trace.world_size),
        arithmetic: trace.metadata.arithmetic.clone(),
        decoding: trace.metadata.decoding,
        ..Metadata::default()
    };
    let file = |(rank, tensors): (usize, Tensors)| {
        let bytes = tensors.to_bytes(metadata.header(rank))?;
        Ok((rank_file(rank), bytes))
    };
    ranks.into_iter().map(file).collect()
}

/// The f32 replay of a checkpoint: for each rank that recorded it, `rank<N>`, `[B, T, its columns]`.
fn expected(context: &ReplayContext, id: NodeId) -> Result<Vec<u8>> {
    let values = Replay::exact().compute(context, id)?;
    let (batch, positions) = context.recording.shape(id);
    let every_column: Vec<usize> = (0..context.graph.nodes[id].width).collect();
    let mut tensors = Tensors::default();
    let record = context.recording.record(id);
    for (rank, _) in record.into_iter().flat_map(|record| record.widths()) {
        let columns = match context.is_sharded(id) {
            true => context.columns(id, rank),
            false => every_column.as_slice().into(),
        };
        let own = take_columns(values[0].rank(rank).view(), &columns);
        let own = own.to_shape((batch, positions, columns.len()))?;
        tensors.add(
            &format!("rank{}", context.recording.global_rank(id, rank)),
            None,
            Dtype::F32,
            own.view(),
        )?;
    }
    tensors.to_bytes(header())
}

/// The bytes that the selected weights would take.
fn size(context: &ReplayContext, selection: &Selection) -> Result<usize> {
    let each = match context.weights.dtype() {
        Dtype::F32 => 4,
        Dtype::Bf16 | Dtype::F16 => 2,
    };
    let of_one = |(name, rows): (&String, &Option<Vec<usize>>)| {
        let [height, width] = context.weights.shape(name)?;
        Ok(rows.as_ref().map_or(height, Vec::len) * width * each)
    };
    selection.iter().map(of_one).sum()
}
