//! Fits the free parts of hypotheses to the data: a factor, a run of keys, a set of ranks or steps.
//!
//! A fit begins from a hypothesis whose change points the way of the error. It takes the best of
//! that one's near variants for as long as any is closer, with ever shorter strides. Since that
//! needs only replays, it serves any stretch. The result must then pass the proof of any other cause.

pub mod free;
mod misfit;

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;

use super::bugs::Bug;
use super::clues::Clues;
use super::confinement::{Confinement, Tokens};
use super::costs::Costs;
use super::hypothesis::{Hypothesis, distance, replay_exactly};
use super::search::{Fit, Outcome};
use crate::judge::UNEXPLAINED;
use crate::replay::{Recorded, Replay};
use crate::support::dtype::Precision;
pub use misfit::{Misfit, Target, is_fitted};

/// The least likeness of a hypothesis to begin from, and of one to go on with after coarse strides.
const FAINT: f64 = 0.05;
const PROMISING: f64 = 0.7;
/// Once a fit is proved, its rivals must begin with this share of the likeness that it did.
const RIVAL: f64 = 0.6;
/// Almost any free part fits a weak finding at a token or two, far from its site.
const WEAK: f64 = 3.0;
const FEW_TOKENS: usize = 3;
const SHORT_STRETCH: usize = 3;
/// Over several sublayers, one of hundreds of fits removes so slight an error by chance.
const SLIGHT: f64 = 1.5;
const SUBLAYER: usize = 12;
/// Fits begun for each form of a cause.
const STARTS: usize = 3;
/// Levels at which the ranks and steps are moved too.
const COARSE: u32 = 2;
/// Enough halvings to reach f32's precision.
const LEVELS: u32 = 26;
const MOVES_AT_A_LEVEL: usize = 24;

#[derive(Clone)]
pub struct Lead {
    pub hypothesis: Hypothesis,
    pub misfit: Misfit,
}

struct Fitter<'c> {
    clues: &'c Clues<'c>,
    target: Target<'c>,
    costs: Costs<'c>,
    tokens: Vec<Arc<Tokens>>,
    budget: f64,
    outcome: Outcome,
}

/// `leads` were replayed already and did not fit as they are. `seeds` are new, the likeliest first.
pub fn fit(
    clues: &Clues,
    mut leads: Vec<Lead>,
    seeds: Vec<Hypothesis>,
    budget: f64,
) -> Result<Outcome> {
    let mut fitter = Fitter {
        clues,
        target: Target::new(clues.probe()),
        costs: Costs::new(clues.context, clues.probe()),
        tokens: Tokens::suggested(clues),
        budget: budget / 2.0,
        outcome: Outcome::default(),
    };
    if is_too_weak(clues) {
        return Ok(fitter.outcome);
    }
    leads.extend(fitter.replay(seeds)?);
    fitter.budget = budget;
    leads.retain(|lead| lead.misfit.likeness() >= FAINT);
    leads.sort_by(|a, b| b.misfit.likeness().total_cmp(&a.misfit.likeness()));
    leads.sort_by_key(|lead| lead.hypothesis.bug.is_flexible());

    let (mut proved, mut starts) = (Vec::<(Misfit, Fit)>::new(), HashMap::new());
    let mut least_likeness = 0.0;
    for lead in leads {
        let (bug, likeness) = (&lead.hypothesis.bug, lead.misfit.likeness());
        let form = (bug.cause(), bug.form());
        let is_beaten = |(_, fit): &(Misfit, Fit)| {
            let other = &fit.hypothesis.bug;
            (other.cause(), other.form()) == form || (bug.is_flexible() && !other.is_flexible())
        };
        let begun = starts.entry(form).or_insert(0);
        if *begun >= STARTS || likeness < least_likeness || proved.iter().any(is_beaten) {
            continue;
        }
        *begun += 1;
        let Some(lead) = fitter.refine(lead)? else {
            continue;
        };
        if proved
            .iter()
            .all(|(best, _)| best.is_copy() || lead.misfit.ties(best))
            && let Some(found) = fitter.prove(lead)?
        {
            proved.push(found);
            least_likeness = f64::max(least_likeness, RIVAL * likeness);
        }
    }
    fitter.outcome.fits = closest(clues, proved);
    Ok(fitter.outcome)
}

