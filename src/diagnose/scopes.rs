//! Where on a stretch a bug might be: everywhere, in one kind of layer, or in one layer.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use super::bugs::Bug;
use super::hypothesis::Hypothesis;
use crate::judge::{Assessment, ReplayContext};
use crate::reference::{NodeId, Op, kinds};
use crate::replay::Recorded;

/// A stretch, and what is replayed for the residuals of its sublayers where the trace lacks them.
pub fn with_residuals(context: &ReplayContext, assessment: &Assessment) -> Vec<NodeId> {
    let mut nodes = BTreeSet::from_iter(assessment.stretch.nodes.iter().copied());
    for &id in &assessment.stretch.nodes {
        let is_summed = matches!(
            context.graph.nodes[id].op,
            Op::RowLinear { .. } | Op::AllReduce
        );
        let residual = context.graph.section(id).residual;
        if let Some(x) =
            residual.filter(|&x| is_summed && !context.is_known(x) && !nodes.contains(&x))
        {
            nodes.extend(context.stretch(x).nodes);
        }
    }
    nodes.into_iter().collect()
}

/// A bug at each likely set of places among `stretch`, with how unlikely that is, from 0 up.
pub fn hypotheses(
    context: &ReplayContext,
    stretch: &[NodeId],
    bug: &Arc<dyn Bug>,
) -> Vec<(usize, Hypothesis)> {
    let graph = context.graph;
    let sites: Vec<NodeId> = stretch
        .iter()
        .copied()
        .filter(|&id| bug.applies(&context.step(id)))
        .collect();
    let selections = if bug.picks_weights() {
        weight_selections(context, &sites)
    } else {
        vec![(0, sites)]
    };

    // A bug in code is in every layer that runs that code, so the wide scopes come first.
    type Key = (Option<usize>, Option<usize>, String);
    let kind = |id: NodeId| graph.section(id).kind.to_owned();
    // Routed and shared experts often have one all-reduce between them.
    let is_mixture =
        |id: NodeId| [kinds::EXPERTS, kinds::SHARED_EXPERT].contains(&graph.section(id).kind);
    let stack = |id: NodeId| Some(graph.section(id).stack);
    // Gemma has a second norm in each sublayer, which follows the all-reduce.
    let side = |id: NodeId| match (&graph.nodes[id].op, &graph.nodes[id].inputs[..]) {
        (Op::RmsNorm { .. }, &[x]) if graph.nodes[x].op == Op::AllReduce => "after".to_owned(),
        _ => String::new(),
    };
    let scopes: [(usize, &dyn Fn(NodeId) -> Key); 10] = [
        (0, &|_| (None, None, String::new())),
        (1, &|id| (stack(id), None, String::new())),
        (1, &|id| {
            (
                None,
                None,
                format!("{:?}", graph.section(id).axis.map(|axis| axis.kind)),
            )
        }),
        (2, &|id| (None, None, kind(id))),
        (2, &|id| (stack(id), None, kind(id))),
        (2, &|id| (None, None, side(id))),
        (1, &|id| (None, None, is_mixture(id).to_string())),
        (3, &|id| {
            (None, Some(graph.nodes[id].section), String::new())
        }),
        (4, &|id| (None, Some(graph.nodes[id].section), side(id))),
        (4, &|id| (stack(id), graph.section(id).block, String::new())),
    ];

    let mut found = Vec::new();
    for (rarity, sites) in selections {
        for (narrowness, key) in scopes {
            let mut groups: BTreeMap<Key, Vec<NodeId>> = BTreeMap::new();
            sites
                .iter()
                .for_each(|&id| groups.entry(key(id)).or_default().push(id));
            found.extend(
                groups
                    .into_values()
                    .map(|sites| (bug.rarity() + rarity + narrowness, sites)),
            );
        }
    }
    found.retain(|(_, sites)| bug.suits(graph, sites));
    found.sort();
    let mut seen = HashSet::new();
    found.retain(|(_, sites)| seen.insert(sites.clone()));
    found
        .into_iter()
        .map(|(rarity, sites)| (rarity, Hypothesis::new(Arc::clone(bug), sites)))
        .collect()
}

/// All of a sublayer's weights, its input projections, its first, or one by name. The head is
/// loaded by other code than the blocks.
fn weight_selections(context: &ReplayContext, sites: &[NodeId]) -> Vec<(usize, Vec<NodeId>)> {
    let graph = context.graph;
    let in_blocks = |keep: &dyn Fn(NodeId) -> bool| {
        sites
            .iter()
            .copied()
            .filter(|&id| graph.section(id).block.is_some() && keep(id))
            .collect()
    };
    let is_projection = |id: NodeId| matches!(graph.nodes[id].op, Op::ColumnLinear { .. });
    let is_first =
        |id: NodeId| graph.siblings(id).find(|&sibling| is_projection(sibling)) == Some(id);

    let mut by_role: BTreeMap<_, Vec<NodeId>> = BTreeMap::new();
    sites
        .iter()
        .for_each(|&id| by_role.entry(&graph.nodes[id].role).or_default().push(id));
    let common = [
        (0, in_blocks(&|_| true)),
        (0, in_blocks(&is_first)),
        (1, in_blocks(&is_projection)),
    ];
    common
        .into_iter()
        .chain(by_role.into_values().map(|sites| (1, sites)))
        .collect()
}
