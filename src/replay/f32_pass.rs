//! The forward pass on one rank, with no trace and no rounding.

use std::collections::HashMap;

use anyhow::{Context, Result};
use ndarray::{Array3, Axis, s};

use super::backend::{Backend, Cpu};
use super::jitter::Jitter;
use super::layout::Layout;
use super::sample::{Rows, Sample};
use super::step::{Call, Quantisation, Step, pass};
use super::value::Value;
use super::weights::HeldWeights;
use crate::model::Weights;
use crate::quantisation::Scheme;
use crate::reference::{Batch, Graph, Matrix, NodeId, Op};
use crate::support::dtype::{Dtype, Precision};

/// Walks the graph in order, and keeps only the values that a later node or pass reads.
pub struct F32Pass<'a> {
    backend: &'a dyn Backend,
    graph: &'a Graph,
    weights: HeldWeights<'a>,
    scheme: Scheme,
    batch: Batch,
    /// How many of the last stack's positions an earlier pass has computed.
    done: usize,
    /// The batch without them.
    rest: Batch,
    /// The position in `rest` from which logits are wanted.
    first_logits: usize,
    values: HashMap<NodeId, Value>,
    /// The keys and values of causal attention, `[B, T, C]`.
    past: HashMap<NodeId, Array3<f32>>,
    next: NodeId,
}

impl<'a> F32Pass<'a> {
    pub fn new(graph: &'a Graph, weights: &'a Weights, batch: Batch) -> Self {
        Self::beside(
            &Cpu,
            graph,
            &HeldWeights::new(weights, Dtype::F32),
            batch,
            0,
        )
    }

    /// A pass that shares each load of a weight with the user of `other`. Its logits before
    /// position `first_logits` are zero.
    pub fn beside(
        backend: &'a dyn Backend,
        graph: &'a Graph,
        other: &HeldWeights<'a>,
        batch: Batch,
        first_logits: usize,
    ) -> Self {
        Self {
            backend,
            graph,
            weights: other.unrounded(),
            scheme: Scheme::default(),
            rest: batch.clone(),
            batch,
            done: 0,
            first_logits,
            values: HashMap::new(),
            past: HashMap::new(),
            next: 0,
        }
    }

    /// The same pass with an engine's quantisers, and still with no rounding. It has not begun.
    pub fn quantising(self, scheme: Scheme) -> Self {
        Self {
            weights: self.weights.requantised(scheme.requantisation),
            scheme,
            ..self
        }
    }

    /// The same pass from a position on, given the earlier keys and values by [`Self::set_past`].
    pub fn starting_at(mut self, start: usize) -> Self {
        let positions = self.batch.sequences[0].ids.ncols();
        self.rest = self.batch.within(start..positions);
        self.first_logits -= start;
        self.done = start;
        self
    }

    pub fn lacks_past(&self, id: NodeId) -> bool {
        self.done > 0 && !self.past.contains_key(&id)
    }

    /// `values` is `[B·T, C]`.
    pub fn set_past(&mut self, id: NodeId, values: &Matrix) -> Result<()> {
        let (rows, positions) = self.batch.sequences[0].ids.dim();
        let values = values.to_shape((rows, positions, values.ncols()))?;
        self.past.insert(id, values.into_owned());
        Ok(())
    }

    /// The last stack's tokens that its values have rows for, if not all.
    pub fn sample(&self) -> Option<Sample> {
        let ids = &self.batch.sequences.last()?.ids;
        let rows = (0..ids.len()).filter(|row| row % ids.ncols() >= self.done);
        (self.done > 0).then(|| Sample(rows.collect()))
    }

    /// `[B·T, V]`, with zeros where they are not wanted.
    pub fn logits(&mut self) -> Result<Value> {
        let logits = self.walk_to(self.graph.logits())?;
        let Some((sample, fed)) = self.sample().zip(self.batch.sequences.last()) else {
            return Ok(logits);
        };
        Ok(sample.expand(&logits, fed.ids.len()))
    }

