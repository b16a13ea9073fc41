//! Pipeline stages: groups of ranks that hold different blocks.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::record::{Held, Record};
use crate::reference::{Graph, Op, Placement};
use crate::trace::Trace;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Stages {
    /// The ranks of each stage. All have as many.
    groups: Vec<Vec<usize>>,
    /// The stage of each section of the graph.
    of_section: Vec<usize>,
}

impl Stages {
    /// `records` has one entry for each node, with the trace's own numbers for ranks.
    pub fn infer(graph: &Graph, records: &[Option<Record>], trace: &Trace) -> Self {
        // A stage may also record the block output that it receives.
        let holders = |is_output: bool| {
            let mut blocks = BTreeMap::<_, BTreeSet<usize>>::new();
            for (id, record) in records.iter().enumerate() {
                let section = graph.section(id);
                if let Some((record, block)) = record.as_ref().zip(section.block)
                    && (graph.nodes[id].op == Op::Add) == is_output
                {
                    let ranks = record.ranks.iter().map(|(rank, _)| *rank);
                    blocks
                        .entry((section.stack, block))
                        .or_default()
                        .extend(ranks);
                }
            }
            blocks
        };
        let mut blocks = holders(true);
        blocks.extend(holders(false));
        let seen = merge(blocks.values());
        let size = last_stage_alone(graph, records, trace)
            .or_else(|| size_by_shards(graph, records, trace).filter(|_| seen.len() == 1));
        let groups = match size {
            Some(size) => consecutive(trace.world_size, size),
            None => complete(seen, trace.world_size),
        };

        let stage = |rank: &usize| groups.iter().position(|group| group.contains(rank));
        let mut of_section = Vec::from_iter(
            graph
                .sections
                .iter()
                .map(|section| stage(blocks.get(&(section.stack, section.block?))?.first()?)),
        );
        for (node, record) in graph.nodes.iter().zip(records) {
            let first = record
                .as_ref()
                .and_then(|record| stage(&record.ranks.first()?.0));
            of_section[node.section] = of_section[node.section].or(first);
        }
        // A section of which nothing is recorded goes with the next that is, or else with the last.
        let mut next = of_section
            .iter()
            .rev()
            .find_map(|&stage| stage)
            .unwrap_or(0);
        let mut of_section = Vec::from_iter(of_section.into_iter().rev().map(|stage| {
            next = stage.unwrap_or(next);
            next
        }));
        of_section.reverse();
        Self { groups, of_section }
    }

    /// Whether stages that were read from a file can be those of this graph and trace.
    pub fn fit(&self, graph: &Graph, world_size: usize) -> bool {
        let is_group = |group: &Vec<usize>| group.len() == self.ranks() && group.is_sorted();
        self.of_section.len() == graph.sections.len()
            && self
                .of_section
                .iter()
                .all(|&stage| stage < self.groups.len())
            && self.groups.iter().all(is_group)
            && self.groups.len() * self.ranks() == world_size
    }

    pub fn count(&self) -> usize {
        self.groups.len()
    }

    /// The ranks in each stage.
    pub fn ranks(&self) -> usize {
        self.groups.first().map_or(0, Vec::len)
    }

    /// Whether a rank's stage recorded nothing, and comes before one that did.
    pub fn is_spanned(&self, rank: usize, present: &[usize]) -> bool {
        let has_any = |group: &Vec<usize>| group.iter().any(|rank| present.contains(rank));
        let mut from_own = self
            .groups
            .iter()
            .skip_while(|group| !group.contains(&rank));
        from_own.next().is_some_and(|own| !has_any(own)) && from_own.any(has_any)
    }

    /// The ranks that compute a section.
    pub fn of(&self, section: usize) -> &[usize] {
        &self.groups[self.of_section[section]]
    }

    /// What the section's own stage holds, with its ranks counted from 0.
    pub fn within(&self, section: usize, held: Held) -> Held {
        let own = |(rank, pieces)| Some((self.of(section).binary_search(&rank).ok()?, pieces));
        held.into_iter().filter_map(own).collect()
    }
}

