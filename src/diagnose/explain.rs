//! Gives each finding its cause, or else a description.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;

use super::bugs::{Bug, Bugs, Description, UnevenSplit, setting};
use super::catalogue::{catalogue, seeds};
use super::clues::Clues;
use super::confinement::Confinement;
use super::describe::describe;
use super::hypothesis::Hypothesis;
use super::search::{self, Fit, Outcome};
use super::{
    experts, fit, not_finite, overflow, overview, scopes, selection, unreduced, weighed, when,
};
use crate::judge::{self, Assessment, Comparator, Options, ReplayContext, Suspect, Test};
use crate::model::Model;
use crate::outcome::{Evidence, Explanation, Finding, Report, Status};
use crate::reference::{NodeId, Op};
use crate::replay::{Recorded, Step};
use crate::support::words::{count, numbered};
use crate::trace::Trace;

/// Unexplained findings for which the rest of the trace and the model is searched.
const THOROUGH_FINDINGS: usize = 3;
/// After this many fits have failed at one kind of checkpoint, no more are tried there.
const FAILED_FITS: usize = 2;

/// Judges a trace and explains what is wrong with it. `progress` is told how many operations are
/// done, of how many.
pub fn examine(
    model: &Model,
    trace: &Trace,
    options: &Options,
    watch: &mut Watch,
    progress: &(dyn Fn(usize, usize) + Sync),
) -> Result<Report> {
    let mut explain = explainer(options.effort);
    let mut products: Option<HashSet<String>> = None;
    let mut explain = |context: &ReplayContext, suspect: Suspect, finding: &mut Finding| {
        products.get_or_insert_with(|| overview::products(context));
        let is_finding = !matches!(suspect, Suspect::Harmless(_));
        explain(context, suspect, finding)?;
        if is_finding {
            watch(context, finding)
        } else {
            Ok(())
        }
    };
    let mut report = judge::judge(model, trace, options, &mut explain, progress)?;
    let overview = products.and_then(|products| overview::coarse_products(&report, &products));
    if let Some((overview, first)) = overview.zip(report.findings.first_mut()) {
        first.evidence.insert(0, overview.into());
    }
    if let Some((closeup, first)) = report.closeup.as_mut().zip(report.findings.first_mut()) {
        closeup.keys = first.keys.take();
    }
    Ok(report)
}

/// Is shown each explained finding, while the tensors that it rests on are at hand.
pub type Watch<'w> = dyn FnMut(&ReplayContext, &Finding) -> Result<()> + 'w;

/// Explains the findings of one run, in order.
pub fn explainer(effort: f64) -> Box<judge::Explain<'static>> {
    let mut diagnosis = Diagnosis {
        known: Vec::new(),
        named: HashSet::new(),
        budget: 2.0 * effort,
        budget_of_fits: 2.0 * effort,
        effort,
        failed_fits: HashMap::new(),
        is_first: true,
        unexplained: 0,
        has_other_bug: false,
    };
    Box::new(move |context, suspect, finding| diagnosis.explain(context, suspect, finding))
}

