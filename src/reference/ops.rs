//! The arithmetic of each operation but attention.

use std::f32::consts::{PI, SQRT_2};

use ndarray::{Array1, Array2, ArrayView1, ArrayView2};

use crate::model::architecture::Activation;

pub type Matrix = Array2<f32>;

/// `x [R, in]` times the transpose of `weight [out, in]`.
pub fn linear(x: ArrayView2<f32>, weight: ArrayView2<f32>) -> Matrix {
    x.dot(&weight.t())
}

/// `gain · x / sqrt(mean(x²) + epsilon)` for each run of `gain`'s length in a row of `x [R, C]`.
/// That is the whole row, or one head.
pub fn rms_norm(x: ArrayView2<f32>, gain: ArrayView1<f32>, epsilon: f32) -> Matrix {
    let mut y = x.to_owned();
    for mut run in y.exact_chunks_mut((1, gain.len())) {
        let mean_square = run.pow2().sum() / gain.len() as f32;
        run /= (mean_square + epsilon).sqrt();
        run *= &gain;
    }
    y
}

pub fn activate(activation: Activation, x: f32) -> f32 {
    match activation {
        // Not `max`, which would drop a NaN.
        Activation::Relu if x < 0.0 => 0.0,
        Activation::Relu => x,
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::GeluErf => 0.5 * x * (1.0 + libm::erff(x / SQRT_2)),
        Activation::GeluTanh => {
            let inner = (2.0 / PI).sqrt() * (x + 0.044715 * x * x * x);
            0.5 * x * (1.0 + inner.tanh())
        }
    }
}

/// Squeezes `x` smoothly into `(-cap, cap)`.
pub fn soft_cap(x: f32, cap: f32) -> f32 {
    cap * (x / cap).tanh()
}

/// `log softmax(logits)[token]`, for `logits [vocabulary]`.
pub fn log_probability(logits: ArrayView1<f32>, token: usize) -> f32 {
    let largest = logits.fold(f32::NEG_INFINITY, |a, &b| a.max(b));
    let total: f64 = logits.iter().map(|&x| f64::from((x - largest).exp())).sum();
    logits[token] - (largest + (total as f32).ln())
}

/// The index of the first largest element.
pub fn argmax(row: ArrayView1<f32>) -> usize {
    let better = |best: usize, (i, x): (usize, &f32)| if *x > row[best] { i } else { best };
    row.iter().enumerate().fold(0, better)
}

pub fn softmax(scores: ArrayView1<f32>) -> Array1<f32> {
    let largest = scores.fold(f32::NEG_INFINITY, |a, &b| a.max(b));
    let weights = (&scores - largest).exp();
    &weights / weights.sum()
}