/// The ranks of a stage, if only the last one recorded anything after the embedding, as with logits
/// alone. The other ranks must have left files, and the last ones must lack no shard.
fn last_stage_alone(graph: &Graph, records: &[Option<Record>], trace: &Trace) -> Option<usize> {
    let records = records
        .iter()
        .enumerate()
        .filter_map(|(id, record)| Some((id, record.as_ref()?)));
    let later = records.filter(|&(id, _)| !graph.nodes[id].inputs.is_empty());
    let first = later.clone().map(|(_, record)| record.ranks[0].0).min()?;
    let size = trace.world_size - first;
    let is_complete = |(id, record): (usize, &Record)| {
        let (node, section) = (&graph.nodes[id], graph.section(id));
        (section.stack, section.block) != (0, Some(0))
            && record.total_width() >= node.width
            && (node.placement != Placement::Partial || size > 1)
    };
    let fits =
        first > 0 && first.is_multiple_of(size) && (0..first).all(|rank| trace.has_rank(rank));
    (fits && later.clone().all(is_complete)).then_some(size)
}

/// The ranks of a stage, if the shards of fewer than all ranks add up to a block's whole tensor.
/// Every rank must have left a file, and no value may be held across two stages.
fn size_by_shards(graph: &Graph, records: &[Option<Record>], trace: &Trace) -> Option<usize> {
    let mut records = (graph.nodes.iter().zip(records))
        .filter_map(|(node, record)| Some((node, record.as_ref()?)));
    let (_, whole) = records.clone().find(|(node, record)| {
        graph.sections[node.section].block.is_some()
            && node.placement == Placement::Split
            && !node.is_derived()
            && record.ranks.len() > 1
            && record.total_width() == node.width
    })?;
    let size = whole.ranks.len();
    let stage = |(rank, _): &(usize, _)| rank / size;
    let fits = trace.world_size.is_multiple_of(size)
        && (0..trace.world_size).all(|rank| trace.has_rank(rank))
        && records
            .all(|(_, record)| record.ranks.first().map(stage) == record.ranks.last().map(stage));
    fits.then_some(size)
}

/// Joins the sets that share a rank.
fn merge<'a>(sets: impl Iterator<Item = &'a BTreeSet<usize>>) -> Vec<BTreeSet<usize>> {
    let mut groups: Vec<BTreeSet<usize>> = Vec::new();
    for set in sets {
        let joined = groups.extract_if(.., |group| !group.is_disjoint(set));
        let joined = joined.flatten().chain(set.iter().copied()).collect();
        groups.push(joined);
    }
    groups.sort();
    groups
}

/// Equal stages that hold every rank, and keep the `seen` groups apart. One, if there are no such.
fn complete(seen: Vec<BTreeSet<usize>>, world_size: usize) -> Vec<Vec<usize>> {
    let is_complete = |group: &BTreeSet<usize>| group.len() * seen.len() == world_size;
    if !seen.is_empty() && seen.iter().all(is_complete) {
        return seen.into_iter().map(Vec::from_iter).collect();
    }
    // Some ranks left nothing. Engines number the ranks of a stage consecutively.
    let separates = |&size: &usize| {
        let stages =
            |group: &BTreeSet<usize>| BTreeSet::from_iter(group.iter().map(|rank| rank / size));
        let all = BTreeSet::from_iter(seen.iter().flat_map(stages));
        world_size.is_multiple_of(size)
            && all.len() == seen.len()
            && seen.iter().all(|group| stages(group).len() == 1)
    };
    let size = (1..=world_size).rev().find(separates).unwrap_or(world_size);
    consecutive(world_size, size)
}

fn consecutive(world_size: usize, size: usize) -> Vec<Vec<usize>> {
    let ranks = Vec::from_iter(0..world_size);
    ranks.chunks(size).map(<[usize]>::to_vec).collect()
}
