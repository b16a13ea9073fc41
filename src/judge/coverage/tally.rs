//! Derives the coverage and the doubts from the account.

use std::collections::{BTreeMap, HashMap};

use wildmatch::WildMatch;

use super::account::{Account, Standing};
use super::untried::untried;
use super::{layers, ranks, steps};
use crate::judge::context::ReplayContext;
use crate::judge::statistics::{Assessment, CEILING};
use crate::outcome::{Coverage, Report, Status};
use crate::reference::{Batch, NodeId, Op};
use crate::support::words::{count, list, percent};
use crate::trace::Decoding;

pub const NOTHING_TO_COMPARE: &str = "The trace holds no checkpoint of this model: name each tensor by its transformers module path, such as encoder.block.0 or model.layers.0.";

const UNLISTED: &str = "Its greedy tokens were not checked: record output_ids.";

/// A pass is weak if an error this large could pass at half of the operations, or at any.
const WEAK_AT_HALF: f64 = 0.05;
const WEAK_AT_ANY: f64 = 0.25;

/// How each checkpoint compared, and how finely.
#[derive(Default)]
pub struct Tally {
    statuses: BTreeMap<NodeId, Status>,
    detectable: Vec<Detectable>,
    /// The tokens that each checkpoint left out.
    near_ties: BTreeMap<NodeId, usize>,
    may_have_tied: Vec<NodeId>,
}

/// The smallest relative error that a checkpoint would have shown.
struct Detectable {
    error: f64,
    id: NodeId,
    /// The operations on its stretch.
    operations: usize,
}

impl Tally {
    pub fn add(&mut self, assessment: &Assessment) {
        let (id, operations) = (assessment.id, assessment.stretch.nodes.len());
        self.statuses
            .extend(assessment.status().map(|status| (id, status)));
        (self.near_ties).extend((assessment.near_ties > 0).then_some((id, assessment.near_ties)));
        self.may_have_tied
            .extend(assessment.may_have_tied.then_some(id));
        let errors = assessment
            .comparisons
            .iter()
            .filter_map(|comparison| comparison.detectable());
        self.detectable
            .extend(errors.reduce(f64::max).map(|error| Detectable {
                error,
                id,
                operations,
            }));
    }

    /// Gives a report its coverage, doubts and notes. `batch` has all of the run's tokens.
    pub fn conclude(
        mut self,
        context: &ReplayContext,
        batch: &Batch,
        require: &[String],
        report: &mut Report,
    ) {
        self.detectable.sort_by(|a, b| a.error.total_cmp(&b.error));
        let account = Account::new(context, batch, &self.statuses);
        report.coverage = self.coverage(context, batch, &account);

        report.doubts = ranks::doubts(context);
        let unplaced = Vec::from_iter(
            context
                .sharding
                .unplaced
                .difference(&context.sharding.misfits),
        );
        report.doubts.extend((!unplaced.is_empty()).then(|| {
            format!(
                "Which columns {} holds cannot be told from its width: record it on every rank.",
                list(unplaced.iter().map(|&&id| context.name(id)))
            )
        }));
        match self.statuses.is_empty() {
            true => report.doubts.push(NOTHING_TO_COMPARE.to_owned()),
            false => report
                .doubts
                .extend(steps::doubts(context, batch, &account)),
        }
        let names = |ids: &mut dyn Iterator<Item = &NodeId>| list(ids.map(|&id| context.name(id)));
        report.doubts.extend((!self.may_have_tied.is_empty()).then(|| format!(
            "A few tokens of {} are off, after a choice among values that replay cannot see into, where a near tie may have gone the other way: try other prompts, or run in f32.",
            names(&mut self.may_have_tied.iter())
        )));
        report.notes.extend((!self.near_ties.is_empty()).then(|| format!(
            "At {}, {} went unjudged in all, since a near tie in a router could have gone either way. Record the routers' ids to judge those too.",
            names(&mut self.near_ties.keys()),
            count(report.coverage.near_ties, "token")
        )));
        report.doubts.extend(too_noisy(context, &account));
        report.doubts.extend(layers::unspanned(context, &account));
        report.doubts.extend(
            require
                .iter()
                .filter_map(|glob| unmet(context, &account, glob)),
        );

        let noisy = self
            .statuses
            .iter()
            .filter(|(_, status)| **status == Status::Unjudged)
            .filter(|(id, _)| !self.near_ties.contains_key(id) && !self.may_have_tied.contains(id));
        let noisy = Vec::from_iter(noisy.map(|(&id, _)| context.name(id)));
        report.notes.extend((!noisy.is_empty()).then(|| format!(
            "Rounding alone could move {} by over {}, so that is unjudged: record more checkpoints before it.",
            list(noisy),
            percent(CEILING)
        )));
    }

