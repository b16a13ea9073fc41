//! From one view's scores and limits to its status.

use std::sync::Arc;

use ndarray::Zip;

use super::assessment::{Comparison, Test};
use super::noise::Measurement;
use super::scores::Scores;
use super::sums::relative_gap;
use super::truncation::{self, Sawtooth};
use super::view::View;
use crate::judge::context::ReplayContext;
use crate::outcome::Status;
use crate::reference::Matrix;
use crate::replay::Recorded;
use crate::support::dtype::Dtype;
use crate::support::simd;

/// A stretch on which a relative error this large could pass is unjudged.
pub const CEILING: f64 = 0.5;

/// A view with what is known of its noise so far.
pub struct Trial {
    pub view: View,
    pub expected: Arc<Matrix>,
    pub measured: Measurement,
    pub sawtooth: Option<Sawtooth>,
}

/// The format in which truncation would be a finding. In f32 it never is.
pub fn truncatable(context: &ReplayContext) -> Dtype {
    match context.cuts_toward_zero() {
        true => Dtype::F32,
        false => context.precision.storage(),
    }
}

impl Trial {
    pub fn new(view: View, expected: Arc<Matrix>, measured: Measurement) -> Self {
        Self {
            view,
            expected,
            measured,
            sawtooth: None,
        }
    }

    pub fn suspect_sawtooth(&self, dtype: Dtype) -> Option<Sawtooth> {
        let (observed, sigma) = (&self.view.observed, &self.measured.sigma);
        Sawtooth::suspect(observed, &self.expected, sigma, dtype)
    }

    pub fn conclude(self, context: &ReplayContext, limits: Scores) -> Comparison {
        let (view, expected) = (self.view, self.expected);
        let Measurement {
            sigma,
            noise,
            scores,
            ..
        } = self.measured;
        let (observed, over) = (&*view.observed, scores.over(limits));
        let truncated = truncation::bit_for_bit(observed, &expected, truncatable(context))
            .or_else(|| self.sawtooth?.evidence());
        // The test that describes the error best comes first: any large error fails the others too.
        let failed = [
            (Test::Truncation, truncated.unwrap_or(0.0)),
            (Test::Norm, over.rms),
            (Test::Bias, over.bias),
        ];
        let test = failed
            .into_iter()
            .find(|(_, ratio)| *ratio > 1.0)
            .map_or(Test::Element, |(test, _)| test);
        let ratio = over.largest().max(truncated.unwrap_or(0.0));

        let is_finite = observed.as_slice().is_some_and(simd::all_finite)
            || Zip::from(observed)
                .and(&sigma)
                .all(|x, sigma| x.is_finite() || !sigma.is_finite());
        let (status, test, error_over_noise) = if !is_finite {
            (Status::Wrong, Test::Finite, None)
        } else if !sigma.iter().any(|sigma| sigma.is_finite()) {
            (Status::Inherited, Test::Finite, None)
        } else if ratio > 1.0 {
            (Status::Wrong, test, Some(ratio))
        } else if noise.is_some_and(|noise| noise * limits.rms > CEILING) {
            (Status::Unjudged, test, Some(ratio))
        } else {
            (Status::Ok, test, Some(ratio))
        };
        let error = relative_gap(observed.view(), expected.view());
        Comparison {
            view,
            expected,
            sigma,
            scores,
            limits,
            status,
            test,
            error_over_noise,
            error,
            noise,
        }
    }
}
