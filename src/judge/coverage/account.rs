//! What the run computed, and how much of that was judged: operations by positions by ranks.
//!
//! A checkpoint vouches for the operations on its stretch, at its positions, and through attention
//! for the keys and values that those see. A shard or partial sum does so only where every rank
//! recorded its own.

use std::collections::{BTreeMap, BTreeSet};

use crate::judge::context::ReplayContext;
use crate::outcome::Status;
use crate::reference::{Batch, NodeId, Op, Reach};
use crate::trace::Piece;

type Positions = BTreeSet<usize>;

/// How one operation fared.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// At every position that the run's output depends on.
    Judged,
    /// Compared at all those, but on a stretch where anything could pass as noise.
    Unjudged,
    /// Compared at some of them.
    Incomplete,
    /// No checkpoint comes after it.
    Unspanned,
}

pub struct Account {
    /// One for each node.
    pub standings: Vec<Standing>,
    /// The checkpoints that were themselves judged wherever they matter.
    pub checkpoints: BTreeSet<NodeId>,
    /// For each stack, the positions that were fed.
    pub fed: Vec<Positions>,
    /// For each stack, those at which an operation of a block is vouched for by nothing.
    pub missed: Vec<Positions>,
    /// The last token is listed, and nothing shows whether it was fed.
    pub lacks_last_token: bool,
}

/// What is known of one node, from the nodes after it.
#[derive(Default, Clone)]
struct Entry {
    needed: Positions,
    compared: Positions,
    judged: Positions,
}

impl Account {
    /// `batch` has all of the run's tokens, and `statuses` each checkpoint that was compared.
    pub fn new(
        context: &ReplayContext,
        batch: &Batch,
        statuses: &BTreeMap<NodeId, Status>,
    ) -> Self {
        let (graph, recording) = (context.graph, context.recording);
        let columns = |live: &ndarray::Array2<bool>| {
            Positions::from_iter(
                (0..live.ncols()).filter(|&t| live.column(t).iter().any(|&live| live)),
            )
        };
        let mut fed = Vec::from_iter(batch.sequences.iter().map(|fed| columns(&fed.live)));
        let (last, chosen) = (
            fed.len() - 1,
            columns(&batch.chosen.mapv(|id| id.is_some())),
        );

        // The last token chosen is often listed, although it was never fed.
        let length = batch.sequences[last].ids.ncols();
        let is_one_short = recording.batch.sequences[last].ids.ncols() + 1 == length;
        let lacks_last_token = is_one_short && chosen.is_empty();
        // A decoder may be given some tokens before it chooses any.
        let listed = |b: usize| batch.chosen.row(b).iter().position(Option::is_some);
        let rows = recording.first_choices.iter().enumerate();
        let mut first_choices = Vec::from_iter(rows.map(|(b, &first)| listed(b).unwrap_or(first)));
        if length > 1 && !chosen.contains(&(length - 1)) && (is_one_short || !chosen.is_empty()) {
            fed[last].remove(&(length - 1));
            first_choices
                .iter_mut()
                .for_each(|first| *first = (length - 2).min(*first));
        }
        if let Some(end) = recording.form.end {
            fed[last].split_off(&end);
        }

        // The run's output: the logits from which it chose, or else that of the last stack that ran.
        let mut entries = BTreeMap::<NodeId, Entry>::new();
        let live = &batch.sequences[last].live;
        let is_choice =
            |&t: &usize| (0..live.nrows()).any(|b| live[[b, t]] && t >= first_choices[b]);
        entries.entry(graph.logits()).or_default().needed =
            fed[last].iter().copied().filter(is_choice).collect();
        if last > 0 {
            let encoded = (0..graph.nodes.len()).rfind(|&id| graph.section(id).stack == last - 1);
            entries
                .entry(encoded.unwrap_or(0))
                .or_default()
                .needed
                .clone_from(&fed[last - 1]);
        }

        let mut account = Self {
            standings: vec![Standing::Unspanned; graph.nodes.len()],
            checkpoints: BTreeSet::new(),
            missed: vec![Positions::new(); fed.len()],
            fed,
            lacks_last_token,
        };
        for (id, node) in graph.nodes.iter().enumerate().rev() {
            let mut entry = entries.remove(&id).unwrap_or_default();
            if let Some(status) = statuses.get(&id) {
                let mut own = recorded(context, id);
                own.retain(|t| {
                    if node.op == Op::LogProb {
                        chosen.contains(t)
                    } else {
                        account.fed[node.sequence].contains(t)
                    }
                });
                // Later checkpoints go on from these values, and say nothing of how they came about.
                entry.judged.retain(|t| !own.contains(t));
                entry.compared.extend(&own);
                if matches!(status, Status::Ok | Status::Wrong) {
                    entry.judged.extend(&own);
                    let needed = if node.op == Op::LogProb {
                        &chosen
                    } else {
                        &entry.needed
                    };
                    account
                        .checkpoints
                        .extend((!own.is_empty() && needed.is_subset(&own)).then_some(id));
                }
            }
            if !recording.is_chosen(id) {
                (entry.compared, entry.judged) = Default::default();
            }
            account.enter(context, id, &entry);
            for (index, &input) in node.inputs.iter().enumerate() {
                let keys = &account.fed[graph.nodes[input].sequence];
                let before = entries.entry(input).or_default();
                for (from, to) in [
                    (&entry.needed, &mut before.needed),
                    (&entry.compared, &mut before.compared),
                    (&entry.judged, &mut before.judged),
                ] {
                    match (graph.reach(id, index), from.last()) {
                        (Reach::Earlier, Some(last)) => to.extend(keys.range(..=last)),
                        (Reach::All, Some(_)) => to.extend(keys),
                        _ => to.extend(from),
                    }
                }
            }
        }
        account
    }

    fn enter(&mut self, context: &ReplayContext, id: NodeId, entry: &Entry) {
        if entry.compared.is_empty() {
            return;
        }
        self.standings[id] = if !entry.needed.is_subset(&entry.compared) {
            if context.graph.section(id).block.is_some() {
                let missed = &mut self.missed[context.graph.nodes[id].sequence];
                missed.extend(entry.needed.difference(&entry.compared));
            }
            Standing::Incomplete
        } else if entry.needed.is_subset(&entry.judged) && !entry.judged.is_empty() {
            Standing::Judged
        } else {
            Standing::Unjudged
        };
    }
}

/// The positions at which the trace has all of a node.
fn recorded(context: &ReplayContext, id: NodeId) -> Positions {
    let Some(record) = context.record(id) else {
        return Positions::new();
    };
    let mut positions = Positions::from_iter(record.positions());
    let lacks_positions = record.lacks_positions();
    for rank in (0..context.ranks()).filter(|&rank| {
        context.is_private(id) && !context.is_idle(id, rank) && lacks_positions(rank)
    }) {
        let own = Positions::from_iter(record.of(rank).iter().flat_map(Piece::positions));
        positions.retain(|t| own.contains(t));
    }
    positions
}
