//! Attention in which queries meet other keys than their own: what bugs in masks and in the cache share.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use ndarray::Array2;

use super::attention::{attention, right_plan};
use crate::diagnose::passes::Passes;
use crate::replay::backend::{Lookup, Slot};
use crate::replay::{Call, Step, Value};

/// The keys of a whole batch, as each query should see them.
pub struct Keys {
    /// For each batch row, the columns that hold a token.
    places: Vec<Vec<usize>>,
    /// The columns of a batch row.
    pub length: usize,
    is_causal: bool,
    first_keys: Option<Array2<usize>>,
    passes: Arc<Passes>,
    stack: usize,
}

/// One query. Its keys are counted among the tokens of its request, without padding.
pub struct Query<'k> {
    pub keys: &'k Keys,
    pub b: usize,
    pub index: usize,
    pub right: Range<usize>,
    /// The tokens that are computed together with it. No later one exists yet.
    pub pass: Range<usize>,
}

pub fn is_self_attention(step: &Step) -> bool {
    attention(step).is_ok_and(|attention| !attention.is_cross)
}

impl Keys {
    pub fn new(step: &Step, passes: &Arc<Passes>) -> Result<Self> {
        let (sequence, plan) = (step.sequence(), right_plan(step)?);
        let (rows, length) = sequence.ids.dim();
        Ok(Self {
            places: (0..rows).map(|b| sequence.places(b).collect()).collect(),
            length,
            is_causal: plan.causal,
            first_keys: plan.first_keys,
            passes: Arc::clone(passes),
            stack: step.node().sequence,
        })
    }

    pub fn rows(&self) -> usize {
        self.places.len()
    }

    pub fn places(&self, b: usize) -> &[usize] {
        &self.places[b]
    }

    /// `None` at padding.
    pub fn query(&self, b: usize, column: usize) -> Option<Query<'_>> {
        let places = &self.places[b];
        let index = places.binary_search(&column).ok()?;
        let count = |column: usize| places.partition_point(|&place| place < column);
        let first = (self.first_keys.as_ref()).map_or(0, |first| count(first[[b, column]]));
        let pass = &self.passes.0[self.stack][[b, column]].columns;
        Some(Query {
            keys: self,
            b,
            index,
            right: first..if self.is_causal {
                index + 1
            } else {
                places.len()
            },
            pass: count(pass.start)..count(pass.end),
        })
    }

    /// The slot that rightly holds a token of batch row `b`.
    pub fn slot(&self, b: usize, index: usize) -> Slot {
        self.at(b, self.places[b][index])
    }

    /// The same by its column, which may be padding.
    pub fn at(&self, b: usize, column: usize) -> Slot {
        let row = Some(b * self.length + column);
        Slot {
            column,
            key: row,
            value: row,
        }
    }
}

impl Query<'_> {
    pub fn column(&self) -> usize {
        self.keys.places[self.b][self.index]
    }

    pub fn slots(&self, indices: impl IntoIterator<Item = usize>) -> Vec<Slot> {
        Vec::from_iter(
            indices
                .into_iter()
                .map(|index| self.keys.slot(self.b, index)),
        )
    }
}

/// Attention in which each query meets the slots that `meets` gives it.
pub fn attend(
    step: &Step,
    calls: &[Call],
    passes: &Arc<Passes>,
    meets: impl Fn(&Query) -> Vec<Slot> + Send + Sync + 'static,
) -> Result<Vec<Value>> {
    let keys = Keys::new(step, passes)?;
    let mut plan = right_plan(step)?;
    plan.lookup = Some(Lookup(Arc::new(move |b, column| {
        let query = keys.query(b, column)?;
        Some(meets(&query)).filter(|slots| *slots != query.slots(query.right.clone()))
    })));
    Ok(step.attend(calls, &plan))
}
