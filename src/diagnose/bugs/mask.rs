//! Masks that let a query see other keys than it should, each by a rule.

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

pub const CAUSE: &str = "attention-mask";

/// How many keys before the first wrong query are hidden one at a time, at attention's own result.
const SINGLE_KEYS: usize = 64;

pub fn seeds(clues: &Clues) -> Bugs {
    let sequences = clues.context.recording.batch.sequences.iter();
    let length = sequences.map(|own| own.ids.ncols()).max().unwrap_or(0);
    let first = clues.first_index().max(1);
    let mut sizes = vec![first, first / 2, first / 4, length / 2];
    sizes.retain(|size| (1..length).contains(size));
    sizes.dedup();
    let fixed = [
        Rule::NoWindow,
        Rule::Acausal,
        Rule::NoMask { is_one_pass: false },
        Rule::NoMask { is_one_pass: true },
        Rule::Causal,
        Rule::Ahead(-1),
        Rule::Ahead(1),
        Rule::TopLeft,
        Rule::OwnPass,
        Rule::Packed,
        Rule::Capacity(length),
        Rule::Capacity(4 * length),
        Rule::Length(clues.context.recording.batch.prefill.min(length)),
        Rule::Length(length),
        Rule::Page(16),
        Rule::Empty(1),
    ];
    let sized = (sizes.into_iter()).flat_map(|size| [Rule::Window(size), Rule::Chunks(size)]);
    // A hidden key first shows at its own token, where another's key that gets no weight fits too.
    // One that gets little weight shows later, and a run around it hides keys that get much.
    let column = clues.first_column();
    let earlier = if attention(&clues.step()).is_ok() {
        SINGLE_KEYS
    } else {
        0
    };
    let single = (column.saturating_sub(earlier)..=column)
        .rev()
        .map(|key| key..key + 1);
    let pieces = free::pieces(length, 6).into_iter().skip(1);
    let missing = pieces.chain(single).map(Rule::Missing);
    let rules = fixed.into_iter().chain(sized).chain(missing);
    boxed(rules.map(|rule| Mask {
        rule,
        passes: Arc::clone(&clues.passes),
    }))
}

/// Hides every key of the wrong queries, which then get zeros.
pub fn seeds_of_zeros(clues: &Clues) -> Bugs {
    let last = clues.wrong.iter().map(|&(_, column)| column).max();
    boxed(last.map(|last| Mask {
        rule: Rule::Missing(0..last + 1),
        passes: Arc::clone(&clues.passes),
    }))
}

#[derive(Clone)]
enum Rule {
    Window(usize),
    NoWindow,
    /// Only the keys of its own run of so many.
    Chunks(usize),
    Acausal,
    /// Padding is seen too. A trace in one piece may be of one pass, whatever tokens were chosen.
    NoMask {
        is_one_pass: bool,
    },
    Causal,
    /// The causal edge is this many keys late.
    Ahead(isize),
    TopLeft,
    OwnPass,
    /// These columns are hidden.
    Missing(Range<usize>),
    /// The requests are one sequence.
    Packed,
    /// It also sees empty slots: up to this many in all, to the end of a page, or just so many.
    Capacity(usize),
    Page(usize),
    /// It takes the request to have this many keys, and aligns the causal edge with the last.
    Length(usize),
    Empty(usize),
}

impl Rule {
    fn slots(&self, query: &Query) -> Vec<Slot> {
        let (Range { start, end }, index, pass) = (query.right.clone(), query.index, &query.pass);
        let with_empty = |count: usize| {
            let (mut slots, column) = (query.slots(start..end), query.column());
            let (key, value) = (None, None);
            slots.extend(std::iter::repeat_n(Slot { column, key, value }, count));
            slots
        };
        match *self {
            Self::Window(size) => {
                query.slots((index + 1).saturating_sub(size)..end.min(index + size))
            }
            Self::NoWindow => query.slots(0..end),
            Self::Chunks(size) => {
                query.slots(index / size * size..end.min((index / size + 1) * size))
            }
            Self::Acausal => query.slots(start..pass.end),
            Self::NoMask { is_one_pass } => {
                let (keys, b) = (query.keys, query.b);
                let end = keys.places(b).get(pass.end).filter(|_| !is_one_pass);
                Vec::from_iter((0..end.map_or(keys.length, |&end| end)).map(|t| keys.at(b, t)))
            }
            Self::Causal => query.slots(start..index + 1),
            Self::Ahead(by) => query.slots(start..end.saturating_add_signed(by).min(pass.end)),
            Self::TopLeft => query.slots(0..index + 1 - pass.start),
            Self::OwnPass => query.slots(start.max(pass.start)..end),
            Self::Missing(ref columns) => {
                let mut slots = query.slots(start..end);
                slots.retain(|slot| !columns.contains(&slot.column));
                slots
            }
            Self::Packed => {
                let (keys, column) = (query.keys, query.keys.places(query.b)[pass.end - 1]);
                let earlier = (0..query.b).flat_map(|b| {
                    let written = keys.places(b).partition_point(|&place| place <= column);
                    (0..written).map(move |index| keys.slot(b, index))
                });
                earlier.chain(query.slots(start..end)).collect()
            }
            Self::Capacity(size) => with_empty(size.saturating_sub(pass.end)),
            Self::Page(size) => with_empty(pass.end.next_multiple_of(size) - pass.end),
            Self::Empty(count) => with_empty(count),
            Self::Length(size) => {
                let (edge, mut slots) = (end + size.saturating_sub(pass.end), with_empty(size));
                slots.splice(..end - start, query.slots(start..edge.min(pass.end)));
                slots.truncate(edge - start);
                slots
            }
        }
    }
}

