//! How a checkpoint compares with its replay.

use std::sync::Arc;

use ndarray::Zip;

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
    /// About the smallest relative error, spread over the tensor, that would have failed.
    pub fn detectable(&self) -> Option<f64> {
        self.noise.map(|noise| noise * self.limits.rms)
    }

    /// Whether `x`, in the engine's place, would pass the tests of size.
    pub fn would_pass(&self, x: &Matrix) -> bool {
        self.over_limits(x) <= 1.0
    }

    /// Its worst score in them, as a multiple of the limit.
    pub fn over_limits(&self, x: &Matrix) -> f64 {
        let scores = sums::scores(x.view(), &self.expected, &self.sigma);
        scores.over(self.limits).largest()
    }

    pub(super) fn is_off_at_few_rows(&self) -> bool {
        let z = self.z(&self.view.observed);
        let is_off = |row: ndarray::ArrayView1<f32>| {
            let rms = f64::from(row.dot(&row) / row.len() as f32).sqrt();
            rms > 2.0 * self.limits.rms || row.iter().any(|z| f64::from(z.abs()) > self.limits.peak)
        };
        let off = z.rows().into_iter().filter(|&row| is_off(row)).count();
        self.test != Test::Finite && off > 0 && off as f64 <= (FEW_TOKENS * z.nrows() as f64).ceil()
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
    /// The tokens that it is confined to, if it is.
    pub sample: Option<Sample>,
}

impl Assessment {
    /// A replay whose values its views can be taken of.
    pub fn replay<'m>(&self, variants: Vec<ReplayVariant<'m>>) -> Replay<'m> {
        Replay::new(variants).on(self.sample.clone())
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
