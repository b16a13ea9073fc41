//! Weights of which a part is lost to an uneven split.

use anyhow::Result;

use super::bug::{Bug, Bugs, Description, boxed};
use crate::reference::{Axis, AxisKind, Matrix, Op, Placement};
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
