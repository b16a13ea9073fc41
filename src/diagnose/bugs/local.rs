//! Bugs in the embedding, the activation and the head.

use anyhow::Result;

use super::bug::{Bug, Bugs, Description, all_or_one, boxed, who};
use super::gate_up;
use crate::model::shard::share;
use crate::reference::{AxisKind, Matrix, Op};
use crate::replay::{Call, Step, Value, sum};

pub fn all(ranks: usize) -> Bugs {
    let masks = (all_or_one(ranks).filter(|_| ranks > 1))
        .flat_map(|rank| [false, true].map(|clamps| VocabMask { clamps, rank }));
    [
        boxed(masks),
        boxed(all_or_one(ranks).map(GateUpSwapped)),
        boxed([0.0, 0.5, -0.5].map(OutputScale)),
    ]
    .concat()
}

/// For a token that it does not own, a rank adds its first row, or its nearest.
struct VocabMask {
    clamps: bool,
    rank: Option<usize>,
}

impl Bug for VocabMask {
    fn cause(&self) -> &'static str {
        "vocab-mask"
    }

    fn applies(&self, step: &Step) -> bool {
        matches!(step.node().op, Op::Embed { .. })
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let table = step.weight()?;
        let [vocabulary, _] = step.weights.shape(table)?;
        let shares =
            (0..step.ranks().min(vocabulary)).map(|rank| share(vocabulary, step.ranks(), rank));
        let look_up = |own: std::ops::Range<usize>| {
            let row = |&id: &u32| match id as usize {
                id if self.clamps || own.contains(&id) => id.clamp(own.start, own.end - 1),
                _ => own.start,
            };
            step.weights
                .rows(table, step.sequence().ids.iter().map(row))
        };
        let mut parts: Vec<Matrix> = shares.clone().map(look_up).collect::<Result<_>>()?;
        let others = parts.iter_mut().zip(shares).enumerate();
        for (_, (part, own)) in others.filter(|&(rank, _)| self.rank.is_some_and(|x| x != rank)) {
            for (mut row, &id) in part.rows_mut().into_iter().zip(&step.sequence().ids) {
                row *= f32::from(own.contains(&(id as usize)));
            }
        }
        let total = |call: &Call| {
            let parts: Vec<Matrix> = parts.iter().map(|part| step.embedded(part, call)).collect();
            Value::shared(sum(&parts.iter().collect::<Vec<_>>(), call.jitter))
        };
        Ok(calls.iter().map(total).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let row = if self.clamps { "nearest" } else { "first" };
        let (blamed_ranks, subject) = who(step, self.rank);
        Description {
            mistake: format!(
                "{subject} adds, for a token that another rank owns, the {row} row of its own slice of the embedding in place of zeros."
            ),
            blamed_ranks,
            advice: "In the vocabulary-parallel embedding, zero the output for ids outside the rank's range before the all-reduce.",
        }
    }

    fn rarity(&self) -> usize {
        usize::from(self.rank.is_some())
    }
}

/// On every rank, or on this one.
struct GateUpSwapped(Option<usize>);

impl Bug for GateUpSwapped {
    fn cause(&self) -> &'static str {
        gate_up::CAUSE
    }

    fn applies(&self, step: &Step) -> bool {
        let (nodes, node) = (&step.graph.nodes, step.node());
        node.role == "activation"
            && node.inputs.len() == 2
            && node.inputs.iter().all(|&x| nodes[x].width == node.width)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let swap = |call: &Call| Call {
            inputs: call.inputs.iter().rev().cloned().collect(),
            jitter: call.jitter,
        };
        let swapped = step.run(&calls.iter().map(swap).collect::<Vec<_>>())?;
        let Some(rank) = self.0 else {
            return Ok(swapped);
        };
        let columns = &step.layout.columns[rank];
        let mix = |(right, swapped): (Value, Value)| {
            gate_up::with_columns(&right, columns, swapped.rank(rank))
        };
        Ok(step.run(calls)?.into_iter().zip(swapped).map(mix).collect())
    }

    fn describe(&self, step: &Step) -> Description {
        let (blamed_ranks, subject) = who(step, self.0);
        Description {
            mistake: format!(
                "{subject} applies the activation to the up projection in place of the gate."
            ),
            blamed_ranks,
            advice: "Check the order of the two halves in the fused weight, and which half the activation kernel takes for the gate.",
        }
    }

    fn rarity(&self) -> usize {
        usize::from(self.0.is_some())
    }
}

/// The head's input is scaled by `d_model` to this power.
struct OutputScale(f32);

impl OutputScale {
    /// The right scale, and this one.
    fn scales(&self, step: &Step) -> Option<(f32, f32)> {
        let is_head = step
            .graph
            .section(step.id)
            .axis
            .is_some_and(|axis| axis.kind == AxisKind::Vocabulary);
        let Op::ColumnLinear { scale, .. } = step.node().op else {
            return None;
        };
        let width = step.graph.nodes[step.node().inputs[0]].width as f32;
        Some((scale, width.powf(self.0))).filter(|(right, wrong)| is_head && right != wrong)
    }
}

impl Bug for OutputScale {
    fn cause(&self) -> &'static str {
        "output-scale"
    }

    fn applies(&self, step: &Step) -> bool {
        self.scales(step).is_some()
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let weight = step.weights.get(step.weight()?)?;
        Ok(step.project(
            calls,
            &*weight,
            self.scales(step).map_or(1.0, |(_, wrong)| wrong),
        ))
    }

    fn describe(&self, step: &Step) -> Description {
        let used = if self.0 == 0.0 {
            "is not scaled".to_owned()
        } else {
            format!("is scaled by d_model^{}", self.0)
        };
        let needed = if self.scales(step).is_some_and(|(right, _)| right == 1.0) {
            "no scale"
        } else {
            "d_model^-0.5"
        };
        Description::of_all_ranks(
            step,
            format!(
                "The head's input {used}, and this model needs {needed}. Greedy tokens stay the same; scores and sampling do not."
            ),
            "Scale the decoder's output by d_model^-0.5 if, and only if, the model is a T5 whose config ties the embeddings.",
        )
    }
}
