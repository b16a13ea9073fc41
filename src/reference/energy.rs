//! A quick estimate of each dot product's energy: the sum of its squared terms.

use ndarray::{ArrayView1, ArrayView2, ArrayViewMut1, Axis};
use rayon::prelude::*;

use super::few_rows;
use super::value::{Matrix, map};
use crate::vector::{self, combine, vectorised};

/// Outputs that share one profile.
const BAND: usize = 64;
/// Rows that one thread takes at a time.
const ROWS: usize = 30;

/// About `x² · (weight²)ᵀ`, with `x [R, in]` and `weight [out, in]`, for a fraction of its cost.
///
/// In a band of outputs, each squared weight is taken to be its output's scale times its input's
/// entry in a profile. So an outlier among the rows, inputs or outputs keeps its energy to itself.
/// Over a band, the true energy divided by the estimate has a mean of exactly 1.
pub fn estimate(x: ArrayView2<f32>, weight: ArrayView2<f32>) -> Matrix {
    let mut profiles = Matrix::zeros((weight.nrows().div_ceil(BAND), weight.ncols()));
    let bands = weight.axis_chunks_iter(Axis(0), BAND).into_par_iter();
    let scales: Vec<Vec<f32>> = (bands.zip(profiles.outer_iter_mut()))
        .map(|(band, profile)| fit(&map(band, |w| w * w), profile))
        .collect();

    let mut energy = Matrix::zeros((x.nrows(), weight.nrows()));
    let parts = energy.axis_chunks_iter_mut(Axis(0), ROWS).into_par_iter();
    (parts.zip(x.axis_chunks_iter(Axis(0), ROWS))).for_each(|(mut energy, x)| {
        let mut by_band = Matrix::zeros((x.nrows(), profiles.nrows()));
        few_rows::product(
            map(x, |x| x * x).view(),
            profiles.view(),
            by_band.view_mut(),
        );
        for (energy, by_band) in energy.rows_mut().into_iter().zip(by_band.rows()) {
            let bands = energy.into_slice().unwrap_or_default().chunks_mut(BAND);
            for ((energy, scales), &of_band) in bands.zip(&scales).zip(by_band) {
                vector::fill(energy, scales, move |scale| scale * of_band);
            }
        }
    });
    energy
}

/// Fits scales `[out]` and a `profile [in]` to `squares [out, in]`, each in turn.
fn fit(squares: &Matrix, mut profile: ArrayViewMut1<f32>) -> Vec<f32> {
    let mut scales = Vec::new();
    profile.fill(1.0);
    for _ in 0..2 {
        let inverses = &Vec::from_iter(profile.iter().copied().map(inverse));
        let scale = |row: ArrayView1<f32>| {
            let row = row.to_slice().unwrap_or_default();
            vectorised! { vector::dot(row, inverses) / row.len() as f32 }
        };
        scales = squares.rows().into_iter().map(scale).collect();

        let outputs = scales.iter().filter(|scale| scale.is_normal()).count();
        profile.fill(0.0);
        for (row, &scale) in squares.rows().into_iter().zip(&scales) {
            let share = inverse(scale * outputs as f32);
            combine(&mut profile, &row, move |sum, square| sum + share * square);
        }
    }
    scales
}

/// Pruned outputs and inputs count for nothing.
fn inverse(x: f32) -> f32 {
    if x.is_normal() { 1.0 / x } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;
    use ndarray::s;

    use super::*;
    use crate::reference::Tap;

    /// Evenly spread in about ±1.
    fn random(shape: (usize, usize), seed: u64) -> Matrix {
        let tap = Tap::rounding(crate::dtype::Precision::Bf16, seed);
        Matrix::from_shape_fn(shape, |(i, j)| {
            tap.at(i as u64).at(j as u64).choose(2001) as f32 / 1000.0 - 1.0
        })
    }

    fn exact(x: &Matrix, weight: &Matrix) -> Matrix {
        (x * x).dot(&(weight * weight).t())
    }

    #[test]
    fn it_is_right_on_average_over_each_band() {
        let (mut x, mut weight) = (random((70, 90), 1), random((150, 90), 2));
        x[[3, 5]] = 1e4;
        weight[[70, 5]] = 300.0;
        weight.column_mut(8).fill(0.0);
        weight.slice_mut(s![..=BAND, ..]).fill(0.0);
        let found = estimate(x.view(), weight.view());
        assert!(found.slice(s![.., ..=BAND]).iter().all(|&zero| zero == 0.0));
        for ratios in (exact(&x, &weight) / found).rows() {
            for band in [s![BAND + 1..2 * BAND], s![2 * BAND..]] {
                assert_relative_eq!(ratios.slice(band).mean().unwrap(), 1.0, epsilon = 1e-4);
            }
        }
    }

    #[test]
    fn outliers_do_not_lend_their_energy_to_others() {
        let (mut x, mut weight) = (random((70, 512), 3), random((100, 512), 4));
        x.row_mut(9).mapv_inplace(|x| 300.0 * x);
        x.row_mut(20).fill(f32::NAN);
        weight.row_mut(7).mapv_inplace(|w| 300.0 * w);
        weight.row_mut(80).mapv_inplace(|w| w / 300.0);
        // Large weights for an input that is always small.
        weight.column_mut(11).mapv_inplace(|w| 300.0 * w);
        x.column_mut(11).mapv_inplace(|x| x / 300.0);
        let ratios = estimate(x.view(), weight.view()) / exact(&x, &weight);
        for ((row, output), ratio) in ratios.indexed_iter().filter(|((row, _), _)| *row != 20) {
            assert!((0.67..1.5).contains(ratio), "{row}, {output}: {ratio}");
        }
    }
}
