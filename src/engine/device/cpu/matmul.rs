//! Matrix products in f32, through the `gemm` crate or the CPU's bf16 instruction.

use anyhow::{Result, ensure};
use ndarray::{ArrayView2, ArrayViewMut2, ShapeBuilder, s};

use super::Tensor;
use crate::support::bf16_dot::Pairs;

/// From this many rows on, it is quicker to rearrange the weight than the input.
const MANY_ROWS: usize = 128;

/// `x` `[m, k]` times the transpose of `weight` `[n, k]`, as row-major `[m, n]`.
///
/// The weight is widened a panel of rows at a time, so that its f32 copy stays in cache.
pub fn linear(x: &Tensor, weight: &Tensor) -> Result<Vec<f32>> {
    let (m, k, n) = (x.rows(), x.width(), weight.rows());
    ensure!(
        weight.width() == k,
        "cannot multiply [{m}, {k}] by a weight of [{n}, {}]",
        weight.width()
    );
    // For at most 256 results `gemm` takes plain dot products, the quickest way with few rows.
    let panel_rows = n.min(if m <= 16 { 16 } else { 256 });
    let x = x.to_f32();
    let x = ArrayView2::from_shape((m, k), &x)?;
    let pairs = Pairs::of(x);
    let mut panel = vec![0.0; panel_rows * k];
    let mut columns = vec![0.0; if m < MANY_ROWS { m * panel_rows } else { 0 }];
    let mut values = vec![0.0; m * n];
    let mut out = ArrayViewMut2::from_shape((m, n), &mut values)?;
    for first in (0..n).step_by(panel_rows) {
        let count = panel_rows.min(n - first);
        weight.widen(first * k, &mut panel[..count * k]);
        let panel = ArrayView2::from_shape((k, count).f(), &panel)?;
        let mut out = out.slice_mut(s![.., first..first + count]);
        if (pairs.as_ref()).is_some_and(|x| x.add_product(panel.t(), out.view_mut())) {
            continue;
        }
        // For a row-major output `gemm` rearranges the panel, and for a column-major one `x`.
        if m < MANY_ROWS {
            let mut columns = ArrayViewMut2::from_shape((m, count).f(), &mut columns)?;
            product(x, panel, columns.view_mut())?;
            out.assign(&columns);
        } else {
            product(x, panel, out)?;
        }
    }
    Ok(values)
}

/// `out = a b`, in any layout.
#[allow(unsafe_code)]
pub fn product(a: ArrayView2<f32>, b: ArrayView2<f32>, mut out: ArrayViewMut2<f32>) -> Result<()> {
    let ((m, k), n) = (a.dim(), b.ncols());
    ensure!(
        b.nrows() == k && out.dim() == (m, n),
        "cannot multiply {:?} by {:?} into {:?}",
        a.shape(),
        b.shape(),
        out.shape()
    );
    let (out_rows, out_columns) = (out.strides()[0], out.strides()[1]);
    // SAFETY: each pointer comes with its own view's strides and, as just checked, its shape, so
    // `gemm` stays within the views. `out` is borrowed mutably and so overlaps neither input.
    unsafe {
        gemm::gemm(
            m,
            n,
            k,
            out.as_mut_ptr(),
            out_columns,
            out_rows,
            false,
            a.as_ptr(),
            a.strides()[1],
            a.strides()[0],
            b.as_ptr(),
            b.strides()[1],
            b.strides()[0],
            0.0,
            1.0,
            false,
            false,
            false,
            gemm::Parallelism::None,
        );
    }
    Ok(())
}
