//! The ranks and the passes that a bug is confined to.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;

use super::bugs::{Bug, Description, in_words};
use super::clues::Clues;
use super::passes::Pass;
use crate::reference::{Matrix, Placement};
use crate::replay::{Call, Step, Value};
use crate::support::words::{numbered, runs, spans};

/// `None` stands for all.
#[derive(Clone, Default, PartialEq)]
pub struct Confinement {
    pub ranks: Option<BTreeSet<usize>>,
    pub tokens: Option<Arc<Tokens>>,
}

#[derive(PartialEq)]
pub struct Tokens {
    /// `[B·T]` for each stack.
    rows: Vec<Vec<bool>>,
    /// Such as "in cached steps".
    words: String,
    /// They are all of the prompts, or all of the cached steps.
    is_phase: bool,
    /// They are only some of the tokens of a pass.
    pub splits_a_pass: bool,
}

impl Tokens {
    /// The sets of tokens that the wrong ones suggest, the simplest first.
    pub fn suggested(clues: &Clues) -> Vec<Arc<Self>> {
        let (own, passes, wrong) = (
            clues.step().node().sequence,
            clues.own_passes(),
            &clues.wrong,
        );
        let first = clues.first_column();
        let columns = BTreeSet::from_iter(wrong.iter().map(|&at| passes[at].columns.start));
        let in_wrong_pass = |pass: &Pass| columns.contains(&pass.columns.start);
        let covered = passes
            .indexed_iter()
            .filter(|(_, pass)| in_wrong_pass(pass));
        let covered = Vec::from_iter(BTreeSet::from_iter(covered.map(|((_, t), _)| t)));
        type Test<'t> = &'t dyn Fn(usize, usize, &Pass) -> bool;
        let tests: [(Test, String); 5] = [
            (&|_, _, _| true, String::new()),
            (&|_, _, pass| pass.is_cached, "in cached steps".to_owned()),
            (
                &|_, _, pass| !pass.is_cached,
                "in the prompt's pass".to_owned(),
            ),
            (
                &|stack, t, _| stack == own && t >= first,
                format!("from position {first} on"),
            ),
            (
                &|stack, _, pass| stack == own && in_wrong_pass(pass),
                format!("at {}", spans("position", &runs(&covered), 4)),
            ),
        ];
        let requests = Vec::from_iter(BTreeSet::from_iter(wrong.iter().map(|&(b, _)| b)));

        let mut found: Vec<Arc<Self>> = Vec::new();
        for is_by_request in [false, true] {
            for (index, (test, words)) in tests.iter().enumerate() {
                let of_stack = |(stack, passes): (usize, &ndarray::Array2<Pass>)| {
                    Vec::from_iter(passes.indexed_iter().map(|((b, t), pass)| {
                        test(stack, t, pass) && (!is_by_request || requests.contains(&b))
                    }))
                };
                let rows = Vec::from_iter(clues.passes.0.iter().enumerate().map(of_stack));
                let is_some = [false, true].iter().all(|is| rows[own].contains(is));
                if is_some && found.iter().all(|known| known.rows[own] != rows[own]) {
                    let words = match is_by_request {
                        true => format!("in {} {words}", numbered("batch row", &requests)),
                        false => words.clone(),
                    };
                    let starts = passes.iter().map(|pass| pass.columns.start);
                    let kinds = BTreeSet::from_iter(starts.clone().zip(&rows[own]));
                    let splits_a_pass = kinds.len() > BTreeSet::from_iter(starts).len();
                    found.push(Arc::new(Self {
                        rows,
                        words: words.trim_end().to_owned(),
                        is_phase: !is_by_request && index < 3,
                        splits_a_pass,
                    }));
                }
            }
        }
        found
    }

    /// A weight may be packed apart for decoding, but not for one request.
    pub fn suit(&self, bug: &dyn Bug) -> bool {
        !bug.is_in_loading() && (self.is_phase || !bug.picks_weights())
    }
}

impl Confinement {
    /// The same on each rank alone, and with each rank added or taken away.
    pub fn with_other_ranks(&self, count: usize) -> Vec<Self> {
        let own = self.ranks.clone().unwrap_or_else(|| (0..count).collect());
        let alone = (0..count).map(|rank| BTreeSet::from([rank]));
        let sets = BTreeSet::from_iter(alone.flat_map(|rank| [&own ^ &rank, rank]));
        let others = sets
            .into_iter()
            .filter(|set| !set.is_empty() && *set != own);
        let confined = |set: BTreeSet<usize>| Self {
            ranks: (set.len() < count).then_some(set),
            tokens: self.tokens.clone(),
        };
        others.map(confined).collect()
    }

