//! Replay with its large matrix products on another device.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Result, ensure};
use ndarray::{ArrayView1, ArrayView2, Axis};

use super::cpu::{self, Cpu};
use super::interface::{Backend, Norm, Weight};
use super::plan::AttentionPlan;
use crate::model::architecture::Activation;
use crate::reference::{Matrix, ops};
use crate::replay::jitter::Jitter;
use crate::replay::matrix::{copy, copy_with};

/// A product of fewer rows or multiply-adds is done sooner than it is copied.
const LEAST_ROWS: usize = 64;
const LEAST_WORK: usize = 1 << 24;
/// The outputs that the naive reference checks, at three rows of each product.
const CHECKED: usize = 32;
/// Of the root of the squared terms' sum. Adding in f32 leaves about 2⁻²⁰, and TF32 2⁻¹¹.
const MOST_ERROR: f32 = 1.0 / (1 << 14) as f32;

/// `x [R, in] · weightᵀ` in f32, for a `weight [out, in]`.
pub type Multiply = dyn Fn(Matrix, Matrix) -> Result<Matrix> + Send + Sync;

/// After the device's first failure, the CPU does the rest.
pub struct Offloaded {
    multiply: Box<Multiply>,
    products: AtomicUsize,
    failure: OnceLock<String>,
}

impl std::fmt::Debug for Offloaded {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Offloaded")
    }
}

impl Offloaded {
    pub fn new(multiply: Box<Multiply>) -> Self {
        Self {
            multiply,
            products: AtomicUsize::new(0),
            failure: OnceLock::new(),
        }
    }

    /// How many products the device has done, and why it stopped if it did.
    pub fn account(&self) -> (usize, Option<&str>) {
        let failure = self.failure.get().map(String::as_str);
        (self.products.load(Ordering::Relaxed), failure)
    }

    fn checked(&self, x: ArrayView2<f32>, weight: Matrix) -> Result<Matrix> {
        let rows = [0, x.nrows() / 2, x.nrows() - 1];
        let outputs = (0..weight.nrows()).step_by(weight.nrows().div_ceil(CHECKED));
        let outputs = Vec::from_iter(outputs);
        let (some, part) = (x.select(Axis(0), &rows), weight.select(Axis(0), &outputs));
        let y = (self.multiply)(copy(x), weight)?;
        let naive = ops::linear(some.view(), part.view());
        let sizes = ops::linear(some.pow2().view(), part.pow2().view()).sqrt() + naive.abs();
        let gaps = (y.select(Axis(0), &rows).select(Axis(1), &outputs) - &naive).abs();
        let mut pairs = gaps.iter().zip(&sizes).filter(|(_, size)| size.is_finite());
        ensure!(
            pairs.all(|(gap, size)| *gap <= MOST_ERROR * size),
            "a product of its was not that of the naive reference in f32"
        );
        self.products.fetch_add(1, Ordering::Relaxed);
        Ok(y)
    }

    fn sums(
        &self,
        x: ArrayView2<f32>,
        squares: ArrayView2<f32>,
        weight: &Weight,
    ) -> Result<(Matrix, Matrix)> {
        let rounded = copy_with(weight.values.view(), |_, row| weight.dtype.round_all(row));
        let energy = match squares.is_empty() {
            true => Matrix::zeros((0, weight.outputs())),
            false => self.checked(squares, rounded.pow2())?,
        };
        Ok((self.checked(x, rounded)?, energy))
    }
}

impl Backend for Offloaded {
    fn linear(&self, inputs: &[(ArrayView2<f32>, Jitter)], weight: &Weight) -> Vec<Matrix> {
        cpu::linear_by(inputs, weight, |x, squares, weight| {
            let is_large = x.nrows() >= LEAST_ROWS && x.len() * weight.outputs() >= LEAST_WORK;
            if is_large && self.failure.get().is_none() {
                match self.sums(x, squares, weight) {
                    Ok(sums) => return sums,
                    Err(error) => drop(self.failure.set(format!("{error:#}"))),
                }
            }
            cpu::multiply(x, squares, weight)
        })
    }

    fn attend(&self, plan: &AttentionPlan, qkv: [&Matrix; 3], jitter: Jitter) -> Matrix {
        Cpu.attend(plan, qkv, jitter)
    }

    fn rotate(&self, plan: &AttentionPlan, qk: [&Matrix; 2]) -> Option<[Matrix; 2]> {
        Cpu.rotate(plan, qk)
    }

    fn rms_norm(&self, x: &Matrix, norm: &Norm, jitter: Jitter) -> Matrix {
        Cpu.rms_norm(x, norm, jitter)
    }

    fn activate(
        &self,
        activation: Activation,
        x: &Matrix,
        up: Option<&Matrix>,
        jitter: Jitter,
    ) -> Matrix {
        Cpu.activate(activation, x, up, jitter)
    }

    fn soft_cap(&self, x: &Matrix, cap: f32, jitter: Jitter) -> Matrix {
        Cpu.soft_cap(x, cap, jitter)
    }

    fn log_probability(&self, logits: ArrayView1<f32>, token: usize, jitter: Jitter) -> f32 {
        Cpu.log_probability(logits, token, jitter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_that_multiplies_in_tf32_is_given_up_for_the_cpu() {
        let wave = |shape, k| Matrix::from_shape_fn(shape, |(i, j)| ((k * i + j * j) as f32).sin());
        let (x, weight) = (wave((64, 512), 3), wave((512, 512), 5));
        let naive = ops::linear(x.view(), weight.view());
        for (dropped_bits, products) in [(0, 1), (13, 0)] {
            let cut = move |x: f32| f32::from_bits(x.to_bits() >> dropped_bits << dropped_bits);
            let backend =
                Offloaded::new(Box::new(move |x, w| Ok(x.mapv(cut).dot(&w.mapv(cut).t()))));
            let y = backend.linear(&[(x.view(), Jitter::EXACT)], &(&weight).into());
            assert!((&y[0] - &naive).iter().all(|gap| gap.abs() < 1e-3));
            let (done, failure) = backend.account();
            assert_eq!((done, failure.is_some()), (products, products == 0));
        }
    }
}
