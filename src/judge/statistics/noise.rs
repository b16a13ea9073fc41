//! Measures each element's noise σ from rounded replays, and scores tensors against it.

use ndarray::ArrayView2;

use super::bands;
use super::scores::Scores;
use super::sums::{ScoreSums, Scratch, Squares, sum};
use crate::reference::Matrix;
use crate::replay::row_slices;
use crate::support::simd::{self, vectorised};

/// Keeps z finite where every replay gives exactly 0.
pub const LEAST_SIGMA: f32 = 1e-18;

/// The squared deviations of rounded replays from the exact one.
pub struct Deviations {
    squares: Matrix,
    count: usize,
}

impl Deviations {
    pub fn new(exact: &Matrix) -> Self {
        Self {
            squares: Matrix::zeros(exact.dim()),
            count: 0,
        }
    }

    pub fn add(&mut self, rounded: ArrayView2<f32>, exact: &Matrix) {
        let (rounded, exact) = (row_slices(rounded), row_slices(exact.view()));
        let add = |(): &mut (), i: usize, squares: &mut [f32]| {
            add_squares(squares, &rounded[i], &exact[i]);
        };
        bands::update(&mut self.squares, || (), add);
        self.count += 1;
    }
}

/// How a checkpoint's σ is worked out.
#[derive(Clone, Copy)]
pub struct NoiseEstimator {
    /// Columns that share an estimate, since each element's own rests on few samples.
    pub group: usize,
    /// The unit roundoff of the recorded values.
    pub unit: f32,
    /// An input holds NaN or infinity. What an engine makes of such a row is not defined.
    pub is_tainted: bool,
}

pub struct Measurement {
    /// Infinite at the elements that cannot be compared.
    pub sigma: Matrix,
    /// The size of σ, relative to the tensor.
    pub noise: Option<f64>,
    /// The engine's.
    pub scores: Scores,
    /// Those of rounded replays, as if each were the engine.
    pub replays: Vec<Scores>,
}

impl NoiseEstimator {
    /// σ comes from the `earlier` replays and the `rounded` ones, and those are scored too. All is
    /// done in one pass, since memory sets the pace.
    pub fn measure(
        self,
        observed: &Matrix,
        exact: &Matrix,
        earlier: Option<&Deviations>,
        rounded: &[ArrayView2<f32>],
    ) -> Measurement {
        let rounded = Vec::from_iter(rounded.iter().map(|x| row_slices(x.view())));
        let rows = [observed, exact].map(|x| row_slices(x.view()));
        let earlier_rows = earlier.map(|earlier| row_slices(earlier.squares.view()));
        let count = rounded.len() + earlier.map_or(0, |earlier| earlier.count);
        let start = || Band {
            squares: vec![0.0; exact.ncols()],
            scratch: Scratch::new(exact.ncols()),
            noise: Squares::default(),
            scores: vec![ScoreSums::default(); 1 + rounded.len()],
        };
        let mut sigma = Matrix::zeros(exact.dim());
        let bands = bands::update(&mut sigma, start, |band, i, sigma| {
            let (observed, exact) = (&*rows[0][i], &*rows[1][i]);
            let rounded = || rounded.iter().map(|rounded| &*rounded[i]);
            match &earlier_rows {
                Some(earlier) => band.squares.copy_from_slice(&earlier[i]),
                None => band.squares.fill(0.0),
            }
            rounded().for_each(|rounded| add_squares(&mut band.squares, rounded, exact));
            self.fill(sigma, &band.squares, count.max(1) as f32, exact);
            if self.is_tainted && !(simd::all_finite(observed) && simd::all_finite(exact)) {
                sigma.fill(f32::INFINITY);
            }

            band.noise = band.noise + Squares::of_row([sigma, exact], |a, _| a, &mut band.scratch);
            for (sums, x) in (band.scores.iter_mut()).zip([observed].into_iter().chain(rounded())) {
                *sums = *sums + ScoreSums::of_row([x, exact, sigma], &mut band.scratch);
            }
        });
        let scores = |i: usize| sum(bands.iter().map(|band| band.scores[i])).scores();
        Measurement {
            sigma,
            noise: sum(bands.iter().map(|band| band.noise)).ratio(),
            scores: scores(0),
            replays: (1..=rounded.len()).map(scores).collect(),
        }
    }

