//! Query heads that meet the wrong key/value head of those that their rank holds.

use anyhow::Result;

use super::attention::attention;
use super::bug::{Bug, Bugs, Description, boxed, in_words};
use crate::replay::{Call, Step, Value};

pub const CAUSE: &str = "kv-head-mapping";

pub fn all() -> Bugs {
    boxed([false, true].map(|counts_all| Modulo { counts_all }))
}

/// Query heads take turns at the rank's key/value heads, and do not share them in runs.
struct Modulo {
    /// The turn goes by a head's index in the model, and not by its index on the rank.
    counts_all: bool,
}

pub fn group(step: &Step) -> usize {
    step.graph.nodes[step.node().inputs[1]].group
}

impl Modulo {
    /// The key/value head that a query head meets.
    fn partner(&self, step: &Step, rank: usize, head: usize) -> usize {
        let width = step.head_width();
        let held = step.layout.grouped(rank, group(step), width);
        let own = step.heads(rank);
        let local = own.iter().position(|&other| other == head);
        let turn = local.filter(|_| !self.counts_all).unwrap_or(head);
        held[turn * width % held.len()] / width
    }

    /// `(rank, query head, its wrong partner)`
    fn mismatches(&self, step: &Step) -> Vec<(usize, usize, usize)> {
        let mut found = Vec::new();
        if attention(step).is_ok() {
            for rank in 0..step.ranks() {
                let heads = step.heads(rank).into_iter();
                let pairs = heads.map(|head| (rank, head, self.partner(step, rank, head)));
                found.extend(pairs.filter(|&(_, head, partner)| partner != head / group(step)));
            }
        }
        found
    }
}

impl Bug for Modulo {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn applies(&self, step: &Step) -> bool {
        attention(step).is_ok() && group(step) > 1 && !self.mismatches(step).is_empty()
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let partner = |rank, head| self.partner(step, rank, head);
        let paired = calls.iter().map(|call| step.paired(call, partner));
        step.run(&paired.collect::<Vec<_>>())
    }

    fn describe(&self, step: &Step) -> Description {
        let mismatches = self.mismatches(step);
        let mut blamed_ranks: Vec<usize> = mismatches.iter().map(|found| found.0).collect();
        blamed_ranks.dedup();
        let example = mismatches.first().map(|(_, head, partner)| {
            let right = head / group(step);
            format!(": query head {head} meets {partner} in place of {right}")
        });
        Description {
            mistake: format!(
                "On {}, query heads take turns at the key/value heads, and do not share them in runs{}.",
                in_words(step, &blamed_ranks),
                example.unwrap_or_default()
            ),
            blamed_ranks,
            advice: "Query head h needs key/value head h / (heads / key/value heads). Look for a remainder in place of that quotient, or for repeat in place of repeat_interleave.",
        }
    }

    fn reweighs(&self) -> bool {
        false
    }

    fn rarity(&self) -> usize {
        usize::from(self.counts_all)
    }
}