struct Diagnosis {
    /// Bugs that explained earlier findings. They are tried first: most are in every block.
    known: Vec<(Arc<dyn Bug>, Confinement)>,
    /// The sections in which a bug was named, each with its cause.
    named: HashSet<(usize, &'static str)>,
    /// The budgets that one finding may take.
    effort: f64,
    /// What is left for this run.
    budget: f64,
    budget_of_fits: f64,
    /// By the checkpoint's operation.
    failed_fits: HashMap<String, usize>,
    is_first: bool,
    unexplained: usize,
    /// Some finding so far is no overflow.
    has_other_bug: bool,
}

impl Diagnosis {
    fn explain(
        &mut self,
        context: &ReplayContext,
        suspect: Suspect,
        finding: &mut Finding,
    ) -> Result<()> {
        match suspect {
            Suspect::Values(assessment) => {
                let clues = Clues::new(context, assessment);
                finding.when = Some(when::when(&clues));
                finding.extent.experts = experts::suspects(context, assessment)?.named;
                // With no communication on the stretch, a rank's wrong value is its own doing.
                let communicates = |&id: &NodeId| {
                    matches!(context.graph.nodes[id].op, Op::AllReduce | Op::Embed { .. })
                };
                if !assessment.stretch.nodes.iter().any(communicates)
                    && (context.is_private(assessment.id) || assessment.stretch.nodes.len() == 1)
                {
                    finding.blamed_ranks.clone_from(&finding.ranks);
                }
                if assessment
                    .wrong()
                    .all(|comparison| comparison.test != Test::Finite)
                {
                    self.explain_values(&clues, finding)?;
                } else if let Some((cause, explanation)) =
                    match overflow::explain(context, assessment)? {
                        Some(explanation) => Some((overflow::CAUSE, explanation)),
                        None => not_finite::explain(&clues)?,
                    }
                {
                    if self.has_other_bug && cause == overflow::CAUSE {
                        // Then the format may be wide enough, and the advice would mislead.
                        finding.blamed_ranks.clear();
                        finding.evidence.push(Evidence::Remark(format!(
                            "{} An earlier finding may have made it so large: mend that first.",
                            explanation.mistake
                        )));
                    } else {
                        (finding.cause, finding.explanation) =
                            (cause.to_owned(), Some(explanation));
                        finding.blamed_ranks.clone_from(&finding.ranks);
                    }
                }
            }
            Suspect::Harmless(assessment) => {
                let clues = Clues::new(context, assessment);
                if let Some(fit) = self.search(context, &clues)?.fits.first() {
                    fit.hypothesis.bug.cause().clone_into(&mut finding.cause);
                }
                return Ok(());
            }
            Suspect::Widths(id, assessment) => {
                let is_floored = context.graph.section(id).axis.is_some_and(|axis| {
                    context.layout(id).columns == UnevenSplit::layout(axis, context.ranks()).columns
                });
                if let Some(assessment) = assessment
                    .filter(|assessment| is_floored && assessment.status() == Some(Status::Ok))
                {
                    let (step, site) = (context.step(id), context.name(id).to_owned());
                    UnevenSplit.cause().clone_into(&mut finding.cause);
                    let (description, after) =
                        (UnevenSplit.describe(&step), assessment.error_over_noise());
                    name(finding, description, &step, site, after);
                }
            }
            Suspect::Tokens(tokens) => {
                if let Some((explanation, blamed)) = selection::explain(context, tokens) {
                    (finding.cause, finding.explanation, finding.blamed_ranks) =
                        (selection::CAUSE.to_owned(), Some(explanation), blamed);
                }
            }
        }
        self.is_first = false;
        self.has_other_bug |= finding.cause != overflow::CAUSE;
        Ok(())
    }

    /// Tries every known bug on the stretch.
    fn search(&mut self, context: &ReplayContext, clues: &Clues) -> Result<Outcome> {
        self.search_among(
            context,
            clues.probe(),
            &catalogue(context, clues.assessment)?,
        )
    }

    /// A bug at each likely set of places, with how unlikely that is.
    fn placed(
        &self,
        context: &ReplayContext,
        assessment: &Assessment,
        bug: &Arc<dyn Bug>,
    ) -> Vec<(usize, Hypothesis)> {
        let wider = bug
            .reads_residual()
            .then(|| scopes::with_residuals(context, assessment));
        let nodes = wider.as_ref().unwrap_or(&assessment.stretch.nodes);
        let mut hypotheses = scopes::hypotheses(context, nodes, bug);
        hypotheses.retain(|(_, hypothesis)| {
            let section = |id: &NodeId| context.graph.nodes[*id].section;
            let mut sublayers = hypothesis.sites.chunk_by(|a, b| section(a) == section(b));
            // What a bug does to a node that is recorded in part gives way to the trace's values.
            let counts = |&&id: &&NodeId| id == assessment.id || !context.is_recorded(id);
            sublayers.all(|sites| {
                let first = sites.iter().find(counts).unwrap_or(&sites[0]);
                !bug.is_sequel(&context.step(*first))
                    || self.named.contains(&(section(first), bug.cause()))
            })
        });
        hypotheses
    }

