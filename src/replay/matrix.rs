//! Parts and copies of matrices, for loops that want slices. Each works in any memory layout.

use std::borrow::Cow;

use ndarray::{ArrayRef, ArrayView1, ArrayView2, ArrayViewMut2, Axis, CowArray, Dimension, Ix2, s};

use crate::reference::Matrix;
use crate::support::simd;

fn is_run(columns: &[usize]) -> bool {
    // Every pair is looked at, which vectorises.
    let pairs = columns.iter().zip(columns.iter().skip(1));
    pairs.fold(true, |all, (a, b)| all & (a.wrapping_add(1) == *b))
}

/// The given columns of `matrix`, without a copy if they are a run.
pub fn take_columns<'a>(matrix: ArrayView2<'a, f32>, columns: &[usize]) -> CowArray<'a, f32, Ix2> {
    let first = columns.first().copied().unwrap_or(0);
    if is_run(columns) {
        matrix
            .slice_move(s![.., first..first + columns.len()])
            .into()
    } else {
        matrix.select(Axis(1), columns).into()
    }
}

/// Writes the columns of `part` to the given columns of `matrix`.
pub fn put_columns(mut matrix: ArrayViewMut2<f32>, columns: &[usize], part: ArrayView2<f32>) {
    if let (Some(&first), true) = (columns.first(), is_run(columns)) {
        let width = columns.len().min(part.ncols());
        let mut place = matrix.slice_mut(s![.., first..first + width]);
        return place.assign(&part.slice(s![.., ..width]));
    }
    for (mut row, part) in matrix.rows_mut().into_iter().zip(part.rows()) {
        for (&column, &x) in columns.iter().zip(part) {
            row[column] = x;
        }
    }
}

/// Gives `x [R, C]` the rows of `other` that are `chosen`.
pub fn replace_rows(x: &mut Matrix, other: &Matrix, chosen: impl Fn(usize) -> bool) {
    for (i, mut row) in x
        .axis_iter_mut(Axis(0))
        .enumerate()
        .filter(|(i, _)| chosen(*i))
    {
        row.assign(&other.row(i));
    }
}

/// In row-major order. ndarray copies a block of columns an element at a time.
pub fn copy(matrix: ArrayView2<f32>) -> Matrix {
    copy_with(matrix, |_, _| {})
}

/// A copy in which `change` gets each row, with its index, while that is still in cache.
pub fn copy_with(matrix: ArrayView2<f32>, change: impl Fn(usize, &mut [f32])) -> Matrix {
    by_rows(matrix, |i, row, values| {
        values.extend_from_slice(row);
        change(i, &mut values[i * row.len()..]);
    })
}

/// As ndarray's `mapv`, on vectors.
pub fn map(matrix: ArrayView2<f32>, f: impl Fn(f32) -> f32 + Copy) -> Matrix {
    by_rows(matrix, |_, row, values| simd::extend(values, row, f))
}

/// A matrix of the same shape, to whose values `append` adds one for each of a row's.
fn by_rows(matrix: ArrayView2<f32>, append: impl Fn(usize, &[f32], &mut Vec<f32>)) -> Matrix {
    let mut values = Vec::with_capacity(matrix.len());
    for (i, row) in matrix.rows().into_iter().enumerate() {
        append(i, &as_slice(row), &mut values);
    }
    Matrix::from_shape_vec(matrix.dim(), values).expect("a value was added for each element")
}

/// A copy, unless the values lie side by side.
pub fn as_slice(row: ArrayView1<'_, f32>) -> Cow<'_, [f32]> {
    row.to_slice()
        .map_or_else(|| row.to_vec().into(), Cow::Borrowed)
}

pub fn row_slices(matrix: ArrayView2<'_, f32>) -> Vec<Cow<'_, [f32]>> {
    let row = |i| as_slice(matrix.index_axis_move(Axis(0), i));
    (0..matrix.nrows()).map(row).collect()
}

/// Has `change` work on the values in row-major order.
#[inline(always)]
pub fn in_place<D: Dimension, T>(
    array: &mut ArrayRef<f32, D>,
    change: impl FnOnce(&mut [f32]) -> T,
) -> T {
    if let Some(values) = array.as_slice_mut() {
        return change(values);
    }
    let mut values = Vec::from_iter(array.iter().copied());
    let result = change(&mut values);
    array
        .iter_mut()
        .zip(values)
        .for_each(|(old, new)| *old = new);
    result
}

#[cfg(test)]
mod tests {
    use ndarray::array;

    use super::*;

    /// An empty slice in their place would compare as equal to anything.
    #[test]
    fn strided_values_are_not_lost() {
        let mut turned = array![[1.0, 2.0], [3.0, 4.0]].reversed_axes();
        assert_eq!(row_slices(turned.view()), [&[1.0, 3.0][..], &[2.0, 4.0]]);
        assert_eq!(map(turned.view(), |x| -x), -&turned);
        in_place(&mut turned, |values| values[1] = 9.0);
        assert_eq!(copy(turned.view()), array![[1.0, 9.0], [2.0, 4.0]]);
    }
}
