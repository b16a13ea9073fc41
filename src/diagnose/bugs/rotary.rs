//! Bugs in rotary positions.

use anyhow::Result;
use ndarray::{Axis, s};

use super::attention::{attention, right_plan};
use super::bug::{Bug, Bugs, Description, boxed};
use crate::judge::{Assessment, ReplayContext};
use crate::reference::Matrix;
use crate::replay::backend::{AttentionPlan, Positions};
use crate::replay::{Call, Step, Value, replace_rows};
use crate::support::dtype::Dtype;
use crate::support::words::count;

pub const CAUSE: &str = "rope-position";
pub const COUNT: &str =
    "A token's position is the number of unmasked tokens before it, the cache's included.";
/// The offsets that are tried, forward and back.
const OFFSETS: [isize; 9] = [1, 2, 3, 4, 5, 6, 7, 8, 16];

pub fn all(context: &ReplayContext, assessment: &Assessment) -> Bugs {
    // Where cached steps begin: after the first pass, or after a prompt that came in several.
    let recording = context.recording;
    let first_pass = recording.passes(assessment.id).first().map(|pass| pass.end);
    let prompt = recording.first_choices.iter().max().map(|last| last + 1);
    let mut firsts: Vec<usize> = prompt.into_iter().chain(first_pass).collect();
    firsts.dedup();

    let offsets = OFFSETS.into_iter().flat_map(|by| [by, -by]);
    let slips = [
        Slip::AtZero,
        Slip::FromZero,
        Slip::PaddingCounted,
        Slip::FromPadding,
    ];
    let steps = offsets
        .map(Slip::Offset)
        .chain(slips)
        .flat_map(|slip| firsts.iter().map(move |&first| Rope::Steps { first, slip }));
    boxed(
        [Rope::Interleaved, Rope::Bf16, Rope::GapCounted]
            .into_iter()
            .chain(steps),
    )
}

