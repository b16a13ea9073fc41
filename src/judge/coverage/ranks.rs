//! The doubts that come from ranks which left too little, or did not finish.

use std::collections::{BTreeSet, HashSet};

use crate::judge::context::ReplayContext;

use crate::reference::NodeId;
use crate::support::words::ranks;
use crate::trace::Trace;

/// `writers` are the ranks that were meant to write, and `absent` those of them that did not.
pub fn of_files(trace: &Trace, writers: &[usize], absent: &[usize]) -> Vec<String> {
    let (mut doubts, stale) = (trace.metadata.doubts.clone(), trace.ranks_of_other_runs());
    if !stale.is_empty() {
        doubts.push(format!("Files of {} are from another run, and were left out: record into an empty folder, and see that every rank starts.", ranks(&stale)));
    }
    let absent = Vec::from_iter(absent.iter().copied().filter(|rank| !stale.contains(rank)));
    if !absent.is_empty() {
        doubts.push(format!("The trace has nothing from {}: add the missing files, or list the ranks that write as recorded_ranks.", ranks(&absent)));
    }
    let present = writers
        .iter()
        .filter(|rank| !absent.contains(rank) && !stale.contains(rank));
    let (done, unfinished): (Vec<usize>, Vec<usize>) =
        present.partition(|&&rank| trace.is_done(rank));
    if trace.is_torn() {
        doubts.push(
            "A rank's last file is torn, so its data is incomplete: see why it stopped.".to_owned(),
        );
    } else if !unfinished.is_empty() && !done.is_empty() {
        doubts.push(format!(
            "There is no .done mark from {}, though others left one: see why it stopped.",
            ranks(&unfinished)
        ));
    } else if !unfinished.is_empty() && trace.metadata.marks_done {
        doubts.push(format!("The run did not finish: there is no .done mark from {}. See why it stopped, or copy the marks along with the trace.", ranks(&unfinished)));
    }
    doubts
}

/// The ranks that recorded any checkpoint.
pub fn present(context: &ReplayContext) -> Vec<usize> {
    let records = context.recording.records();
    let all = records
        .flat_map(|(id, record)| context.global_ranks(id, record.widths().map(|(rank, _)| rank)));
    Vec::from_iter(BTreeSet::from_iter(all))
}

pub fn doubts(context: &ReplayContext) -> Vec<String> {
    let (trace, present) = (context.recording.trace, present(context));
    let writers = trace.metadata.recorded_ranks.clone();
    let writers = writers.unwrap_or_else(|| (0..context.world_size()).collect());
    let mut absent = match present.is_empty() {
        true => trace.missing_ranks(),
        false => writers
            .iter()
            .copied()
            .filter(|rank| !present.contains(rank))
            .collect(),
    };
    absent.retain(|&rank| {
        !(trace.has_rank(rank) && context.recording.stages.is_spanned(rank, &present))
    });
    let mut doubts = of_files(trace, &writers, &absent);
    doubts.extend(first_gap(context, |rank| {
        writers.contains(&rank) && present.contains(&rank)
    }));
    doubts
}

/// A rank may leave a kind of whole tensor to another, but not stop recording one half way.
fn first_gap(context: &ReplayContext, writes: impl Fn(usize) -> bool) -> Option<String> {
    let (graph, recording) = (context.graph, context.recording);
    let kind = |id: NodeId| (graph.section(id).kind, &graph.nodes[id].role);
    let (mut usual, mut by_rows) = (HashSet::new(), HashSet::new());
    for (id, record) in recording.records() {
        usual.extend(record.widths().map(|(rank, _)| (rank, kind(id))));
        by_rows.extend(record.is_cut_by_rows.then(|| kind(id)));
    }
    // The account sees which positions no rank has of a value that they share out.
    let mut whole = recording
        .records()
        .filter(|&(id, _)| !by_rows.contains(&kind(id)));
    whole.find_map(|(id, record)| {
        let lacks_positions = record.lacks_positions();
        let lacks = |&rank: &usize| match record.of(rank) {
            [] if context.is_idle(id, rank) || context.record(id).is_none() => false,
            [] => context.is_private(id) || usual.contains(&(rank, kind(id))),
            _ => lacks_positions(rank),
        };
        let lacking = context.global_ranks(id, (0..context.ranks()).filter(lacks));
        let rank = lacking.into_iter().find(|&rank| writes(rank))?;
        Some(format!("Rank {rank} lacks all or part of {}, which another rank has: see why it stopped recording.", record.name))
    })
}
