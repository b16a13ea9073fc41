//! A forward pass as a list of named operations.

use std::collections::HashMap;
use std::sync::Arc;

use crate::model::Reading;
use crate::model::architecture::{Activation, Attention};
use crate::model::transformers::{Module, Transformers};

/// The kinds of section that the judge tells apart.
pub mod kinds {
    pub const SELF_ATTENTION: &str = "self-attention";
    pub const CROSS_ATTENTION: &str = "cross-attention";
    pub const FEED_FORWARD: &str = "feed-forward";
    pub const EXPERTS: &str = "experts";
    pub const SHARED_EXPERT: &str = "shared expert";
}

/// The block that a name is in: its first segment that is a number.
pub fn block(name: &str) -> Option<usize> {
    name.split('.').find_map(|segment| segment.parse().ok())
}

/// An index into [`Graph::nodes`]. A node's inputs come before it.
pub type NodeId = usize;

#[derive(Debug, Clone, PartialEq)]
pub enum Op {
    /// Looks up the stack's tokens, and multiplies them by `scale`.
    Embed { weight: String, scale: f32 },
    /// `[x]`: of each row, or of each head if the weight is as wide as one. Its gain is
    /// `offset + weight`.
    RmsNorm {
        weight: String,
        epsilon: f32,
        offset: f32,
    },
    /// `[x]`: a column-parallel layer, applied to `scale · x`.
    ColumnLinear { weight: String, scale: f32 },
    /// `[q, k, v]`
    Attend(Box<Attention>),
    /// `[x]`, or `[gate, up]` for the activation of the gate times the other.
    Activate(Activation),
    /// `[x]`: each rank's part of a row-parallel layer.
    RowLinear { weight: String },
    /// `[partial]`
    AllReduce,
    /// `[residual, update]`
    Add,
    /// `[logits]`
    SoftCap(f32),
    /// `[logits]`: the log-probability of each chosen token.
    LogProb,
    /// Whatever the model's own code does, which transformers computes.
    Module {
        /// A token's value depends on other tokens.
        mixes: bool,
        /// It picks among values, so that rounding can change its course.
        chooses: bool,
    },
    /// `[scores]`: the ids of each token's best experts, as many as the node is wide.
    Choose,
    /// `[x, ids, weights]`: each rank's term of a mixture, which transformers computes.
    Experts {
        /// Tensor parallelism can be replayed on them, and not only whole experts on each rank.
        can_cut: bool,
    },
}

/// Which of an input's positions an operation reads for one of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Own,
    /// Its own too.
    Earlier,
    All,
}

impl Op {
    /// The model's own code, token by token.
    pub const OWN_CODE: Self = Self::Module {
        mixes: false,
        chooses: false,
    };

    pub fn weight(&self) -> Option<&str> {
        match self {
            Self::Embed { weight, .. }
            | Self::RmsNorm { weight, .. }
            | Self::ColumnLinear { weight, .. }
            | Self::RowLinear { weight } => Some(weight),
            _ => None,
        }
    }

    /// Whether it is a product with a weight matrix.
    pub fn is_linear(&self) -> bool {
        matches!(self, Self::ColumnLinear { .. } | Self::RowLinear { .. })
    }
}

/// What each rank holds of a node's value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    Whole,
    /// Its columns.
    Split,
    /// Its term of a sum.
    Partial,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum AxisKind {
    Heads,
    Hidden,
    Experts,
    Vocabulary,
}

/// The dimension that one sublayer deals to ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Axis {
    pub kind: AxisKind,
    /// Heads, hidden columns or tokens.
    pub units: usize,
    pub unit_width: usize,
}

impl Axis {
    pub fn width(&self) -> usize {
        self.units * self.unit_width
    }

