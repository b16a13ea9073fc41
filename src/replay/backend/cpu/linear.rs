//! `x · weightᵀ`, for many replays in one pass over the weight.

use ndarray::{ArrayView2, ArrayViewMut2, Axis, CowArray, s};
use rayon::prelude::*;

use super::{gemm, gemv};
use crate::reference::Matrix;
use crate::replay::backend::interface::Weight;
use crate::replay::jitter::Jitter;
use crate::replay::matrix::{as_slice, copy, copy_with, in_place, map};
use crate::support::bf16_dot::Pairs;
use crate::support::dtype::Dtype;
use crate::support::simd::{self, vectorised};

/// Up to this many rows, it takes longer to rearrange a weight than is gained by that.
const FEW_ROWS: usize = 64;

/// `x · weightᵀ` for each `x [R, in]`. Inputs that are one matrix share one product.
/// The products are left to a function that does as [`multiply`] does.
pub fn linear_by(
    inputs: &[(ArrayView2<f32>, Jitter)],
    weight: &Weight,
    multiply: impl Fn(ArrayView2<f32>, ArrayView2<f32>, &Weight) -> (Matrix, Matrix),
) -> Vec<Matrix> {
    let Some((rows, terms)) = inputs.first().map(|(x, _)| x.dim()) else {
        return Vec::new();
    };
    let mut distinct: Vec<ArrayView2<f32>> = Vec::new();
    let mut places = Vec::new();
    for (x, _) in inputs {
        let twin = distinct.iter().position(|seen| seen.as_ptr() == x.as_ptr());
        places.push(twin.unwrap_or(distinct.len()));
        distinct.extend(twin.is_none().then_some(x.view()));
    }
    let stacked: CowArray<f32, _> = match distinct[..] {
        [only] => only.into(),
        _ => {
            let mut stacked = Matrix::zeros((distinct.len() * rows, terms));
            for (i, x) in distinct.iter().enumerate() {
                let mut place = stacked.slice_mut(s![i * rows..(i + 1) * rows, ..]);
                place.assign(x);
            }
            stacked.into()
        }
    };
    // Only its size matters, so one replay's energy serves all. It takes a whole product: with
    // sparse or outlier weights, an estimate is too high for some outputs and hides their errors.
    let rounded = inputs.iter().find(|(_, jitter)| !jitter.is_exact());
    let squares = rounded.map_or(Matrix::zeros((0, terms)), |(x, _)| map(x.view(), |x| x * x));
    let (sums, energy) = multiply(stacked.view(), squares.view(), weight);
    if inputs.len() == 1 && rounded.is_none() {
        return vec![sums];
    }

    let unstack = |(&(_, jitter), &place): (&(ArrayView2<f32>, Jitter), &usize)| {
        let own = sums.slice(s![place * rows..(place + 1) * rows, ..]);
        if jitter.is_exact() {
            return copy(own);
        }
        copy_with(own, |row, y| {
            let energy = as_slice(energy.row(row));
            vectorised! {
                for (y, &energy) in y.iter_mut().zip(&*energy) {
                    *y = jitter.round_sum(*y, energy, terms);
                }
            }
        })
    };
    inputs.par_iter().zip(&places).map(unstack).collect()
}

/// `x · weightᵀ`, and `squares` times the transpose of the weight's squared elements.
pub fn multiply(x: ArrayView2<f32>, squares: ArrayView2<f32>, weight: &Weight) -> (Matrix, Matrix) {
    // A band of the weight stays in cache while it is rounded, used, squared and used again.
    let (outputs, band) = (
        weight.outputs(),
        if x.nrows() <= FEW_ROWS { 32 } else { 64 },
    );
    let pairs = Pairs::of(x);
    let exact = |band: ArrayView2<f32>, mut sums: ArrayViewMut2<f32>| {
        if !(pairs.as_ref()).is_some_and(|x| x.add_product(band, sums.view_mut())) {
            product(x, band, sums);
        }
    };
    let mut sums = Matrix::zeros((x.nrows(), outputs));
    let mut energy = Matrix::zeros((squares.nrows(), outputs));
    let bands = (sums.axis_chunks_iter_mut(Axis(1), band).into_par_iter())
        .zip(energy.axis_chunks_iter_mut(Axis(1), band))
        .zip(weight.values.axis_chunks_iter(Axis(0), band));
    bands.for_each(|((sums, energy), band)| {
        if weight.dtype == Dtype::F32 && energy.is_empty() {
            return exact(band, sums);
        }
        let mut band = copy_with(band, |_, row| weight.dtype.round_all(row));
        exact(band.view(), sums);
        if !energy.is_empty() {
            in_place(&mut band, |band| simd::update(band, |w| w * w));
            product(squares, band.view(), energy);
        }
    });
    (sums, energy)
}

/// `y = x · weightᵀ`, for a `y` of zeros.
fn product(x: ArrayView2<f32>, weight: ArrayView2<f32>, y: ArrayViewMut2<f32>) {
    match x.nrows() {
        ..=FEW_ROWS => gemv::product(x, weight, y),
        _ => gemm::add_product(x, weight, y),
    }
}