    /// Computes the nodes up to `target` that the walk has not passed yet.
    pub fn advance(&mut self, target: NodeId) -> Result<()> {
        let nodes = &self.graph.nodes;
        while self.next <= target {
            let id = self.next;
            // What the decoder reads of the encoder serves every pass.
            self.values.retain(|&held, _| {
                let reader = nodes[held].last_reader;
                reader >= id || nodes[reader].sequence != nodes[held].sequence
            });
            let inputs = nodes[id].inputs.iter();
            let inputs: Option<_> = inputs
                .map(|input| self.values.get(input).cloned())
                .collect();
            // In a later pass the encoder's nodes are done, and those still needed are held.
            if let Some(inputs) = inputs.filter(|_| !self.values.contains_key(&id)) {
                let value = self.compute(id, inputs)?;
                self.values.extend(value.map(|value| (id, value)));
            }
            self.next += 1;
        }
        Ok(())
    }

    /// The value of a node that the walk has not passed yet, or has just reached.
    pub fn walk_to(&mut self, target: NodeId) -> Result<Value> {
        self.advance(target)?;
        let name = self.graph.nodes[target].name();
        let value = self.values.get(&target).cloned();
        value.with_context(|| format!("the reference has already passed {name}"))
    }

    /// Runs the last stack again on other tokens, from where they part from the last ones. Gives
    /// the logits of the positions from `first` on, `[B·(T − first), V]`.
    pub fn logits_from(&mut self, batch: Batch, first: usize) -> Result<Matrix> {
        let (graph, last) = (self.graph, self.graph.stacks.len() - 1);
        if let Some(model) = &graph.transformers {
            return model.logits(&pass(graph, &batch, [Dtype::F32; 2]), first);
        }
        let (old, new) = (&self.batch.sequences[last], &batch.sequences[last]);
        let reach = if self.next > graph.logits() {
            old.ids.ncols()
        } else {
            0
        };
        let is_same = |&t: &usize| {
            old.ids.column(t) == new.ids.column(t) && old.live.column(t) == new.live.column(t)
        };
        self.done = (0..first.min(reach)).take_while(is_same).count();
        self.first_logits = first - self.done;
        let (rows, positions) = new.ids.dim();
        self.rest = batch.within(self.done..positions);
        self.batch = batch;

        self.values
            .retain(|&id, _| graph.nodes[id].sequence != last);
        let start = graph.nodes.iter().position(|node| node.sequence == last);
        self.next = self.next.min(start.unwrap_or(0));
        let logits = self.walk_to(graph.logits())?;
        let length = positions - self.done;
        let wanted =
            Vec::from_iter((0..rows * length).filter(|row| row % length >= self.first_logits));
        Ok(logits.rank(0).select(Axis(0), &wanted))
    }

    fn compute(&mut self, id: NodeId, mut inputs: Vec<Value>) -> Result<Option<Value>> {
        let node = &self.graph.nodes[id];
        let looks_back = matches!(&node.op, Op::Attend(attention) if attention.causal);
        if looks_back {
            for i in [1, 2] {
                inputs[i] = self.remember(node.inputs[i], inputs[i].rank(0))?;
            }
        }
        let width = self.graph.section(id).axis.map_or(0, |axis| axis.width());
        let step = Step {
            backend: self.backend,
            graph: self.graph,
            id,
            batch: if looks_back { &self.batch } else { &self.rest },
            weights: &self.weights,
            precision: Precision::F32,
            layout: &Layout::contiguous([width], width),
            stage: &[0],
            first_logits: self.first_logits,
            rows: Rows::All,
            sums_attention_in_f16: false,
            quantisation: Quantisation {
                scheme: self.scheme,
                ..Quantisation::default()
            },
        };
        let jitter = Jitter::EXACT;
        Ok(step.run(&[Call { inputs, jitter }])?.pop())
    }

    /// The keys or values of all positions, given those of the new ones.
    fn remember(&mut self, id: NodeId, new: &Matrix) -> Result<Value> {
        let (rows, positions) = self.batch.sequences[self.graph.nodes[id].sequence]
            .ids
            .dim();
        let (done, width) = (self.done, new.ncols());
        let mut all = Array3::zeros((rows, positions, width));
        if let Some(past) = self.past.get(&id) {
            let kept = s![.., ..done, ..];
            all.slice_mut(kept).assign(&past.slice(kept));
        }
        let new = new.to_shape((rows, positions - done, width))?;
        all.slice_mut(s![.., done.., ..]).assign(&new);
        let value = all.to_shape((rows * positions, width))?.into_owned();
        self.past.insert(id, all);
        Ok(Value::shared(value))
    }
}
