//! All that a replay needs: the graph, the weights, and the engine's values to continue from.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use ndarray::s;

use super::recording::{Record, Recording, Shard};
use super::sharding::{self, Sharding};
use crate::model::Model;
use crate::quantisation::Scheme;
use crate::reference::{Graph, Matrix, NodeId, Placement};
use crate::replay::backend::Backend;
use crate::replay::{
    Adjust, HeldWeights, Layout, OpOverride, Quantisation, Recorded, Rows, Step, Value, put_columns,
};
use crate::support::dtype::{Dtype, Precision};

/// The formats that a trace is taken to have been computed in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Formats {
    pub compute: Precision,
    pub weights: Dtype,
    pub scheme: Scheme,
}

pub struct ReplayContext<'a> {
    backend: &'a dyn Backend,
    pub model: &'a Model,
    pub graph: &'a Graph,
    pub recording: &'a Recording<'a>,
    pub sharding: Sharding,
    pub precision: Precision,
    pub scheme: Scheme,
    pub weights: HeldWeights<'a>,
    /// For each node, whether the trace holds all of it, so that replay need not compute it.
    known: Vec<bool>,
    first_logits: usize,
}

/// What has to be replayed to reach a checkpoint.
#[derive(Clone)]
pub struct Stretch {
    /// In order, the checkpoint last.
    pub nodes: Vec<NodeId>,
    /// The recorded nodes that it starts from.
    pub starts: Vec<NodeId>,
}

impl<'a> ReplayContext<'a> {
    pub fn new(
        backend: &'a dyn Backend,
        model: &'a Model,
        recording: &'a Recording<'a>,
        sharding: Sharding,
        formats: Formats,
    ) -> Self {
        let (graph, weights) = (
            recording.graph,
            HeldWeights::new(&model.weights, formats.weights)
                .requantised(formats.scheme.requantisation),
        );
        let mut context = Self {
            backend,
            model,
            graph,
            recording,
            sharding,
            precision: formats.compute,
            scheme: formats.scheme,
            weights,
            known: Vec::new(),
            first_logits: recording.first_logits(),
        };
        context.known = (0..graph.nodes.len())
            .map(|id| context.is_complete(id))
            .collect();
        context
    }

    /// The same trace, taken to be sharded another way.
    pub fn with(&self, sharding: Sharding) -> Self {
        Self::new(
            self.backend,
            self.model,
            self.recording,
            sharding,
            self.formats(),
        )
    }

    /// The same trace, taken to be quantised another way.
    pub fn quantising(&self, scheme: Scheme) -> Self {
        Self {
            scheme,
            sharding: self.sharding.clone(),
            weights: self.weights.requantised(scheme.requantisation),
            known: self.known.clone(),
            ..*self
        }
    }

