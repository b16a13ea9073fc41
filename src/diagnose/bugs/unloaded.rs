//! Biases, and parts of weights, that were never loaded.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;
use ndarray::s;

use super::bug::{Bug, Bugs, Description, boxed};
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::free;
use crate::judge::{UNEXPLAINED, wrong_lines};
use crate::reference::{Matrix, Op};
use crate::replay::{Call, Step, Value};

pub const CAUSE: &str = "unloaded-weights";
pub const MISSING_BIAS: &str = "missing-bias";
const ADVICE: &str = "Check that the loader fills every parameter: look for a name that it skips, and at the offsets and sizes of the shards that it copies.";

pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let sides = [Side::Rows, Side::Columns];
    let sizes = clues
        .steps()
        .flat_map(|step| sides.map(|side| Some((side, side.size(&step)?))));
    let mut seeds = Vec::new();
    for (side, size) in BTreeSet::from_iter(sizes.flatten()) {
        seeds.extend(
            free::pieces(size, 4)
                .into_iter()
                .map(|run| Unloaded { side, size, run }),
        );
    }
    // The wrong columns of a layer's own result are rows of its weight.
    let columns = clues.assessment.wrong().flat_map(|comparison| {
        (wrong_lines(comparison, 1).1.into_iter()).map(|j| comparison.view.columns[j])
    });
    if let (Some(size), Some(first), Some(last)) = (
        Side::Rows.size(&clues.step()),
        columns.clone().min(),
        columns.max(),
    ) {
        let (side, run) = (Side::Rows, first..last + 1);
        seeds.push(Unloaded { side, size, run });
    }
    let unrecorded = clues.steps().filter(|step| step.id != clues.assessment.id);
    let heads = unrecorded.filter_map(|step| match &step.node().op {
        Op::Attend(attention) => Some(attention.heads),
        _ => None,
    });
    let count = heads.max().unwrap_or(0);
    let each = (0..count).map(|head| head..head + 1);
    let heads = each.chain((count > 1).then_some(0..count)).map(EmptyHeads);
    let gains = boxed((!may_be_folded(clues)?).then_some(NoGain));
    Ok([boxed([MissingBias]), gains, boxed(seeds), boxed(heads)].concat())
}

/// Whether the checkpoint is a norm that the engine did not go on from as it is. A norm whose weight
/// is folded into the next layer has no gain either, and a bug in that layer hides the proof.
fn may_be_folded(clues: &Clues) -> Result<bool> {
    Ok(matches!(clues.step().node().op, Op::RmsNorm { .. }) && clues.is_next_wrong()?)
}

fn zeroed(value: &Value, columns: Range<usize>) -> Value {
    value.map(|x| {
        let mut x = Matrix::clone(x);
        x.slice_mut(s![.., columns.clone()]).fill(0.0);
        x
    })
}

/// Heads give zeros. That has no name: unless their output is recorded, zeros in their weights do the same.
struct EmptyHeads(Range<usize>);

impl Bug for EmptyHeads {
    fn cause(&self) -> &'static str {
        UNEXPLAINED
    }

    fn form(&self) -> &'static str {
        if self.0.len() == 1 {
            "empty head"
        } else {
            "empty heads"
        }
    }

    fn applies(&self, step: &Step) -> bool {
        matches!(&step.node().op, Op::Attend(attention) if self.0.end <= attention.heads)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let columns = self.0.start * step.head_width()..self.0.end * step.head_width();
        let emptied = |value| zeroed(value, columns.clone());
        Ok(step.run(calls)?.iter().map(emptied).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        Description::of_engine(
            step,
            format!("gets zeros from {}", free::span("head", &self.0)),
            ADVICE,
        )
    }
}

struct MissingBias;

impl Bug for MissingBias {
    fn cause(&self) -> &'static str {
        MISSING_BIAS
    }

    fn applies(&self, step: &Step) -> bool {
        step.node().bias.is_some()
    }

    fn picks_weights(&self) -> bool {
        true
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        step.run_without_bias(calls)
    }

    fn describe(&self, step: &Step) -> Description {
        Description::of_engine(
            step,
            format!(
                "does not add {}",
                step.node().bias.as_deref().unwrap_or("the bias")
            ),
            "Check that the layer is built with a bias, that the loader does not skip it, and that each kernel adds it.",
        )
    }
}

/// A norm's weight is as it was initialised, so that its gain is 1.
struct NoGain;

impl Bug for NoGain {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        "gain"
    }

    fn applies(&self, step: &Step) -> bool {
        matches!(step.node().op, Op::RmsNorm { .. })
    }

    fn is_in_loading(&self) -> bool {
        true
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let mut norm = step.norm(step.weight()?)?;
        norm.gain.fill(1.0);
        Ok(step.normalise(calls, &norm))
    }

    fn describe(&self, step: &Step) -> Description {
        let weight = step.weight().unwrap_or_default();
        Description::of_engine(
            step,
            format!("normalises with a gain of 1, as if {weight} had not been loaded"),
            ADVICE,
        )
    }
}

/// Of a weight `[out, in]`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Side {
    Rows,
    Columns,
}

impl Side {
    fn size(self, step: &Step) -> Option<usize> {
        let node = step.node();
        node.op.is_linear().then(|| match self {
            Self::Rows => node.width,
            Self::Columns => step.graph.nodes[node.inputs[0]].width,
        })
    }
}

#[derive(Clone)]
struct Unloaded {
    side: Side,
    /// Of that side, in the weights that it applies to.
    size: usize,
    run: Range<usize>,
}

impl Bug for Unloaded {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        match self.side {
            Side::Rows => "rows",
            Side::Columns => "columns",
        }
    }

    fn applies(&self, step: &Step) -> bool {
        self.side.size(step) == Some(self.size)
    }

    fn picks_weights(&self) -> bool {
        true
    }

    fn is_in_loading(&self) -> bool {
        true
    }

    /// Zeros in the product or in its input do the same as in the weight, which is then not copied.
    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let zeroed = |value: &Value| zeroed(value, self.run.clone());
        if self.side == Side::Rows {
            return step.add_bias(
                calls,
                step.run_without_bias(calls)?.iter().map(zeroed).collect(),
            );
        }
        let calls = calls.iter().map(|call| Call {
            inputs: vec![zeroed(&call.inputs[0])],
            jitter: call.jitter,
        });
        step.run(&Vec::from_iter(calls))
    }

    fn moved(&self, _: &Step, level: u32) -> Bugs {
        let runs = free::stretched(&self.run, self.size, level).into_iter();
        boxed(runs.map(|run| Self { run, ..*self }))
    }

    fn rarity(&self) -> usize {
        1
    }

    fn describe(&self, step: &Step) -> Description {
        let (noun, weight) = (
            self.form().trim_end_matches('s'),
            step.weight().unwrap_or_default(),
        );
        let does = format!("has zeros in {} of {weight}", free::span(noun, &self.run));
        let mut description = Description::of_engine(step, does, ADVICE);
        let is_cut = (self.side == Side::Rows) == matches!(step.node().op, Op::ColumnLinear { .. });
        let holds =
            |&rank: &usize| !is_cut || step.columns(rank).iter().any(|i| self.run.contains(i));
        description.blamed_ranks.retain(holds);
        description
    }
}
