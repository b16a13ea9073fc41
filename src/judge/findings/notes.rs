//! What a reader should know of how the trace was read.

use super::entries::UNEXPLAINED;
use crate::judge::context::ReplayContext;
use crate::judge::variations::bias;
use crate::outcome::Finding;
use crate::reference::NodeId;
use crate::replay::Recorded;
use crate::support::words::list;

pub fn of(context: &ReplayContext, reordered: &[NodeId], first: Option<&Finding>) -> Vec<String> {
    let readings = context.graph.readings.iter();
    let mut notes = Vec::from_iter(readings.map(|reading| reading.note().to_owned()));
    notes.extend(context.graph.transformers.as_ref().map(|model| {
        let (version, device) = (&model.outline.version, &model.outline.device);
        format!("The reference is transformers {version}, on {device}. A bug that it shares with the engine cannot show.")
    }));
    notes.extend_from_slice(&context.recording.notes);
    if context.cuts_toward_zero() {
        notes.push(format!("The engine's kernels cut their results toward zero, and do not round them to the nearest {}. That is counted as rounding, so a wrong scale must be larger to show.", context.precision));
    }
    if !context.sharding.set_aside.is_empty() {
        let names = list(
            context
                .sharding
                .set_aside
                .iter()
                .map(|&id| context.name(id)),
        );
        notes.push(format!("The engine keeps {names} in another form: far from the reference's, yet what follows is right when replayed without that. It is set aside, and the longer stretch is judged."));
    }
    if !reordered.is_empty() {
        let names = list(reordered.iter().map(|&id| context.name(id)));
        notes.push(format!("The engine deals {names} to its ranks in another way than contiguously. What follows is right, so that is no bug."));
    }
    if !context.sharding.early_residuals.is_empty() {
        let sections = context.sharding.early_residuals.keys();
        notes.push(format!(
            "In {} the engine adds the residual before the all-reduce. It is counted once, so that is no bug.",
            list(sections.map(|&section| &context.graph.sections[section].name))
        ));
    }
    let holds_bias =
        |&id: &usize| bias::can_hold(context, id) && !context.layout(id).bias.is_after_sum();
    let recorded = context.recording.records().map(|(id, _)| id);
    let early: Vec<_> = recorded
        .filter(holds_bias)
        .map(|id| context.name(id))
        .collect();
    if !early.is_empty() {
        notes.push(format!(
            "In {} the engine adds the bias before the all-reduce. Counted once, that is no bug.",
            list(early)
        ));
    }
    if let Some(padding) = context.vocabulary_padding() {
        notes.push(format!("The logits have {padding} more columns than the vocabulary. That is padding, and is not judged."));
    }
    if context.looks_unsharded() {
        notes.push("Every rank recorded whole projections, and no shard or partial sum. Unless they were gathered, each rank ran the whole model, and tensor parallelism was not tested.".to_owned());
    }
    let coarsest = context
        .recording
        .records()
        .map(|(id, _)| context.precision_of(id))
        .min();
    if let Some(saved) = coarsest.filter(|&saved| saved != context.precision) {
        notes.push(format!(
            "Checkpoints that were saved in {saved} are judged no more finely than that."
        ));
    }
    let inputs = &context.recording.trace.inputs;
    let has_pad = inputs
        .input_ids
        .iter()
        .flatten()
        .any(|&id| id == i64::from(context.model.config.pad_token));
    let last = context
        .recording
        .records()
        .last()
        .filter(|(id, _)| *id < context.graph.head());
    if let Some(((_, last), first)) = last.zip(first)
        && first.cause == UNEXPLAINED
        && first.checkpoint.as_ref() == Some(&last.name)
    {
        notes.push(format!("Nothing is recorded after {}. If the engine keeps it in another form, such as without a weight or the residual, record lm_head too, which would show that.", last.name));
    }
    if first.is_some() && has_pad && inputs.attention_mask.is_none() {
        notes.push("input_ids holds the pad token, and the trace has no attention_mask. If the engine masks padding, record the mask: without it, a healthy run diverges.".to_owned());
    }
    notes
}
