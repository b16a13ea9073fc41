//! Slots of the key/value cache that hold something other than their token.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::attention::attention;
use super::bug::{Bug, Bugs, Description, boxed};
use super::lookup::{self, Query, is_self_attention};
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::free;
use crate::diagnose::passes::Passes;
use crate::replay::backend::Slot;
use crate::replay::{Call, Step, Value};
use crate::support::words::count;

pub const CAUSE: &str = "kv-cache";
pub const ADVICE: &str = "Check the slot mapping and the block table: where each token's key and value are written, and which blocks a request reads.";

pub fn seeds(clues: &Clues) -> Bugs {
    let (rows, length) = clues.step().sequence().ids.dim();
    let first = clues.first_column();
    // The tokens from the first wrong one on, that one alone, and all before it.
    let near = [first..length, first..first + 1, 0..first];
    let runs = [free::pieces(length, 4), near.to_vec()].concat();
    let others = (1..rows.min(4)).map(|rows| Holds::Other { rows, by: 0 });
    let mut seeds = Vec::new();
    for holds in others.chain([Holds::Zeros]) {
        seeds.extend(runs.iter().map(|run| (holds, run.clone())));
    }
    for by in [1, -1] {
        for run in [0..length, near[0].clone(), near[1].clone()] {
            seeds.extend(
                [Holds::Written { by }, Holds::Other { rows: 0, by }]
                    .map(|holds| (holds, run.clone())),
            );
        }
    }
    for page in [4, 8, 16, 32] {
        let next = Holds::Other {
            rows: 0,
            by: page as isize,
        };
        let last = Holds::Other {
            rows: 0,
            by: -(page as isize),
        };
        seeds.extend(
            [(next, 0..page), (last, page..length)]
                .into_iter()
                .filter(|_| page < length),
        );
    }
    seeds.extend([first, first.saturating_sub(1)].map(|first| (Holds::Stuck, first..length)));
    seeds.retain(|(_, columns)| !columns.is_empty());
    boxed(seeds.into_iter().map(|(holds, columns)| Cache {
        holds,
        columns,
        parts: [true; 2],
        passes: Arc::clone(&clues.passes),
    }))
}

#[derive(Clone, Copy)]
enum Holds {
    Zeros,
    /// The slots hold the tokens so many batch rows on, cyclically, and so many columns on.
    Other {
        rows: usize,
        by: isize,
    },
    /// The tokens are written so many slots on.
    Written {
        by: isize,
    },
    /// The tokens are all written to the first one's slot.
    Stuck,
}

#[derive(Clone)]
struct Cache {
    holds: Holds,
    columns: Range<usize>,
    /// Whether the keys are wrong, and whether the values are.
    parts: [bool; 2],
    passes: Arc<Passes>,
}

impl Cache {
    /// The token, as a row of `B·T`, that a slot holds when `query` reads it. One that nothing has
    /// been written to holds zeros.
    fn token(&self, query: &Query, column: usize) -> Option<usize> {
        let (keys, b) = (query.keys, query.b);
        let last = keys.places(b)[query.pass.end - 1];
        let is_written = |&t: &usize| t <= last && keys.places(b).binary_search(&t).is_ok();
        let own = Some(column).filter(|t| !self.columns.contains(t));
        let (b, t) = match self.holds {
            Holds::Other { rows, by } if own.is_none() => {
                let t = column.checked_add_signed(by).filter(|&t| t <= last);
                ((b + rows) % keys.rows(), t)
            }
            Holds::Written { by } => {
                let moved = column.checked_add_signed(-by);
                (
                    b,
                    own.max(moved.filter(|t| self.columns.contains(t) && is_written(t))),
                )
            }
            Holds::Stuck if column == self.columns.start => {
                (b, Some(last.min(self.columns.end - 1)))
            }
            _ => (b, own),
        };
        Some(b * keys.length + t?)
    }
}

