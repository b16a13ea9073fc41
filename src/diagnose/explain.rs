//! Gives each finding its cause, or else a description.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::Result;

use super::bugs::{
    Bug, Bugs, UnevenSplit, mask, norm, norm_variants, reduce, score_scale, setting, stale,
    unloaded,
};
use super::catalogue::{catalogue, seeds};
use super::clues::Clues;
use super::confinement::Confinement;
use super::describe::describe;
use super::hypothesis::Hypothesis;
use super::naming::{leave_open, name};
use super::search::{self, Fit, Outcome};
use super::{
    experts, fit, not_finite, overflow, rivals, scopes, selection, unreduced, weighed, when,
};
use crate::judge::{self, Assessment, Comparator, ReplayContext, Suspect, Test};
use crate::outcome::{Evidence, Finding, Status};
use crate::reference::{NodeId, Op};
use crate::replay::Recorded;
use crate::support::words::count;

/// Unexplained findings for which the rest of the trace and the model is searched.
const THOROUGH_FINDINGS: usize = 3;
/// After this many fits have failed at one kind of checkpoint, times the effort, no more are tried there.
const FAILED_FITS: f64 = 2.0;

/// Explains the findings of one run, in order.
pub fn explainer(effort: f64) -> Box<judge::Explain<'static>> {
    let mut diagnosis = Diagnosis {
        known: Vec::new(),
        named: HashSet::new(),
        wrong: HashSet::new(),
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
    /// The checkpoints of the findings so far.
    wrong: HashSet<NodeId>,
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
                self.wrong.insert(assessment.id);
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
        // A wrong partial sum does not show whether it holds the bias.
        let follows_wrong_terms = |&id: &NodeId| {
            let node = &context.graph.nodes[id];
            node.op == Op::AllReduce && self.wrong.contains(&node.inputs[0])
        };
        if bug.cause() == unloaded::MISSING_BIAS {
            hypotheses.retain(|(_, own)| !own.sites.iter().any(follows_wrong_terms));
        }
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

    /// These bugs at each of their places, the likeliest first.
    fn seeded(&self, clues: &Clues, bugs: &Bugs) -> Vec<Hypothesis> {
        let placed = |bug| self.placed(clues.context, clues.assessment, bug);
        let mut seeds = Vec::from_iter(bugs.iter().flat_map(placed));
        seeds.sort_by_key(|(rarity, _)| *rarity);
        seeds.into_iter().map(|(_, seed)| seed).collect()
    }

    /// Fits the bugs that have free parts, and confines those that were tried, to complete `outcome`.
    fn fit(&mut self, clues: &Clues, outcome: &mut Outcome) -> Result<()> {
        let (context, assessment) = (clues.context, clues.assessment);
        let operation = context.graph.operation(assessment.id);
        let failed = self.failed_fits.get(&operation).copied().unwrap_or(0);
        if failed as f64 >= FAILED_FITS * self.effort || self.budget_of_fits <= 0.0 {
            outcome.untried += 1;
            return Ok(());
        }
        let mut bugs = seeds(clues)?;
        // A wrong input may not be what the engine went on from, and the rest would look stale.
        if (assessment.stretch.starts.iter()).any(|start| self.wrong.contains(start)) {
            bugs.retain(|bug| bug.cause() != stale::CAUSE);
        }
        let seeds = self.seeded(clues, &bugs);
        let leads = std::mem::take(&mut outcome.leads);
        let fitted = fit::fit(clues, leads, seeds, self.budget_of_fits.min(self.effort))?;
        self.budget_of_fits -= fitted.spent;
        *self.failed_fits.entry(operation).or_default() += usize::from(fitted.fits.is_empty());
        outcome.tried += fitted.tried;
        outcome.untried += fitted.untried;
        outcome.fits = fitted.fits;
        Ok(())
    }

    /// Bugs in attention that explain the first wrong pass of one request. Later passes also read
    /// what it left in the cache, and other requests what is in no trace.
    fn in_first_pass(&mut self, clues: &Clues) -> Result<Option<(Vec<Fit>, Evidence)>> {
        let context = clues.context;
        let attends = |id: &NodeId| matches!(context.graph.nodes[*id].op, Op::Attend(_));
        let Some(scope) = clues.first_pass().filter(|_| attends(&clues.assessment.id)) else {
            return Ok(None);
        };
        let part = clues.assessment.within(&scope);
        if part.status() != Some(Status::Wrong) {
            return Ok(None);
        }
        let own = Clues::new(context, &part);
        let mut outcome = self.search(context, &own)?;
        if outcome.fits.is_empty() {
            self.fit(&own, &mut outcome)?;
        }
        (outcome.fits).retain(|fit| fit.hypothesis.sites.iter().all(attends));
        let remark = format!(
            "That is proved on batch row {}, up to position {}. Some other tokens stay wrong with it, as they would if the cache keeps more than the trace shows.",
            scope.start / clues.own_passes().ncols(),
            scope.len() - 1
        );
        Ok((!outcome.fits.is_empty()).then_some((outcome.fits, Evidence::Remark(remark))))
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
        rivals::drop_weak(clues, &mut outcome.fits);
        if outcome.fits.is_empty() {
            self.fit(clues, &mut outcome)?;
        } else if outcome.fits.iter().all(|fit| fit.is(unreduced::CAUSE)) {
            // It may be all of the buffer, in some passes.
            outcome
                .leads
                .retain(|lead| lead.hypothesis.bug.cause() == reduce::MISSING);
            let leads = std::mem::take(&mut outcome.leads);
            let mut fits = fit::fit(clues, leads, Vec::new(), self.effort)?.fits;
            // Some tokens of a pass are only a part of its buffer.
            fits.retain(|fit| {
                let tokens = fit.hypothesis.confinement.tokens.as_ref();
                tokens.is_none_or(|tokens| !tokens.splits_a_pass)
            });
            outcome.fits.extend(fits);
        } else if outcome.fits.iter().all(|fit| fit.is(norm::PARTIAL)) {
            // Before cross-attention, a norm's factor only scales the queries. An epsilon changes
            // that factor too.
            let rivals = [score_scale::seeds(clues)?, norm_variants::epsilons()].concat();
            let seeds = self.seeded(clues, &rivals);
            let fits = fit::fit(clues, Vec::new(), seeds, self.effort)?.fits;
            outcome.fits.extend(fits);
        }
        if let [only] = &outcome.fits[..]
            && only.is(reduce::DROPPED)
            && only.hypothesis.confinement.tokens.is_some()
        {
            // A rank's term is zero too where its mask leaves a query no key.
            let seeds = self.seeded(clues, &mask::seeds_of_zeros(clues));
            let fits = fit::fit(clues, Vec::new(), seeds, self.effort)?.fits;
            outcome.fits.extend(fits);
        }
        // A cause of its own says more, and each setting means building the model anew.
        if outcome.fits.is_empty() && self.unexplained < THOROUGH_FINDINGS {
            let settings = setting::all(context, assessment)?;
            outcome.fits = self.search_among(context, clues.probe(), &settings)?.fits;
        }
        if outcome.fits.is_empty()
            && let Some((fits, remark)) = self.in_first_pass(clues)?
        {
            (outcome.fits, outcome.untried) = (fits, 0);
            finding.evidence.push(remark);
        }
        rivals::drop_if_lost(context, clues, &mut outcome.fits)?;
        rivals::drop_wider(&mut outcome.fits);
        if rivals::may_be_deferred(clues, &outcome.fits)? {
            finding.evidence.push(Evidence::Remark(
                "Each rank holds its own partial sum here. The all-reduce may come later, and the next checkpoint does not tell. Mend any other finding first.".to_owned(),
            ));
            return Ok(());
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
                if fit::is_too_weak(clues) {
                    finding.evidence.push(Evidence::Remark(
                        "The error is too slight, on so long a stretch, to fit a cause to. Record more checkpoints before this one.".to_owned(),
                    ));
                } else if outcome.untried == 0 {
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
                    hypothesis,
                    error_over_noise,
                    ..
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
                name(
                    finding,
                    hypothesis.describe(context),
                    &step,
                    site,
                    Some(*error_over_noise),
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