    /// Of a value of another `width` that is dealt along with this axis: how many of these units
    /// share each of its own, and how wide its own are.
    pub fn dealing(&self, width: usize) -> (usize, usize) {
        let divides =
            |units: &usize| self.units.is_multiple_of(*units) && width.is_multiple_of(*units);
        let as_heads =
            Some(width / self.unit_width).filter(|_| width.is_multiple_of(self.unit_width));
        let units = as_heads
            .into_iter()
            .chain((1..=self.units).rev())
            .find(divides);
        let units = units.unwrap_or(1);
        (self.units / units, width / units)
    }
}

/// Operations that belong together: a sublayer, or the embedding, final norm or head.
#[derive(Debug, Clone, PartialEq)]
pub struct Section {
    /// Its module path.
    pub name: String,
    /// Such as "self-attention".
    pub kind: &'static str,
    pub stack: usize,
    pub block: Option<usize>,
    pub axis: Option<Axis>,
    /// The residual stream as it enters.
    pub residual: Option<NodeId>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    /// The checkpoint names that hold this value, innermost first.
    pub names: Vec<String>,
    /// The checkpoint that holds this value and those of its siblings, side by side.
    pub fused_in: Option<String>,
    /// With an axis for heads, transformers has it as `[B, H, T, D]`, and not as `[B, T, H, D]`.
    pub heads_first: bool,
    /// Such as "query projection".
    pub role: String,
    pub op: Op,
    /// The name of a linear layer's bias. A row-parallel layer has it on its partial sum and on its
    /// all-reduce, since engines add it at either.
    pub bias: Option<String>,
    pub inputs: Vec<NodeId>,
    pub width: usize,
    pub placement: Placement,
    /// How many units of the section's axis share each of its own: above 1 for the keys and values
    /// of grouped-query attention.
    pub group: usize,
    /// The widths of its fused projections, each of which is dealt to ranks apart; or its own, if its
    /// units are not as wide as the section's. Otherwise none.
    pub parts: Vec<usize>,
    /// Its index in the outline of a model that transformers computes.
    pub module: Option<usize>,
    /// An index into [`Graph::sections`].
    pub section: usize,
    /// The last node that reads it, or itself if none does.
    pub last_reader: NodeId,
    /// The stack whose positions are its rows. Cross-attention's keys run over the encoder's.
    pub sequence: usize,
}

impl Node {
    /// With no name yet, in the first stack.
    pub fn new(op: Op, inputs: Vec<NodeId>, width: usize, placement: Placement) -> Self {
        Self {
            names: Vec::new(),
            fused_in: None,
            heads_first: false,
            role: String::new(),
            op,
            bias: None,
            inputs,
            width,
            placement,
            group: 1,
            parts: Vec::new(),
            module: None,
            section: 0,
            last_reader: 0,
            sequence: 0,
        }
    }

    /// Whether a rank's columns of it are other than those of its section, and follow from them.
    pub fn is_derived(&self) -> bool {
        self.group > 1 || !self.parts.is_empty()
    }

    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// The last segment of its name, such as `q` or `wi_0`.
    pub fn leaf(&self) -> &str {
        self.name().rsplit('.').next().unwrap_or_default()
    }
}

#[derive(Debug, Clone, Default)]
pub struct Graph {
    /// The names of the stacks. The last one makes the tokens.
    pub stacks: Vec<&'static str>,
    /// What the last stack begins with, if the prompt goes to another. Otherwise its tokens are the
    /// prompt and then those that it made.
    pub start_token: Option<u32>,
    /// Distances between tokens, shortest first, up to which some bug in positions cannot show.
    pub horizons: Vec<usize>,
    /// How its config departs from the first reading of the model's files.
    pub readings: Vec<Reading>,
    pub sections: Vec<Section>,
    pub nodes: Vec<Node>,
    /// What computes the operations that are the model's own code.
    pub transformers: Option<Arc<Transformers>>,
    /// A JSON object of settings that it is to use in place of the config's.
    pub changed_settings: Option<String>,
}

