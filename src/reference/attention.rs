//! Multi-head attention, a query at a time.

use ndarray::{Array2, ArrayView2, Axis, s};

use super::ops::{self, Matrix, soft_cap};
use super::rotary;
use crate::model::architecture::{Attention, PositionBias, Window};

/// What attention needs besides its queries, keys and values.
pub struct Keys<'a> {
    /// `[B, Tk]`, false at padding.
    pub live: ArrayView2<'a, bool>,
    /// How many of the Tk columns the prompt's pass computed.
    pub prefill: usize,
    /// The position bias's table, `[buckets, H]`.
    pub table: Option<ArrayView2<'a, f32>>,
}

/// `softmax(cap(scale · q·kᵀ) + bias)·v` for each head, at the given `rows` of `q [B·Tq, H·D]`. `k`
/// and `v` are `[B·Tk, G·D]`, and each of their heads serves H/G query heads in a run. The result is
/// `[rows, H·D]`.
pub fn attend(
    attention: &Attention,
    [q, k, v]: [ArrayView2<f32>; 3],
    keys: &Keys,
    rows: &[usize],
) -> Matrix {
    let (batch, length) = keys.live.dim();
    let (queries, d, group) = (
        q.nrows() / batch,
        q.ncols() / attention.heads,
        q.ncols() / k.ncols(),
    );
    let positions = positions(keys.live);
    let [q, k] = [q, k].map(|x| match &attention.rope {
        Some(rope) => {
            let first_long = rotary::first_long(rope, &positions, keys.live, keys.prefill);
            rotary::rotate(rope, x, d, &positions, first_long)
        }
        None => x.to_owned(),
    });

    let mut result = Matrix::zeros((rows.len(), q.ncols()));
    for (&row, mut result) in rows.iter().zip(result.rows_mut()) {
        // The keys that this query sees.
        let (b, t) = (row / queries, row % queries);
        let window = attention
            .window
            .filter(|window| window.in_prefill || t >= keys.prefill);
        let holds = |window: Window, key: usize| match window.counts_padding {
            true => key + window.size > t,
            false => positions[[b, key]] + window.size > positions[[b, t]],
        };
        let sees = |&key: &usize| {
            keys.live[[b, key]]
                && !(attention.causal && key > t)
                && window.is_none_or(|window| holds(window, key))
        };
        let seen = Vec::from_iter((0..length).filter(sees));
        let seen_rows = Vec::from_iter(seen.iter().map(|key| b * length + key));
        let [k, v] = [k.view(), v.view()].map(|x| x.select(Axis(0), &seen_rows)); // [S, G·D]

        for h in 0..attention.heads {
            let [own, shared] = [h, h / group].map(|head| head * d..(head + 1) * d);
            let query = q.slice(s![row, own.clone()]); // [D]
            let mut scores = k.slice(s![.., shared.clone()]).dot(&query) * attention.scale; // [S]
            if let Some(cap) = attention.soft_cap {
                scores.mapv_inplace(|score| soft_cap(score, cap));
            }
            if let Some((bias, table)) = attention.bias.as_ref().zip(keys.table) {
                for (score, &key) in scores.iter_mut().zip(&seen) {
                    *score += table[[bucket(bias, key as isize - t as isize), h]];
                }
            }
            let mixed = ops::softmax(scores.view()).dot(&v.slice(s![.., shared])); // [D]
            result.slice_mut(s![own]).assign(&mixed);
        }
    }
    result
}

/// `[B, T]`: a token's position is the number of tokens before it. `live` is false at padding.
pub fn positions(live: ArrayView2<bool>) -> Array2<usize> {
    let own = live.mapv(usize::from);
    let mut so_far = own.clone();
    so_far.accumulate_axis_inplace(Axis(1), |before, count| *count += before);
    so_far - own
}

/// T5's bucket for a key that stands `offset` positions after the query. Half of a side's buckets
/// hold one distance each, and the rest widen logarithmically.
pub fn bucket(bias: &PositionBias, offset: isize) -> usize {
    let side = bias.buckets / if bias.two_sided { 2 } else { 1 };
    let (first, distance) = match (offset > 0, bias.two_sided) {
        (true, true) => (side, offset.unsigned_abs()),
        (true, false) => (0, 0),
        (false, _) => (0, offset.unsigned_abs()),
    };
    let exact = side / 2;
    if distance < exact {
        return first + distance;
    }
    let log = |distance: usize| (distance as f64 / exact as f64).ln();
    // The nudge keeps a distance that lies on a boundary, such as 16 or 64, in the upper bucket.
    let wide = log(distance) / log(bias.max_distance) * (side - exact) as f64 + 1e-9;
    first
        + exact
            .saturating_add(wide as usize)
            .min(side.saturating_sub(1))
}
