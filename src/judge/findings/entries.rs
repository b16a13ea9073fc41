//! Findings and checkpoints, as the result record has them.

use std::collections::BTreeSet;

use anyhow::Result;

use super::extent::{self, runs};
use crate::judge::context::ReplayContext;
use crate::judge::statistics::{Assessment, View, relative_gap};
use crate::judge::tokens::{Disagreement, WrongToken};
use crate::model::Model;
use crate::outcome::{
    Checkpoint, Explanation, Extent, Finding, FindingKind, Outputs, RankResult, Report, Run,
    Status, VERSION, Verdict,
};
use crate::reference::{AxisKind, NodeId, Op, Placement};
use crate::replay::{Recorded, Sample, Value};
use crate::support::dtype::Precision;
use crate::support::words;
use crate::trace::Trace;

/// The cause of a finding until diagnosis has a better one.
pub const UNEXPLAINED: &str = "unexplained";

pub const RANKS_DISAGREE: &str = "ranks-disagree";
/// The checkpoint of a finding about the tokens chosen.
pub const TOKENS: &str = "output_ids";

/// What a finding rests on.
pub enum Suspect<'s> {
    Values(&'s Assessment),
    /// Values that affect nothing after them. Only the cause is wanted: with none, it is no finding.
    Harmless(&'s Assessment),
    /// Shards that do not add up, with how their values compare if they could be placed.
    Widths(NodeId, Option<&'s Assessment>),
    Tokens(&'s [WrongToken]),
}

/// Completes a finding with its cause, while the tensors that it rests on are at hand.
pub type Explain<'e> = dyn FnMut(&ReplayContext, Suspect, &mut Finding) -> Result<()> + 'e;

pub fn blank(model: &Model, trace: &Trace, dtype: Precision, world_size: usize) -> Report {
    let engine = trace.metadata.engine.clone();
    Report {
        version: VERSION,
        verdict: Verdict::Inconclusive,
        doubts: Vec::new(),
        run: Run {
            model: model.name.clone(),
            revision: model.revision.clone(),
            engine,
            dtype,
            is_dtype_guessed: false,
            world_size,
            reference: model.reference(),
            python: None,
        },
        outputs: Outputs::default(),
        generations: Vec::new(),
        findings: Vec::new(),
        checkpoints: Vec::new(),
        coverage: Default::default(),
        unknown_names: Vec::new(),
        notes: trace.notes.clone(),
        quantisation: None,
        closeup: None,
    }
}

/// What is wrong at a checkpoint, if anything.
pub fn suspect<'s>(
    context: &ReplayContext,
    id: NodeId,
    assessment: Option<&'s Assessment>,
) -> Option<(Finding, Suspect<'s>)> {
    if context.sharding.misfits.contains(&id) {
        let finding = wrong_widths(context, id);
        return Some((finding, Suspect::Widths(id, assessment)));
    }
    let wrong = assessment.filter(|assessment| assessment.status() == Some(Status::Wrong))?;
    Some((wrong_values(context, wrong), Suspect::Values(wrong)))
}

fn finding(checkpoint: &str, ranks: Vec<usize>, symptom: String) -> Finding {
    Finding {
        kind: FindingKind::Tensor,
        checkpoint: Some(checkpoint.to_owned()),
        ranks,
        error_over_noise: None,
        cause: UNEXPLAINED.to_owned(),
        candidates: Vec::new(),
        blamed_ranks: Vec::new(),
        symptom,
        when: None,
        keys: None,
        replayed_from: Vec::new(),
        extent: Extent::default(),
        explanation: None,
        evidence: Vec::new(),
        process: None,
    }
}

pub fn wrong_values(context: &ReplayContext, assessment: &Assessment) -> Finding {
    let ranks: BTreeSet<usize> = assessment
        .wrong()
        .flat_map(|comparison| &comparison.view.ranks)
        .copied()
        .collect();
    Finding {
        error_over_noise: assessment.error_over_noise(),
        replayed_from: assessment
            .stretch
            .starts
            .iter()
            .map(|&id| context.name(id).to_owned())
            .collect(),
        extent: extent::extent(context, assessment),
        ..finding(
            context.name(assessment.id),
            context.global_ranks(assessment.id, ranks),
            extent::symptom(context, assessment),
        )
    }
}

fn wrong_widths(context: &ReplayContext, id: NodeId) -> Finding {
    let (ranks, widths): (Vec<usize>, Vec<usize>) = context
        .recording
        .record(id)
        .into_iter()
        .flat_map(|record| record.widths())
        .unzip();
    let (total, width) = (widths.iter().sum::<usize>(), context.graph.nodes[id].width);
    let lost = runs(total..width);
    let axis = context
        .graph
        .section(id)
        .axis
        .filter(|axis| axis.kind == AxisKind::Heads);
    let heads = axis
        .map_or(0..0, |axis| total / axis.unit_width..axis.units)
        .collect();
    let symptom =
        format!("The ranks' shards are {total} columns wide in all, and the model has {width}.");
    Finding {
        extent: Extent {
            heads,
            columns: lost,
            ..Extent::default()
        },
        ..finding(context.name(id), context.global_ranks(id, ranks), symptom)
    }
}

pub fn disagreement(found: &Disagreement) -> Finding {
    let &Disagreement {
        name,
        batch_row,
        position,
        ..
    } = found;
    // `--redact` knows a token by that word.
    let noun = if name.ends_with("_ids") { "token " } else { "" };
    let values = found.ranks.iter().map(|(value, ranks)| {
        let value = value.map_or("nothing".to_owned(), |value| format!("{noun}{value}"));
        format!("{value} on {}", words::ranks(ranks))
    });
    let symptom = format!(
        "At position {position} of batch row {batch_row}, {name} holds {}.",
        words::list(values)
    );
    let (mistake, advice) = match name {
        TOKENS => (
            "The ranks choose different tokens, and each goes on with its own.",
            "Choose on one rank and broadcast the token, or give every rank's sampler the same seed and the same logits.",
        ),
        _ => (
            "The ranks are fed different inputs.",
            "Give every rank the same batch. If they are data-parallel replicas, record each group in a trace of its own.",
        ),
    };
    let ranks = BTreeSet::from_iter(found.ranks.values().flatten().copied());
    // Only a majority shows which ranks are the odd ones.
    let majority = found
        .ranks
        .values()
        .find(|group| 2 * group.len() > ranks.len());
    let blamed = ranks
        .iter()
        .filter(|rank| majority.is_some_and(|group| !group.contains(rank)));
    Finding {
        cause: RANKS_DISAGREE.to_owned(),
        blamed_ranks: blamed.copied().collect(),
        extent: Extent {
            positions: vec![[position; 2]],
            batch_rows: vec![batch_row],
            ..Extent::default()
        },
        explanation: Some(Explanation {
            mistake: mistake.to_owned(),
            site: name.to_owned(),
            error_over_noise_after: None,
            advice: advice.to_owned(),
        }),
        evidence: vec![
            "From there on the ranks compute different things, which are not judged.".into(),
        ],
        ..finding(name, ranks.iter().copied().collect(), symptom)
    }
}

/// `None` if no token is wrong.
pub fn wrong_tokens(context: &ReplayContext, tokens: &[WrongToken]) -> Option<Finding> {
    let logits = context.graph.logits();
    let (_, length) = context.recording.shape(logits);
    let first = tokens.iter().min_by_key(|token| token.row % length)?;
    let whose = if context.is_known(logits) {
        "its own logits"
    } else {
        "the replayed logits"
    };
    let fault = match first.margin.is_finite() {
        _ if let Some(fed) = first.fed => format!("but the decoder was then fed token {fed}"),
        true => format!(
            "but {whose} put token {} ahead by {:.3}",
            first.best, first.margin
        ),
        false => "which is outside the vocabulary".to_owned(),
    };
    let symptom = format!(
        "At position {} of batch row {} the engine chose token {}, {fault}.",
        first.row % length,
        first.row / length,
        first.chosen
    );
    let distinct = |of: &dyn Fn(usize) -> usize| {
        tokens
            .iter()
            .map(|token| of(token.row))
            .collect::<BTreeSet<_>>()
    };
    let starts = if context.is_known(logits) {
        vec![logits]
    } else {
        context.stretch(logits).starts
    };
    Some(Finding {
        replayed_from: starts
            .into_iter()
            .map(|id| context.name(id).to_owned())
            .collect(),
        extent: Extent {
            positions: runs(distinct(&|row| row % length)),
            batch_rows: distinct(&|row| row / length).into_iter().collect(),
            ..Extent::default()
        },
        // All ranks go on from the same token.
        ..finding(
            TOKENS,
            context.global_ranks(logits, 0..context.ranks()),
            symptom,
        )
    })
}

/// `in_f32` is the node's value in an f32 run, which may be of some tokens only.
pub fn checkpoint(
    context: &ReplayContext,
    id: NodeId,
    assessment: Option<&Assessment>,
    in_f32: Option<(Value, Option<Sample>)>,
) -> Checkpoint {
    let comparisons = assessment.map_or(&[][..], |assessment| &assessment.comparisons);
    let is_misfit = context.sharding.misfits.contains(&id);
    let result = |rank: usize| {
        let comparison = comparisons
            .iter()
            .find(|comparison| comparison.view.ranks.contains(&rank));
        RankResult {
            rank: context.recording.global_rank(id, rank),
            status: if is_misfit {
                Status::Wrong
            } else {
                comparison.map_or(Status::Unjudged, |comparison| comparison.status)
            },
            error_over_noise: comparison
                .and_then(|comparison| comparison.error_over_noise)
                .filter(|_| !is_misfit),
            error: comparison.and_then(|comparison| comparison.error),
            noise: comparison.and_then(|comparison| comparison.noise),
        }
    };
    let drift = |(in_f32, sample): (Value, Option<Sample>)| {
        let of_view = |view: &View| {
            let part = sample.as_ref().map(|sample| view.on(sample));
            let view = part.as_ref().map_or(Some(view), Option::as_ref)?;
            relative_gap(view.observed.view(), view.block(in_f32.rank(0)).view())
        };
        comparisons
            .iter()
            .filter_map(|comparison| of_view(&comparison.view))
            .reduce(f64::max)
    };
    let section = context.graph.section(id);
    Checkpoint {
        name: context.name(id).to_owned(),
        stack: context.graph.stacks[section.stack].to_owned(),
        block: section.block,
        operation: context.graph.operation(id),
        stretch: assessment.map_or(0, |assessment| assessment.stretch.nodes.len()),
        // One rank has no partial sums to compare with.
        drift: in_f32
            .filter(|_| context.graph.nodes[id].placement != Placement::Partial)
            // Nor do two runs list a token's experts in one order.
            .filter(|_| context.graph.nodes[id].op != Op::Choose)
            .filter(|_| context.graph.routed_by(id).is_none())
            .and_then(drift),
        ranks: context
            .recording
            .record(id)
            .into_iter()
            .flat_map(|record| record.widths())
            .map(|(rank, _)| result(rank))
            .collect(),
    }
}

/// With no finding, the verdict rests on whether enough was judged.
pub fn verdict(findings: &[Finding], is_conclusive: bool) -> Verdict {
    match (findings.is_empty(), is_conclusive) {
        (false, _) => Verdict::Diverged,
        (true, false) => Verdict::Inconclusive,
        (true, true) => Verdict::Consistent,
    }
}