    fn coverage(&self, context: &ReplayContext, batch: &Batch, account: &Account) -> Coverage {
        let (sizes, operations) = (
            &self.detectable,
            &account.standings[..=context.graph.logits()],
        );
        let count = |sets: &[std::collections::BTreeSet<usize>]| {
            sets.iter().map(|set| set.len()).sum::<usize>()
        };
        let is_vouched = |stack: usize| {
            (0..operations.len()).any(|id| {
                context.graph.section(id).stack == stack && operations[id] != Standing::Unspanned
            })
        };
        let vouched = (0..account.fed.len()).filter(|&stack| is_vouched(stack));
        let decoding = context.recording.trace.metadata.decoding;
        let has_tokens = batch.chosen.iter().any(Option::is_some);
        Coverage {
            operations_judged: operations
                .iter()
                .filter(|&&standing| standing == Standing::Judged)
                .count(),
            operations: operations.len(),
            positions_judged: vouched
                .map(|stack| account.fed[stack].len() - account.missed[stack].len())
                .sum(),
            positions: count(&account.fed),
            recorded_ranks: ranks::present(context),
            decoding: has_tokens.then(|| decoding.name().to_owned()),
            limits: scope(context, account)
                .into_iter()
                .chain((!has_tokens && decoding == Decoding::Greedy).then(|| UNLISTED.to_owned()))
                .chain(self.weakness(context))
                .collect(),
            set_aside: context
                .sharding
                .set_aside
                .iter()
                .map(|&id| context.name(id).to_owned())
                .collect(),
            typical_detectable_error: sizes.get(sizes.len() / 2).map(|size| size.error),
            worst_detectable_error: sizes.last().map(|size| size.error),
            least_sensitive_checkpoint: sizes.last().map(|size| context.name(size.id).to_owned()),
            near_ties: self.near_ties.values().sum(),
            untried: untried(context),
            unseen: Vec::new(),
            sweep: Vec::new(),
            layers: context.recording.form.layers.clone(),
        }
    }

    fn weakness(&self, context: &ReplayContext) -> Option<String> {
        let mut left = self
            .detectable
            .iter()
            .map(|size| size.operations)
            .sum::<usize>()
            / 2;
        let middle = self.detectable.iter().find(|size| {
            left.checked_sub(size.operations)
                .map(|rest| left = rest)
                .is_none()
        })?;
        let worst = self.detectable.last()?;
        (middle.error >= WEAK_AT_HALF || worst.error >= WEAK_AT_ANY).then(|| {
            format!(
                "It is a weak pass: an error of {} could have gone unseen at {}.",
                if worst.error < 1.0 {
                    percent(worst.error)
                } else {
                    "any size".to_owned()
                },
                context.name(worst.id)
            )
        })
    }
}

