//! Rotary positions that go wrong from a place, or by an amount, which is fitted.

use std::sync::Arc;

use anyhow::Result;

use super::attention::right_plan;
use super::bug::{Bug, Bugs, Description, boxed};
use super::rotary::{CAUSE, COUNT, is_rotary, offset_in_words, turned_at};
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::free;
use crate::diagnose::passes::Passes;
use crate::replay::backend::AttentionPlan;
use crate::replay::{Call, Step, Value};

pub fn seeds(clues: &Clues) -> Bugs {
    let first = clues.first_column();
    let offsets = [1, 3, 8, 24, 64].into_iter().flat_map(|by| [by, -by]);
    let slips = (offsets.map(|by| Slip::Offset { first, by })).chain([
        Slip::EachPass,
        Slip::Frozen(clues.first_index()),
        Slip::Frozen(clues.first_index().saturating_sub(1)),
    ]);
    let alone = [1, -1].map(|by| Slip::Offset { first: 0, by }).into_iter();
    let alone = alone.chain([Slip::EachPass, Slip::Frozen(0)]);
    let alone = alone.flat_map(|slip| [(slip, [true, false]), (slip, [false, true])]);
    let all = slips.map(|slip| (slip, [true; 2])).chain(alone);
    boxed(all.map(|(slip, parts)| Positions {
        slip,
        parts,
        passes: Arc::clone(&clues.passes),
    }))
}

#[derive(Clone, Copy)]
enum Slip {
    /// From the column `first` on.
    Offset { first: usize, by: isize },
    /// Each pass counts from 0.
    EachPass,
    /// No position is above this.
    Frozen(usize),
}

#[derive(Clone)]
struct Positions {
    slip: Slip,
    /// Whether the queries have them, and whether the keys do.
    parts: [bool; 2],
    passes: Arc<Passes>,
}

impl Positions {
    fn plan(&self, step: &Step) -> Result<AttentionPlan> {
        let mut plan = right_plan(step)?;
        let (right, passes) = (step.positions(), &self.passes.0[step.node().sequence]);
        let positions = plan
            .rotation
            .iter_mut()
            .flat_map(|own| own.positions.indexed_iter_mut());
        for ((b, t), position) in positions {
            *position = match self.slip {
                Slip::Offset { first, by } if t >= first => *position + by as f64,
                Slip::Offset { .. } => *position,
                Slip::EachPass => *position - right[[b, passes[[b, t]].columns.start]],
                Slip::Frozen(last) => position.min(last as f64),
            };
        }
        Ok(plan)
    }

    fn run_on(&self, step: &Step, calls: &[Call], rows: &[bool]) -> Result<Vec<Value>> {
        let parts = self.parts.map(|is_wrong| if is_wrong { rows } else { &[] });
        turned_at(step, calls, &self.plan(step)?, parts)
    }
}

impl Bug for Positions {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        match self.slip {
            _ if self.parts != [true; 2] => "alone",
            Slip::Offset { .. } => "offset",
            _ => "count",
        }
    }

    fn applies(&self, step: &Step) -> bool {
        is_rotary(step)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        match self.parts {
            [true, true] => Ok(step.attend(calls, &self.plan(step)?)),
            _ => self.run_on(step, calls, &vec![true; step.sequence().ids.len()]),
        }
    }

    fn run_at(&self, step: &Step, calls: &[Call], rows: &[bool]) -> Option<Result<Vec<Value>>> {
        Some(self.run_on(step, calls, rows))
    }

    fn moved(&self, _: &Step, level: u32) -> Bugs {
        let slips = match self.slip {
            Slip::Offset { first, by } => {
                let firsts = free::counted(first, level)
                    .into_iter()
                    .filter(|_| first > 0);
                (firsts.map(|first| Slip::Offset { first, by }))
                    .chain(
                        free::offset(by, level)
                            .into_iter()
                            .map(|by| Slip::Offset { first, by }),
                    )
                    .collect()
            }
            Slip::Frozen(last) if last > 0 => free::counted(last, level)
                .into_iter()
                .map(Slip::Frozen)
                .collect(),
            _ => Vec::new(),
        };
        boxed(slips.into_iter().map(|slip| Self {
            slip,
            ..self.clone()
        }))
    }

    fn describe(&self, step: &Step) -> Description {
        let what = match self.parts {
            [true, false] => "its queries, but not its keys,",
            [false, true] => "its keys, but not its queries,",
            _ => "its queries and keys",
        };
        let how = match self.slip {
            Slip::Offset { first, by } => {
                format!("{}, from position {first} on", offset_in_words(by))
            }
            Slip::EachPass => "as if each pass began at position 0".to_owned(),
            Slip::Frozen(last) => format!("as if no position were above {last}"),
        };
        Description::of_engine(step, format!("rotates {what} {how}"), COUNT)
    }
}
