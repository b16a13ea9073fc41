//! Multi-head attention, a head to a thread and a band of queries at a time.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array1, ArrayView1, Axis, s};
use rayon::prelude::*;

use super::exp::exp;
use super::gemm;
use super::pointwise::soft_cap;
use super::sequential_sum::{SequentialSum, add_in_f16};
use crate::reference::Matrix;
use crate::replay::backend::plan::{AttentionPlan, Lookup};
use crate::replay::jitter::Jitter;
use crate::replay::matrix::{as_slice, copy, in_place, row_slices};
use crate::support::simd::{self, vectorised};

/// Queries whose scores are held at once.
const QUERY_BAND: usize = 128;

/// Of queries and keys that are rotated already.
pub fn attend(plan: &AttentionPlan, [q, k, v]: [&Matrix; 3], jitter: Jitter) -> Matrix {
    let ((batch, keys), places) = (plan.visible.dim(), plan.places(q.nrows()));
    let (d, group) = (q.ncols() / plan.heads, q.ncols() / k.ncols());
    let (scaling, scale) = (jitter.at(12), jitter.at(13).round(plan.scale));
    let cap = plan.soft_cap.map(|cap| soft_cap(cap, jitter.at(16)));
    let mut result = Matrix::zeros(q.dim());
    let heads = result.axis_chunks_iter_mut(Axis(1), d).into_par_iter();
    heads.enumerate().for_each(|(head, mut result)| {
        let [columns, shared] = [head, head / group].map(|head| head * d..(head + 1) * d);
        for b in 0..batch {
            let of_row = s![b * keys..(b + 1) * keys, shared.clone()];
            let (k, mut v) = (k.slice(of_row), copy(v.slice(of_row)));
            let hidden = Vec::from_iter((0..keys).filter(|&key| !plan.visible[[b, key]]));
            // Padding may hold NaN, which a weight of 0 would not stop.
            hidden.iter().for_each(|&key| v.row_mut(key).fill(0.0));
            let [start, end] = [b, b + 1].map(|b| places.partition_point(|place| place.0 < b));
            for first in (start..end).step_by(QUERY_BAND) {
                let band = first..end.min(first + QUERY_BAND);
                let reach = match plan.causal {
                    true => keys.min(places[band.end - 1].1 + 1),
                    false => keys,
                };
                let (k, v) = (k.slice(s![..reach, ..]), v.slice(s![..reach, ..]));
                let mut scores = Matrix::zeros((band.len(), reach));
                let q = q.slice(s![band.clone(), columns.clone()]);
                general_mat_mul(1.0, &q, &k.t(), 0.0, &mut scores);
                if plan.scale != 1.0 {
                    scores.mapv_inplace(|score| scaling.round(score) * scale);
                }
                if let Some(cap) = cap {
                    scores.mapv_inplace(|score| cap(scaling.round(score)));
                }
                for (mut scores, &(_, query)) in scores.rows_mut().into_iter().zip(&places[first..])
                {
                    in_place(&mut scores, |scores| {
                        weigh(plan, scores, [b, head, query], &hidden, jitter)
                    });
                }
                let result = result.slice_mut(s![band, ..]);
                match SequentialSum::of(jitter.at(14), keys) {
                    _ if plan.sums_in_f16 && !jitter.is_exact() => {
                        add_in_f16(&scores, v, result, jitter.at(14));
                    }
                    Some(sequential) => sequential.product(scores.view(), v.t(), result),
                    None => gemm::add_product(scores.view(), v.t(), result),
                }
            }
        }
    });
    if let Some(lookup) = &plan.lookup {
        look_up(plan, lookup, [q, k, v], &mut result, jitter);
    }
    // Twice: a kernel that splits the keys rounds each part and then their sum.
    jitter.at(8).round_all(jitter.at(9).round_all(result))
}