/// Whether a free part that fits would prove nothing.
pub fn is_too_weak(clues: &Clues) -> bool {
    let is_below = |limit| (clues.assessment.error_over_noise()).is_some_and(|ratio| ratio < limit);
    let steps = clues.steps().count();
    (is_below(WEAK) && clues.wrong.len() < FEW_TOKENS && steps > SHORT_STRETCH)
        || (is_below(SLIGHT) && steps > SUBLAYER)
}

/// One fit of each cause that ties with the best. Where a mistake that has no name does too,
/// a free part proves nothing.
fn closest(clues: &Clues, mut proved: Vec<(Misfit, Fit)>) -> Vec<Fit> {
    let misfits = Vec::from_iter(proved.iter().map(|(misfit, _)| *misfit));
    // In an f32 run replay's own rounding is as large as the engine's, and cannot rank two proofs.
    let is_f32 = clues.context.precision == Precision::F32;
    proved.retain(|(misfit, _)| {
        is_f32 || (misfits.iter()).all(|other| other.is_copy() || misfit.ties(other))
    });
    proved.sort_by_key(|(_, fit)| {
        let Confinement { ranks, tokens } = &fit.hypothesis.confinement;
        (
            tokens.is_some(),
            ranks.is_some(),
            fit.hypothesis.bug.rarity(),
        )
    });
    if (proved.iter()).any(|(_, fit)| fit.hypothesis.bug.cause() == UNEXPLAINED) {
        proved.retain(|(_, Fit { hypothesis, .. })| {
            let step = clues.context.step(hypothesis.sites[0]);
            let bug = &hypothesis.bug;
            bug.cause() != UNEXPLAINED && !bug.is_flexible() && bug.moved(&step, 0).is_empty()
        });
    }
    let mut fits: Vec<Fit> = Vec::new();
    for (_, fit) in proved {
        let cause = fit.hypothesis.bug.cause();
        if fits
            .iter()
            .all(|known| known.hypothesis.bug.cause() != cause)
        {
            fits.push(fit);
        }
    }
    fits
}

