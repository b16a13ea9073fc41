//! From the outline of a transformers model to its graph.
//!
//! The outline knows no ranks. How engines shard a model follows from its data flow: the last
//! linear layer of a sublayer is row-parallel, and the linear layers that feed it are
//! column-parallel.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::build::{EXACT_POSITIONS, reachable};
use super::graph::{Axis, AxisKind, Graph, Node, NodeId, Op, Placement, Section, block, kinds};
use crate::model::Config;
use crate::model::transformers::{Module, ModuleOp, Transformers};

pub fn graph(config: &Config, model: &Arc<Transformers>) -> Graph {
    let outline = &model.outline;
    let flow = Flow(&outline.nodes);
    let horizons = [EXACT_POSITIONS].into_iter().chain(outline.window);
    let mut graph = Graph {
        stacks: match config.start_token {
            Some(_) => vec!["encoder", "decoder"],
            None => vec!["model"],
        },
        start_token: config.start_token,
        horizons: reachable(horizons.collect()),
        readings: config.readings.clone(),
        transformers: Some(Arc::clone(model)),
        ..Graph::default()
    };
    let sublayers = flow.sublayers(outline.heads);
    // The node of each module, and the stack that is running.
    let (mut ids, mut stack) = (Vec::<NodeId>::new(), 0);
    let (head, mut current) = (flow.head(), None);
    for (index, module) in outline.nodes.iter().enumerate() {
        stack = stack.max(module.sequence);
        let (block, last) = (flow.block(index), graph.sections.last());
        let goes_on = last.is_some_and(|last| (last.stack, last.block) == (stack, block));
        let opened = sublayers.get(&index);
        if index <= head && (opened.is_some() || !goes_on || block.is_none()) {
            current = opened;
            let section = flow.section(index, opened, index == head);
            graph.sections.push(Section { stack, ..section });
        }
        let inputs = module.inputs.iter().map(|&input| ids[input]).collect();
        let is_split = index >= head || current.is_some_and(|own| own.split.contains(&index));
        let is_summed = current.is_some_and(|own| own.last == index);
        ids.push(add(&mut graph, module, index, inputs, is_split, is_summed));
    }
    let logits = graph.nodes.len() - 1;
    graph.push(Node {
        names: vec!["token_logprobs".to_owned()],
        role: "log-probabilities".to_owned(),
        sequence: stack,
        ..Node::new(Op::LogProb, vec![logits], 1, Placement::Whole)
    });
    graph
}

/// Adds a module's node to the last section, and its all-reduce if it `is_summed` over ranks.
fn add(
    graph: &mut Graph,
    module: &Module,
    index: usize,
    inputs: Vec<NodeId>,
    is_split: bool,
    is_summed: bool,
) -> NodeId {
    let section = graph.sections.len() - 1;
    let (name, leaf) = (&module.names[0], leaf(&module.names[0]));
    let is_earlier = |id: NodeId| graph.nodes[id].section < section;
    let (op, role) = match &module.op {
        ModuleOp::Embedding { weight } => {
            let (weight, scale) = (weight.clone(), 1.0);
            (Op::Embed { weight, scale }, "")
        }
        ModuleOp::Linear { weight, .. } if is_summed => {
            let weight = weight.clone();
            (Op::RowLinear { weight }, "partial sum")
        }
        ModuleOp::Linear { weight, .. } => {
            let (weight, scale) = (weight.clone(), 1.0);
            (Op::ColumnLinear { weight, scale }, leaf)
        }
        ModuleOp::Add if is_earlier(inputs[0]) && graph.nodes[inputs[0]].op != Op::AllReduce => {
            graph.sections[section].residual.get_or_insert(inputs[0]);
            (Op::Add, "residual add")
        }
        ModuleOp::Add => (Op::OWN_CODE, leaf),
        ModuleOp::Choice => (Op::Choose, "choice of experts"),
        &ModuleOp::Experts { can_cut } => (Op::Experts { can_cut }, "partial sum"),
        &ModuleOp::Module { mixes, chooses, .. } => {
            let role = match graph.sections[section].kind {
                _ if leaf.parse::<usize>().is_ok() => "block output",
                _ if !is_split || !name.ends_with(".input") => leaf,
                kinds::SELF_ATTENTION | kinds::CROSS_ATTENTION => "attention",
                _ if mixes => leaf,
                _ => "activation",
            };
            (Op::Module { mixes, chooses }, role)
        }
    };
    let placement = match op {
        Op::RowLinear { .. } | Op::Experts { .. } => Placement::Partial,
        _ if is_split => Placement::Split,
        _ => Placement::Whole,
    };
    let mut node = Node {
        names: module.names.clone(),
        heads_first: module.heads_first,
        role: role.to_owned(),
        bias: match &module.op {
            ModuleOp::Linear { bias, .. } => bias.clone(),
            _ => None,
        },
        sequence: module.sequence,
        module: Some(index),
        ..Node::new(op, inputs, module.width, placement)
    };
    if let Some(axis) = graph.sections[section].axis.filter(|_| is_split) {
        let (group, unit_width) = axis.dealing(module.width);
        match &module.parts[..] {
            [] | [_] if unit_width == axis.unit_width => node.group = group,
            [] => node.parts = vec![module.width],
            parts => node.parts = parts.to_vec(),
        }
    }
    if placement != Placement::Partial {
        return graph.push(node);
    }
    let partial = graph.push(Node {
        names: vec![format!("{name}.partial")],
        ..node.clone()
    });
    graph.push(Node {
        role: "all-reduce".to_owned(),
        op: Op::AllReduce,
        inputs: vec![partial],
        placement: Placement::Whole,
        module: None,
        ..node
    })
}

