//! Kernels for the CPU, on its vector units and threads.

mod attention;
mod cache;
mod exp;
mod gemm;
mod gemv;
mod linear;
mod pointwise;
mod rotary;
mod sequential_sum;

use ndarray::{ArrayView1, ArrayView2};

use super::interface::{Backend, Norm, Weight};
use super::plan::AttentionPlan;
use crate::model::architecture::Activation;
use crate::reference::Matrix;
use crate::replay::jitter::Jitter;
pub(super) use linear::{linear_by, multiply};

#[derive(Debug)]
pub struct Cpu;

impl Backend for Cpu {
    fn linear(&self, inputs: &[(ArrayView2<f32>, Jitter)], weight: &Weight) -> Vec<Matrix> {
        linear_by(inputs, weight, multiply)
    }

    fn attend(&self, plan: &AttentionPlan, [q, k, v]: [&Matrix; 3], jitter: Jitter) -> Matrix {
        let turned = rotary::rotate(plan, [q, k], jitter);
        let rotated = turned.as_ref().map_or([q, k, v], |[q, k]| [q, k, v]);
        match &plan.cache {
            Some(cache) => cache::attend(plan, cache, [q, k, v], rotated, jitter),
            None => attention::attend(plan, rotated, jitter),
        }
    }

    fn rotate(&self, plan: &AttentionPlan, qk: [&Matrix; 2]) -> Option<[Matrix; 2]> {
        rotary::rotate(plan, qk, Jitter::EXACT)
    }

    fn rms_norm(&self, x: &Matrix, norm: &Norm, jitter: Jitter) -> Matrix {
        pointwise::rms_norm(x, norm, jitter)
    }

    fn activate(
        &self,
        activation: Activation,
        x: &Matrix,
        up: Option<&Matrix>,
        jitter: Jitter,
    ) -> Matrix {
        pointwise::activate(activation, x, up, jitter)
    }

    fn soft_cap(&self, x: &Matrix, cap: f32, jitter: Jitter) -> Matrix {
        x.mapv(pointwise::soft_cap(cap, jitter))
    }

    fn log_probability(&self, logits: ArrayView1<f32>, token: usize, jitter: Jitter) -> f32 {
        pointwise::log_probability(logits, token, jitter)
    }
}
