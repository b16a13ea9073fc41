//! From a model's layers to its graph.

use super::graph::{Axis, AxisKind, Graph, Node, NodeId, Op, Placement, Section, kinds};
use crate::model::architecture::{Attention, Core, Linear, Norm, Projection, Stack, Sublayer};
use crate::model::rope::Scaling;
use crate::model::{Config, shard};
use crate::support::limits;

/// Up to here, bf16 holds every position exactly.
pub(super) const EXACT_POSITIONS: usize = 256;

/// A model's forward pass.
pub fn graph(config: &Config) -> Graph {
    if let Some(model) = &config.transformers {
        return super::outlined::graph(config, model);
    }
    let mut builder = Builder {
        config,
        graph: Graph {
            start_token: config.start_token,
            horizons: horizons(config),
            readings: config.readings.clone(),
            ..Graph::default()
        },
    };
    let mut output = None;
    for stack in &config.stacks {
        output = Some(builder.stack(stack, output));
    }
    builder.head(output.unwrap_or_default());
    builder.graph
}

fn horizons(config: &Config) -> Vec<usize> {
    let mut horizons = Vec::new();
    for attention in config.attentions() {
        if let Some(bias) = &attention.bias {
            // Two-sided buckets hold one distance each up to a quarter of their number.
            horizons.extend([bias.buckets / 4, bias.max_distance]);
        }
        if let Some(rope) = &attention.rope {
            horizons.push(EXACT_POSITIONS);
            if let Scaling::LongRope {
                original: original @ 1..,
                ..
            } = rope.scaling
            {
                horizons.push(original);
            }
        }
        horizons.extend(attention.window.map(|window| window.size));
    }
    reachable(horizons)
}

/// In order, and without those that no run could reach.
pub(super) fn reachable(mut horizons: Vec<usize>) -> Vec<usize> {
    horizons.retain(|&distance| distance <= limits::POSITIONS / 4);
    horizons.sort_unstable();
    horizons.dedup();
    horizons
}

/// Each method adds nodes to the section that was opened last, and gives the last of them.
struct Builder<'a> {
    config: &'a Config,
    graph: Graph,
}

