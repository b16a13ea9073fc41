//! What the worker says of a model: its forward pass, cut at each value that a module takes or
//! returns.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Outline {
    /// Of transformers.
    pub version: String,
    /// Where PyTorch computes: `cpu` or `cuda`.
    pub device: String,
    /// Inputs come first, and the logits last.
    pub nodes: Vec<Module>,
    /// The shape of each as a matrix.
    pub weights: BTreeMap<String, [usize; 2]>,
    /// Of each weight that is made of decoded tensors: the first, and whether it is just that one.
    pub origins: BTreeMap<String, (String, bool)>,
    pub heads: Option<usize>,
    pub window: Option<usize>,
    /// Only in a model with an encoder.
    pub start_token: Option<u32>,
    pub pad_token: Option<u32>,
    pub eos_tokens: Vec<u32>,
}

#[derive(Deserialize)]
pub struct Module {
    /// The checkpoints that hold its value, innermost first. The worker knows it by the first.
    pub names: Vec<String>,
    pub op: ModuleOp,
    pub inputs: Vec<usize>,
    /// The stack whose positions are its rows.
    pub sequence: usize,
    pub width: usize,
    /// Where its features have an axis for heads.
    pub head_width: Option<usize>,
    pub heads_first: bool,
    /// The widths of the projections that are fused in it, if the model splits it.
    pub parts: Vec<usize>,
    /// All that it reads.
    pub weights: Vec<String>,
}

#[derive(Deserialize, PartialEq)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum ModuleOp {
    Embedding {
        weight: String,
    },
    Linear {
        weight: String,
        bias: Option<String>,
    },
    Add,
    Choice,
    Experts {
        can_cut: bool,
    },
    /// Anything else.
    Module {
        mixes: bool,
        chooses: bool,
        /// It multiplies activations with each other, as attention does.
        attends: bool,
        /// Linear attention and state-space layers have none.
        has_softmax: bool,
    },
}

impl Outline {
    /// Any program can be given as the interpreter, so what it says is not taken on trust.
    pub(super) fn check(&self) -> Result<()> {
        let is_sound = |(id, node): (usize, &Module)| {
            let inputs = match node.op {
                ModuleOp::Embedding { .. } => 0,
                ModuleOp::Linear { .. } | ModuleOp::Choice => 1,
                ModuleOp::Add => 2,
                ModuleOp::Experts { .. } => 3,
                ModuleOp::Module { .. } => node.inputs.len(),
            };
            node.inputs.len() == inputs
                && node.inputs.iter().all(|&input| input < id)
                && !node.names.is_empty()
                && node.width > 0
                && node.sequence <= usize::from(self.start_token.is_some())
        };
        ensure!(
            !self.nodes.is_empty() && self.nodes.iter().enumerate().all(is_sound),
            "the worker's outline of the model is impossible"
        );
        Ok(())
    }
}
