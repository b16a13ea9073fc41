//! Which tensors and weights the judging and diagnosis of one finding read.

use std::collections::BTreeSet;

use crate::judge::ReplayContext;
use crate::model::Selection;
use crate::model::shard::share;
use crate::outcome::{Evidence, Finding};
use crate::reference::{NodeId, Op};
use crate::replay::Recorded;

pub struct Needs {
    /// The nodes whose records are read, where the trace has them.
    pub nodes: BTreeSet<NodeId>,
    pub weights: Selection,
}

impl Needs {
    /// `id` is the finding's checkpoint, or `None` if it is about the tokens.
    pub fn of(context: &ReplayContext, id: Option<NodeId>, finding: &Finding) -> Self {
        let graph = context.graph;
        let (mut nodes, mut computed) = (BTreeSet::new(), BTreeSet::new());
        let mut replay = |id: NodeId, even_if_known: bool| {
            nodes.insert(id);
            if (even_if_known || !context.is_known(id)) && !computed.contains(&id) {
                let stretch = context.stretch(id);
                nodes.extend(stretch.starts.iter().chain(&stretch.nodes));
                computed.extend(stretch.nodes);
            }
        };
        match id {
            None => replay(graph.logits(), false),
            Some(id) => {
                replay(id, true);
                // A suspected bug may add the residual to these too early.
                for step in context.stretch(id).nodes {
                    if matches!(graph.nodes[step].op, Op::RowLinear { .. } | Op::AllReduce) {
                        graph.section(step).residual.inspect(|&x| replay(x, false));
                    }
                }
            }
        }

        // Evidence can rest on a tensor or a layer elsewhere.
        let (known, mut cited) = (graph.by_name(), BTreeSet::new());
        for evidence in &finding.evidence {
            let node = |name| context.recording.named(name).or(known.get(name).copied());
            let id = evidence.rests_on().and_then(node);
            if let (Evidence::Earlier { .. }, Some(id)) = (evidence, id) {
                replay(id, false);
            }
            cited.extend(id);
        }
        nodes.extend(&cited);

        // A weight may be fused with, or mistaken for, the others of its sublayer.
        let sections: BTreeSet<usize> = computed.iter().map(|&x| graph.nodes[x].section).collect();
        let mut weighted = computed.clone();
        for &id in computed.union(&cited) {
            let is_linear = graph.nodes[id].op.is_linear();
            if is_linear || sections.len() > 1 || cited.contains(&id) {
                weighted.extend(graph.siblings(id));
            }
        }
        Self {
            nodes,
            weights: weights(context, &weighted),
        }
    }
}

fn weights(context: &ReplayContext, nodes: &BTreeSet<NodeId>) -> Selection {
    let mut selection = Selection::new();
    for &id in nodes {
        let op = &context.graph.nodes[id].op;
        let whole = match op {
            Op::Embed { weight, .. } => {
                let rows = selection.entry(weight.clone()).or_default();
                let rows = rows.get_or_insert_default();
                rows.extend(embedding_rows(context, id));
                rows.sort_unstable();
                rows.dedup();
                None
            }
            Op::Attend(attention) => attention.bias.as_ref().map(|bias| bias.table.as_str()),
            Op::Module { .. } | Op::Experts { .. } => {
                let own = context
                    .graph
                    .module(id)
                    .into_iter()
                    .flat_map(|module| &module.weights);
                selection.extend(own.map(|name| (name.clone(), None)));
                None
            }
            _ => op.weight(),
        };
        let names = whole
            .into_iter()
            .chain(context.graph.nodes[id].bias.as_deref());
        selection.extend(names.map(|name| (name.to_owned(), None)));
    }
    selection
}

/// The tokens' rows, and those at the ends of each rank's share, which a missing mask lets in.
fn embedding_rows(context: &ReplayContext, id: NodeId) -> Vec<usize> {
    let (vocabulary, ranks) = (context.model.config.sizes.vocab_size, context.ranks());
    let shares = (0..ranks.min(vocabulary)).map(|rank| share(vocabulary, ranks, rank));
    let tokens = context.step(id).sequence().ids.iter();
    shares
        .flat_map(|own| [own.start, own.end - 1])
        .chain(tokens.map(|&token| token as usize))
        .collect()
}
