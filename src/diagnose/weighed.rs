//! Which keys a query weighed, against those that it should have.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use ndarray::{Array1, Array2, Array3, Axis, s};

use super::clues::Clues;
use super::hypothesis::Hypothesis;
use crate::outcome::KeyWeights;
use crate::reference::{Matrix, Op};
use crate::replay::{Call, OpOverride, Recorded, Step, Value};
use crate::support::words::{percent, spans};

const MOST_QUERIES: usize = 24;
const MOST_RUNS: usize = 30;
/// A query's weights are told only if this much of them has moved.
const LEAST_MOVED: f32 = 0.02;
/// Weights that are regressed must give the held-out channels to within this RMS of z.
const MOST_RMS: f32 = 1.5;
/// And the right weights must leave this many times their squared error.
const CLEARLY: f64 = 25.0;

/// One batch row of one attention, with its keys in runs.
struct Row<'a> {
    step: Step<'a>,
    b: usize,
    rank: usize,
    length: usize,
    stride: usize,
}

impl Row<'_> {
    fn runs(&self) -> usize {
        self.length.div_ceil(self.stride)
    }

    /// `[T, H, runs + 2]`. Attention is linear in its values, so with values that mark the runs of
    /// keys, its result is their weights.
    fn weights(
        &self,
        call: &Call,
        attend: impl Fn(&Call) -> Result<Vec<Value>>,
    ) -> Result<Array3<f32>> {
        let (d, runs, queries) = (
            self.step.head_width(),
            self.runs(),
            self.step.sequence().ids.ncols(),
        );
        let run = |row: usize| match row / self.length == self.b {
            true => row % self.length / self.stride,
            false => runs,
        };
        let mut weights = Array3::zeros((queries, self.step.node().width / d, runs + 2));
        for first in (0..=runs).step_by(d) {
            let mark = |(row, column): (usize, usize)| f32::from(run(row) == first + column % d);
            let mut call = call.clone();
            call.inputs[2] = Value::shared(Matrix::from_shape_fn(call.input(2, 0).dim(), mark));
            let result = attend(&call)?.remove(0);
            let own = result
                .rank(self.rank)
                .slice(s![self.b * queries..(self.b + 1) * queries, ..]);
            for ((t, column), &weight) in own
                .indexed_iter()
                .filter(|(at, _)| first + at.1 % d <= runs)
            {
                weights[[t, column / d, first + column % d]] = weight;
            }
        }
        for mut query in weights.lanes_mut(Axis(2)) {
            query[runs + 1] = (1.0 - query.sum()).max(0.0);
        }
        Ok(weights)
    }

    fn words(&self, runs: Range<usize>) -> String {
        match runs.start.checked_sub(self.runs()) {
            Some(0) => "other requests' keys".to_owned(),
            Some(_) => "empty slots".to_owned(),
            None => {
                let last = (runs.end * self.stride).min(self.length) - 1;
                spans("position", &[[runs.start * self.stride, last]], 1)
            }
        }
    }
}

/// From the proved `hypothesis`, or with none, by regressing attention's result on its values.
pub fn weighed(
    clues: &Clues,
    hypothesis: Option<&Hypothesis>,
) -> Result<Option<(String, KeyWeights)>> {
    let context = clues.context;
    let id = hypothesis.map_or(clues.assessment.id, |hypothesis| hypothesis.sites[0]);
    let step = context.step(id);
    let is_told = matches!(step.node().op, Op::Attend(_))
        && step.node().sequence == clues.step().node().sequence
        && hypothesis.is_none_or(|hypothesis| hypothesis.bug.reweighs());
    let worst = clues.assessment.worst().filter(|_| is_told);
    let Some((worst, &(b, _))) = worst.zip(clues.wrong.first()) else {
        return Ok(None);
    };
    let call = Call::exact(clues.values(&step.node().inputs)?);
    let length = step.visible_keys().ncols();
    let row = Row {
        step,
        b,
        rank: worst.view.ranks[0],
        length,
        stride: length.div_ceil(MOST_RUNS),
    };
    let right = row.weights(&call, |call| step.run(std::slice::from_ref(call)))?;
    let used = match hypothesis {
        Some(hypothesis) => row.weights(&call, |call| {
            hypothesis.run(&step, std::slice::from_ref(call))
        })?,
        None => regressed(clues, &row, &call, &right),
    };

    // `[T, H]`, and NaN where the weights are not known.
    let moved = (&used - &right).abs().sum_axis(Axis(2)) / 2.0;
    let wrong = clues.wrong.range((b, 0)..(b + 1, 0));
    let places = wrong.flat_map(|&(_, t)| (0..moved.ncols()).map(move |head| (t, head)));
    let places = places.filter(|&at| moved[at] >= LEAST_MOVED);
    let Some((t, head)) = places.max_by(|&a, &b| moved[a].total_cmp(&moved[b])) else {
        return Ok(None);
    };
    let [before, after] = [&right, &used].map(|weights| weights.slice(s![t, head, ..]));
    let change = |sign: f32| {
        let gain = (&after - &before) * sign;
        let top = (0..gain.len())
            .max_by(|&a, &b| gain[a].total_cmp(&gain[b]))
            .unwrap_or(0);
        let joins =
            |&run: &usize| top < row.runs() && run < row.runs() && gain[run] > 0.02 * gain[top];
        let first = (0..top).rev().take_while(joins).last().unwrap_or(top);
        let runs = first
            ..(top + 1..gain.len())
                .take_while(joins)
                .last()
                .unwrap_or(top)
                + 1;
        let [used, right] = [after, before].map(|weights| {
            percent((f64::from(weights.slice(s![runs.clone()]).sum()) * 1e3).round() / 1e3)
        });
        format!("{} {used} in place of {right}", row.words(runs))
    };
    let sentence = format!(
        "Of its weight in head {head}, the query at position {t} of batch row {b} gives {}, and {}.",
        change(1.0),
        change(-1.0)
    );

    let known = Vec::from_iter(
        step.sequence()
            .places(b)
            .filter(|&t| moved[[t, head]].is_finite()),
    );
    let spread = known
        .iter()
        .step_by(known.len().div_ceil(MOST_QUERIES).max(1));
    let queries = Vec::from_iter(BTreeSet::from_iter(spread.copied().chain([t])));
    let [right, used] = [&right, &used].map(|weights| {
        Vec::from_iter(
            queries
                .iter()
                .map(|&t| weights.slice(s![t, head, ..]).to_vec()),
        )
    });
    let keys = (0..length)
        .step_by(row.stride)
        .map(|first| [first, (first + row.stride).min(length) - 1]);
    let picture = KeyWeights {
        head,
        batch_row: b,
        queries,
        keys: keys.collect(),
        right,
        used,
    };
    Ok(Some((sentence, picture)))
}