/// Computes anew the result of each query that meets other keys than its own.
fn look_up(
    plan: &AttentionPlan,
    lookup: &Lookup,
    [q, k, v]: [&Matrix; 3],
    result: &mut Matrix,
    jitter: Jitter,
) {
    let places = plan.places(q.nrows());
    let (d, group) = (q.ncols() / plan.heads, q.ncols() / k.ncols());
    let (scaling, scale) = (jitter.at(12), jitter.at(13).round(plan.scale));
    let cap = plan.soft_cap.map(|cap| soft_cap(cap, jitter.at(16)));
    let [k, v] = [k, v].map(|x| row_slices(x.view()));
    let rows = result.axis_iter_mut(Axis(0)).into_par_iter();
    rows.enumerate().for_each(|(row, mut result)| {
        let (b, query) = places[row];
        let Some(slots) = (lookup.0)(b, query) else {
            return;
        };
        result.fill(0.0);
        for (head, mut result) in result.axis_chunks_iter_mut(Axis(0), d).enumerate() {
            let shared = || head / group * d..(head / group + 1) * d;
            let q = q.slice(s![row, head * d..(head + 1) * d]);
            let mut scores = Vec::from_iter(slots.iter().map(|slot| {
                let product = (slot.key).map(|key| q.dot(&ArrayView1::from(&k[key][shared()])));
                let score = scaling.round(product.unwrap_or(0.0)) * scale;
                cap.map_or(score, |cap| cap(scaling.round(score)))
            }));
            let bias = plan.biases.as_ref().map(|biases| {
                let by_column = biases.of(b, head, query);
                Array1::from_iter(slots.iter().map(|slot| by_column[slot.column]))
            });
            softmax(
                &mut scores,
                bias.as_ref().map(|bias| bias.view()),
                &[],
                jitter,
            );
            for (weight, slot) in scores.into_iter().zip(&slots) {
                if let Some(value) = slot.value {
                    result.scaled_add(weight, &ArrayView1::from(&v[value][shared()]));
                }
            }
        }
    });
}

/// Turns one query's scores into weights, 0 for the keys that it does not see.
fn weigh(
    plan: &AttentionPlan,
    scores: &mut [f32],
    [b, head, query]: [usize; 3],
    hidden: &[usize],
    jitter: Jitter,
) {
    let known = if plan.causal { query + 1 } else { scores.len() };
    let (scores, future) = scores.split_at_mut(known.min(scores.len()));
    future.fill(0.0);
    let bias = plan.biases.as_ref().map(|biases| biases.of(b, head, query));
    match plan
        .first_keys
        .as_ref()
        .map_or(0, |first| first[[b, query]])
    {
        0 => softmax(scores, bias, hidden, jitter),
        first => {
            let (past, scores) = scores.split_at_mut(first);
            past.fill(0.0);
            let hidden = Vec::from_iter(hidden.iter().filter_map(|key| key.checked_sub(first)));
            softmax(
                scores,
                bias.map(|bias| bias.slice_move(s![first..])),
                &hidden,
                jitter,
            );
        }
    }
}

/// The `hidden` keys, which are in order, get a weight of 0.
fn softmax(scores: &mut [f32], bias: Option<ArrayView1<f32>>, hidden: &[usize], jitter: Jitter) {
    let hidden = &hidden[..hidden.partition_point(|&key| key < scores.len())];
    let [a, b, c] = [0, 1, 2].map(|place| jitter.at(place));
    let sequential = SequentialSum::of(jitter.at(15), scores.len());
    let bias = bias.map(as_slice);
    vectorised! {
        for score in &mut *scores {
            *score = a.round(*score);
        }
        if let Some(bias) = bias.as_deref() {
            for (score, &bias) in scores.iter_mut().zip(bias) {
                *score = c.round(*score + b.round(bias));
            }
        }
        hidden.iter().for_each(|&key| scores[key] = f32::NEG_INFINITY);
        let largest = simd::largest(scores);
        for score in &mut *scores {
            *score = b.round(*score - largest);
        }
        for score in &mut *scores {
            *score = exp(*score);
        }
        hidden.iter().for_each(|&key| scores[key] = 0.0);
        // A query that sees no key is padding itself.
        let total = c.round(match &sequential {
            Some(sequential) => sequential.sum(ArrayView1::from(&*scores), |weight| weight),
            None => simd::sum(scores),
        });
        if total != 0.0 {
            for weight in scores {
                *weight = b.round(a.round(*weight) / total);
            }
        }
    }
}