impl Bug for Cache {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        match self.holds {
            Holds::Zeros => "zeros",
            Holds::Other { rows: 0, .. } => "read",
            Holds::Other { .. } => "row",
            Holds::Written { .. } | Holds::Stuck => "written",
        }
    }

    fn applies(&self, step: &Step) -> bool {
        is_self_attention(step) && attention(step).is_ok_and(|attention| attention.causal)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let cache = self.clone();
        lookup::attend(step, calls, &self.passes, move |query| {
            let held = |right: Slot| {
                let token = cache.token(query, right.column);
                let [key, value] = cache
                    .parts
                    .map(|is_wrong| if is_wrong { token } else { right.key });
                Slot {
                    key,
                    value,
                    ..right
                }
            };
            query
                .slots(query.right.clone())
                .into_iter()
                .map(held)
                .collect()
        })
    }

    fn moved(&self, step: &Step, level: u32) -> Bugs {
        let length = step.sequence().ids.ncols();
        let runs = free::stretched(&self.columns, length, level).into_iter();
        let contents = match self.holds {
            Holds::Written { by } => Vec::from_iter(
                free::offset(by, level)
                    .into_iter()
                    .map(|by| Holds::Written { by }),
            ),
            // Requests of other lengths keep the same token in other columns.
            Holds::Other { rows, by: 0 } if level == 0 => {
                let pads = (0..step.sequence().ids.nrows())
                    .filter_map(|b| step.sequence().places(b).next());
                let pads = Vec::from_iter(pads.take(4).map(|pad| pad as isize));
                let gaps = pads.iter().flat_map(|a| pads.iter().map(move |b| a - b));
                let gaps = std::collections::BTreeSet::from_iter(gaps.filter(|&by| by != 0));
                gaps.into_iter()
                    .map(|by| Holds::Other { rows, by })
                    .collect()
            }
            Holds::Other { rows, by } => (free::offset(by, level).into_iter())
                .map(|by| Holds::Other { rows, by })
                .collect(),
            _ => Vec::new(),
        };
        let parts = [[true, false], [false, true], [true, true]].into_iter();
        let parts = parts.filter(|parts| level < 2 && *parts != self.parts);
        let moved = (runs.map(|columns| Self {
            columns,
            ..self.clone()
        }))
        .chain(contents.into_iter().map(|holds| Self {
            holds,
            ..self.clone()
        }))
        .chain(parts.map(|parts| Self {
            parts,
            ..self.clone()
        }));
        boxed(moved)
    }

    fn rounded(&self, step: &Step) -> Bugs {
        let (Range { start, end }, length) = (self.columns.clone(), step.sequence().ids.ncols());
        boxed([0..length, start..length, 0..end].map(|columns| Self {
            columns,
            ..self.clone()
        }))
    }

    fn rarity(&self) -> usize {
        usize::from(!matches!(self.holds, Holds::Written { .. }))
    }

    fn describe(&self, step: &Step) -> Description {
        let what = match self.parts {
            [true, false] => "keys",
            [false, true] => "values",
            _ => "keys and values",
        };
        let at = free::span("position", &self.columns);
        let apart = |by: isize, noun: &str| {
            format!(
                "{} {}",
                count(by.unsigned_abs(), noun),
                if by > 0 { "later" } else { "earlier" }
            )
        };
        let does = match self.holds {
            Holds::Zeros => format!("reads zeros from its cache in place of the {what} at {at}"),
            Holds::Other { rows: 0, by } => {
                format!(
                    "reads, in place of the {what} at {at}, those of {}",
                    apart(by, "position")
                )
            }
            Holds::Other { rows, .. } => format!(
                "reads, in place of the {what} at {at}, those of another request: {} on",
                count(rows, "batch row")
            ),
            Holds::Written { by } => format!(
                "writes the {what} of {at} into its cache {}",
                apart(by, "slot")
            ),
            Holds::Stuck => format!("writes the {what} of {at} all into the slot of the first"),
        };
        Description::of_engine(step, does, ADVICE)
    }
}
