//! A trace, as the values of a graph's nodes.

use std::sync::Arc;

use anyhow::Result;
use ndarray::{Array3, s};

use super::inputs;
use super::locate::{Form, Located, locate};
use super::record::Record;
use super::stages::Stages;
use crate::reference::{Batch, Graph, Matrix, NodeId, Op};
use crate::replay::as_slice;
use crate::replay::resources::Size;
use crate::support::cache::Cache;
use crate::support::simd;
use crate::trace::{Decoding, Piece, Trace};

/// What one rank recorded of a node.
pub struct Shard {
    pub rank: usize,
    /// `[B·T, the rank's width]`, zero where nothing was recorded. Ranks that agree share it.
    pub values: Arc<Matrix>,
    /// The rows that were recorded, padding included.
    pub rows: Vec<usize>,
}

pub struct Recording<'a> {
    pub trace: &'a Trace,
    pub graph: &'a Graph,
    /// The trace's inputs, up to the last position that any checkpoint reaches.
    pub batch: Batch,
    /// For each batch row, the position of the last stack at which its first token is chosen.
    pub first_choices: Vec<usize>,
    /// The same, but the prompt's last token where that choice was made at padding.
    pub prompt_ends: Vec<usize>,
    records: Vec<Option<Record>>,
    pub form: Form,
    pub stages: Stages,
    pub unknown_names: Vec<String>,
    /// How it departs from the plain form of a trace.
    pub notes: Vec<String>,
    /// Values in all checkpoints of the run.
    pub elements: usize,
    cache: Cache<NodeId, Vec<Shard>>,
}

impl<'a> Recording<'a> {
    pub fn new(trace: &'a Trace, graph: &'a Graph, batch: &Batch, form: &Form) -> Result<Self> {
        let Located {
            records,
            stages,
            unknown_names,
            notes,
        } = locate(trace, graph, batch, form)?;
        let of_last_stack = records
            .iter()
            .zip(&graph.nodes)
            .filter(|(_, node)| node.sequence + 1 == graph.stacks.len());
        let pieces = of_last_stack
            .filter_map(|(record, _)| record.as_ref())
            .flat_map(Record::pieces);
        let reach = pieces
            .map(|piece| piece.positions().end)
            .max()
            .or(form.end.map(|end| end.min(batch.chosen.ncols())))
            .unwrap_or(0);
        let first_choices = inputs::first_choices(trace, graph, batch);
        let batch = if reach > 0 {
            batch.within(0..reach)
        } else {
            batch.clone()
        };
        let pieces = records.iter().flatten().flat_map(Record::pieces);
        let mut recording = Self {
            elements: pieces
                .map(|piece| piece.shape.iter().product::<usize>())
                .sum(),
            trace,
            graph,
            batch,
            prompt_ends: first_choices.clone(),
            first_choices,
            records,
            form: form.clone(),
            stages,
            unknown_names,
            notes,
            cache: Cache::default(),
        };
        if graph.start_token.is_none() && recording.is_cached() {
            recording.prompt_ends = inputs::prompt_ends(&recording.batch, &recording.first_choices);
        }
        // Tokens that the engine chose came a pass at a time, whether or not the trace is in steps.
        let is_free = trace.metadata.decoding != Decoding::Forced;
        if let Some(last) = recording
            .first_choices
            .iter()
            .max()
            .filter(|_| is_free || recording.is_cached())
        {
            recording.batch.prefill = last + 1;
        }
        Ok(recording)
    }

    pub fn record(&self, id: NodeId) -> Option<&Record> {
        self.records[id].as_ref()
    }

    /// Whether a node is to be judged. The others' records are only inputs.
    pub fn is_chosen(&self, id: NodeId) -> bool {
        let block = self.graph.section(id).block;
        (self.form.layers.as_ref()).is_none_or(|layers| block.is_some_and(|x| layers.contains(x)))
    }

    /// Those that are to be judged.
    pub fn records(&self) -> impl Iterator<Item = (NodeId, &Record)> {
        (0..self.records.len())
            .filter(|&id| self.is_chosen(id))
            .filter_map(|id| Some((id, self.record(id)?)))
    }

    /// The recorded node that has this name, in the trace or else in the model.
    pub fn named(&self, name: &str) -> Option<NodeId> {
        let in_trace = self
            .records()
            .find(|(_, record)| record.name == name)
            .map(|(id, _)| id);
        in_trace.or_else(|| {
            self.graph
                .by_name()
                .get(name)
                .copied()
                .filter(|&id| self.record(id).is_some())
        })
    }

    /// Whether there can be no more ranks than the trace shows.
    pub fn knows_ranks(&self) -> bool {
        self.trace.metadata.world_size.is_some() || self.stages.count() > 1
    }

    /// The number in the trace of one of the ranks that compute a node.
    pub fn global_rank(&self, id: NodeId, rank: usize) -> usize {
        let stage = self.stages.of(self.graph.nodes[id].section);
        stage.get(rank).copied().unwrap_or(rank)
    }

    /// For each of a node's `B·T` rows, whether it is judged.
    pub fn live_rows(&self, id: NodeId) -> Vec<bool> {
        let node = &self.graph.nodes[id];
        if node.op == Op::LogProb {
            let vocabulary = self.graph.nodes[node.inputs[0]].width;
            let is_token =
                |token: &Option<u32>| token.is_some_and(|token| (token as usize) < vocabulary);
            return self.batch.chosen.iter().map(is_token).collect();
        }
        self.batch.sequences[node.sequence]
            .live
            .iter()
            .copied()
            .collect()
    }

