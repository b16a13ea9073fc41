//! How a checkpoint compares with its replay.

use std::ops::Range;
use std::sync::Arc;

use ndarray::{Axis, Zip};

use super::scores::Scores;
use super::sums;
use super::view::View;
use crate::judge::context::Stretch;
use crate::outcome::Status;
use crate::reference::{Matrix, NodeId};
use crate::replay::{Replay, ReplayVariant, Sample};

/// A checkpoint is unjudged if near ties leave under this share of its tokens. No more than this
/// share is put down to ties that cannot be seen.
pub const FEW_TOKENS: f64 = 0.25;

/// The test that a view did worst in.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Test {
    Finite,
    Norm,
    Element,
    Bias,
    Truncation,
    /// Of the factor on attention's scores.
    ScoreScale,
    /// Of experts, by its margin.
    Choice,
}

/// One view against the replay.
pub struct Comparison {
    pub view: View,
    pub expected: Arc<Matrix>,
    /// Infinite at the elements that cannot be compared.
    pub sigma: Matrix,
    pub scores: Scores,
    pub limits: Scores,
    pub status: Status,
    pub test: Test,
    pub error_over_noise: Option<f64>,
    /// Relative L2 sizes.
    pub error: Option<f64>,
    pub noise: Option<f64>,
}

impl Comparison {
    /// At the rows of a view that is part of its own, with the scores of the whole.
    pub(super) fn part(&self, view: View) -> Self {
        let rows = view.rows.iter();
        let places = Vec::from_iter(rows.filter_map(|row| self.view.rows.binary_search(row).ok()));
        Self {
            expected: self.expected.select(Axis(0), &places).into(),
            sigma: self.sigma.select(Axis(0), &places),
            view,
            ..*self
        }
    }

    /// About the smallest relative error, spread over the tensor, that would have failed.
    pub fn detectable(&self) -> Option<f64> {
        self.noise.map(|noise| noise * self.limits.rms)
    }

    /// Whether `x`, in the engine's place, would pass the tests of size.
    pub fn would_pass(&self, x: &Matrix) -> bool {
        let scores = sums::scores(x.view(), &self.expected, &self.sigma);
        scores.over(self.limits).largest() <= 1.0
    }

    /// The share of its rows whose RMS of z is above `rms`.
    pub fn share_of_rows_above(&self, rms: f64) -> f64 {
        let by_row = sums::scores_by_row(
            [&*self.view.observed, &self.expected, &self.sigma].map(|x| x.view()),
        );
        by_row.iter().filter(|own| own.rms > rms).count() as f64 / by_row.len() as f64
    }

    pub(super) fn is_off_at_few_rows(&self) -> bool {
        let z = self.z(&self.view.observed);
        let is_off = |row: ndarray::ArrayView1<f32>| {
            let rms = f64::from(row.dot(&row) / row.len() as f32).sqrt();
            rms > 2.0 * self.limits.rms || row.iter().any(|&z| self.is_past_peak(z))
        };
        let off = z.rows().into_iter().filter(|&row| is_off(row)).count();
        self.test != Test::Finite && off > 0 && off as f64 <= (FEW_TOKENS * z.nrows() as f64).ceil()
    }

    /// Whether one element's z is more than rounding explains.
    pub fn is_past_peak(&self, z: f32) -> bool {
        f64::from(z.abs()) > self.limits.peak
    }

    /// `(x − expected)/σ`, 0 where there is no σ and infinite where `x` is not finite.
    pub fn z(&self, x: &Matrix) -> Matrix {
        Zip::from(x)
            .and(&*self.expected)
            .and(&self.sigma)
            .map_collect(|&x, &r, &sigma| match (sigma.is_finite(), x.is_finite()) {
                (false, _) => 0.0,
                (true, false) => f32::INFINITY,
                (true, true) => (x - r) / sigma,
            })
    }
}

/// How a checkpoint compares with its replay, rank by rank.
pub struct Assessment {
    pub id: NodeId,
    pub stretch: Stretch,
    pub comparisons: Vec<Comparison>,
    /// The tokens that were left out, since rounding may have sent them to other experts.
    pub near_ties: usize,
    /// A few tokens are off, after a choice that replay cannot see into.
    pub may_have_tied: bool,
    /// The tokens that stand for it, and that its replays compute, if those are not all.
    pub sample: Option<Sample>,
    /// The rows that are left of it, where the others no longer count.
    pub scope: Option<Range<usize>>,
}

impl Assessment {
    /// A replay whose values its views can be taken of.
    pub fn replay<'m>(&self, variants: Vec<ReplayVariant<'m>>) -> Replay<'m> {
        Replay::new(variants).on(self.sample.clone())
    }

    /// As if only these of the node's rows were recorded.
    pub fn within(&self, scope: &Range<usize>) -> Self {
        let part = |whole: &Comparison| {
            let rows = 0..=*whole.view.rows.last()?;
            let left_out = Vec::from_iter(rows.map(|row| !scope.contains(&row)));
            let mut part = whole.part(whole.view.without(&left_out)?);
            part.scores = sums::scores(part.view.observed.view(), &part.expected, &part.sigma);
            let ratio = part.scores.over(part.limits).largest();
            if part.status == Status::Wrong && part.test != Test::Finite && ratio <= 1.0 {
                part.status = Status::Ok;
            }
            part.error_over_noise = part.error_over_noise.map(|_| ratio);
            Some(part)
        };
        Self {
            stretch: self.stretch.clone(),
            comparisons: self.comparisons.iter().filter_map(part).collect(),
            sample: None,
            scope: Some(scope.clone()),
            ..*self
        }
    }

    pub fn wrong(&self) -> impl Iterator<Item = &Comparison> + Clone {
        self.comparisons
            .iter()
            .filter(|comparison| comparison.status == Status::Wrong)
    }

    /// The wrong comparison that is furthest off.
    pub fn worst(&self) -> Option<&Comparison> {
        let severity =
            |comparison: &Comparison| comparison.error_over_noise.unwrap_or(f64::INFINITY);
        self.wrong()
            .max_by(|a, b| severity(a).total_cmp(&severity(b)))
    }

    pub fn status(&self) -> Option<Status> {
        self.comparisons
            .iter()
            .map(|comparison| comparison.status)
            .max()
    }

    /// The worst rank's; `None` if one has no finite error.
    pub fn error_over_noise(&self) -> Option<f64> {
        let compared = self
            .comparisons
            .iter()
            .filter(|comparison| comparison.status != Status::Inherited);
        compared
            .map(|comparison| comparison.error_over_noise)
            .try_fold(0.0, |worst: f64, ratio| Some(worst.max(ratio?)))
    }
}
