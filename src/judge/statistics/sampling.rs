//! Measures a long checkpoint's noise on some of its tokens. Every element is still compared.

use std::collections::BTreeSet;

use anyhow::Result;
use ndarray::{Array1, Axis};

use super::assessment::{Assessment, Comparison};
use super::bands;
use super::comparator::{Comparator, group_width};
use super::noise::Measurement;
use super::sums::{self, relative_size};
use super::trial::Trial;
use super::view::View;
use crate::judge::context::ReplayContext;
use crate::outcome::Status;
use crate::reference::{Matrix, NodeId};
use crate::replay::{OpOverride, Recorded, Sample, Value, as_slice, row_slices, unit_roundoff};
use crate::support::simd::{self, vectorised};

/// A checkpoint of fewer tokens is replayed as a whole.
pub const LEAST_TOKENS: usize = 192;
/// The tokens that are spread over it: where it has one operation, and where it has more.
const SPREAD: [usize; 2] = [16, 32];
/// How many of the tokens that look wrong by that noise are measured too, in each round.
const SUSPECTS: [usize; 3] = [16, 64, 128];
/// Those were picked for their errors, so only a score this many times its limit is an alarm.
const GROSS: f64 = 3.0;
/// A token looks wrong above this share of a limit.
const SUSPECT: f64 = 0.8;

/// `count` of them at even distances, the first and the last included.
pub fn spread(rows: &[usize], count: usize) -> BTreeSet<usize> {
    let at = |i: usize| rows.get(i * rows.len().saturating_sub(1) / (count.max(2) - 1));
    (0..count).filter_map(at).copied().collect()
}

/// The rows that any of the views has.
pub fn rows_of<'v>(views: impl IntoIterator<Item = &'v View>) -> Vec<usize> {
    let rows = views.into_iter().flat_map(|view| &view.rows);
    Vec::from_iter(BTreeSet::from_iter(rows.copied()))
}

/// `None` if the sample leaves the verdict in doubt. A `change` is only ever to be proved, so with
/// one the doubt is settled by the sample's noise.
pub fn compare(
    context: &ReplayContext,
    change: Option<&dyn OpOverride>,
    (id, stretch): (NodeId, &[NodeId]),
    exact: &Value,
    views: &[View],
) -> Result<Option<Vec<Comparison>>> {
    let all = rows_of(views);
    let mut rows = spread(&all, SPREAD[usize::from(stretch.len() > 1)]);
    // Ranks may hold other tokens each. The first ones of a request are unlike the rest.
    for view in views {
        rows.extend(spread(&view.rows, 3).iter().chain(view.rows.get(1)));
    }
    let typical = rows.clone();
    let expected = Vec::from_iter(views.iter().map(|view| view.share(exact)));
    for more in SUSPECTS.map(Some).into_iter().chain([None]) {
        let sample = Sample(rows.iter().copied().collect());
        let parts = views.iter().filter_map(|view| view.on(&sample)).collect();
        let parts = Comparator::on(context, change, sample).compare_sample(context, id, parts)?;
        let extend = |((view, expected), part): ((&View, &std::sync::Arc<Matrix>), &Comparison)| {
            let sigma = extrapolate(context, id, (view, expected), part, &typical);
            let measured = Measurement {
                noise: relative_size(&sigma, expected),
                scores: sums::scores(view.observed.view(), expected, &sigma),
                replays: Vec::new(),
                sigma,
            };
            Trial::new(view.clone(), expected.clone(), measured).conclude(context, part.limits)
        };
        let whole = Vec::from_iter(views.iter().zip(&expected).zip(&parts).map(extend));

        let is_wrong = |own: &Comparison| own.status == Status::Wrong;
        let is_gross = |own: &Comparison| own.error_over_noise.is_none_or(|ratio| ratio > GROSS);
        let pairs = || whole.iter().zip(&parts);
        let is_shown = |(whole, part): (&Comparison, &Comparison)| {
            is_wrong(whole) && is_wrong(part) && is_gross(part)
        };
        let unshown = pairs().filter(|&pair| !is_shown(pair));
        let mut suspects = Vec::from_iter(unshown.flat_map(|(whole, _)| suspects(whole)));
        suspects.retain(|(_, row)| !rows.contains(row));
        suspects.sort_by(|a, b| b.0.total_cmp(&a.0));
        let is_clear = |(whole, part): (&Comparison, &Comparison)| {
            is_shown((whole, part)) || !(is_wrong(whole) || is_wrong(part))
        };
        let is_refuted = change.is_some() && pairs().any(is_shown);
        match more.filter(|_| !suspects.is_empty() && !is_refuted) {
            Some(more) => {
                let wanted = rows.len() + more;
                for (_, row) in suspects {
                    rows.extend((rows.len() < wanted).then_some(row));
                }
            }
            None => {
                let is_settled = suspects.is_empty() && pairs().all(is_clear);
                return Ok((is_settled || change.is_some()).then_some(whole));
            }
        }
    }
    Ok(None)
}