    /// The live rows of a node that anything later reads. Nothing reads the logits within a prompt,
    /// which engines therefore leave out.
    pub fn needed_rows(&self, id: NodeId) -> Vec<bool> {
        let (mut needed, (_, positions)) = (self.live_rows(id), self.shape(id));
        if (self.graph.head()..=self.graph.logits()).contains(&id) {
            for (row, needed) in needed.iter_mut().enumerate() {
                *needed &= row % positions >= self.first_choices[row / positions];
            }
        }
        needed
    }

    pub fn size(&self) -> Size<'a> {
        let (rows, positions) = self.shape(self.graph.logits());
        Size {
            graph: self.graph,
            tokens: self
                .batch
                .sequences
                .iter()
                .map(|fed| fed.ids.len())
                .collect(),
            logits: rows * positions.saturating_sub(self.first_logits()),
            ranks: self.stages.ranks(),
            layers: None,
        }
    }

    /// The first position whose logits are recorded or read.
    pub fn first_logits(&self) -> usize {
        let ids = self.graph.head()..=self.graph.logits();
        let recorded = ids
            .filter_map(|id| self.record(id))
            .flat_map(Record::pieces);
        let starts = recorded.map(|piece| piece.start);
        starts
            .chain(self.prompt_ends.iter().copied())
            .min()
            .unwrap_or(0)
    }

    /// Whether any checkpoint comes from a step of cached decoding.
    pub fn is_cached(&self) -> bool {
        let prompt = self.first_choices.iter().copied().max().unwrap_or(0);
        self.records().any(|(id, record)| {
            let first = if id < self.graph.head() && !record.is_cut_by_rows {
                0
            } else {
                prompt
            };
            record.pieces().any(|piece| piece.start > first)
        })
    }

    /// The rows, of `B·T`, that pieces of a node fill.
    pub fn rows(&self, id: NodeId, pieces: &[Piece]) -> Vec<usize> {
        let (batch, positions) = self.shape(id);
        let of_row = |b: usize| {
            pieces.iter().flat_map(move |piece| {
                (0..piece.shape[1]).map(move |i| b * positions + piece.start + i)
            })
        };
        (0..batch).flat_map(of_row).collect()
    }

    /// The positions that the engine computed together, as the pieces of a node show them.
    pub fn calls(&self, id: NodeId) -> Vec<std::ops::Range<usize>> {
        let pieces = self.record(id).and_then(|record| record.ranks.first());
        let pieces = pieces.into_iter().flat_map(|(_, pieces)| pieces);
        pieces.map(Piece::positions).collect()
    }

    /// The same for the layers before the node: a prompt's pass may have logits only at its end.
    pub fn passes(&self, id: NodeId) -> Vec<std::ops::Range<usize>> {
        let (mut passes, prompt) = (self.calls(id), self.first_choices.iter().max());
        if id >= self.graph.head() && self.graph.start_token.is_none() {
            let in_prompt = passes.partition_point(|pass| Some(&pass.start) <= prompt);
            let end = passes.drain(..in_prompt).next_back().map(|pass| pass.end);
            passes.splice(..0, end.map(|end| 0..end));
        }
        passes
    }

    /// `(B, T)` of a node.
    pub fn shape(&self, id: NodeId) -> (usize, usize) {
        self.batch.sequences[self.graph.nodes[id].sequence]
            .ids
            .dim()
    }

    /// A node's values on each rank that recorded it.
    pub fn shards(&self, id: NodeId) -> Result<Arc<Vec<Shard>>> {
        self.cache.get(id, || {
            let (batch, positions) = self.shape(id);
            let (mut shards, mut bytes) = (Vec::<Shard>::new(), 0);
            for (rank, pieces) in self.record(id).into_iter().flat_map(|record| &record.ranks) {
                let width = pieces[0].shape[2];
                let values = match &pieces[..] {
                    [whole] if whole.shape[1] == positions => self.trace.read(whole)?,
                    _ => {
                        let mut values = Array3::zeros((batch, positions, width));
                        for piece in pieces {
                            let span = piece.positions();
                            let mut place = values.slice_mut(s![.., span, ..]);
                            place.assign(&self.trace.read(piece)?);
                        }
                        values
                    }
                };
                let values = values.into_shape_with_order((batch * positions, width))?;
                let twin = shards
                    .iter()
                    .find(|shard| same_bits(&shard.values, &values));
                let values = twin
                    .map(|shard| Arc::clone(&shard.values))
                    .unwrap_or_else(|| {
                        bytes += 4 * values.len();
                        Arc::new(values)
                    });
                shards.push(Shard {
                    rank: *rank,
                    values,
                    rows: self.rows(id, pieces),
                });
            }
            Ok((shards, bytes))
        })
    }

    /// Whether all that was recorded of a node is finite, padding aside.
    pub fn is_finite(&self, id: NodeId) -> Result<bool> {
        let Some(record) = self.record(id) else {
            return Ok(true);
        };
        if let Some(&known) = record.is_finite.get() {
            return Ok(known);
        }
        let live = self.live_rows(id);
        let is_finite = self.shards(id)?.iter().all(|shard| {
            let mut rows = shard.rows.iter().filter(|&&row| live[row]);
            rows.all(|&row| simd::all_finite(&as_slice(shard.values.row(row))))
        });
        Ok(*record.is_finite.get_or_init(|| is_finite))
    }
}

fn same_bits(a: &Matrix, b: &Matrix) -> bool {
    let [x, y] = [a, b].map(|m| m.as_slice().map(bytemuck::cast_slice::<f32, u8>));
    a.dim() == b.dim() && x.is_some() && x == y
}