    fn quantisation(&self, id: NodeId) -> Quantisation<'_> {
        if self.scheme.is_empty() {
            return Quantisation::default();
        }
        let inputs = self.graph.nodes[id].inputs.iter().take(64).enumerate();
        let as_used =
            inputs.filter(|&(_, &x)| self.is_known(x) && self.precision_of(x) == self.precision);
        Quantisation {
            scheme: self.scheme,
            recorded_inputs: as_used.map(|(index, _)| 1 << index).sum(),
            spared_rows: self.sharding.spared_rows.get(&id).map(Vec::as_slice),
        }
    }

    /// From now on these checkpoints count as not recorded.
    pub fn set_aside(&mut self, ids: impl IntoIterator<Item = NodeId>) {
        for id in ids {
            self.sharding.set_aside.insert(id);
            self.known[id] = false;
        }
    }

    /// The numbers in the trace of some of the ranks that compute a node.
    pub fn global_ranks(&self, id: NodeId, ranks: impl IntoIterator<Item = usize>) -> Vec<usize> {
        ranks
            .into_iter()
            .map(|rank| self.recording.global_rank(id, rank))
            .collect()
    }

    /// The ranks of all stages.
    pub fn world_size(&self) -> usize {
        self.ranks() * self.recording.stages.count()
    }

    pub fn formats(&self) -> Formats {
        Formats {
            compute: self.precision,
            weights: self.weights.dtype(),
            scheme: self.scheme,
        }
    }

    /// Whether a rank has no part in a node, as when there are too few heads to go round.
    pub fn is_idle(&self, id: NodeId, rank: usize) -> bool {
        self.is_private(id) && self.layout(id).columns[rank].is_empty()
    }

    pub fn ranks(&self) -> usize {
        self.sharding.ranks
    }

    pub fn layout(&self, id: NodeId) -> &Layout {
        &self.sharding.layouts[self.graph.nodes[id].section]
    }

    /// A rank's columns of a split node.
    pub fn columns(&self, id: NodeId, rank: usize) -> Cow<'_, [usize]> {
        self.step(id).columns(rank)
    }

    /// A node's record, if its columns could be placed.
    pub fn record(&self, id: NodeId) -> Option<&'a Record> {
        self.recording.record(id).filter(|_| {
            !self.sharding.unplaced.contains(&id) && !self.sharding.set_aside.contains(&id)
        })
    }

    /// Whether a node is recorded and may be replayed: outside `--layers`, its weights may be absent.
    pub fn is_comparable(&self, id: NodeId) -> bool {
        self.record(id).is_some() && self.recording.is_chosen(id)
    }

    /// The name that the trace has for a node, or else its innermost.
    pub fn name(&self, id: NodeId) -> &'a str {
        self.recording
            .record(id)
            .map_or(self.graph.nodes[id].name(), |record| &record.name)
    }

    /// Whether each rank recorded just its own columns of a node.
    pub fn is_sharded(&self, id: NodeId) -> bool {
        let split = self
            .graph
            .axis(id)
            .filter(|_| self.graph.nodes[id].placement == Placement::Split);
        split
            .zip(self.record(id))
            .is_some_and(|(axis, record)| !sharding::is_whole(record, axis))
    }

    /// Whether a rank's record of a node says nothing of the other ranks'.
    pub fn is_private(&self, id: NodeId) -> bool {
        self.is_sharded(id) || self.graph.nodes[id].placement == Placement::Partial
    }

    /// Whether the trace has tensors that several ranks would split, and none of them is split.
    pub fn looks_unsharded(&self) -> bool {
        let ids = || self.recording.records().map(|(id, _)| id);
        let is_split_in_a_block = |id: NodeId| {
            let node = &self.graph.nodes[id];
            node.placement == Placement::Split
                && !node.is_derived()
                && self.graph.section(id).block.is_some()
        };
        self.ranks() > 1 && ids().any(is_split_in_a_block) && !ids().any(|id| self.is_private(id))
    }

    /// The columns that the recorded logits have beyond the vocabulary, if any.
    pub fn vocabulary_padding(&self) -> Option<usize> {
        let mut ids = self.graph.head()..=self.graph.logits();
        let logits = ids.find(|&id| self.record(id).is_some())?;
        let widths = self.record(logits)?.widths().map(|(_, width)| width);
        let total: usize = widths
            .take(if self.is_sharded(logits) {
                self.ranks()
            } else {
                1
            })
            .sum();
        total
            .checked_sub(self.graph.nodes[logits].width)
            .filter(|&padding| padding > 0)
    }

    fn is_complete(&self, id: NodeId) -> bool {
        let Some(record) = self.record(id) else {
            return false;
        };
        let live = self.recording.needed_rows(id);
        let count = |rows: Vec<usize>| rows.into_iter().filter(|&row| live[row]).count();
        let all = count((0..live.len()).collect());
        if record.is_cut_by_rows {
            let rows = record
                .ranks
                .iter()
                .flat_map(|(_, pieces)| self.recording.rows(id, pieces));
            return count(BTreeSet::from_iter(rows).into_iter().collect()) == all;
        }
        record
            .ranks
            .iter()
            .all(|(_, pieces)| count(self.recording.rows(id, pieces)) == all)
            && (!self.is_private(id)
                || (0..self.ranks()).all(|rank| {
                    self.is_idle(id, rank) || record.widths().any(|(other, _)| other == rank)
                }))
    }

    /// Whether a node can be replayed. A reproducer and `--layers` have only some of the weights.
    pub fn has_weights(&self, id: NodeId) -> bool {
        let nodes = self.stretch(id).nodes.into_iter();
        let mut weights = nodes.filter_map(|id| self.graph.nodes[id].op.weight());
        weights.all(|weight| self.weights.shape(weight).is_ok())
    }

    pub fn stretch(&self, checkpoint: NodeId) -> Stretch {
        let (mut nodes, mut starts) = (BTreeSet::from([checkpoint]), BTreeSet::new());
        let mut pending = vec![checkpoint];
        while let Some(id) = pending.pop() {
            for &input in &self.graph.nodes[id].inputs {
                if self.is_known(input) {
                    starts.insert(input);
                } else if nodes.insert(input) {
                    pending.push(input);
                }
            }
        }
        Stretch {
            nodes: nodes.into_iter().collect(),
            starts: starts.into_iter().collect(),
        }
    }
}