    /// Tries these bugs, and those that explained earlier findings.
    fn search_among(
        &mut self,
        context: &ReplayContext,
        assessment: &Assessment,
        catalogue: &Bugs,
    ) -> Result<Outcome> {
        let known = self.known.iter().flat_map(|(bug, confinement)| {
            let placed = self.placed(context, assessment, bug).into_iter();
            placed.map(|(_, hypothesis)| (0, hypothesis.confined(confinement.clone())))
        });
        let others = catalogue
            .iter()
            .flat_map(|bug| self.placed(context, assessment, bug))
            .map(|(rarity, hypothesis)| (1 + rarity, hypothesis));
        // Even when the run's budget is spent, each finding gets its likeliest hypotheses.
        let outcome = search::search(
            context,
            assessment,
            known.chain(others).collect(),
            self.budget.clamp(self.effort / 100.0, self.effort),
        )?;
        self.budget -= outcome.spent;

        Ok(outcome)
    }

    /// Fits the bugs that have free parts, and confines those that were tried, to complete `outcome`.
    fn fit(&mut self, clues: &Clues, outcome: &mut Outcome) -> Result<()> {
        let (context, assessment) = (clues.context, clues.assessment);
        let operation = context.graph.operation(assessment.id);
        if self.failed_fits.get(&operation) >= Some(&FAILED_FITS) || self.budget_of_fits <= 0.0 {
            outcome.untried += 1;
            return Ok(());
        }
        let bugs = seeds(clues)?;
        let mut seeds = Vec::from_iter(
            bugs.iter()
                .flat_map(|bug| self.placed(context, assessment, bug)),
        );
        seeds.sort_by_key(|(rarity, _)| *rarity);
        let seeds = seeds.into_iter().map(|(_, seed)| seed).collect();
        let leads = std::mem::take(&mut outcome.leads);
        let fitted = fit::fit(clues, leads, seeds, self.budget_of_fits.min(self.effort))?;
        self.budget_of_fits -= fitted.spent;
        *self.failed_fits.entry(operation).or_default() += usize::from(fitted.fits.is_empty());
        outcome.tried += fitted.tried;
        outcome.untried += fitted.untried;
        outcome.fits = fitted.fits;
        Ok(())
    }

    fn explain_values(&mut self, clues: &Clues, finding: &mut Finding) -> Result<()> {
        let (context, assessment) = (clues.context, clues.assessment);
        // Any change that saturates gives a tensor of one value, so that proves none of them.
        let mut values = assessment
            .comparisons
            .iter()
            .flat_map(|comparison| &*comparison.view.observed);
        let first = values.next();
        if values.all(|x| Some(x) == first) {
            return describe(context, assessment, finding, false);
        }
        let mut outcome = self.search(context, clues)?;
        let mut redealt = None;
        if outcome.fits.is_empty() && outcome.untried == 0 {
            for other in judge::alternatives(context) {
                let found = self.search(&other, clues)?;
                // Where the other way explains the checkpoint alone, any slight bug fits with it.
                let needs_bug = || -> Result<bool> {
                    let alone = Comparator::new(&other, None).assess(&other, assessment.id)?;
                    Ok(alone.status() == Some(Status::Wrong))
                };
                if !found.fits.is_empty() && needs_bug()? {
                    (outcome, redealt) = (found, Some(other));
                    break;
                }
            }
        }
        let context = redealt.as_ref().unwrap_or(context);
        if outcome.fits.is_empty() {
            self.fit(clues, &mut outcome)?;
        }
        // A cause of its own says more, and each setting means building the model anew.
        if outcome.fits.is_empty() && self.unexplained < THOROUGH_FINDINGS {
            let settings = setting::all(context, assessment)?;
            outcome.fits = self.search_among(context, clues.probe(), &settings)?.fits;
        }
        if outcome.fits.len() > 1 {
            outcome
                .fits
                .retain(|fit| fit.hypothesis.bug.cause() != setting::CAUSE);
        }

        // A stretch that is fitted to the data can cover the whole buffer, and then says no more.
        if outcome.fits.len() > 1 {
            outcome
                .fits
                .retain(|fit| fit.hypothesis.bug.cause() != unreduced::CAUSE);
        }
        for Fit { hypothesis, .. } in &outcome.fits {
            self.known
                .retain(|(known, _)| !Arc::ptr_eq(known, &hypothesis.bug));
            let known = (Arc::clone(&hypothesis.bug), hypothesis.confinement.clone());
            self.known.insert(0, known);
            self.known.truncate(4);
        }
        if !outcome.fits.is_empty() && outcome.untried > 0 {
            finding.evidence.push(Evidence::Remark(format!(
                "{} of other bugs were too costly to rule out on so long a stretch. To confirm, raise --effort or record more checkpoints on it.",
                count(outcome.untried, "placement")
            )));
        }
        match &outcome.fits[..] {
            [] => {
                self.unexplained += 1;
                if outcome.untried == 0 {
                    let is_thorough = self.unexplained <= THOROUGH_FINDINGS;
                    describe(context, assessment, finding, is_thorough)?;
                    self.show_keys(clues, None, finding)?;
                } else {
                    finding.evidence.push(Evidence::Remark(format!(
                        "No known bug fits, of {} tried, and others were too costly to try. Raise --effort, or record more checkpoints before this one.",
                        count(outcome.tried, "placement"),
                    )));
                }
            }
            [
                Fit {
                    hypothesis, proof, ..
                },
            ] => {
                let sections = hypothesis
                    .sites
                    .iter()
                    .map(|&id| context.graph.nodes[id].section);
                self.named
                    .extend(sections.map(|section| (section, hypothesis.bug.cause())));
                let (step, site) = (context.step(hypothesis.sites[0]), hypothesis.site(context));
                hypothesis.bug.cause().clone_into(&mut finding.cause);
                finding.evidence.extend(hypothesis.bug.evidence(&step));
                if !proof.other_requests.is_empty() {
                    finding.evidence.push(Evidence::Remark(format!(
                        "That leaves a few tokens of {} wrong, where the cache may hold an earlier request's values. It explains all other requests.",
                        numbered("batch row", &proof.other_requests)
                    )));
                }
                name(
                    finding,
                    hypothesis.describe(context),
                    &step,
                    site,
                    Some(proof.error_over_noise),
                );
                if redealt.is_none() {
                    self.show_keys(clues, Some(hypothesis), finding)?;
                }
            }
            fits => leave_open(context, assessment, fits, finding)?,
        }
        Ok(())
    }