impl Builder<'_> {
    /// `memory` is the output of the stack before.
    fn stack(&mut self, stack: &Stack, memory: Option<NodeId>) -> NodeId {
        self.graph.stacks.push(stack.name);
        let embed = Op::Embed {
            weight: self.config.embedding().to_owned(),
            scale: stack.embedding_scale,
        };
        self.open(&stack.embedding(), "embedding");
        let mut x = self.push(
            &stack.embedding(),
            "",
            embed,
            &[],
            self.config.sizes.d_model,
        );
        for sublayer in &stack.sublayers {
            x = self.sublayer(sublayer, x, memory);
        }
        self.open(&stack.final_norm.name, "final norm");
        self.norm(&stack.final_norm, "", x)
    }

    /// `x + post_norm(output(core(inputs(norm(x)))))`
    fn sublayer(&mut self, sublayer: &Sublayer, x: NodeId, memory: Option<NodeId>) -> NodeId {
        let (kind, units, memory) = match sublayer.attention() {
            Some(attention) if attention.is_cross => {
                (kinds::CROSS_ATTENTION, AxisKind::Heads, memory)
            }
            Some(_) => (kinds::SELF_ATTENTION, AxisKind::Heads, None),
            None => (kinds::FEED_FORWARD, AxisKind::Hidden, None),
        };
        let cut = shard::cut(sublayer.output.projection, &self.config.sizes);
        let section = self.open(&sublayer.name, kind);
        (section.block, section.residual) = (Some(sublayer.block), Some(x));
        section.axis = Some(Axis {
            kind: units,
            units: cut.units,
            unit_width: cut.unit_width,
        });

        let normed = self.norm(&sublayer.norm, "norm", x);
        let mut inputs = Vec::from_iter(sublayer.inputs.iter().map(|linear| {
            let memory = memory.filter(|_| linear.projection != Projection::Query);
            self.column_linear(linear, memory.unwrap_or(normed))
        }));
        let (role, op) = match &sublayer.core {
            Core::Attention(attention) => {
                self.head_norms(attention, &mut inputs);
                ("attention", Op::Attend(attention.clone()))
            }
            Core::Activation(activation) => ("activation", Op::Activate(*activation)),
        };
        let name = format!("{}.input", sublayer.output.name);
        let inner = self.push(&name, role, op, &inputs, cut.width());
        let mut update = self.row_linear(&sublayer.output, inner);
        self.graph.nodes[update].names.push(sublayer.module.clone());
        if let Some(norm) = &sublayer.post_norm {
            update = self.norm(norm, "norm of the result", update);
        }
        let sum = self.push(
            "",
            "residual add",
            Op::Add,
            &[x, update],
            self.config.sizes.d_model,
        );
        self.graph.nodes[sum].names.clone_from(&sublayer.results);
        sum
    }

    /// Puts the normed queries and keys in place of the first two `inputs`.
    fn head_norms(&mut self, attention: &Attention, inputs: &mut [NodeId]) {
        if let Some(norms) = &attention.head_norms {
            for (x, (norm, role)) in inputs
                .iter_mut()
                .zip([(&norms.query, "query norm"), (&norms.key, "key norm")])
            {
                *x = self.norm(norm, role, *x);
                self.graph.nodes[*x].heads_first = norms.heads_first;
            }
        }
    }

    /// The logits of `x`, and the log-probabilities of the tokens that were chosen.
    fn head(&mut self, x: NodeId) -> NodeId {
        let (head, vocabulary) = (&self.config.head, self.config.sizes.vocab_size);
        self.open("lm_head", "output head").axis = Some(Axis {
            kind: AxisKind::Vocabulary,
            units: vocabulary,
            unit_width: 1,
        });
        let op = Op::ColumnLinear {
            weight: head.weight.to_owned(),
            scale: head.scale,
        };
        let mut logits = self.push("lm_head", "logits", op, &[x], vocabulary);
        if let Some(cap) = head.soft_cap {
            logits = self.push(
                "logits",
                "soft cap",
                Op::SoftCap(cap),
                &[logits],
                vocabulary,
            );
        }
        self.push(
            "token_logprobs",
            "log-probabilities",
            Op::LogProb,
            &[logits],
            1,
        )
    }

    fn norm(&mut self, norm: &Norm, role: &'static str, x: NodeId) -> NodeId {
        let op = Op::RmsNorm {
            weight: norm.weight(),
            epsilon: norm.epsilon,
            offset: norm.offset,
        };
        self.push(&norm.name, role, op, &[x], self.graph.nodes[x].width)
    }

    fn column_linear(&mut self, linear: &Linear, x: NodeId) -> NodeId {
        let role = match linear.projection {
            Projection::Query => "query projection",
            Projection::Key => "key projection",
            Projection::Value => "value projection",
            Projection::Gate => "gate projection",
            _ => "up projection",
        };
        let op = Op::ColumnLinear {
            weight: linear.weight(),
            scale: 1.0,
        };
        let width = shard::cut(linear.projection, &self.config.sizes).width();
        let id = self.push(&linear.name, role, op, &[x], width);
        let node = &mut self.graph.nodes[id];
        (node.bias, node.fused_in) = (linear.bias(), linear.fused_in.clone());
        id
    }

    /// With its all-reduce.
    fn row_linear(&mut self, linear: &Linear, x: NodeId) -> NodeId {
        let (name, width) = (&linear.name, self.config.sizes.d_model);
        let op = Op::RowLinear {
            weight: linear.weight(),
        };
        let partial = self.push(&format!("{name}.partial"), "partial sum", op, &[x], width);
        let sum = self.push(name, "all-reduce", Op::AllReduce, &[partial], width);
        for id in [partial, sum] {
            self.graph.nodes[id].bias = linear.bias();
        }
        sum
    }

    fn open(&mut self, name: &str, kind: &'static str) -> &mut Section {
        self.graph.sections.push_mut(Section {
            name: name.to_owned(),
            kind,
            stack: self.graph.stacks.len() - 1,
            block: None,
            axis: None,
            residual: None,
        })
    }

    fn push(
        &mut self,
        name: &str,
        role: &'static str,
        op: Op,
        inputs: &[NodeId],
        width: usize,
    ) -> NodeId {
        let Graph {
            nodes,
            sections,
            stacks,
            ..
        } = &self.graph;
        let first = inputs
            .first()
            .map(|&x| (nodes[x].placement, nodes[x].sequence));
        let (of_input, sequence) = first.unwrap_or((Placement::Whole, stacks.len() - 1));
        let placement = match op {
            Op::ColumnLinear { .. } => Placement::Split,
            Op::RowLinear { .. } => Placement::Partial,
            Op::AllReduce | Op::LogProb => Placement::Whole,
            _ => of_input,
        };
        let axis = sections.last().and_then(|section| section.axis);
        let split = axis.filter(|_| placement == Placement::Split);
        let group = split.map_or(1, |axis| axis.width() / width);
        self.graph.push(Node {
            names: vec![name.to_owned()],
            role: role.to_owned(),
            group,
            sequence,
            ..Node::new(op, inputs.to_vec(), width, placement)
        })
    }
}
