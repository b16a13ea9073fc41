//! Heads that land in other heads' places, or meet other key/value heads, in any order.

use std::sync::Arc;

use anyhow::Result;
use ndarray::Axis;

use super::attention::attention;
use super::bug::{Bug, Bugs, Description, boxed};
use super::key_heads;
use crate::diagnose::clues::Clues;
use crate::diagnose::fit::{Target, left_by_head};
use crate::replay::{Call, Step, Value};
use crate::support::words::some_of;

pub const HEAD_ORDER: &str = "head-order";
/// Above this many heads, only those of one rank are exchanged.
const ALL_PAIRS: usize = 12;

pub fn seeds(clues: &Clues) -> Result<Bugs> {
    let Some(step) = clues.steps().filter(|step| attention(step).is_ok()).last() else {
        return Ok(Vec::new());
    };
    let (heads, group) = (attention(&step)?.heads, key_heads::group(&step));
    let of = |kind, source: &dyn Fn(usize) -> usize| HeadMap {
        kind,
        sources: (0..heads).map(source).collect(),
    };
    if clues.is_at_attention() {
        let orders =
            Vec::from_iter((0..heads).map(|by| of(Kind::Result, &|head| (head + by) % heads)));
        let partners =
            Vec::from_iter((0..heads / group).map(|partner| of(Kind::Partner, &|_| partner)));
        let (order, partners) = (best_by_head(clues, orders)?, best_by_head(clues, partners)?);
        // A head that is there twice has taken the place of another, which no order does.
        let is_order = (0..heads).all(|head| order.sources.contains(&head));
        return Ok(boxed(
            [partners].into_iter().chain(is_order.then_some(order)),
        ));
    }
    let mut seeds = of(Kind::Result, &|head| head).moved(&step, 0);
    let groups = (1..=heads).filter(|&other| other != group && heads % other == 0 && group > 1);
    seeds.extend(boxed(groups.map(|other| {
        of(Kind::Partner, &|head| head / other % (heads / group))
    })));
    Ok(seeds)
}

/// For each head, its source in the candidate that is closest there.
fn best_by_head(clues: &Clues, candidates: Vec<HeadMap>) -> Result<HeadMap> {
    let (step, target) = (clues.step(), Target::new(clues.probe()));
    let mut best = candidates[0].clone();
    best.sources = (0..best.sources.len())
        .map(|head| best.right(&step, head))
        .collect();
    let mut least = vec![f64::INFINITY; best.sources.len()];
    for candidate in [best.clone()].into_iter().chain(candidates) {
        let lefts = left_by_head(clues, &target, Arc::new(candidate.clone()), least.len())?;
        for (head, left) in lefts.into_iter().enumerate() {
            if left < least[head] {
                (least[head], best.sources[head]) = (left, candidate.sources[head]);
            }
        }
    }
    Ok(best)
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Each slot of the result holds this head's.
    Result,
    /// Each query head meets this key/value head.
    Partner,
}

#[derive(Clone)]
struct HeadMap {
    kind: Kind,
    sources: Vec<usize>,
}

impl HeadMap {
    fn right(&self, step: &Step, head: usize) -> usize {
        match self.kind {
            Kind::Result => head,
            Kind::Partner => head / key_heads::group(step),
        }
    }
}

impl Bug for HeadMap {
    fn cause(&self) -> &'static str {
        match self.kind {
            Kind::Result => HEAD_ORDER,
            Kind::Partner => key_heads::CAUSE,
        }
    }

    fn form(&self) -> &'static str {
        "map"
    }

    fn reweighs(&self) -> bool {
        false
    }

    fn applies(&self, step: &Step) -> bool {
        attention(step).is_ok_and(|attention| attention.heads == self.sources.len())
    }

    fn run(&self, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        if self.kind == Kind::Partner {
            let paired = calls
                .iter()
                .map(|call| step.paired(call, |_, head| self.sources[head]));
            return step.run(&Vec::from_iter(paired));
        }
        let d = step.head_width();
        let columns = Vec::from_iter(
            self.sources
                .iter()
                .flat_map(|head| head * d..(head + 1) * d),
        );
        let values = step.run(calls)?.into_iter();
        Ok(Vec::from_iter(
            values.map(|value| value.map(|x| x.select(Axis(1), &columns))),
        ))
    }

    fn moved(&self, step: &Step, level: u32) -> Bugs {
        let groups = match self.sources.len() {
            _ if level > 0 || self.kind == Kind::Partner => Vec::new(),
            heads @ ..=ALL_PAIRS => vec![Vec::from_iter(0..heads)],
            _ => (0..step.ranks()).map(|rank| step.heads(rank)).collect(),
        };
        let mut swaps = Vec::new();
        for heads in groups {
            for (i, &a) in heads.iter().enumerate() {
                swaps.extend(heads[..i].iter().map(|&b| {
                    let mut other = self.clone();
                    other.sources.swap(a, b);
                    other
                }));
            }
        }
        boxed(swaps)
    }

    fn rarity(&self) -> usize {
        2
    }

    fn describe(&self, step: &Step) -> Description {
        let is_wrong = |&head: &usize| self.sources[head] != self.right(step, head);
        let moves = (0..self.sources.len())
            .filter(is_wrong)
            .map(|head| match self.kind {
                Kind::Result => format!("head {} in place of {head}", self.sources[head]),
                Kind::Partner => format!(
                    "query head {head} with {} in place of {}",
                    self.sources[head],
                    self.right(step, head)
                ),
            });
        let moves = some_of(&Vec::from_iter(moves), 6);
        let mut description = match self.kind {
            Kind::Result => Description::of_engine(
                step,
                format!("hands the output projection {moves}"),
                "Check the transpose, reshape or gather between attention and the output projection.",
            ),
            Kind::Partner => Description::of_engine(
                step,
                format!("pairs heads with other key/value heads: {moves}"),
                "Query head h needs key/value head h / (heads / key/value heads), less the first that its rank holds.",
            ),
        };
        (description.blamed_ranks).retain(|&rank| step.heads(rank).iter().any(is_wrong));
        description
    }
}