/// The weights that give the engine's result from the right values, where a head has channels
/// enough to find them and to check them. Elsewhere they are NaN.
fn regressed(clues: &Clues, row: &Row, call: &Call, right: &Array3<f32>) -> Array3<f32> {
    let shape = right.dim();
    let (mut found, d) = (Array3::from_elem(shape, f32::NAN), row.step.head_width());
    let (Some(worst), Op::Attend(attention)) = (clues.assessment.worst(), &row.step.node().op)
    else {
        return found;
    };
    let (view, values) = (&worst.view, call.input(2, row.rank));
    let group = row.step.node().width / values.ncols();
    let is_live = row.step.visible_keys();
    for (i, &token) in view
        .rows
        .iter()
        .enumerate()
        .filter(|&(_, token)| token / shape.0 == row.b)
    {
        let t = token % shape.0;
        let end = if attention.causal { t + 1 } else { row.length };
        let keys = Vec::from_iter((0..end).filter(|&key| is_live[[row.b, key]]).take(d));
        for first in (0..view.columns.len() / d)
            .map(|slot| slot * d)
            .filter(|_| 2 * keys.len() <= d)
        {
            let head = view.columns[first] / d;
            let sigma = |c: usize| worst.sigma[[i, first + c]];
            let terms = Array2::from_shape_fn((keys.len(), d), |(key, c)| {
                f64::from(values[[row.b * row.length + keys[key], head / group * d + c]] / sigma(c))
            });
            let target =
                Array1::from_shape_fn(d, |c| f64::from(view.observed[[i, first + c]] / sigma(c)));
            let fitted = d - d / 4;
            let weights =
                least_squares(
                    &terms.slice(s![.., ..fitted]).to_owned(),
                    target.slice(s![..fitted]).to_owned(),
                    Array1::from_iter(keys.iter().map(|key| {
                        f64::from(right[[t, head, key / row.stride]]) / row.stride as f64
                    })),
                );
            let left = (weights.dot(&terms) - &target).slice_move(s![fitted..]);
            // Values that are alike let many weights fit, so the right ones must fail at any scale.
            let right =
                Array1::from_shape_fn(d, |c| f64::from(worst.expected[[i, first + c]] / sigma(c)));
            let unscaled = &target - &right * (right.dot(&target) / right.dot(&right));
            let mean_square = |x: &Array1<f64>| x.dot(x) / x.len() as f64;
            if mean_square(&left) <= f64::from(MOST_RMS).powi(2)
                && mean_square(&unscaled) > CLEARLY * mean_square(&left).max(1.0)
                && (weights.sum() - 1.0).abs() < 0.05
            {
                let mut own = found.slice_mut(s![t, head, ..]);
                own.fill(0.0);
                keys.iter()
                    .zip(&weights)
                    .for_each(|(key, &weight)| own[key / row.stride] += weight as f32);
            }
        }
    }
    found
}

/// The weights, none negative, with which the rows of `terms` come closest to `target`.
/// Of several that do, as where a token is repeated, it keeps near the first `weights`.
fn least_squares(
    terms: &Array2<f64>,
    mut target: Array1<f64>,
    mut weights: Array1<f64>,
) -> Array1<f64> {
    target -= &weights.dot(terms);
    for _ in 0..300 {
        for (weight, term) in weights.iter_mut().zip(terms.rows()) {
            let change = (term.dot(&target) / term.dot(&term)).max(-*weight);
            *weight += change;
            target.scaled_add(-change, &term);
        }
    }
    weights
}
