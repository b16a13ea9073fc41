//! What `--layers` needs of a trace.

use super::account::{Account, Standing};
use crate::judge::context::ReplayContext;
use crate::reference::NodeId;
use crate::support::words::numbered;

/// A doubt, if a chosen block would have to be replayed from another that is not chosen.
pub fn missing_input(context: &ReplayContext) -> Option<String> {
    let (graph, recording) = (context.graph, context.recording);
    recording.form.layers.as_ref()?;
    let is_at_hand = |id: NodeId| {
        let weight = graph.nodes[id].op.weight();
        graph.section(id).block.is_none() && weight.is_none_or(|x| context.weights.shape(x).is_ok())
    };
    let stretches = recording.records().map(|(id, _)| context.stretch(id).nodes);
    let mut lacking = stretches.filter_map(|nodes| {
        (nodes.into_iter()).rfind(|&id| !recording.is_chosen(id) && !is_at_hand(id))
    });
    Some(format!(
        "--layers judges blocks from their inputs, and the trace lacks {}: record it at every step.",
        graph.nodes[lacking.next()?].names.last()?
    ))
}

/// A doubt, if no checkpoint comes after some operation of a chosen block.
pub fn unspanned(context: &ReplayContext, account: &Account) -> Option<String> {
    let (graph, recording) = (context.graph, context.recording);
    recording.form.layers.as_ref()?;
    let is_missed = |&id: &NodeId| {
        recording.is_chosen(id)
            && !account.fed[graph.nodes[id].sequence].is_empty()
            && graph.nodes[id].last_reader > id
            && account.standings[id] == Standing::Unspanned
    };
    let ids = (0..graph.nodes.len()).filter(is_missed);
    let blocks =
        std::collections::BTreeSet::from_iter(ids.filter_map(|id| graph.section(id).block));
    (!blocks.is_empty()).then(|| {
        format!(
            "No checkpoint vouches for all of {}, which --layers names: record each block's output.",
            numbered("block", &Vec::from_iter(blocks))
        )
    })
}
