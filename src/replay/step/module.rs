//! The operations that transformers computes, and a mixture's choice of experts.

use anyhow::{Context, Result, ensure};
use ndarray::{Array1, ArrayView1, ArrayView2, Zip};

use super::call::{Call, Step};
use crate::model::Reading;
use crate::model::transformers::{Need, Pass, Request, ScaleChange, Transformers};
use crate::quantisation::Role;
use crate::reference::{Batch, Graph, Matrix, Op, Sequence};
use crate::replay::jitter::Jitter;
use crate::replay::matrix::replace_rows;
use crate::replay::quantise::Boundaries;
use crate::replay::value::Value;
use crate::support::dtype::Dtype;

/// A batch as the worker takes it. The formats are the run's and its weights'.
pub fn pass(graph: &Graph, batch: &Batch, [compute, weights]: [Dtype; 2]) -> Pass {
    let rows = |fed: &Sequence| {
        let signed = |&id: &u32, &live: &bool| if live { id.into() } else { -1 - i64::from(id) };
        let signed = Zip::from(&fed.ids).and(&fed.live).map_collect(signed);
        signed.rows().into_iter().map(|row| row.to_vec()).collect()
    };
    Pass {
        tokens: batch.sequences.iter().map(rows).collect(),
        own_positions: graph.readings.contains(&Reading::OwnPositions),
        compute,
        weights,
        sums_in_f16: false,
    }
}

/// The indices of a row's scores, from the largest down.
pub fn ranking(scores: ArrayView1<f32>) -> Vec<usize> {
    let mut order = Vec::from_iter(0..scores.len());
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    order
}

impl<'a> Step<'a> {
    pub fn pass(&self) -> Pass {
        let formats = [self.precision.storage(), self.weights.dtype()];
        Pass {
            sums_in_f16: self.sums_attention_in_f16,
            ..pass(self.graph, self.batch, formats)
        }
    }

    /// The model that computes the node, and its name there.
    pub fn module(&self) -> Option<(&'a Transformers, &'a str)> {
        let module = self.graph.module(self.id)?;
        Some((self.graph.transformers.as_deref()?, &module.names[0]))
    }

    /// The node by the model's own code, on each rank's inputs.
    pub(super) fn own_code(&self, calls: &[Call]) -> Result<Vec<Value>> {
        let pass = self.pass();
        let of_call = |call: &Call| {
            let inputs = &call.inputs[..self.node().inputs.len()];
            let agree = inputs.iter().all(Value::is_shared);
            let by_rank = (0..if agree { 1 } else { self.ranks() }).map(|rank| {
                let inputs = Vec::from_iter(inputs.iter().map(|x| x.rank(rank).view()));
                let mut value = self.ask(&pass, &inputs, call.jitter, None, None)?;
                if self.cache().is_some_and(|cache| cache.spares_prompt) {
                    let mut plain = *self;
                    plain.quantisation.scheme.cache = None;
                    let plain = plain.ask(&pass, &inputs, call.jitter, None, None)?;
                    let positions = self.sequence().ids.ncols();
                    replace_rows(&mut value, &plain, |row| {
                        row % positions < self.batch.prefill
                    });
                }
                Ok(value)
            });
            Ok(Value::by_rank(by_rank.collect::<Result<Vec<_>>>()?))
        };
        calls.iter().map(of_call).collect()
    }

    /// Each rank's term of a mixture. For a token's choice, `route(rank, expert)` is the expert that
    /// a rank runs, if any.
    pub fn experts(
        &self,
        calls: &[Call],
        route: impl Fn(usize, usize) -> Option<usize>,
    ) -> Result<Vec<Value>> {
        self.changed_experts(calls, route, |_| None)
    }

