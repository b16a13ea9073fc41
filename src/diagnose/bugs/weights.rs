//! Weights of which a part is lost, or which come from another layer.

use std::collections::HashMap;

use anyhow::Result;

use super::bug::{Bug, Bugs, Description, boxed};
use crate::outcome::Evidence;
use crate::reference::{Axis, AxisKind, Matrix, NodeId, Op, Placement};
use crate::replay::{Call, Layout, Step, Value};
use crate::support::words::numbered;

pub fn all(ranks: usize) -> Bugs {
    boxed((ranks > 1).then_some(UnevenSplit))
}

pub(super) fn axis(step: &Step) -> Option<Axis> {
    step.graph
        .axis(step.id)
        .filter(|_| step.node().op.is_linear() && step.node().placement != Placement::Whole)
}

/// A linear operation with another weight, and with no bias yet.
pub(super) fn multiply(step: &Step, calls: &[Call], weight: &Matrix) -> Vec<Value> {
    match step.node().op {
        Op::ColumnLinear { scale, .. } => step.project(calls, weight, scale),
        _ => step.partials(calls, weight),
    }
}

/// Each rank takes the whole part of the quotient, and the remainder is lost.
pub struct UnevenSplit;

impl UnevenSplit {
    pub fn layout(axis: Axis, ranks: usize) -> Layout {
        Layout::contiguous(
            vec![axis.units / ranks * axis.unit_width; ranks],
            axis.width(),
        )
    }
}

impl Bug for UnevenSplit {
    fn cause(&self) -> &'static str {
        "uneven-split"
    }

    fn applies(&self, step: &Step) -> bool {
        matches!(step.node().op, Op::RowLinear { .. })
            && axis(step).is_some_and(|axis| axis.units % step.ranks() != 0)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let mut layout = step.layout.clone();
        if let Some(axis) = axis(step) {
            layout.columns = Self::layout(axis, step.ranks()).columns;
        }
        Step {
            layout: &layout,
            ..*step
        }
        .run(calls)
    }

    fn describe(&self, step: &Step) -> Description {
        let mistake = step
            .graph
            .section(step.id)
            .axis
            .map_or_else(String::new, |axis| {
                let (each, ranks) = (axis.units / step.ranks(), step.ranks());
                let noun = if axis.kind == AxisKind::Heads {
                    "head"
                } else {
                    "column"
                };
                let lost: Vec<usize> = (each * ranks..axis.units).collect();
                format!(
                    "Each of {ranks} ranks takes {each} of the {} {noun}s, and no rank has {}.",
                    axis.units,
                    numbered(noun, &lost)
                )
            });
        Description::of_all_ranks(
            step,
            mistake,
            "Give the remainder of the division to some ranks, or refuse a world size that does not divide the width.",
        )
    }
}

/// Some operations use the weights of others. It is evidence, not a cause: any loader can do it.
pub struct Borrowed(pub HashMap<NodeId, NodeId>);

impl Bug for Borrowed {
    fn cause(&self) -> &'static str {
        crate::judge::UNEXPLAINED
    }

    fn applies(&self, step: &Step) -> bool {
        self.0.contains_key(&step.id)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let id = self.0.get(&step.id).copied().unwrap_or(step.id);
        let lender = Step { id, ..*step };
        if let Op::RmsNorm { .. } = step.node().op {
            return Ok(step.normalise(calls, &step.norm(lender.weight()?)?));
        }
        let products = multiply(step, calls, &*step.weights.get(lender.weight()?)?);
        // A whole sublayer comes with its biases.
        if self.0.len() > 1 { &lender } else { step }.add_bias(calls, products)
    }

    fn describe(&self, step: &Step) -> Description {
        Description::of_all_ranks(step, self.evidence(step).to_string(), "")
    }

    fn evidence(&self, step: &Step) -> Evidence {
        let (graph, lender) = (step.graph, self.0.get(&step.id).copied().unwrap_or(step.id));
        let name = |id: NodeId| match graph.nodes[id].op.weight() {
            Some(weight) if self.0.len() == 1 => weight.to_owned(),
            _ => format!("the weights of {}", graph.section(id).name),
        };
        Evidence::OtherWeights {
            lender: graph.nodes[lender].name().to_owned(),
            used: name(lender),
            right: name(step.id),
        }
    }
}
