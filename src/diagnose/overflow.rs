//! Explains values that are not finite by true values outside f16's range.

use std::sync::OnceLock;

use anyhow::Result;
use ndarray::Zip;

use super::hypothesis::replay_exactly;
use crate::judge::{Assessment, Comparison, ReplayContext};
use crate::outcome::Explanation;
use crate::reference::NodeId;
use crate::replay::{Call, OpOverride, Recorded, Step, Value};
use crate::support::dtype::Precision;

pub const CAUSE: &str = "overflow";

pub const F16_MAX: f32 = 65_504.0;
/// The engine's value is a rounded one, and may have crossed the limit a little before ours.
const LIMIT: f32 = 0.98 * F16_MAX;

/// Makes every value past the limit infinite, and remembers the first place and its largest value.
#[derive(Default)]
struct Overflow(OnceLock<(NodeId, f32)>);

impl OpOverride for Overflow {
    fn replaces(&self, _: NodeId) -> bool {
        true
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let values = step.run(calls)?;
        for value in &values {
            let rows = (0..step.ranks()).flat_map(|rank| {
                value
                    .rank(rank)
                    .rows()
                    .into_iter()
                    .zip(&step.sequence().live)
            });
            let finite = rows
                .filter(|(_, live)| **live)
                .flat_map(|(row, _)| row)
                .filter(|x| x.is_finite());
            let largest = finite.fold(0.0_f32, |largest, x| largest.max(x.abs()));
            if largest > LIMIT {
                self.0.get_or_init(|| (step.id, largest));
            }
        }
        Ok(values
            .iter()
            .map(|value| {
                value.map(|x| {
                    x.mapv(|x| {
                        if x.abs() > LIMIT {
                            x * f32::INFINITY
                        } else {
                            x
                        }
                    })
                })
            })
            .collect())
    }
}

pub fn explain(context: &ReplayContext, assessment: &Assessment) -> Result<Option<Explanation>> {
    if context.precision_of(assessment.id) != Precision::F16 {
        return Ok(None);
    }
    let overflow = Overflow::default();
    let value = replay_exactly(context, assessment, &[&overflow])?.remove(0);
    let is_direct = overflow
        .0
        .get()
        .is_some_and(|&(first, _)| first == assessment.id);

    let is_reproduced = |comparison: &Comparison| {
        let (z, ours) = (
            comparison.z(&comparison.view.observed),
            comparison.view.of(&value),
        );
        Zip::from(z.rows()).and(ours.rows()).all(|z, ours| {
            // After an overflow, engines differ in what becomes of the rest of the row.
            let is_spoilt = !is_direct && ours.iter().any(|x| !x.is_finite());
            is_spoilt
                || Zip::from(z).and(ours).all(|z, ours| {
                    !ours.is_finite() || f64::from(z.abs()) <= comparison.limits.peak
                })
        })
    };
    let first = overflow
        .0
        .get()
        .filter(|_| assessment.comparisons.iter().all(is_reproduced));
    Ok(first.map(|&(id, largest)| Explanation {
        mistake: format!("The true value of {} reaches {largest:.0}, and f16 ends at {F16_MAX}.", context.name(id)),
        site: context.name(id).to_owned(),
        error_over_noise_after: None,
        advice: "Run in bf16, or keep the feed-forward output projection and the residual in f32, as transformers does for T5.".to_owned(),
    }))
}
