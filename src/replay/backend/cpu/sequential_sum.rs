//! Long sums as the roughest correct engine adds them: one term after another, in f32.
//!
//! Such a loop's errors need not average out. Equal terms, as of a repeated token, all round the
//! same way, and small terms after a huge one are dropped. Since that depends on the values, a
//! rounded replay runs the loop itself.

use ndarray::{ArrayView1, ArrayView2, ArrayViewMut2, s};

use super::gemm;
use crate::reference::Matrix;
use crate::replay::jitter::Jitter;
use crate::replay::matrix::{in_place, map, row_slices};
use crate::support::simd::vectorised;

pub struct SequentialSum {
    /// A factor in `[1, 2)` on every term, so that each replay's sums fall differently on the grid.
    scale: f32,
    /// 1 or -1.
    step: isize,
}

impl SequentialSum {
    /// `None` for an exact jitter, and where so few `terms` could not add to its own moves.
    pub fn of(jitter: Jitter, terms: usize) -> Option<Self> {
        (jitter.notices(terms as f32 * f32::EPSILON / 2.0)).then(|| Self {
            scale: scale(jitter),
            step: [1, -1][jitter.at(1).choose(2)],
        })
    }

    /// The sum of `term` of each of `values`.
    pub fn sum(&self, values: ArrayView1<f32>, term: impl Fn(f32) -> f32) -> f32 {
        let values = values.slice(s![..;self.step]).into_iter();
        values.fold(0.0, |sum, &x| sum + self.scale * term(x)) / self.scale
    }

    /// `y = x · weightᵀ`, with `x [R, in]`, `weight [out, in]` and a `y [R, out]` of zeros.
    pub fn product(&self, x: ArrayView2<f32>, weight: ArrayView2<f32>, mut y: ArrayViewMut2<f32>) {
        let (in_order, scale) = (s![.., ..;self.step], self.scale);
        let x = map(x.slice(in_order), move |x| scale * x);
        gemm::add_in_runs(x.ncols(), x.view(), weight.slice(in_order), y.view_mut());
        y /= scale;
    }
}

fn scale(jitter: Jitter) -> f32 {
    const SCALES: usize = 1 << 23;
    1.0 + jitter.at(0).choose(SCALES) as f32 / SCALES as f32
}

/// `y = weights · values`, from the first key on, with each running sum rounded to f16's 11 bits.
/// `weights` is `[queries, keys]`, `values` is `[keys, D]`, and `y` is `[queries, D]` of zeros.
pub fn add_in_f16(
    weights: &Matrix,
    values: ArrayView2<f32>,
    mut y: ArrayViewMut2<f32>,
    jitter: Jitter,
) {
    const DROPPED: u32 = (1 << 13) - 1;
    let round = |x: f32| f32::from_bits(x.to_bits().wrapping_add(DROPPED / 2) & !DROPPED);
    let scale = scale(jitter);
    let values = &row_slices(values);
    for (weights, mut sums) in weights.rows().into_iter().zip(y.rows_mut()) {
        in_place(&mut sums, |sums| {
            vectorised! {
                for (&weight, value) in weights.iter().zip(values).filter(|(w, _)| **w != 0.0) {
                    for (sum, &x) in sums.iter_mut().zip(value.iter()) {
                        *sum = round(*sum + scale * weight * x);
                    }
                }
            }
        });
    }
    y /= scale;
}