/// The end of a name that tells it from its siblings, such as `q_proj` or `o_proj.input`.
fn leaf(name: &str) -> &str {
    let module = name.strip_suffix(".input").unwrap_or(name);
    &name[module.rfind('.').map_or(0, |dot| dot + 1)..]
}

fn parent(name: &str) -> &str {
    name.rsplit_once('.').map_or("", |(parent, _)| parent)
}

/// Modules whose result is summed over ranks.
struct Sublayer {
    /// The row-parallel layer, or the experts.
    last: usize,
    /// Those of which each rank computes its own columns.
    split: BTreeSet<usize>,
    kind: &'static str,
    axis: Axis,
}

/// Questions about an outline's modules, which are known by their indices.
struct Flow<'a>(&'a [Module]);

impl Flow<'_> {
    fn block(&self, index: usize) -> Option<usize> {
        block(&self.0[index].names[0])
    }

    fn precedes_blocks(&self, index: usize) -> bool {
        let mut inputs = self.0[index].inputs.iter();
        self.block(index).is_none() && inputs.all(|&input| self.precedes_blocks(input))
    }

    fn is_linear(&self, index: usize) -> bool {
        matches!(self.0[index].op, ModuleOp::Linear { .. })
    }

    /// Where the output head begins: at its product, if one step at most leads on to the logits.
    fn head(&self) -> usize {
        let logits = self.0.len() - 1;
        match self.0[logits].inputs[..] {
            [x] if x + 1 == logits && self.0[x].width == self.0[logits].width => {
                if self.is_linear(x) && !self.is_linear(logits) {
                    x
                } else {
                    logits
                }
            }
            _ => logits,
        }
    }

    /// The linear layers from `first` on that feed a module, and all between them and it.
    fn feeders(&self, index: usize, first: usize) -> BTreeSet<usize> {
        let mut ancestors = BTreeSet::from([index]);
        for at in (first..=index).rev() {
            if ancestors.contains(&at) && (at == index || !self.is_linear(at)) {
                ancestors.extend(self.0[at].inputs.iter().filter(|&&input| input >= first));
            }
        }
        let mut found = BTreeSet::new();
        for at in ancestors.into_iter().filter(|&at| at != index) {
            if self.is_linear(at) || self.0[at].inputs.iter().any(|x| found.contains(x)) {
                found.insert(at);
            }
        }
        found
    }

    /// By the module at which each begins.
    fn sublayers(&self, heads: Option<usize>) -> BTreeMap<usize, Sublayer> {
        let (mut found, mut first) = (BTreeMap::new(), 0);
        for index in 0..self.head() {
            if index > 0 && self.block(index) != self.block(index - 1) {
                first = index;
            }
            let is_mixture = |own: &Sublayer| self.block(own.last) == self.block(index);
            let sublayer = match self.0[index].op {
                ModuleOp::Experts { .. } => Some(self.experts(index, first)),
                ModuleOp::Linear { .. } if self.block(index).is_some() => {
                    self.row_parallel(index, first, heads)
                }
                _ => None,
            };
            if let Some((start, sublayer)) = sublayer {
                // A sublayer begins with its norm. The first of a block has all before it.
                let norm = self.0[start].inputs.first().filter(|&&x| {
                    x >= first && self.0[x].inputs.len() == 1 && !self.0[x].weights.is_empty()
                });
                let start = match found.values().next_back().is_some_and(is_mixture) {
                    true => norm.copied().unwrap_or(start),
                    false => first,
                };
                found.insert(start, sublayer);
                first = index + 1;
            }
        }
        found
    }

    fn experts(&self, index: usize, first: usize) -> (usize, Sublayer) {
        let ids = self.0[index].inputs[1];
        let scores = self.0[ids].inputs.first().copied().unwrap_or(ids);
        let start = self.feeders(ids, first).first().copied();
        let sublayer = Sublayer {
            last: index,
            split: BTreeSet::new(),
            kind: kinds::EXPERTS,
            axis: Axis {
                kind: AxisKind::Experts,
                units: self.0[scores].width,
                unit_width: 1,
            },
        };
        (start.unwrap_or(index), sublayer)
    }

    /// The sublayer that a linear layer ends, if it does, with the module at which that begins.
    fn row_parallel(
        &self,
        index: usize,
        first: usize,
        heads: Option<usize>,
    ) -> Option<(usize, Sublayer)> {
        let (module, mut split) = (&self.0[index], self.feeders(index, first));
        let input_width = |at: usize| self.0[self.0[at].inputs[0]].width;
        let start = (first..index).find(|&at| self.is_linear(at))?;
        let own = parent(&module.names[0]);
        // In a chain of low-rank projections, one may chance to be as wide as the residual.
        let mut later = (index + 1..self.head())
            .take_while(|&at| self.0[at].names[0].starts_with(own) && block(leaf(own)).is_none());
        let is_read = |at| self.is_linear(at) && self.feeders(at, first).contains(&index);
        let is_last = !split.is_empty() && !later.any(is_read);
        let is_wide = |at: usize| self.is_linear(at) && input_width(at) == module.width;
        if !is_last || !(first..index).any(is_wide) {
            return None;
        }
        // What feeds another column-parallel layer is needed whole, as DeepSeek's latents are.
        let linears = Vec::from_iter(split.iter().copied().filter(|&at| self.is_linear(at)));
        for at in linears {
            split = &split - &self.feeders(at, first);
        }
        let has = |is: fn(&ModuleOp) -> bool| split.iter().any(|&at| is(&self.0[at].op));
        let attends = has(|op| matches!(op, ModuleOp::Module { attends: true, .. }));
        let width = input_width(index);
        let heads = heads.filter(|&heads| attends && heads > 0 && width % heads == 0);
        let is_cross = split
            .iter()
            .any(|&at| self.0[at].sequence != module.sequence);
        let has_softmax = has(|op| {
            matches!(
                op,
                ModuleOp::Module {
                    has_softmax: true,
                    ..
                }
            )
        });
        let kind = match heads.filter(|_| has_softmax) {
            Some(_) if is_cross => kinds::CROSS_ATTENTION,
            Some(_) => kinds::SELF_ATTENTION,
            None if has(|op| matches!(op, ModuleOp::Module { mixes: true, .. })) => "token mixer",
            None if self.is_beside_experts(index) => kinds::SHARED_EXPERT,
            None => kinds::FEED_FORWARD,
        };
        let axis = Axis {
            kind: heads.map_or(AxisKind::Hidden, |_| AxisKind::Heads),
            units: heads.unwrap_or(width),
            unit_width: heads.map_or(1, |heads| width / heads),
        };
        let sublayer = Sublayer {
            last: index,
            split,
            kind,
            axis,
        };
        Some((start, sublayer))
    }

    /// Whether a module's result goes straight into a sum with that of routed experts.
    fn is_beside_experts(&self, index: usize) -> bool {
        let is_experts = |&at: &usize| matches!(self.0[at].op, ModuleOp::Experts { .. });
        let mut later = self.0[index..].iter();
        later.any(|sum| sum.inputs.contains(&index) && sum.inputs.iter().any(is_experts))
    }

    fn section(&self, index: usize, sublayer: Option<&Sublayer>, is_head: bool) -> Section {
        let (module, block) = (&self.0[index], self.block(index));
        let vocabulary = Axis {
            kind: AxisKind::Vocabulary,
            units: module.width,
            unit_width: 1,
        };
        let own = &module.names[0][..];
        let (name, kind, axis) = match sublayer {
            _ if is_head => (own, "output head", Some(vocabulary)),
            Some(sublayer) => {
                let last = &self.0[sublayer.last].names[0];
                // Several sublayers may have one parent: their block, or a mixture.
                (&last[..], sublayer.kind, Some(sublayer.axis))
            }
            None if block.is_some() => (own, "block", None),
            None if self.precedes_blocks(index) => (own, "embedding", None),
            None => (own, "final norm", None),
        };
        Section {
            name: name.to_owned(),
            kind,
            stack: 0,
            block: block.filter(|_| !is_head),
            axis,
            residual: None,
        }
    }
}