/// Says so if the trace holds only part of the model.
fn scope(context: &ReplayContext, account: &Account) -> Option<String> {
    let operations = &account.standings[..=context.graph.logits()];
    let first = |standing| operations.iter().position(|&own| own == standing);
    let spanned = operations
        .iter()
        .filter(|&&standing| standing != Standing::Unspanned)
        .count();
    if let Some(layers) = &context.recording.form.layers {
        Some(format!(
            "That is only {}, from the engine's own inputs.",
            layers.in_words()
        ))
    } else if first(Standing::Unspanned).is_some() {
        let last = operations
            .iter()
            .rposition(|&standing| standing != Standing::Unspanned)?;
        Some(format!(
            "That is only part of the model: {spanned} of its {} operations, up to {}. Record {} for the rest.",
            operations.len(),
            context.name(last),
            context.name(context.graph.logits())
        ))
    } else if let Some(id) = first(Standing::Incomplete) {
        Some(format!(
            "That is only part of the run: from {} on, some steps are missing.",
            context.name(id)
        ))
    } else {
        (account.lacks_last_token)
            .then(|| "That is only part of the run, if its last token was fed.".to_owned())
    }
}

/// Most operations are unjudged, or one of them is in most blocks.
fn too_noisy(context: &ReplayContext, account: &Account) -> Option<String> {
    let graph = context.graph;
    let compared = (0..=graph.logits())
        .filter(|&id| matches!(account.standings[id], Standing::Judged | Standing::Unjudged));
    let is_judged = |id: &NodeId| account.standings[*id] == Standing::Judged;
    let (judged, all) = (
        compared.clone().filter(is_judged).count(),
        compared.clone().count(),
    );
    if 2 * judged < all {
        return Some(format!(
            "Only {judged} of the {all} operations that the trace spans could be judged: record more checkpoints, or use a shorter prompt."
        ));
    }
    let (in_blocks, mut balance) = (
        compared.filter(|&id| graph.section(id).block.is_some()),
        HashMap::<String, isize>::new(),
    );
    for id in in_blocks.clone() {
        *balance.entry(graph.operation(id)).or_default() += if is_judged(&id) { 1 } else { -1 };
    }
    let mut noisy = in_blocks.filter(|id| !is_judged(id) && balance[&graph.operation(*id)] < 0);
    let first = noisy.next()?;
    let checkpoint = (first..graph.nodes.len()).find(|&id| context.record(id).is_some())?;
    Some(format!(
        "In most blocks, rounding alone could scramble a stretch, as it could the one up to {}: record more checkpoints on it, or run in f16 or f32.",
        context.name(checkpoint)
    ))
}

/// Why a `--require` pattern is not met.
fn unmet(context: &ReplayContext, account: &Account, glob: &str) -> Option<String> {
    let (graph, pattern) = (context.graph, WildMatch::new(glob));
    let named = graph.nodes.iter().enumerate().filter_map(|(id, node)| {
        Some((
            id,
            node.names
                .iter()
                .chain(&node.fused_in)
                .find(|name| pattern.matches(name))?,
        ))
    });
    let is_met = |id: NodeId| {
        let node = &graph.nodes[id];
        let stand_in = match node.op {
            // Log-probabilities only stand in for logits.
            Op::LogProb => graph.logits(),
            _ if id == graph.head() && context.recording.form.is_head_capped => graph.logits(),
            // Its tensor may hold the update alone.
            Op::Add
                if node
                    .names
                    .iter()
                    .any(|name| name == context.name(node.inputs[1])) =>
            {
                node.inputs[1]
            }
            _ => id,
        };
        account.checkpoints.contains(&id) || account.checkpoints.contains(&stand_in)
    };
    let (met, unmet): (Vec<_>, Vec<_>) = named.partition(|&(id, _)| is_met(id));
    if unmet.is_empty() {
        return met.is_empty().then(|| {
            format!("--require {glob} matches no checkpoint of this model: check its spelling.")
        });
    }
    Some(format!(
        "--require {glob}: not judged: {}. Record them, at every step and on every rank.",
        list(unmet.iter().map(|(_, name)| name))
    ))
}
