//! Matches a trace's names to a model's, through the prefix that a wrapper may have put on them.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};

use super::record::OTHER_MODEL;
use crate::reference::{Graph, NodeId, block};
use crate::trace::Trace;

pub struct Names<'a> {
    /// For each of the model's names that the trace has, the trace's spelling.
    pub stored: HashMap<String, &'a str>,
    pub unknown: Vec<&'a str>,
    pub prefix: Option<Prefix<'a>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix<'a> {
    /// What it stands in place of: the path of the model's stack, or nothing.
    pub restored: &'a str,
    /// Such as `module.`, or `model.language_model.`.
    pub dropped: &'a str,
}

impl Prefix<'_> {
    /// The model's spelling of a name that has this prefix.
    fn undo(self, name: &str) -> Option<String> {
        Some([self.restored, name.strip_prefix(self.dropped)?].concat())
    }
}

impl<'a> Names<'a> {
    pub fn of(trace: &'a Trace, graph: &'a Graph) -> Self {
        let (known, names) = (graph.by_name(), trace.names());
        let prefix = prefix(&names, &known, stack_path(graph));
        let (mut stored, mut unknown) = (HashMap::new(), Vec::new());
        for name in names {
            let mut spellings = [name.to_owned()]
                .into_iter()
                .chain(prefix.and_then(|prefix| prefix.undo(name)));
            match spellings.find(|spelling| known.contains_key(spelling.as_str())) {
                Some(own) => drop(stored.insert(own, name)),
                None => unknown.push(name),
            }
        }
        Self {
            stored,
            unknown,
            prefix,
        }
    }

    pub fn refuse_other_blocks(&self, graph: &Graph) -> Result<()> {
        let known = graph.by_name();
        for name in &self.unknown {
            let bare = self.prefix.and_then(|prefix| prefix.undo(name));
            let bare = bare.as_deref().unwrap_or(name);
            let first = in_first_block(bare).and_then(|first| known.get(first.as_str()).copied());
            // Blocks may differ, so a name that the first one has can be unknown in another.
            let is_beyond = |first: NodeId| {
                let place = (graph.section(first).stack, block(bare));
                (graph.sections.iter()).all(|section| (section.stack, section.block) != place)
            };
            ensure!(
                !first.is_some_and(is_beyond),
                "the trace holds {name}, a block that this model does not have, so {OTHER_MODEL}"
            );
        }
        Ok(())
    }
}

/// What the names of the last stack's list of blocks begin with, such as `model.`.
fn stack_path(graph: &Graph) -> &str {
    let name = (graph.nodes.iter().map(|node| node.name())).rfind(|name| block(name).is_some());
    let name = name
        .filter(|_| graph.start_token.is_none())
        .unwrap_or_default();
    let segments = name
        .split_inclusive('.')
        .take_while(|segment| block(segment).is_none());
    let lengths = Vec::from_iter(segments.map(str::len));
    &name[..lengths.iter().rev().skip(1).sum()]
}

/// The one prefix without which the most unknown names are the model's. One that doubles a name
/// which the trace has bare belongs to a second model, such as a draft.
fn prefix<'a>(
    names: &[&'a str],
    known: &HashMap<&str, NodeId>,
    stack: &'a str,
) -> Option<Prefix<'a>> {
    let stacks = [""].into_iter().chain((!stack.is_empty()).then_some(stack));
    let mut counts = BTreeMap::<Prefix, Option<usize>>::new();
    for name in names.iter().filter(|name| !known.contains_key(*name)) {
        let ends = [0]
            .into_iter()
            .chain(name.match_indices('.').map(|(at, _)| at + 1));
        for (dropped, rest) in ends.map(|end| name.split_at(end)) {
            // A module within a block is no wrapper, though it may be called `norm`.
            let restorable = stacks.clone().filter(|_| block(dropped).is_none());
            for restored in restorable {
                let own = [restored, rest].concat();
                if known.contains_key(own.as_str()) {
                    let count = counts
                        .entry(Prefix { restored, dropped })
                        .or_insert(Some(0));
                    *count = count
                        .filter(|_| names.binary_search(&own.as_str()).is_err())
                        .map(|n| n + 1);
                }
            }
        }
    }
    let most = counts.values().flatten().max()?;
    let mut best = counts
        .iter()
        .filter(|(_, count)| count.as_ref() == Some(most));
    let (first, _) = best.next()?;
    best.all(|(other, _)| other.restored != first.restored)
        .then_some(*first)
}

/// `name` with its first number, which counts blocks, set to 0.
fn in_first_block(name: &str) -> Option<String> {
    let mut segments: Vec<&str> = name.split('.').collect();
    *segments
        .iter_mut()
        .find(|segment| segment.parse::<usize>().is_ok())? = "0";
    Some(segments.join("."))
}