impl Fitter<'_> {
    /// Those that the budget reaches, and that change the tensor.
    fn replay(&mut self, hypotheses: Vec<Hypothesis>) -> Result<Vec<Lead>> {
        let (context, assessment) = (self.clues.context, self.clues.probe());
        let capacity = Replay::capacity(
            context,
            assessment.stretch.nodes.iter().copied(),
            assessment.sample.as_ref(),
        );
        let mut leads = Vec::new();
        for batch in hypotheses.chunks(capacity) {
            if self.outcome.spent > self.budget {
                self.outcome.untried += batch.len();
                continue;
            }
            let values = replay_exactly(context, assessment, &Vec::from_iter(batch))?;
            for (hypothesis, value) in batch.iter().zip(values) {
                self.outcome.tried += 1;
                self.outcome.spent += self.costs.of(hypothesis);
                let hypothesis = hypothesis.clone();
                leads
                    .extend((self.target.misfit(&value)).map(|misfit| Lead { hypothesis, misfit }));
            }
        }
        Ok(leads)
    }

    fn neighbours(&self, hypothesis: &Hypothesis, level: u32) -> Vec<Hypothesis> {
        let (bug, own) = (&hypothesis.bug, &hypothesis.confinement);
        let step = self.clues.context.step(hypothesis.sites[0]);
        let moved = bug.moved(&step, level).into_iter();
        let mut found = Vec::from_iter(moved.map(|bug| hypothesis.with(bug)));
        if level == 0 || (level < COARSE && !found.is_empty()) {
            let suited = self.tokens.iter().filter(|tokens| tokens.suit(&**bug));
            let others = suited.cloned().map(Some).chain([None]);
            let others = others
                .filter(|tokens| *tokens != own.tokens)
                .map(|tokens| Confinement {
                    tokens,
                    ranks: own.ranks.clone(),
                });
            let by_rank = own.with_other_ranks(step.ranks()).into_iter();
            let all = others.chain(by_rank.filter(|_| !bug.is_on_all_ranks()));
            found.extend(all.map(|confinement| hypothesis.confined(confinement)));
        }
        found
    }

    /// The closest variant that can be reached from this one, unless it leads nowhere.
    fn refine(&mut self, mut best: Lead) -> Result<Option<Lead>> {
        // A free part that has moved can make a coarse move of another worth while again.
        for sweep in 0..3 {
            let before = best.misfit;
            for level in 0..LEVELS {
                let is_far = sweep == 0 && level < COARSE;
                let loss = if is_far {
                    Misfit::of_shape
                } else {
                    Misfit::of_values
                };
                let mut is_flat = true;
                for _ in 0..MOVES_AT_A_LEVEL {
                    let others = self.replay(self.neighbours(&best.hypothesis, level))?;
                    is_flat = others.iter().all(|other| other.misfit.ties(&best.misfit));
                    let next = (others.into_iter())
                        .min_by(|a, b| loss(&a.misfit).total_cmp(&loss(&b.misfit)));
                    match next.filter(|next| loss(&next.misfit) < 0.999 * loss(&best.misfit)) {
                        Some(next) => best = next,
                        None => break,
                    }
                }
                if level >= COARSE && best.misfit.likeness() < PROMISING {
                    return Ok(None);
                }
                if level > COARSE && is_flat {
                    break;
                }
            }
            if before.ties(&best.misfit) {
                break;
            }
        }
        Ok(Some(best).filter(|best| best.misfit.carries_over()))
    }

    /// The widest confinement and the roundest values that fit as well.
    fn simplify(&mut self, lead: Lead) -> Result<Lead> {
        let (closest, mut best) = (lead.misfit, lead);
        for part in 0..3 {
            let (own, hypothesis) = (best.hypothesis.confinement.clone(), &best.hypothesis);
            let simpler: Vec<Hypothesis> = match part {
                0 => ([None]
                    .into_iter()
                    .chain(self.tokens.iter().cloned().map(Some)))
                .take_while(|tokens| *tokens != own.tokens)
                .filter(|tokens| tokens.iter().all(|tokens| tokens.suit(&*hypothesis.bug)))
                .map(|tokens| {
                    hypothesis.confined(Confinement {
                        tokens,
                        ..own.clone()
                    })
                })
                .collect(),
                1 => (own.ranks.iter())
                    .map(|_| {
                        hypothesis.confined(Confinement {
                            ranks: None,
                            ..own.clone()
                        })
                    })
                    .collect(),
                _ => (hypothesis
                    .bug
                    .rounded(&self.clues.context.step(hypothesis.sites[0])))
                .into_iter()
                .map(|bug| hypothesis.with(bug))
                .collect(),
            };
            let mut simpler = self.replay(simpler)?.into_iter();
            let ties = if part < 2 {
                Misfit::ties
            } else {
                Misfit::ties_as_round
            };
            best = simpler
                .find(|other| ties(&other.misfit, &closest))
                .unwrap_or(best);
        }
        Ok(best)
    }

    fn prove(&mut self, lead: Lead) -> Result<Option<(Misfit, Fit)>> {
        let (context, assessment) = (self.clues.context, self.clues.probe());
        let value = replay_exactly(context, assessment, &[&lead.hypothesis])?.remove(0);
        let Some(distance) = distance(assessment, &value) else {
            return Ok(None);
        };
        let (misfit, hypothesis) = (lead.misfit, self.simplify(lead)?.hypothesis);
        self.outcome.spent += self.costs.of_proof(&hypothesis);
        Ok(hypothesis
            .prove(context, assessment)?
            .map(|error_over_noise| {
                let fit = Fit {
                    hypothesis,
                    error_over_noise,
                    distance,
                };
                (misfit, fit)
            }))
    }
}

/// The squared error that is left in each head, with `bug` in the checkpoint's own attention.
pub fn left_by_head(
    clues: &Clues,
    target: &Target,
    bug: Arc<dyn Bug>,
    heads: usize,
) -> Result<Vec<f64>> {
    let step = clues.step();
    let hypothesis = Hypothesis::new(bug, vec![step.id]);
    let value = &replay_exactly(clues.context, clues.probe(), &[&hypothesis])?[0];
    Ok(target.by_head(value, heads, step.head_width()))
}