impl Recorded for ReplayContext<'_> {
    fn graph(&self) -> &Graph {
        self.graph
    }

    fn step(&self, id: NodeId) -> Step<'_> {
        Step {
            backend: self.backend,
            graph: self.graph,
            id,
            batch: &self.recording.batch,
            weights: &self.weights,
            precision: self.precision,
            layout: self.layout(id),
            stage: self.recording.stages.of(self.graph.nodes[id].section),
            first_logits: self.first_logits,
            rows: Rows::All,
            sums_attention_in_f16: (self.recording.trace.metadata.arithmetic)
                .sums_attention_in_f16(),
            quantisation: self.quantisation(id),
        }
    }

    fn is_known(&self, id: NodeId) -> bool {
        self.known[id]
    }

    fn is_recorded(&self, id: NodeId) -> bool {
        self.record(id).is_some()
    }

    fn variation(&self, id: NodeId) -> Option<&dyn OpOverride> {
        Some(
            self.sharding
                .early_residuals
                .get(&self.graph.nodes[id].section)?,
        )
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn cuts_toward_zero(&self) -> bool {
        self.recording.trace.metadata.arithmetic.cuts_toward_zero()
    }

    fn precision_of(&self, id: NodeId) -> Precision {
        self.record(id).map_or(self.precision, |record| {
            self.precision.min(record.storage().into())
        })
    }

    fn engine_value(&self, id: NodeId, replayed: Option<&Value>, adjust: &Adjust) -> Result<Value> {
        let shards = self.recording.shards(id)?;
        let (batch, positions) = self.recording.shape(id);
        let width = self.graph.nodes[id].width;
        let base = |rank| {
            replayed.map_or_else(
                || Matrix::zeros((batch * positions, width)),
                |value| Matrix::clone(value.rank(rank)),
            )
        };
        let overlay = |base: &mut Matrix, shard: &Shard, columns: &[usize]| {
            let values = adjust(&shard.values);
            for &row in &shard.rows {
                put_columns(
                    base.slice_mut(s![row..=row, ..]),
                    columns,
                    values.slice(s![row..=row, ..]),
                );
            }
        };

        if self.is_sharded(id) {
            let joined = |rank: Option<usize>| {
                let mut whole = base(rank.unwrap_or(0));
                let own = |shard: &&Shard| rank.is_none_or(|rank| rank == shard.rank);
                for shard in shards.iter().filter(own) {
                    overlay(&mut whole, shard, &self.columns(id, shard.rank));
                }
                whole
            };
            // One rank's copy of a key/value head can be wrong alone.
            return Ok(match self.step(id).has_copies() {
                true => Value::by_rank((0..self.ranks()).map(Some).map(joined)),
                false => Value::shared(joined(None)),
            });
        }

        let all_columns: Vec<usize> = (0..width).collect();
        if self.record(id).is_some_and(|record| record.is_cut_by_rows) {
            // Each rank goes on with its own rows, and gathers the rest.
            let gathered = |rank: usize| {
                let (mut whole, own) =
                    (base(rank), shards.iter().filter(|shard| shard.rank == rank));
                for shard in shards.iter().chain(own) {
                    overlay(&mut whole, shard, &all_columns);
                }
                whole
            };
            let by_rank = Vec::from_iter((0..self.ranks()).map(gathered));
            let agree = by_rank.iter().all(|whole| whole == by_rank[0]);
            return Ok(Value::by_rank(by_rank.into_iter().take(if agree {
                1
            } else {
                usize::MAX
            })));
        }
        let mut by_rank: Vec<Arc<Matrix>> = Vec::new();
        let source = |rank: usize| {
            // A rank that left no copy of a whole value is taken to agree with the first that did.
            let own = shards.iter().find(|shard| shard.rank == rank);
            own.or(shards.first().filter(|_| !self.is_private(id)))
        };
        for rank in 0..self.ranks() {
            let Some(shard) = source(rank) else {
                by_rank.push(Arc::new(base(rank)));
                continue;
            };
            let is_twin = |&other: &usize| {
                source(other).is_some_and(|other| {
                    Arc::ptr_eq(&other.values, &shard.values) && other.rows == shard.rows
                }) && replayed.is_none_or(Value::is_shared)
            };
            by_rank.push(match (0..rank).find(is_twin) {
                Some(twin) => Arc::clone(&by_rank[twin]),
                None if replayed.is_none() && shard.values.ncols() == width => {
                    adjust(&shard.values)
                }
                None => {
                    let mut own = base(rank);
                    overlay(&mut own, shard, &all_columns);
                    Arc::new(own)
                }
            });
        }
        Ok(Value::by_rank(by_rank))
    }
}
