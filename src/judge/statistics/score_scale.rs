//! A wrong factor on attention's scores.
//!
//! An engine may round its scores, so attention's noise is several percent, and a factor that is
//! 10% off can hide in it. But it moves every element one known way, which rounding does not.

use anyhow::Result;
use ndarray::Zip;

use super::assessment::{Assessment, Comparison, Test};
use super::comparator::Comparator;
use super::scores::root_mean_square;
use crate::judge::context::ReplayContext;
use crate::outcome::Status;
use crate::reference::{Matrix, NodeId, Op};
use crate::replay::{Call, OpOverride, ReplayVariant, Step, Value, unit_roundoff};

/// The most operations from attention to the checkpoint, both included.
const LONGEST: usize = 3;
/// The change of the factor whose effect the engine's error is fitted to.
const STEP: f32 = 0.05;
/// In unit roundoffs: the factor may be rounded, and queries, keys and scores may all be cut off.
const LEAST_LIMIT: f64 = 8.0;
const DEVIATIONS: f64 = 6.0;
/// The share of the squared error that the factor must account for.
const LEAST_SHARE: f64 = 0.5;

struct Sharper(NodeId);

impl OpOverride for Sharper {
    fn replaces(&self, id: NodeId) -> bool {
        id == self.0
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let Op::Attend(attention) = &step.node().op else {
            return step.run(calls);
        };
        let mut plan = step.plan(attention, step.visible_keys())?;
        plan.scale *= 1.0 + STEP;
        Ok(step.attend(calls, &plan))
    }
}

/// The relative change of the factor that fits `x` best, and the share of its error that this is.
/// `effect` is that of [`STEP`], in units of σ.
fn fit(comparison: &Comparison, x: &Matrix, effect: &Matrix) -> (f64, f64) {
    let dot = |a: &Matrix, b: &Matrix| {
        (Zip::from(a).and(b)).fold(0.0, |sum, &a, &b| sum + f64::from(a) * f64::from(b))
    };
    let error = comparison.z(x);
    let (along, size) = (dot(&error, effect), dot(effect, effect));
    let share = along * along / (size * dot(&error, &error));
    (f64::from(STEP) * along / size, share)
}

/// Marks as wrong the comparisons that passed the other tests, and fail this one.
pub fn test(context: &ReplayContext, assessment: &mut Assessment) -> Result<()> {
    let (id, nodes) = (assessment.id, &assessment.stretch.nodes);
    let attends = |&&id: &&NodeId| matches!(context.graph.nodes[id].op, Op::Attend(_));
    let least = LEAST_LIMIT * f64::from(unit_roundoff(context.precision));
    let site = nodes.iter().rev().take(LONGEST).find(attends);
    let is_apt = |own: &Comparison| own.status == Status::Ok && !own.view.summed;
    let Some(&site) = site.filter(|_| assessment.comparisons.iter().any(is_apt)) else {
        return Ok(());
    };
    let sampled = assessment.on_spread(context);
    let (probe, sharper) = (sampled.as_ref().unwrap_or(assessment), Sharper(site));
    let variant = ReplayVariant {
        seed: None,
        change: Some(&sharper),
    };
    let moved = probe.replay(vec![variant]).compute(context, id)?.remove(0);
    let mut suspects = Vec::new();
    for own in probe.comparisons.iter().filter(|own| is_apt(own)) {
        let effect = own.z(&own.view.of(&moved));
        let (change, share) = fit(own, &own.view.observed, &effect);
        if change.abs() > least && share > LEAST_SHARE {
            suspects.push((own, effect, change, Vec::new()));
        }
    }
    if suspects.is_empty() {
        return Ok(());
    }
    Comparator::each_rounded(context, probe, |value| {
        for (own, effect, _, replays) in &mut suspects {
            replays.push(fit(own, &own.view.of(value), effect).0);
        }
    })?;
    let ratios = Vec::from_iter(suspects.into_iter().map(|(own, _, change, replays)| {
        let mean = replays.iter().sum::<f64>() / replays.len() as f64;
        let spread = root_mean_square(replays.iter().map(|x| x - mean));
        let limit = least.max(least / 4.0 + mean.abs() + DEVIATIONS * spread);
        (own.view.ranks[0], change.abs() / limit)
    }));
    for (rank, ratio) in ratios.into_iter().filter(|&(_, ratio)| ratio > 1.0) {
        for own in (assessment.comparisons.iter_mut()).filter(|own| own.view.ranks[0] == rank) {
            (own.status, own.test) = (Status::Wrong, Test::ScoreScale);
            own.error_over_noise = Some(ratio);
        }
    }
    Ok(())
}