    pub fn run(&self, bug: &dyn Bug, step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
        let rows = (self.tokens.as_ref()).map(|tokens| &tokens.rows[step.node().sequence][..]);
        let (wrong, rows) = match rows.and_then(|rows| bug.run_at(step, calls, rows)) {
            Some(values) => (values?, None),
            None => (bug.run(step, calls)?, rows),
        };
        if self.ranks.is_none() && rows.is_none() {
            return Ok(wrong);
        }
        let taken = |rank: usize, row: usize, width: usize| {
            let is_on_rank = self
                .ranks
                .as_ref()
                .is_none_or(|ranks| ranks.contains(&rank));
            0..width * usize::from(is_on_rank && rows.is_none_or(|rows| rows[row]))
        };
        let pairs = run_rightly(step, calls)?.into_iter().zip(wrong);
        Ok(Vec::from_iter(
            pairs.map(|(right, wrong)| splice(step, &right, &wrong, taken)),
        ))
    }

    pub fn qualify(&self, step: &Step, mut description: Description) -> Description {
        let mut only = Vec::new();
        if let Some(ranks) = &self.ranks {
            let blamed = &mut description.blamed_ranks;
            // Of a bug that has a rank of its own to blame, these are the ranks that suffer.
            if blamed.iter().any(|rank| ranks.contains(rank)) {
                blamed.retain(|rank| ranks.contains(rank));
            }
            let who = in_words(step, &Vec::from_iter(ranks.iter().copied()));
            let subjects = [Description::ENGINE, "Every rank"];
            match subjects
                .iter()
                .find_map(|own| description.mistake.strip_prefix(own))
            {
                Some(rest) if ranks.len() == 1 => {
                    description.mistake = format!("R{}{rest}", &who[1..])
                }
                Some(rest) => description.mistake = format!("Each of {who}{rest}"),
                None => only.push(format!("on {who}")),
            }
        }
        only.extend(self.tokens.iter().map(|tokens| tokens.words.clone()));
        if !only.is_empty() {
            description.mistake += &format!(" That happens only {}.", only.join(", "));
        }
        description
    }
}

/// The operation with no bug, on calls that may carry an input for one.
pub fn run_rightly(step: &Step, calls: &[Call]) -> Result<Vec<Value>> {
    let own = |call: &Call| Call {
        inputs: call.inputs[..step.node().inputs.len()].to_vec(),
        jitter: call.jitter,
    };
    step.run(&Vec::from_iter(calls.iter().map(own)))
}

/// `right`, with `wrong` at `taken(rank, row, width)` among the `width` columns that a rank holds.
pub fn splice(
    step: &Step,
    right: &Value,
    wrong: &Value,
    taken: impl Fn(usize, usize, usize) -> Range<usize>,
) -> Value {
    let is_split = step.node().placement == Placement::Split && !step.layout.replicated;
    let put = |target: &mut Matrix, rank: usize| {
        let columns = match is_split {
            true => step.columns(rank),
            false => (0..target.ncols()).collect(),
        };
        let rows = target.rows_mut().into_iter().zip(wrong.rank(rank).rows());
        for (row, (mut target, wrong)) in rows.enumerate() {
            for &column in &columns[taken(rank, row, columns.len())] {
                target[column] = wrong[column];
            }
        }
    };
    if is_split && !step.has_copies() && right.is_shared() && wrong.is_shared() {
        let mut joined = Matrix::clone(right.rank(0));
        (0..step.ranks()).for_each(|rank| put(&mut joined, rank));
        return Value::shared(joined);
    }
    let mut by_rank: Vec<Arc<Matrix>> = Vec::new();
    for rank in 0..step.ranks() {
        let mut own = Matrix::clone(right.rank(rank));
        put(&mut own, rank);
        // Ranks that agree share their matrix, so that later operations run once for them.
        let twin = by_rank.iter().find(|other| ***other == own).cloned();
        by_rank.push(twin.unwrap_or_else(|| Arc::new(own)));
    }
    Value::by_rank(by_rank)
}
