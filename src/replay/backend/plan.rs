//! One attention, as plain data. A suspected bug is a change to it.

use std::sync::Arc;

use ndarray::{Array2, ArrayView1, ArrayView2, s};

use crate::model::architecture::{Attention, PositionBias, Window};
use crate::quantisation::Cache;
use crate::reference::attention::{Keys, bucket, positions};
use crate::reference::{Matrix, rotary};
use crate::support::dtype::Dtype;

/// `[B, Tk]`: where each token stands.
pub type Positions = Array2<f64>;

#[derive(Debug, Clone)]
pub struct AttentionPlan {
    pub heads: usize,
    pub causal: bool,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// `[B, Tk]`, false at padding.
    pub visible: Array2<bool>,
    /// `[B, Tk]`: for the query at each column, the first key in its window.
    pub first_keys: Option<Array2<usize>>,
    pub biases: Option<Biases>,
    pub rotation: Option<Rotation>,
    /// The engine keeps the running sum of weighted values in f16.
    pub sums_in_f16: bool,
    pub cache: Option<CachePlan>,
    pub lookup: Option<Lookup>,
    /// The batch row and column of each query, in order, where they are only some.
    pub queries: Option<Vec<(usize, usize)>>,
}

/// What the query at a batch row and column meets in place of its right keys, if it meets others.
#[derive(Clone)]
pub struct Lookup(pub Arc<dyn Fn(usize, usize) -> Option<Vec<Slot>> + Send + Sync>);

impl std::fmt::Debug for Lookup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Lookup")
    }
}

/// A place in the cache, and what it holds: a row of the `B·Tk`, or zeros for `None`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Slot {
    pub column: usize,
    pub key: Option<usize>,
    pub value: Option<usize>,
}

/// A cache that is narrower than the run. Each array is of the queries, the keys and the values.
#[derive(Debug, Clone, Copy)]
pub struct CachePlan {
    pub cache: Cache,
    pub scales: [f32; 3],
    /// It is the very one that the engine had.
    pub is_as_recorded: [bool; 3],
    /// Their unit roundoff if the engine had more digits of them, or else 0.
    pub unknown_digits: f32,
    /// The run's format.
    pub dtype: Dtype,
    /// The positions of the prompt's pass.
    pub prefill: usize,
}

/// A position bias, laid out by the key's offset from the query.
#[derive(Debug, Clone)]
pub struct Biases {
    /// `[H, 2·T − 1]`, from the most negative offset on.
    by_offset: Matrix,
    /// `[B, H]`: the row of it that each head takes.
    pub heads: Array2<usize>,
    /// Every query is taken to stand at position 0.
    pub queries_at_zero: bool,
}

#[derive(Debug, Clone)]
pub struct Rotation {
    pub positions: Positions,
    /// For each turned pair of a head's channels, in radians a position: before the column
    /// `first_long`, and from it on.
    pub frequencies: [Vec<f64>; 2],
    pub first_long: usize,
    /// The factor of every cosine and sine.
    pub magnitude: f64,
    /// For a suspected bug: the format that positions and frequencies are multiplied in.
    pub angles: Option<Dtype>,
}

impl AttentionPlan {
    pub fn new(attention: &Attention, keys: &Keys) -> Self {
        let positions = positions(keys.live);
        let biases = attention.bias.as_ref().zip(keys.table);
        Self {
            heads: attention.heads,
            causal: attention.causal,
            scale: attention.scale,
            soft_cap: attention.soft_cap,
            visible: keys.live.to_owned(),
            first_keys: attention
                .window
                .map(|window| first_keys(window, &positions, keys.prefill)),
            biases: biases.map(|(bias, table)| Biases::new(bias, table, keys.live.dim())),
            rotation: attention.rope.as_ref().map(|rope| Rotation {
                positions: positions.mapv(|position| position as f64),
                frequencies: [false, true].map(|is_long| rotary::frequencies(rope, is_long)),
                first_long: rotary::first_long(rope, &positions, keys.live, keys.prefill),
                magnitude: rope.magnitude,
                angles: None,
            }),
            sums_in_f16: false,
            cache: None,
            lookup: None,
            queries: None,
        }
    }

    /// The batch row and column of each of `count` queries. By default they are the last ones.
    pub fn places(&self, count: usize) -> Vec<(usize, usize)> {
        let (batch, keys) = self.visible.dim();
        let (each, earlier) = (count / batch, keys.saturating_sub(count / batch));
        let last = || (0..count).map(|i| (i / each, earlier + i % each)).collect();
        self.queries.clone().unwrap_or_else(last)
    }
}

fn first_keys(window: Window, positions: &Array2<usize>, prefill: usize) -> Array2<usize> {
    let mut first = Array2::zeros(positions.dim());
    for (mut first, positions) in first.rows_mut().into_iter().zip(positions.rows()) {
        let positions = positions.to_vec();
        for t in (0..positions.len()).filter(|&t| window.in_prefill || t >= prefill) {
            first[t] = match window.counts_padding {
                true => (t + 1).saturating_sub(window.size),
                false => positions.partition_point(|key| key + window.size <= positions[t]),
            };
        }
    }
    first
}

impl Biases {
    /// `table` is `[buckets, H]`.
    fn new(
        bias: &PositionBias,
        table: ArrayView2<f32>,
        (batch, positions): (usize, usize),
    ) -> Self {
        let offsets = 1 - positions as isize..positions as isize;
        let buckets = Vec::from_iter(offsets.map(|offset| bucket(bias, offset)));
        let shape = (table.ncols(), buckets.len());
        Self {
            by_offset: Matrix::from_shape_fn(shape, |(head, i)| table[[buckets[i], head]]),
            heads: Array2::from_shape_fn((batch, table.ncols()), |(_, head)| head),
            queries_at_zero: false,
        }
    }

    /// What a head of batch row `b` adds to one query's scores, `[T]`.
    pub fn of(&self, b: usize, head: usize, query: usize) -> ArrayView1<'_, f32> {
        let positions = self.by_offset.ncols().div_ceil(2);
        let first = positions - 1 - if self.queries_at_zero { 0 } else { query };
        self.by_offset
            .slice(s![self.heads[[b, head]], first..first + positions])
    }
}