    fn show_keys(
        &self,
        clues: &Clues,
        hypothesis: Option<&Hypothesis>,
        finding: &mut Finding,
    ) -> Result<()> {
        if self.is_first
            && let Some((sentence, picture)) = weighed::weighed(clues, hypothesis)?
        {
            finding.evidence.push(sentence.into());
            finding.keys = Some(picture);
        }
        Ok(())
    }
}

fn name(
    finding: &mut Finding,
    description: Description,
    step: &Step,
    site: String,
    after: Option<f64>,
) {
    finding.blamed_ranks = description
        .blamed_ranks
        .iter()
        .map(|&rank| step.global_rank(rank))
        .collect();
    finding.explanation = Some(Explanation {
        mistake: description.mistake,
        site,
        error_over_noise_after: after,
        advice: description.advice.to_owned(),
    });
}

/// Several causes fit: gives each, and what would tell the closest two apart.
fn leave_open(
    context: &ReplayContext,
    assessment: &Assessment,
    fits: &[Fit],
    finding: &mut Finding,
) -> Result<()> {
    finding.cause = "ambiguous".to_owned();
    for Fit {
        hypothesis, proof, ..
    } in fits
    {
        let (cause, description) = (hypothesis.bug.cause(), hypothesis.describe(context));
        finding.candidates.push(cause.to_owned());
        finding
            .evidence
            .extend(hypothesis.bug.evidence(&context.step(hypothesis.sites[0])));
        finding.evidence.push(Evidence::Candidate {
            cause: cause.to_owned(),
            site: hypothesis.site(context),
            error_over_noise: proof.error_over_noise,
            mistake: description.mistake,
        });
    }
    let differing = search::first_difference(
        context,
        assessment,
        [&fits[0].hypothesis, &fits[1].hypothesis],
    )?;
    let is_recorded = |id: NodeId| {
        context
            .record(id)
            .is_some_and(|record| record.ranks.len() == context.ranks())
    };
    finding.evidence.push(match differing.filter(|&id| !is_recorded(id)) {
        Some(id) => Evidence::TellsApart { checkpoint: context.name(id).to_owned() },
        None => "They compute nearly the same here. To tell them apart, run with another rank count and a longer, padded batch.".into(),
    });
    Ok(())
}