impl Graph {
    /// Adds a node to the last section.
    pub(super) fn push(&mut self, node: Node) -> NodeId {
        let id = self.nodes.len();
        for &input in &node.inputs {
            self.nodes[input].last_reader = id;
        }
        self.nodes.push(Node {
            section: self.sections.len() - 1,
            last_reader: id,
            ..node
        });
        id
    }

    pub fn module(&self, id: NodeId) -> Option<&Module> {
        let outline = &self.transformers.as_ref()?.outline;
        outline.nodes.get(self.nodes[id].module?)
    }

    /// How a node reads its input of this index.
    pub fn reach(&self, id: NodeId, index: usize) -> Reach {
        let node = &self.nodes[id];
        let is_decoded = self.nodes[node.inputs[index]].sequence + 1 == self.stacks.len();
        match &node.op {
            Op::Attend(attention) if index > 0 && attention.causal => Reach::Earlier,
            Op::Attend(_) if index > 0 => Reach::All,
            Op::Module { mixes: true, .. } if is_decoded => Reach::Earlier,
            Op::Module { mixes: true, .. } => Reach::All,
            _ => Reach::Own,
        }
    }

    /// The choice of experts whose order a node's columns have, if it is a router's weights.
    pub fn routed_by(&self, id: NodeId) -> Option<NodeId> {
        let node = &self.nodes[id];
        let is_ids =
            |&x: &NodeId| self.nodes[x].op == Op::Choose && self.nodes[x].width == node.width;
        let ids = node.inputs.iter().copied().find(is_ids);
        ids.filter(|_| matches!(node.op, Op::Module { .. }))
    }

    pub fn section(&self, id: NodeId) -> &Section {
        &self.sections[self.nodes[id].section]
    }

    /// The dimension of a node that ranks hold parts of, if there is one.
    pub fn axis(&self, id: NodeId) -> Option<Axis> {
        let (axis, node) = (self.section(id).axis?, &self.nodes[id]);
        let (kind, units, unit_width) = match node.parts[..] {
            [] => (axis.kind, axis.units / node.group, axis.unit_width),
            [width] => (
                axis.kind,
                width / axis.dealing(width).1,
                axis.dealing(width).1,
            ),
            _ => (AxisKind::Hidden, node.width, 1),
        };
        Some(Axis {
            kind,
            units,
            unit_width,
        })
    }

    /// The nodes of the section that `id` is in.
    pub fn siblings(&self, id: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        let section = self.nodes[id].section;
        let first = self.nodes.partition_point(|node| node.section < section);
        (first..self.nodes.len()).take_while(move |&n| self.nodes[n].section == section)
    }

    /// A fused checkpoint's name gives its first part.
    pub fn by_name(&self) -> HashMap<&str, NodeId> {
        let named = self.nodes.iter().enumerate().rev().flat_map(|(id, node)| {
            let names = node.names.iter().chain(&node.fused_in);
            names.map(move |name| (name.as_str(), id))
        });
        named.collect()
    }

    /// The logits, which every graph ends with, before their log-probabilities.
    pub fn logits(&self) -> NodeId {
        self.nodes.len() - 2
    }

    /// The head's product: the logits, or what a soft cap or a scale then makes into them.
    pub fn head(&self) -> NodeId {
        self.siblings(self.logits()).next().unwrap_or(self.logits())
    }

    /// The addition that takes the all-reduce of `id`'s section as it is, with no norm between.
    pub fn residual_add(&self, id: NodeId) -> Option<NodeId> {
        self.siblings(id).find(|&add| {
            let add = &self.nodes[add];
            add.op == Op::Add && self.nodes[add.inputs[1]].op == Op::AllReduce
        })
    }

    /// The operation in words.
    pub fn operation(&self, id: NodeId) -> String {
        match (self.section(id).kind, &*self.nodes[id].role) {
            (kind, "") => kind.to_owned(),
            (kind, role) => format!("{kind}, {role}"),
        }
    }
}
