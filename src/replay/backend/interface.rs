//! What a back end must compute. Seeded property tests hold each kernel to the naive reference.

use std::ops::Range;

use ndarray::{Array1, ArrayView1, ArrayView2, CowArray};

use super::plan::AttentionPlan;
use crate::model::architecture::Activation;
use crate::reference::Matrix;
use crate::replay::jitter::Jitter;
use crate::replay::matrix::take_columns;
use crate::support::dtype::Dtype;

/// With an exact jitter each method gives the reference's result. Any other also moves each value
/// that an engine might round.
pub trait Backend: Send + Sync + std::fmt::Debug {
    /// `x · weightᵀ` for each `x [R, in]`.
    fn linear(&self, inputs: &[(ArrayView2<f32>, Jitter)], weight: &Weight) -> Vec<Matrix>;

    /// `q` is `[B·Tq, H·D]`, and `k` and `v` are `[B·Tk, G·D]`. The plan [places](AttentionPlan::places)
    /// the queries. The result is `[B·Tq, H·D]`.
    fn attend(&self, plan: &AttentionPlan, qkv: [&Matrix; 3], jitter: Jitter) -> Matrix;

    /// The queries and keys of [`Self::attend`] as their scores are taken, if the plan turns them.
    fn rotate(&self, plan: &AttentionPlan, qk: [&Matrix; 2]) -> Option<[Matrix; 2]>;

    fn rms_norm(&self, x: &Matrix, norm: &Norm, jitter: Jitter) -> Matrix;

    /// The activation of `x`, times `up` if there is one.
    fn activate(
        &self,
        activation: Activation,
        x: &Matrix,
        up: Option<&Matrix>,
        jitter: Jitter,
    ) -> Matrix;

    fn soft_cap(&self, x: &Matrix, cap: f32, jitter: Jitter) -> Matrix;

    /// `log softmax(logits)[token]`
    fn log_probability(&self, logits: ArrayView1<f32>, token: usize, jitter: Jitter) -> f32;
}

/// An RMS norm of each run of `gain`'s length in a row.
#[derive(Debug, Clone)]
pub struct Norm {
    pub gain: Array1<f32>,
    pub epsilon: f32,
    /// The channels whose mean square is taken: all, but for a suspected bug.
    pub covered: Range<usize>,
    /// The factor of that mean square: 1, likewise.
    pub factor: f32,
}

impl Norm {
    pub fn new(gain: Array1<f32>, epsilon: f32) -> Self {
        Self {
            covered: 0..gain.len(),
            factor: 1.0,
            gain,
            epsilon,
        }
    }
}

/// A weight `[out, in]`, and the format that it is rounded to as it is used. So one copy serves
/// both the replay of an engine and the f32 pass.
#[derive(Clone)]
pub struct Weight<'a> {
    pub(super) values: CowArray<'a, f32, ndarray::Ix2>,
    pub(super) dtype: Dtype,
}

impl<'a> From<&'a Matrix> for Weight<'a> {
    fn from(values: &'a Matrix) -> Self {
        Self::held_in(values, Dtype::F32)
    }
}

impl<'a> Weight<'a> {
    pub fn held_in(values: &'a Matrix, dtype: Dtype) -> Self {
        let values = values.view().into();
        Self { values, dtype }
    }

    pub fn outputs(&self) -> usize {
        self.values.nrows()
    }

    /// The part that gives these outputs.
    pub fn rows(&self, rows: &[usize]) -> Weight<'_> {
        let values = take_columns(self.values.t(), rows).reversed_axes();
        Weight { values, ..*self }
    }

    /// The part that takes these inputs.
    pub fn columns(&self, columns: &[usize]) -> Weight<'_> {
        let values = take_columns(self.values.view(), columns);
        Weight { values, ..*self }
    }
}