    /// One row's σ: the largest of an element's own RMS deviation, that of its group, and one
    /// rounding. Infinite where a replay is not finite.
    fn fill(self, sigma: &mut [f32], squares: &[f32], count: f32, exact: &[f32]) {
        vectorised! {
            let groups = squares.chunks(self.group).zip(exact.chunks(self.group));
            for (sigma, (squares, exact)) in sigma.chunks_mut(self.group).zip(groups) {
                let pooled = simd::sum(squares) / squares.len() as f32;
                if !pooled.is_finite() {
                    sigma.fill(f32::INFINITY);
                    continue;
                }
                for ((sigma, own), r) in sigma.iter_mut().zip(squares).zip(exact) {
                    let rounding = self.unit * r.abs() * 3.0_f32.sqrt().recip();
                    *sigma = (own.max(pooled) / count).sqrt().max(rounding).max(LEAST_SIGMA);
                }
            }
        }
    }
}

/// The sums over one band of rows, and room to work.
struct Band {
    squares: Vec<f32>,
    scratch: Scratch,
    noise: Squares,
    /// The engine's, and then each rounded replay's.
    scores: Vec<ScoreSums>,
}

fn add_squares(squares: &mut [f32], rounded: &[f32], exact: &[f32]) {
    vectorised! {
        for ((sum, x), r) in squares.iter_mut().zip(rounded).zip(exact) {
            *sum += (x - r) * (x - r);
        }
    }
}

#[cfg(test)]
mod tests {
    use approx::assert_relative_eq;

    use super::*;

    /// Several bands, the last of them short.
    const SHAPE: (usize, usize) = (700, 100);
    const ESTIMATOR: NoiseEstimator = NoiseEstimator {
        group: 64,
        unit: 0.0,
        is_tainted: false,
    };

    #[test]
    fn a_known_noise_gives_known_scores() {
        let exact = Matrix::from_elem(SHAPE, 8.0);
        let (above, below) = (&exact + 0.5, &exact - 0.5);
        let mut observed = exact.clone();
        observed[[699, 99]] += 5.0;
        let found = ESTIMATOR.measure(&observed, &exact, None, &[above.view(), below.view()]);
        assert!(found.sigma.iter().all(|&sigma| sigma == 0.5));
        assert_eq!((found.noise, found.scores.peak), (Some(0.0625), 10.0));
        assert_relative_eq!(found.scores.rms, (100.0_f64 / 70_000.0).sqrt());
        let replays = found.replays.iter().map(|s| (s.rms, s.peak, s.bias));
        assert!(replays.eq([(1.0, 1.0, 0.0625), (1.0, 1.0, -0.0625)]));
    }

    #[test]
    fn earlier_replays_count_as_those_at_hand_do() {
        let wave = |k: usize| Matrix::from_shape_fn(SHAPE, |(i, j)| ((k * i + j) as f32).sin());
        let [observed, exact, a, b] = [1, 2, 3, 4].map(wave);
        let at_once = ESTIMATOR.measure(&observed, &exact, None, &[a.view(), b.view()]);
        let mut earlier = Deviations::new(&exact);
        earlier.add(a.view(), &exact);
        let in_turn = ESTIMATOR.measure(&observed, &exact, Some(&earlier), &[b.view()]);
        assert_eq!(at_once.sigma, in_turn.sigma);
        let alone = crate::judge::statistics::sums::scores(b.view(), &exact, &at_once.sigma);
        assert_eq!([at_once.replays[1], in_turn.replays[0]], [alone; 2]);
    }
}
