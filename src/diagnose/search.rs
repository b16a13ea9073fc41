//! Tries hypotheses on a wrong checkpoint, the likeliest first, within a budget.

use anyhow::Result;

use super::costs::Costs;
use super::fit::{Lead, Target};
use super::hypothesis::{Hypothesis, distance, replay_exactly};
use crate::judge::{Assessment, ReplayContext, relative_size};
use crate::reference::NodeId;
use crate::replay::{Replay, ReplayVariant, Value};

/// Once a cause fits, every rival is still tried if that takes under this share of a budget.
/// Otherwise only the common ones are, at every place: far from its site, one bug can mimic another.
const RIVALS: f64 = 0.025;
/// Variants of one cause that get the full test.
const PROOFS_OF_A_CAUSE: usize = 3;

/// A hypothesis that reproduces the engine's tensor.
pub struct Fit {
    pub hypothesis: Hypothesis,
    pub error_over_noise: f64,
    pub distance: f64,
}

impl Fit {
    pub fn is(&self, cause: &str) -> bool {
        self.hypothesis.bug.cause() == cause
    }
}

#[derive(Default)]
pub struct Outcome {
    /// The closest of each cause, closest first.
    pub fits: Vec<Fit>,
    pub tried: usize,
    /// Hypotheses that the budget did not reach.
    pub untried: usize,
    pub spent: f64,
    /// Every hypothesis that changes the tensor, for a fit to begin from.
    pub leads: Vec<Lead>,
}

/// `hypotheses` each come with how unlikely they are: 0 for one that is all but expected.
pub fn search(
    context: &ReplayContext,
    assessment: &Assessment,
    mut hypotheses: Vec<(usize, Hypothesis)>,
    budget: f64,
) -> Result<Outcome> {
    let stretch = &assessment.stretch.nodes;
    let (costs, target) = (Costs::new(context, assessment), Target::new(assessment));
    let cost = |(_, hypothesis): &(usize, Hypothesis)| costs.of(hypothesis);
    hypotheses.sort_by_key(|(rarity, _)| *rarity);
    let mut left: f64 = hypotheses.iter().map(cost).sum();

    let (mut outcome, mut is_recurring) = (Outcome::default(), false);
    let capacity = Replay::capacity(context, stretch.iter().copied(), assessment.sample.as_ref());
    for level in hypotheses.chunk_by(|a, b| a.0 == b.0) {
        let is_selective = !outcome.fits.is_empty() && left > RIVALS;
        // A bug that has explained an earlier finding has met its rivals there.
        if is_selective && is_recurring {
            break;
        }
        let is_rival = |hypothesis: &Hypothesis| {
            let bug = &hypothesis.bug;
            bug.rarity() == 0
                && !bug.picks_weights()
                && outcome
                    .fits
                    .iter()
                    .all(|fit| fit.hypothesis.bug.cause() != bug.cause())
        };
        let rarity = level[0].0;
        let level: Vec<_> = level
            .iter()
            .filter(|(_, hypothesis)| !is_selective || is_rival(hypothesis))
            .cloned()
            .collect();
        let mut near: Vec<(f64, &Hypothesis)> = Vec::new();
        for batch in level.chunks(capacity) {
            if outcome.spent > budget {
                outcome.untried += batch.len();
                continue;
            }
            let variants: Vec<&Hypothesis> =
                batch.iter().map(|(_, hypothesis)| hypothesis).collect();
            let values = replay_exactly(context, assessment, &variants)?;
            if outcome.fits.is_empty() {
                let lead = |(value, &hypothesis): (&Value, &&Hypothesis)| {
                    let (misfit, hypothesis) = (target.misfit(value)?, hypothesis.clone());
                    Some(Lead { hypothesis, misfit })
                };
                (outcome.leads).extend(values.iter().zip(&variants).filter_map(lead));
            }
            near.extend(
                values
                    .iter()
                    .zip(variants)
                    .filter_map(|(value, variant)| Some((distance(assessment, value)?, variant))),
            );
            let spent: f64 = batch.iter().map(cost).sum();
            (outcome.tried, outcome.spent, left) = (
                outcome.tried + batch.len(),
                outcome.spent + spent,
                left - spent,
            );
        }
        prove(context, assessment, near, &mut outcome.fits)?;
        is_recurring |= rarity == 0 && !outcome.fits.is_empty();
    }
    outcome
        .fits
        .sort_by(|a, b| a.distance.total_cmp(&b.distance));
    Ok(outcome)
}

/// Gives the nearest hypotheses the full test, and keeps the closest of each cause that passes.
fn prove(
    context: &ReplayContext,
    assessment: &Assessment,
    mut near: Vec<(f64, &Hypothesis)>,
    fits: &mut Vec<Fit>,
) -> Result<()> {
    // Of two that compute the same but for the order of a sum, the first is the simpler.
    near.sort_by_key(|(distance, _)| (distance.ln() * 50.0).round() as i64);
    let mut attempts = Vec::new();
    for (distance, hypothesis) in near {
        let cause = hypothesis.bug.cause();
        let is_rival = |fit: &Fit| fit.hypothesis.bug.cause() == cause;
        // One that is this much further off than a hypothesis that passed cannot pass too.
        let is_hopeless = fits.iter().any(|fit| {
            distance > 10.0 * fit.distance.max(0.5)
                || (is_rival(fit) && distance >= 0.9 * fit.distance)
        });
        if is_hopeless
            || attempts.iter().filter(|&&tried| tried == cause).count() >= PROOFS_OF_A_CAUSE
        {
            continue;
        }
        attempts.push(cause);
        if let Some(error_over_noise) = hypothesis.prove(context, assessment)? {
            fits.retain(|fit| !is_rival(fit));
            fits.push(Fit {
                hypothesis: hypothesis.clone(),
                error_over_noise,
                distance,
            });
        }
    }
    Ok(())
}

/// The first operation of the stretch whose value differs between two hypotheses.
pub fn first_difference(
    context: &ReplayContext,
    assessment: &Assessment,
    pair: [&Hypothesis; 2],
) -> Result<Option<NodeId>> {
    let variants = pair.map(|hypothesis| ReplayVariant {
        seed: None,
        change: Some(hypothesis),
    });
    let mut replay = Replay::new(variants.to_vec());
    for &id in assessment
        .stretch
        .nodes
        .iter()
        .filter(|&&id| id >= pair[0].sites[0].min(pair[1].sites[0]))
    {
        let values = replay.compute(context, id)?;
        let differs = |rank: usize| {
            let (a, b) = (&**values[0].rank(rank), &**values[1].rank(rank));
            relative_size(&(a - b), a).is_some_and(|size| size > 0.02)
        };
        if (0..context.ranks()).any(differs) {
            return Ok(Some(id));
        }
    }
    Ok(None)
}
