//! The doubts that come from steps and stacks which ran, and which no checkpoint vouches for.

use super::account::{Account, Standing};
use crate::judge::context::ReplayContext;
use crate::reference::{Batch, block};
use crate::support::text::clip;
use crate::support::words::{count, numbered};

/// `batch` has all of the run's tokens.
pub fn doubts(context: &ReplayContext, batch: &Batch, account: &Account) -> Vec<String> {
    let graph = context.graph;
    let (mut doubts, unfed) = (Vec::new(), unfed_choices(context, batch));
    for (index, stack) in graph.stacks.iter().enumerate() {
        let spanned = (0..graph.nodes.len()).filter(|&id| {
            graph.section(id).stack == index && account.standings[id] != Standing::Unspanned
        });
        let whose = if graph.stacks.len() > 1 {
            format!("the {stack}")
        } else {
            "the model".to_owned()
        };
        let missed = Vec::from_iter(account.missed[index].iter().copied());
        let has_run =
            !account.fed[index].is_empty() || (unfed > 0 && index + 1 == graph.stacks.len());
        let is_chosen = (0..graph.nodes.len())
            .any(|id| graph.section(id).stack == index && context.recording.is_chosen(id));
        match spanned.filter_map(|id| graph.section(id).block).max() {
            None if has_run && is_chosen => doubts.push(format!("No checkpoint vouches for any block of {whose}, which ran: record each block's output. `difftest inspect` shows which names match.")),
            Some(_) if !missed.is_empty() => doubts.push(format!(
                "No checkpoint vouches for all blocks of {whose} at {}: record every step alike, or leave those tokens out of the trace.",
                numbered("position", &missed)
            )),
            Some(last) if index + 1 == graph.stacks.len() => {
                doubts.extend(later_blocks(context, account, last));
                doubts.extend((unfed > 0).then(|| format!(
                    "output_ids lists {} that no checkpoint vouches for: record those steps and the tokens that they were fed, or leave them out of output_ids.",
                    count(unfed, "later step")
                )));
            }
            _ => {}
        }
    }
    doubts.extend(masked_steps(context, batch));
    doubts
}

/// A trace that seems to end early may only spell the rest another way.
fn later_blocks(context: &ReplayContext, account: &Account, last: usize) -> Option<String> {
    let graph = context.graph;
    let blocks = (0..account.standings.len())
        .filter(|&id| graph.section(id).stack + 1 == graph.stacks.len());
    let later = last + 1..=blocks.filter_map(|id| graph.section(id).block).max()?;
    let mut names = context.recording.unknown_names.iter();
    let name = names.find(|name| block(name).is_some_and(|block| later.contains(&block)))?;
    Some(format!(
        "Nothing after block {last} was judged, and names of later blocks, such as {}, match no checkpoint: rename them. `difftest inspect` gives the nearest.",
        clip(name, 80)
    ))
}

/// Whether a listed token is more than the filler after a text's end.
fn is_token(context: &ReplayContext, id: i64) -> bool {
    let config = &context.model.config;
    u32::try_from(id).is_ok_and(|id| id != config.pad_token && !config.is_end(id))
}

/// How many choices `output_ids` lists past the positions that the trace says were fed.
fn unfed_choices(context: &ReplayContext, batch: &Batch) -> usize {
    let recording = context.recording;
    let (Some(listed), Some(fed), None) = (
        &recording.trace.inputs.output_ids,
        batch.sequences.last(),
        recording.form.end,
    ) else {
        return 0;
    };
    // `generate` returns the tokens that were fed, and one more.
    let is_shifted = !fed.ids.is_empty()
        && fed
            .ids
            .indexed_iter()
            .all(|(at, &id)| !fed.live[at] || listed.get(at) == Some(&id.into()));
    let tokens = listed
        .indexed_iter()
        .filter(|&(_, &id)| is_token(context, id));
    let length = tokens.map(|((_, t), _)| t + 1).max().unwrap_or(0);
    length.saturating_sub(fed.ids.ncols() + usize::from(is_shifted))
}

/// A step that the mask calls padding, though the engine ran it for a text that had not ended.
fn masked_steps(context: &ReplayContext, batch: &Batch) -> Option<String> {
    let (graph, recording) = (context.graph, context.recording);
    let (inputs, live) = (&recording.trace.inputs, &batch.sequences.last()?.live);
    let prefix = graph.start_token.map_or("", |_| "decoder_");
    let fed = inputs.get(&format!("{prefix}input_ids"))?;
    let first_step = recording.first_choices.iter().max()? + 1;
    let is_end = |id: i64| u32::try_from(id).is_ok_and(|id| context.model.config.is_end(id));
    let is_masked_token = |b: usize, t: usize| {
        let was_chosen = |chosen: &ndarray::Array2<i64>| {
            [t - 1, t]
                .iter()
                .any(|&at| chosen.get([b, at]) == Some(&fed[[b, t]]))
        };
        let is_empty_step = recording.is_cached() && !live.column(t).iter().any(|&live| live);
        !live[[b, t]]
            && is_token(context, fed[[b, t]])
            && !(first_step..t).any(|before| is_end(fed[[b, before]]))
            && (is_empty_step
                || inputs.output_ids.as_ref().is_some_and(|chosen| {
                    was_chosen(chosen) && chosen.get([b, t]).is_some_and(|&id| id >= 0)
                }))
    };
    let reach = recording.batch.sequences.last()?.ids.ncols();
    let steps = Vec::from_iter(
        (first_step..reach).filter(|&t| (0..live.nrows()).any(|b| is_masked_token(b, t))),
    );
    (!steps.is_empty()).then(|| format!(
        "{prefix}attention_mask is 0 at {}, where the engine fed real tokens, so those steps were not judged: record the mask as 1 at every token.",
        numbered("position", &steps)
    ))
}