#[derive(Clone, Copy, PartialEq)]
enum Rope {
    /// Neighbouring channels are paired.
    Interleaved,
    Bf16,
    /// Padding between a row's tokens takes up positions.
    GapCounted,
    /// Cached steps, which begin at `first`, have wrong positions.
    Steps {
        first: usize,
        slip: Slip,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Slip {
    Offset(isize),
    AtZero,
    FromZero,
    PaddingCounted,
    /// A row that ends in padding goes on from that padding's position, 0.
    FromPadding,
}

pub fn is_rotary(step: &Step) -> bool {
    attention(step).is_ok_and(|attention| attention.rope.is_some())
}

/// Such as "as if they stood 2 positions later".
pub fn offset_in_words(by: isize) -> String {
    format!(
        "as if they stood {} {}",
        count(by.unsigned_abs(), "position"),
        if by > 0 { "later" } else { "earlier" }
    )
}

/// Each head's even channels in its first half, and the odd ones in the second; or that undone.
/// Scores do not depend on the order of a head's channels, if queries and keys share it.
fn regrouped(step: &Step, x: &Matrix, undoes: bool) -> Matrix {
    let rope = attention(step).ok().and_then(|own| own.rope.as_ref());
    let (width, pairs) = (step.head_width(), rope.map_or(0, |rope| rope.channels / 2));
    let source = |column: usize| match column % width {
        i if i >= 2 * pairs => column,
        i if undoes => column - i + i / 2 + i % 2 * pairs,
        i => column - i + 2 * (i % pairs) + i / pairs,
    };
    x.select(Axis(1), &Vec::from_iter((0..x.ncols()).map(source)))
}

impl Rope {
    fn plan(self, step: &Step) -> Result<AttentionPlan> {
        let mut plan = right_plan(step)?;
        if let Some(rotation) = &mut plan.rotation {
            rotation.positions = self.positions(step);
        }
        Ok(plan)
    }

    fn positions(self, step: &Step) -> Positions {
        let (mut positions, live) = (step.positions(), step.visible_keys());
        match self {
            Self::Interleaved => {}
            Self::Bf16 => positions.mapv_inplace(|x| Dtype::Bf16.round(x as f32).into()),
            Self::GapCounted => {
                for (mut row, live) in positions.rows_mut().into_iter().zip(live.rows()) {
                    let start = live.iter().take_while(|live| !**live).count();
                    for t in (start..live.len()).filter(|&t| live[t]) {
                        row[t] = (t - start) as f64;
                    }
                }
            }
            Self::Steps { first, slip } => {
                let first = first.min(positions.ncols());
                let mut steps = positions.slice_mut(s![.., first..]);
                for ((b, i), position) in steps.indexed_iter_mut() {
                    *position = match slip {
                        Slip::Offset(by) => *position + by as f64,
                        Slip::AtZero => 0.0,
                        Slip::FromZero => i as f64,
                        Slip::PaddingCounted => (first + i) as f64,
                        Slip::FromPadding if live[[b, first.saturating_sub(1)]] => *position,
                        Slip::FromPadding => (1 + i) as f64,
                    };
                }
            }
        }
        positions
    }
}

impl Bug for Rope {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn applies(&self, step: &Step) -> bool {
        is_rotary(step) && (*self == Self::Interleaved || self.positions(step) != step.positions())
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        if *self != Self::Interleaved {
            return Ok(step.attend(calls, &self.plan(step)?));
        }
        let regroup = |call: &Call| {
            let mut call = call.clone();
            for value in &mut call.inputs[..2] {
                *value = value.map(|x| regrouped(step, x, false));
            }
            call
        };
        step.run(&calls.iter().map(regroup).collect::<Vec<_>>())
    }

    fn run_at(&self, step: &Step, calls: &[Call], rows: &[bool]) -> Option<Result<Vec<Value>>> {
        Some(self.plan(step).and_then(|plan| match self {
            Self::Interleaved => turned_by(step, calls, [rows; 2], |qk| {
                let [q, k] = qk.map(|x| regrouped(step, x, false));
                Some(
                    step.backend
                        .rotate(&plan, [&q, &k])?
                        .map(|x| regrouped(step, &x, true)),
                )
            }),
            _ => turned_at(step, calls, &plan, [rows; 2]),
        }))
    }

    fn describe(&self, step: &Step) -> Description {
        let (mistake, advice) = match *self {
            Self::Interleaved => (
                "The rotation pairs neighbouring channels, and not channel i of a head with channel i + d/2.".to_owned(),
                "Weights in transformers' layout need the rotate-half (NeoX) form. The interleaved (GPT-J) form needs the rows of the query and key weights reordered first.",
            ),
            Self::Bf16 => (
                "Rotary positions are rounded to bf16, which holds them exactly only up to 256.".to_owned(),
                "Keep positions, frequencies and angles in f32, and narrow only the cosines and sines.",
            ),
            Self::GapCounted => (
                "Padding between a row's tokens is counted into their rotary positions.".to_owned(),
                "Pad on the left, or pass positions that count only the unmasked tokens.",
            ),
            Self::Steps { first, slip: Slip::FromPadding } => (
                format!("In rows that are padded on the right, cached steps, from position {first} on, count their rotary positions from 1 again."),
                "Pad on the left: in transformers, set the tokenizer's padding_side to \"left\".",
            ),
            Self::Steps { first, slip } => {
                let how = match slip {
                    Slip::Offset(by) => format!("are rotated {}", offset_in_words(by)),
                    Slip::AtZero => "are all rotated as if they stood at position 0".to_owned(),
                    Slip::FromZero | Slip::FromPadding => "count their rotary positions from 0 again".to_owned(),
                    Slip::PaddingCounted => "count the padding into their rotary positions".to_owned(),
                };
                (format!("Cached steps, from position {first} on, {how}."), COUNT)
            }
        };
        Description::of_all_ranks(step, mistake, advice)
    }

    fn rarity(&self) -> usize {
        match self {
            Self::Steps {
                slip: Slip::Offset(by),
                ..
            } => (by.unsigned_abs() as f64).log2().ceil() as usize,
            _ => 0,
        }
    }
}

/// Attention whose queries and keys are turned as `wrong` says, each at its own of these rows.
pub fn turned_at(
    step: &Step,
    calls: &[Call],
    wrong: &AttentionPlan,
    rows: [&[bool]; 2],
) -> Result<Vec<Value>> {
    turned_by(step, calls, rows, |qk| step.backend.rotate(wrong, qk))
}

/// The same for any `turn`. Its result is turned back, so that the right rotation then gives it.
fn turned_by(
    step: &Step,
    calls: &[Call],
    rows: [&[bool]; 2],
    turn: impl Fn([&Matrix; 2]) -> Option<[Matrix; 2]>,
) -> Result<Vec<Value>> {
    let mut back = right_plan(step)?;
    if let Some(rotation) = &mut back.rotation {
        rotation.positions *= -1.0;
        rotation.magnitude = rotation.magnitude.recip();
    }
    let prepared = |call: &Call, rank: usize, part: usize| {
        let given = [0, 1].map(|i| call.input(i, rank));
        let undone = turn(given).and_then(|[q, k]| step.backend.rotate(&back, [&q, &k]));
        let mut own = given[part].clone();
        if let Some(undone) = undone {
            let is_wrong = |row: usize| rows[part].get(row) == Some(&true);
            replace_rows(&mut own, &undone[part], is_wrong);
        }
        own
    };
    let prepare = |call: &Call| {
        let mut changed = call.clone();
        for part in 0..2 {
            let own = std::slice::from_ref(&call.inputs[part]);
            changed.inputs[part] = Value::for_ranks(own, |rank| prepared(call, rank, part));
        }
        changed
    };
    step.run(&Vec::from_iter(calls.iter().map(prepare)))
}