struct Mask {
    rule: Rule,
    passes: Arc<Passes>,
}

impl Mask {
    fn with(&self, rules: impl IntoIterator<Item = Rule>) -> Bugs {
        boxed(rules.into_iter().map(|rule| Self {
            rule,
            passes: Arc::clone(&self.passes),
        }))
    }
}

/// No cache has more slots than this.
const MOST_SLOTS: usize = 1 << 14;

impl Bug for Mask {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        match self.rule {
            Rule::Window(_) | Rule::NoWindow => "window",
            Rule::Chunks(_) => "chunks",
            Rule::Acausal | Rule::NoMask { .. } | Rule::Causal | Rule::Ahead(_) => "edge",
            Rule::TopLeft | Rule::OwnPass | Rule::Packed => "passes",
            Rule::Missing(_) => "missing",
            Rule::Length(_) => "length",
            Rule::Capacity(_) | Rule::Page(_) | Rule::Empty(_) => "empty",
        }
    }

    fn applies(&self, step: &Step) -> bool {
        let is_apt = |own: &crate::model::architecture::Attention| match self.rule {
            Rule::NoWindow => own.window.is_some(),
            Rule::Causal => !own.causal,
            Rule::Window(_) | Rule::Chunks(_) | Rule::Missing(_) => true,
            Rule::Packed => step.sequence().ids.nrows() > 1,
            _ => own.causal,
        };
        is_self_attention(step) && attention(step).is_ok_and(is_apt)
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let rule = self.rule.clone();
        lookup::attend(step, calls, &self.passes, move |query| rule.slots(query))
    }

    fn moved(&self, step: &Step, level: u32) -> Bugs {
        let sized = |size: usize, rule: fn(usize) -> Rule| {
            let sizes = free::counted(size, level).into_iter();
            self.with(sizes.filter(|&size| size <= MOST_SLOTS).map(rule))
        };
        match self.rule {
            Rule::Window(size) => sized(size, Rule::Window),
            Rule::Chunks(size) => sized(size, Rule::Chunks),
            Rule::Capacity(size) => sized(size, Rule::Capacity),
            Rule::Length(size) => sized(size, Rule::Length),
            Rule::Empty(count) => sized(count, Rule::Empty),
            Rule::Page(_) if level == 0 => self.with([4, 8, 16, 32, 64, 128, 256].map(Rule::Page)),
            Rule::Ahead(by) => self.with(free::offset(by, level).into_iter().map(Rule::Ahead)),
            Rule::Missing(ref columns) => {
                let others = free::stretched(columns, step.sequence().ids.ncols(), level);
                self.with(others.into_iter().map(Rule::Missing))
            }
            _ => Vec::new(),
        }
    }

    fn rarity(&self) -> usize {
        match self.rule {
            Rule::Window(_) | Rule::Ahead(_) | Rule::NoMask { .. } => 1,
            Rule::Chunks(_) | Rule::Missing(_) => 2,
            _ => 0,
        }
    }

    fn describe(&self, step: &Step) -> Description {
        const WINDOW: &str = "Check the sliding window that this layer's kernel is given, and whether it counts the query's own key.";
        const CAUSAL: &str = "Check the causal flag and the mask that the kernel is given. With a cache, the causal edge must be aligned at the bottom right.";
        const LENGTH: &str =
            "Check the lengths and offsets that the kernel is given for each request.";
        let window = attention(step).ok().and_then(|attention| attention.window);
        let right = window.map_or("the model has none".to_owned(), |window| {
            format!("the model's is {}", window.size)
        });
        let (does, advice) = match self.rule {
            Rule::Window(size) => (format!("has a window of {}; {right}", count(size, "key")), WINDOW),
            Rule::NoWindow => (format!("has no window; {right}"), WINDOW),
            Rule::Chunks(size) => (format!("lets a query see only its own run of {}", count(size, "key")), LENGTH),
            Rule::Acausal => ("has no causal mask: a query sees the later keys of its pass".to_owned(), CAUSAL),
            Rule::NoMask { .. } => ("has no mask: a query sees the later keys of its pass, and any padding".to_owned(), CAUSAL),
            Rule::Causal => ("has a causal mask where the model has none".to_owned(), CAUSAL),
            Rule::Ahead(by) => {
                let (keys, way) = (count(by.unsigned_abs(), "key"), if by > 0 { "late" } else { "early" });
                (format!("ends its causal mask {keys} too {way}"), CAUSAL)
            }
            Rule::TopLeft => (
                "aligns its causal mask at the top left: query i of a later pass sees only the request's first i + 1 keys".to_owned(),
                CAUSAL,
            ),
            Rule::OwnPass => ("lets a query see only the keys of its own pass, and none in the cache".to_owned(), LENGTH),
            Rule::Missing(ref columns) => (format!("hides the keys at {}", free::span("position", columns)), LENGTH),
            Rule::Packed => ("lets a query see the keys of the requests before its own".to_owned(), LENGTH),
            Rule::Capacity(size) => (format!("does not mask the empty slots of a cache of about {size}"), LENGTH),
            Rule::Length(size) => (format!("takes a request to have {size} keys before it has, which moves its causal mask and takes in empty slots"), LENGTH),
            Rule::Page(size) => (format!("does not mask the empty slots of the last page of {size}"), LENGTH),
            Rule::Empty(n) => (format!("lets each query see {} too", count(n, "empty slot")), LENGTH),
        };
        Description::of_engine(step, does, advice)
    }
}
