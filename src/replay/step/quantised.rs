//! What an engine quantises on the way into an operation.

use std::sync::Arc;

use ndarray::ArrayView2;
use rayon::prelude::*;

use super::call::Step;
use crate::model::Quantised;
use crate::model::transformers::ModuleOp;
use crate::quantisation::{Cache, Manner, Quantiser, Role, Scheme};
use crate::reference::{Matrix, Op, Placement};
use crate::replay::backend::{CachePlan, Weight};
use crate::replay::jitter::{Jitter, unit_roundoff};
use crate::replay::matrix::replace_rows;
use crate::replay::quantise::Boundaries;

/// A run's scheme, and what the trace shows of one operation.
#[derive(Clone, Copy, Default)]
pub struct Quantisation<'a> {
    pub scheme: Scheme,
    /// A bit for each input that the trace holds just as the engine used it.
    pub recorded_inputs: u64,
    /// Of a product whose quantiser is optional: the rows that went without, if that is known.
    pub spared_rows: Option<&'a [bool]>,
}

impl<'a> Step<'a> {
    /// The quantiser, and the stored scale, of what is multiplied with a weight of this node.
    pub fn input_quantiser(&self, weight: Option<&Quantised>) -> Option<(Quantiser, f32)> {
        let activations = self.quantisation.scheme.activations?;
        let quantiser = match weight {
            Some(weight) => activations.given.or(weight.input)?,
            // With no quantised weight to tell which layers are meant, all sharded ones are.
            None => activations.given.filter(|_| {
                !self.weights.source().is_quantised()
                    && self.graph.section(self.id).block.is_some()
                    && self.node().placement != Placement::Whole
                    && !matches!(self.node().op, Op::Module { .. })
            })?,
        };
        let scales = weight
            .and_then(|weight| weight.input_scales)
            .unwrap_or([1.0; 2]);
        let scale = scales[usize::from(activations.manner == Manner::SharedScale)];
        Some((activations.manner.of(quantiser), scale))
    }

    /// For each weight that the node may multiply with: what is known of it, if it is quantised.
    pub fn factors(&self) -> Vec<Option<&'a Quantised>> {
        let (weights, op) = (self.weights.source(), &self.node().op);
        match (op.weight(), self.graph.module(self.id)) {
            (Some(weight), _) if op.is_linear() => vec![weights.quantised(weight)],
            (None, Some(module)) => module
                .weights
                .iter()
                .map(|x| weights.quantised(x))
                .collect(),
            _ => Vec::new(),
        }
    }

    pub fn quantises_activations(&self) -> bool {
        self.quantisation.scheme.activations.is_some()
            && (self.factors().into_iter()).any(|weight| self.input_quantiser(weight).is_some())
    }

    /// Whether the engine's kernel for this product may have left its input as it is.
    pub fn may_spare_input(&self) -> bool {
        self.quantises_activations()
            && (self.factors().into_iter().flatten()).any(|weight| weight.is_input_optional)
    }

    /// Whether it is attention over keys and values that a cache would hold.
    pub fn attends(&self) -> bool {
        let module = self.graph.module(self.id).map(|module| &module.op);
        matches!(self.node().op, Op::Attend(_))
            || matches!(
                module,
                Some(ModuleOp::Module {
                    attends: true,
                    has_softmax: true,
                    ..
                })
            )
    }

    pub fn cache(&self) -> Option<Cache> {
        self.quantisation.scheme.cache.filter(|_| self.attends())
    }

    /// Whether an input goes into a quantiser just as it was recorded. Jitter would then move it
    /// over boundaries that the engine's value is not near.
    pub fn takes_as_recorded(&self, index: usize) -> bool {
        let is_recorded = index < 64 && self.quantisation.recorded_inputs >> index & 1 == 1;
        is_recorded
            && !self.quantisation.scheme.has_more_digits
            && match (&self.node().op, self.cache()) {
                (Op::Attend(_), Some(cache)) => {
                    (Role::ALL.get(index)).is_some_and(|&role| cache.quantiser(role).is_some())
                }
                (_, Some(_)) => true,
                _ => index == 0 && self.quantises_activations(),
            }
    }

    /// As [`Boundaries::unknown_digits`].
    pub(super) fn unknown_digits(&self) -> f32 {
        f32::from(self.quantisation.scheme.has_more_digits) * unit_roundoff(self.precision)
    }

    pub fn cache_plan(&self) -> Option<CachePlan> {
        let block = self.graph.section(self.id).block;
        let scales = block.and_then(|block| self.weights.source().cache.scales.get(&block));
        Some(CachePlan {
            cache: self.cache()?,
            scales: scales.copied().unwrap_or([1.0; 3]),
            is_as_recorded: [0, 1, 2].map(|index| self.takes_as_recorded(index)),
            unknown_digits: self.unknown_digits(),
            dtype: self.precision.storage(),
            prefill: self.batch.prefill,
        })
    }

    /// Each `x [B·T, in]` as the product gets it, or `None` if that is as it is. Equal results are
    /// one matrix, so that they share a product.
    fn quantised(&self, inputs: &[(ArrayView2<f32>, Jitter)]) -> Option<Vec<Arc<Matrix>>> {
        self.quantisation.scheme.activations?;
        let (quantiser, stored) = self.input_quantiser(*self.factors().first()?)?;
        let (positions, is_optional) = (self.sequence().ids.ncols().max(1), self.may_spare_input());
        let is_decoded = self.node().sequence + 1 == self.batch.sequences.len();
        let pass =
            |row: usize| Some(row % positions).filter(|&t| is_decoded && t >= self.batch.prefill);
        let quantise = |&(x, jitter): &(ArrayView2<f32>, Jitter)| {
            let (plain, spared) = (x.to_owned(), self.quantisation.spared_rows);
            if is_optional && spared.is_none() && jitter.at(21).choose(2) == 1 {
                return Arc::new(plain);
            }
            let boundaries = Boundaries {
                jitter,
                is_as_recorded: self.takes_as_recorded(0),
                unknown_digits: self.unknown_digits(),
            };
            let mut x = plain.clone();
            quantiser.apply(&mut x, stored, |row| pass(row).unwrap_or(0), &boundaries);
            replace_rows(&mut x, &plain, |row| {
                spared.is_some_and(|spared| spared.get(row) == Some(&true))
            });
            Arc::new(x)
        };
        let all: Vec<_> = inputs.par_iter().map(quantise).collect();
        Some(
            all.iter()
                .map(|x| Arc::clone(if *x == all[0] { &all[0] } else { x }))
                .collect(),
        )
    }

    /// `x · weightᵀ` for each `x [B·T, in]`, once that is quantised.
    pub(super) fn multiply(
        &self,
        inputs: &[(ArrayView2<f32>, Jitter)],
        weight: &Weight,
    ) -> Vec<Matrix> {
        let Some(quantised) = self.quantised(inputs) else {
            return self.linear(inputs, weight);
        };
        let jitters = || inputs.iter().map(|(_, jitter)| *jitter);
        let inputs = Vec::from_iter(quantised.iter().map(|x| x.view()).zip(jitters()));
        let mut products = self.linear(&inputs, weight);
        // A library rounds its products, but integer sums are scaled by the engine's own kernel.
        let mut quantisers = (self.factors().into_iter()).filter_map(|x| self.input_quantiser(x));
        if quantisers.any(|(quantiser, _)| !quantiser.grid.is_float()) {
            for (product, jitter) in products.iter_mut().zip(jitters()) {
                *product *= jitter.kept_share();
            }
        }
        products
    }
}
