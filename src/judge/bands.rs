//! Goes through matrices of one shape row by row, a band of rows to a thread.
//!
//! Bands depend on the shape alone, so sums over them are the same with any number of threads.

use ndarray::{ArrayRef2, ArrayView2};
use rayon::prelude::*;

use crate::reference::{Matrix, in_rows};

/// Enough values to be worth a thread.
const VALUES: usize = 1 << 15;

/// `f` of each band, in order. It is given that band's rows of each matrix.
pub fn map<const N: usize, T: Send>(
    matrices: [ArrayView2<f32>; N],
    f: impl Fn(&[[&[f32]; N]]) -> T + Sync,
) -> Vec<T> {
    let matrices = matrices.each_ref().map(in_rows);
    let (count, width) = matrices[0].dim();
    let rows = Vec::from_iter((0..count).map(|i| matrices.each_ref().map(|m| row(m, i))));
    rows.par_chunks(height(width)).map(&f).collect()
}

/// Has `f` change each row of `out`, given its index. The rows of a band share a state, which
/// `start` makes. Gives the bands' states in order.
pub fn update<T: Send>(
    out: &mut Matrix,
    start: impl Fn() -> T + Sync,
    f: impl Fn(&mut T, usize, &mut [f32]) + Sync,
) -> Vec<T> {
    let (width, height) = (out.ncols().max(1), height(out.ncols()));
    let out = out.as_slice_mut().unwrap_or_default();
    let of_band = |(band, out): (usize, &mut [f32])| {
        let mut state = start();
        for (i, out) in (band * height..).zip(out.chunks_mut(width)) {
            f(&mut state, i, out);
        }
        state
    };
    let bands = out.par_chunks_mut(height * width).enumerate();
    bands.map(of_band).collect()
}

/// Of a matrix whose rows are slices.
pub fn row(matrix: &ArrayRef2<f32>, i: usize) -> &[f32] {
    matrix.row(i).to_slice().unwrap_or_default()
}

fn height(width: usize) -> usize {
    VALUES.div_ceil(width.max(1))
}
