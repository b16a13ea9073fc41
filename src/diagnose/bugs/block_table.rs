//! A cache whose slots hold any of the batch's tokens: each request's are chosen so that it fits.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::bug::{Bug, Bugs, Description, boxed};
use super::cache::{ADVICE, CAUSE};
use super::lookup;
use super::queries::{self, Head};
use crate::diagnose::clues::Clues;
use crate::diagnose::passes::Passes;
use crate::reference::NodeId;
use crate::replay::backend::Slot;
use crate::replay::{Call, Step, Value};
use crate::support::words::count;

/// The wrong queries of a request that its slots are fitted to.
const QUERIES: usize = 16;
/// Slots times tokens times queries times columns: past this the fit takes more than a few seconds.
const MOST_WORK: usize = 1 << 29;
/// Runs of slots that are given other tokens together.
const PAGES: [usize; 5] = [32, 16, 8, 4, 1];
/// They are only if that lowers the squared error by this much, in σ².
const LEAST_GAIN: f64 = 50.0;

struct BlockTable {
    site: NodeId,
    /// For a request, each slot's token as a row of `B·T`, or `None` if it is empty.
    tables: Arc<BTreeMap<usize, Vec<Option<usize>>>>,
    /// The batch row and first token of each pass that reads them.
    readers: Arc<BTreeSet<(usize, usize)>>,
    passes: Arc<Passes>,
}

pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let Some(keys) = queries::keys(clues)? else {
        return Ok(Vec::new());
    };
    let of_request = |b: usize| keys.places(b).iter().enumerate().map(move |x| (b, x));
    let (indices, tokens): (Vec<usize>, Vec<Option<usize>>) = ((0..keys.rows())
        .flat_map(of_request))
    .map(|(b, (index, t))| (index, Some(b * keys.length + t)))
    .chain((0..PAGES[0]).map(|index| (index, None)))
    .unzip();
    let wrong = || clues.wrong.iter().filter_map(|&(b, t)| keys.query(b, t));
    let readers = BTreeSet::from_iter(wrong().map(|query| (query.b, query.pass.start)));
    let work = keys.length * tokens.len() * QUERIES * clues.step().node().width;
    // Only a pass that follows another is sure to read a cache.
    if work > MOST_WORK || readers.iter().all(|&(_, start)| start == 0) {
        return Ok(Vec::new());
    }
    let mut tables = BTreeMap::new();
    for b in BTreeSet::from_iter(readers.iter().map(|&(b, _)| b)) {
        let own = Vec::from_iter(clues.wrong.range((b, 0)..(b + 1, 0)).rev().copied());
        let sample = Vec::from_iter(own.iter().copied().step_by(own.len().div_ceil(QUERIES)));
        let heads = queries::heads(clues, &keys, &sample, |_| tokens.clone())?;
        let heads = Vec::from_iter(heads.iter().flat_map(|(&(b, t), heads)| {
            let right = keys.query(b, t).map_or(0..0, |query| query.right);
            heads.iter().map(move |head| (head, right.clone()))
        }));
        let first: usize = (0..b).map(|b| keys.places(b).len()).sum();
        let table = choose(&heads, first..first + keys.places(b).len(), &indices);
        tables.insert(b, Vec::from_iter(table.into_iter().map(|i| tokens[i])));
    }
    Ok(boxed([BlockTable {
        site: clues.assessment.id,
        tables: Arc::new(tables),
        readers: Arc::new(readers),
        passes: Arc::clone(&clues.passes),
    }]))
}

/// From the `right` tokens, makes the best change of one page for as long as any helps. Each head
/// comes with the slots that it sees, and `indices` has each token's place in its request.
fn choose(heads: &[(&Head, Range<usize>)], right: Range<usize>, indices: &[usize]) -> Vec<usize> {
    let mut table = Vec::from_iter(right);
    for page in PAGES.into_iter().cycle().take(3 * PAGES.len()) {
        let starts =
            Vec::from_iter((0..indices.len()).filter(|&i| indices[i].is_multiple_of(page)));
        for first in (0..table.len()).step_by(page) {
            let slots = first..table.len().min(first + page);
            // What each head makes of the other slots.
            let rests = Vec::from_iter(heads.iter().map(|(head, seen)| {
                let others = seen.clone().filter(|slot| !slots.contains(slot));
                head.sums(others.map(|slot| table[slot]))
            }));
            let error = |token: &dyn Fn(usize) -> usize| -> f64 {
                let errors = heads.iter().zip(&rests).map(|((head, seen), rest)| {
                    let seen = slots.clone().filter(|slot| seen.contains(slot));
                    let (sum, total) = head.sums(seen.map(token));
                    let sum = sum + &rest.0;
                    sum.dot(&sum) / (total + rest.1).powi(2)
                });
                errors.sum()
            };
            let before = error(&|slot| table[slot]);
            let best = (starts.iter())
                .filter(|&start| start + slots.len() <= indices.len())
                .map(|&start| (error(&|slot| start + slot - first), start))
                .filter(|(after, _)| after + LEAST_GAIN < before)
                .min_by(|a, b| a.0.total_cmp(&b.0));
            if let Some((_, start)) = best {
                slots.for_each(|slot| table[slot] = start + slot - first);
            }
        }
    }
    table
}

impl Bug for BlockTable {
    fn cause(&self) -> &'static str {
        CAUSE
    }

    fn form(&self) -> &'static str {
        "table"
    }

    fn is_flexible(&self) -> bool {
        true
    }

    fn applies(&self, step: &Step) -> bool {
        step.id == self.site
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let (tables, readers) = (Arc::clone(&self.tables), Arc::clone(&self.readers));
        lookup::attend(step, calls, &self.passes, move |query| {
            let mut slots = query.slots(query.right.clone());
            if readers.contains(&(query.b, query.pass.start)) {
                for (slot, &token) in slots.iter_mut().zip(&tables[&query.b][query.right.clone()]) {
                    let (key, value) = (token, token);
                    *slot = Slot {
                        key,
                        value,
                        ..*slot
                    };
                }
            }
            slots
        })
    }

    fn describe(&self, step: &Step) -> Description {
        let (sequence, length) = (step.sequence(), step.sequence().ids.ncols());
        let changed = Vec::from_iter(self.tables.iter().flat_map(|(&b, table)| {
            let own = sequence.places(b).zip(table);
            let changed = own.filter(move |&(t, &token)| token != Some(b * length + t));
            changed.map(move |(t, &token)| (b, t, token))
        }));
        // A slot that weighs little fits as well empty, so one that holds a token says more.
        let filled = changed.iter().find(|(_, _, token)| token.is_some());
        let example = filled.or(changed.first()).map(|(b, t, token)| {
            let held = token.map_or("zeros".to_owned(), |row| {
                format!(
                    "those of position {} of batch row {}",
                    row % length,
                    row / length
                )
            });
            format!(": position {t} of batch row {b} holds {held}")
        });
        let does = format!(
            "reads other keys and values than its tokens' in {} of its cache{}",
            count(changed.len(), "slot"),
            example.unwrap_or_default()
        );
        Description::of_engine(step, does, ADVICE)
    }
}