    /// The same, with what is done to the `scales` on each rank.
    pub fn changed_experts(
        &self,
        calls: &[Call],
        route: impl Fn(usize, usize) -> Option<usize>,
        scales: impl Fn(usize) -> Option<ScaleChange>,
    ) -> Result<Vec<Value>> {
        let pass = self.pass();
        let term = |call: &Call, rank: usize| {
            let [mut ids, mut weights] = [1, 2].map(|i| call.input(i, rank).clone());
            Zip::from(&mut ids)
                .and(&mut weights)
                .for_each(|id, weight| match route(rank, *id as usize) {
                    Some(expert) => *id = expert as f32,
                    None => *weight = 0.0,
                });
            let inputs = [call.input(0, rank).view(), ids.view(), weights.view()];
            let share = self.cuts_experts().then_some([rank, self.ranks()]);
            self.ask(
                &pass,
                &inputs,
                call.jitter.at(rank as u64),
                share,
                scales(rank),
            )
        };
        let of_call = |call: &Call| {
            let terms = (0..self.ranks()).map(|rank| term(call, rank));
            Ok(Value::by_rank(terms.collect::<Result<Vec<_>>>()?))
        };
        calls.iter().map(of_call).collect()
    }

    /// Whether each rank has a slice of every expert. Otherwise it has its layout's experts, whole.
    pub fn cuts_experts(&self) -> bool {
        self.layout.replicated && self.node().op == Op::Experts { can_cut: true }
    }

    /// The expert itself, if the rank has it or a slice of it.
    pub fn right_route(&self, rank: usize, expert: usize) -> Option<usize> {
        let is_own = self.cuts_experts() || self.layout.columns[rank].contains(&expert);
        is_own.then_some(expert)
    }

    /// The ids of each row's largest `scores`, best first.
    pub(super) fn choose(&self, scores: &Matrix) -> Matrix {
        let mut ids = Matrix::zeros((scores.nrows(), self.node().width));
        for (mut ids, scores) in ids.rows_mut().into_iter().zip(scores.rows()) {
            let best = ranking(scores).into_iter().cycle().take(ids.len());
            ids.assign(&Array1::from_iter(best.map(|id| id as f32)));
        }
        ids
    }

    fn ask(
        &self,
        run: &Pass,
        inputs: &[ArrayView2<f32>],
        jitter: Jitter,
        share: Option<[usize; 2]>,
        scales: Option<ScaleChange>,
    ) -> Result<Matrix> {
        let shape = (self.sequence().ids.len(), self.node().width);
        if shape.0 == 0 {
            return Ok(Matrix::zeros(shape));
        }
        let (model, name) = self.module().context("the node is none of transformers'")?;
        let request = Request {
            name,
            run,
            change: self.graph.changed_settings.as_deref(),
            jitter: (!jitter.is_exact()).then_some(jitter),
            share,
            quantises_inputs: self.quantises_activations(),
            quantises_cache: self.cache().is_some(),
            scales,
        };
        let value = model.replay(&request, inputs, &|need, x| {
            Ok(self.quantise_for(model, need, x, jitter))
        });
        let value = value.with_context(|| format!("cannot replay {name}"))?;
        ensure!(
            value.dim() == shape,
            "transformers gives {name} the shape {:?}, where {shape:?} was due",
            value.dim()
        );
        Ok(value)
    }

    /// What the worker needs of a quantiser, in the midst of a module.
    fn quantise_for(
        &self,
        model: &Transformers,
        need: Need,
        mut x: Matrix,
        jitter: Jitter,
    ) -> Matrix {
        // Whatever has been computed with jitter since the recorded input lies off the run's grid.
        let dtype = self.precision.storage();
        let is_as_recorded = dtype != Dtype::F32 && x.iter().all(|&x| dtype.round(x) == x);
        let boundaries = Boundaries {
            jitter,
            is_as_recorded,
            unknown_digits: self.unknown_digits(),
        };
        match (need, self.cache_plan()) {
            (Need::Input(weight), _) => {
                let weight = weight.and_then(|name| model.quantised(&name));
                let is_spared =
                    weight.is_some_and(|x| x.is_input_optional) && jitter.at(21).choose(2) == 1;
                if let Some((quantiser, stored)) =
                    self.input_quantiser(weight).filter(|_| !is_spared)
                {
                    quantiser.apply(&mut x, stored, |_| 0, &boundaries);
                }
                x
            }
            (Need::Cache(role), Some(plan)) => {
                let index = Role::ALL.iter().position(|&own| own == role).unwrap_or(0);
                jitter.round_all(plan.cache.apply(
                    role,
                    &x,
                    x.ncols(),
                    plan.scales[index],
                    &boundaries,
                ))
            }
            _ => x,
        }
    }
}