/// σ at every element of a view: that of `part` at its tokens. Elsewhere it is the size of the
/// element or of its group, times its column's median ratio of the two at the `typical` tokens.
/// That is never below one rounding, so a token within that bound is never measured.
fn extrapolate(
    context: &ReplayContext,
    id: NodeId,
    (view, expected): (&View, &Matrix),
    part: &Comparison,
    typical: &BTreeSet<usize>,
) -> Matrix {
    let (group, width) = (group_width(context, id), expected.ncols());
    let least = unit_roundoff(context.precision_of(id)) / 3.0_f32.sqrt();
    let mut ratios = Matrix::zeros((0, width));
    for (i, _) in (part.view.rows.iter().enumerate()).filter(|(_, row)| typical.contains(row)) {
        let mut size = vec![0.0; width];
        sizes(&mut size, &as_slice(part.expected.row(i)), group);
        let ratio = &part.sigma.row(i) / &Array1::from(size);
        ratios.push_row(ratio.view()).expect("the widths are equal");
    }
    let factors = Vec::from_iter(ratios.axis_iter(Axis(1)).map(|column| {
        let mut column = Vec::from_iter(column.iter().copied().filter(|x| x.is_finite()));
        column.sort_by(f32::total_cmp);
        column.get(column.len() / 2).map_or(least, |x| x.max(least))
    }));

    let (exact, mut sigma) = (row_slices(expected.view()), Matrix::zeros(expected.dim()));
    let fill = |(): &mut (), i: usize, sigma: &mut [f32]| {
        if let Ok(place) = part.view.rows.binary_search(&view.rows[i]) {
            return sigma.copy_from_slice(&as_slice(part.sigma.row(place)));
        }
        sizes(sigma, &exact[i], group);
        let factors = &factors;
        vectorised! {
            for (sigma, factor) in sigma.iter_mut().zip(factors) {
                *sigma = (*sigma * factor).max(super::noise::LEAST_SIGMA);
            }
        }
    };
    bands::update(&mut sigma, || (), fill);
    sigma
}

/// The larger of each element's size and its group's RMS.
fn sizes(sizes: &mut [f32], row: &[f32], group: usize) {
    vectorised! {
        for (sizes, row) in sizes.chunks_mut(group).zip(row.chunks(group)) {
            let rms = (simd::dot(row, row) / row.len() as f32).sqrt();
            for (size, x) in sizes.iter_mut().zip(row) {
                *size = x.abs().max(rms);
            }
        }
    }
}

/// The node's rows that come near a limit, each with how near.
fn suspects(whole: &Comparison) -> Vec<(f64, usize)> {
    let matrices = [&*whole.view.observed, &whole.expected, &whole.sigma].map(|x| x.view());
    let by_row = sums::scores_by_row(matrices).into_iter();
    // The RMS of fewer elements strays further.
    let rms = whole.limits.rms + 4.0 / (whole.sigma.ncols() as f64).sqrt();
    let excess = by_row.map(|own| (own.rms / rms).max(own.peak / whole.limits.peak));
    let rows = excess.zip(whole.view.rows.iter().copied());
    rows.filter(|&(excess, _)| excess > SUSPECT).collect()
}

impl Assessment {
    /// The same at just these of the node's rows, unless its stretch cannot be sampled.
    pub fn on(&self, context: &ReplayContext, rows: BTreeSet<usize>) -> Option<Self> {
        Sample::fits(context, &self.stretch.nodes)?;
        let sample = Sample(rows.into_iter().collect());
        let part = |whole: &Comparison| Some(whole.part(whole.view.on(&sample)?));
        Some(Self {
            stretch: self.stretch.clone(),
            comparisons: self.comparisons.iter().filter_map(part).collect(),
            sample: Some(sample.clone()),
            scope: self.scope.clone(),
            ..*self
        })
    }

    /// The same at tokens from all over it, if it is long.
    pub fn on_spread(&self, context: &ReplayContext) -> Option<Self> {
        let rows = rows_of(self.comparisons.iter().map(|own| &own.view));
        (rows.len() >= LEAST_TOKENS).then(|| self.on(context, spread(&rows, 2 * SPREAD[1])))?
    }
}
