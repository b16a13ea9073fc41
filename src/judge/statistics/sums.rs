//! The sums behind scores and relative sizes, taken a row at a time.
//!
//! Each loop is kept simple enough to vectorise, so rows pass through a [`Scratch`].

use std::ops::Add;

use ndarray::ArrayView2;

use super::bands;
use super::scores::Scores;
use crate::reference::Matrix;
use crate::support::simd::{self, vectorised};

/// Room for two rows.
pub struct Scratch(Vec<f32>, Vec<f32>);

impl Scratch {
    pub fn new(width: usize) -> Self {
        Self(vec![0.0; width], vec![0.0; width])
    }
}

/// Of z = (x − r)/σ and s = r/σ, over the elements whose σ is finite.
#[derive(Clone, Copy, Default)]
pub struct ScoreSums {
    count: f64,
    zz: f64,
    zs: f64,
    ss: f64,
    peak: f32,
}

impl ScoreSums {
    pub fn of_row([x, exact, sigma]: [&[f32]; 3], Scratch(z, s): &mut Scratch) -> Self {
        vectorised! {
            let (mut count, mut peak) = (0_u32, 0);
            let elements = x.iter().zip(exact).zip(sigma);
            for (((x, exact), &sigma), (z, s)) in elements.zip(z.iter_mut().zip(&mut *s)) {
                let (error, size) = ((x - exact) / sigma, exact / sigma);
                let counts = (sigma < f32::INFINITY) & !error.is_nan();
                *z = if counts { error.clamp(-1e15, 1e15) } else { 0.0 };
                *s = if counts { size } else { 0.0 };
                count = count.wrapping_add(counts.into());
                // The bits of positive floats are in the order of their values.
                peak = z.abs().to_bits().max(peak);
            }
            Self {
                count: count.into(),
                zz: simd::dot(z, z).into(),
                zs: simd::dot(z, s).into(),
                ss: simd::dot(s, s).into(),
                peak: f32::from_bits(peak),
            }
        }
    }

    pub fn scores(self) -> Scores {
        Scores {
            rms: (self.zz / self.count.max(1.0)).sqrt(),
            peak: self.peak.into(),
            bias: if self.ss > 0.0 {
                self.zs / self.ss
            } else {
                0.0
            },
        }
    }
}

impl Add for ScoreSums {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            count: self.count + other.count,
            zz: self.zz + other.zz,
            zs: self.zs + other.zs,
            ss: self.ss + other.ss,
            peak: self.peak.max(other.peak),
        }
    }
}

/// The squares of two tensors, over the elements where both are finite.
#[derive(Clone, Copy, Default)]
pub struct Squares {
    above: f64,
    below: f64,
}

impl Squares {
    /// Of `f(a, b)`, and of `b`.
    #[inline(always)]
    pub fn of_row(
        [a, b]: [&[f32]; 2],
        f: impl Fn(f32, f32) -> f32,
        Scratch(tops, bottoms): &mut Scratch,
    ) -> Self {
        vectorised! {
            let places = tops.iter_mut().zip(&mut *bottoms);
            for ((&a, &b), (top, bottom)) in a.iter().zip(b).zip(places) {
                let counts = f(a, b).is_finite() & b.is_finite();
                (*top, *bottom) = if counts { (f(a, b), b) } else { (0.0, 0.0) };
            }
            let square = |x: f32, _| f64::from(x) * f64::from(x);
            Self {
                above: simd::sum_of(tops, tops, square),
                below: simd::sum_of(bottoms, bottoms, square),
            }
        }
    }

    /// The ratio of the two norms.
    pub fn ratio(self) -> Option<f64> {
        (self.below > 0.0).then(|| f64::sqrt(self.above / self.below))
    }
}

impl Add for Squares {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            above: self.above + other.above,
            below: self.below + other.below,
        }
    }
}

/// Elements whose σ is infinite are left out.
pub fn scores(x: ArrayView2<f32>, exact: &Matrix, sigma: &Matrix) -> Scores {
    total([x.view(), exact.view(), sigma.view()], ScoreSums::of_row).scores()
}

/// The same for each row, of `[x, exact, sigma]`. One that is not finite has an infinite peak.
pub fn scores_by_row(matrices: [ArrayView2<f32>; 3]) -> Vec<Scores> {
    let width = matrices[0].ncols();
    let of_band = |rows: &[[&[f32]; 3]]| {
        let mut scratch = Scratch::new(width);
        Vec::from_iter(rows.iter().map(|&rows| {
            let mut scores = ScoreSums::of_row(rows, &mut scratch).scores();
            if !(simd::all_finite(rows[0]) && simd::all_finite(rows[1])) {
                scores.peak = f64::INFINITY;
            }
            scores
        }))
    };
    bands::map(matrices, of_band).concat()
}

/// `‖a‖ / ‖b‖` over the elements where both are finite.
pub fn relative_size(a: &Matrix, b: &Matrix) -> Option<f64> {
    let of_row = |rows: [&[f32]; 2], scratch: &mut _| Squares::of_row(rows, |a, _| a, scratch);
    total([a.view(), b.view()], of_row).ratio()
}

/// `‖a − b‖ / ‖b‖`, likewise.
pub fn relative_gap(a: ArrayView2<f32>, b: ArrayView2<f32>) -> Option<f64> {
    let of_row = |rows: [&[f32]; 2], scratch: &mut _| Squares::of_row(rows, |a, b| a - b, scratch);
    total([a.view(), b.view()], of_row).ratio()
}

fn total<const N: usize, T: Add<Output = T> + Default + Send>(
    matrices: [ArrayView2<f32>; N],
    of_row: impl Fn([&[f32]; N], &mut Scratch) -> T + Sync,
) -> T {
    let width = matrices[0].ncols();
    let of_band = |rows: &[[&[f32]; N]]| {
        let mut scratch = Scratch::new(width);
        sum(rows.iter().map(|&rows| of_row(rows, &mut scratch)))
    };
    sum(bands::map(matrices, of_band))
}

pub fn sum<T: Add<Output = T> + Default>(terms: impl IntoIterator<Item = T>) -> T {
    terms.into_iter().fold(T::default(), T::add)
}
