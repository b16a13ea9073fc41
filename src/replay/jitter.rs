//! The places where a correct engine might round.

use serde::Serialize;

use super::matrix::map;
use crate::reference::Matrix;
use crate::support::dtype::Precision;
use crate::support::simd;

/// The largest relative error of one step of arithmetic.
pub fn unit_roundoff(precision: Precision) -> f32 {
    let bits = match precision {
        Precision::Bf16 => 8,
        Precision::F16 => 11,
        // Some kernels truncate to TF32's 11 bits.
        Precision::Tf32 => 10,
        // Not 24: vectorised exp, tanh and rsqrt are off by several last places.
        Precision::F32 => 20,
    };
    0.5_f32.powi(bits)
}

/// Every value that an engine might round is jittered. The exact jitter leaves it alone; any other
/// moves it by up to the unit roundoff.
///
/// Like real rounding, the move is a function of the value: it is the distance to a grid, and
/// each seed stretches the grid differently. So equal rows (a repeated prompt or word) get equal
/// errors, which do not average out, just as in an engine.
#[derive(Debug, Clone, Copy, Serialize)]
pub struct Jitter {
    unit: f32,
    /// The absolute error of a subnormal number.
    floor: f32,
    truncates: bool,
    /// The kernels cut their results toward zero, or some do.
    shrinks: bool,
    /// The mean relative loss of that, at this place.
    #[serde(skip)]
    shrink: f32,
    /// The inputs of a dot product come unmoved, and their moves are made in its sum.
    #[serde(skip)]
    covers_inputs: bool,
    seed: u64,
    /// In `[1, 2)`.
    #[serde(skip)]
    stretch: f32,
}

impl Jitter {
    pub const EXACT: Self = Self {
        unit: 0.0,
        floor: 0.0,
        truncates: false,
        shrinks: false,
        shrink: 0.0,
        covers_inputs: false,
        seed: 0,
        stretch: 1.0,
    };

    pub fn rounding(precision: Precision, seed: u64) -> Self {
        let floor = if precision == Precision::F16 {
            0.5_f32.powi(25)
        } else {
            0.0
        };
        let truncates = precision == Precision::Tf32;
        Self {
            unit: unit_roundoff(precision),
            floor,
            truncates,
            ..Self::EXACT
        }
        .at(seed)
    }

    /// For a dot product whose inputs are not moved. Its sum moves further to make up for that, so
    /// that many replays can share one product. The size of the noise is the same, but unlike the
    /// move of an input, it is not shared by the outputs.
    pub fn covering_inputs(self) -> Self {
        Self {
            covers_inputs: true,
            ..self
        }
    }

    /// For an engine whose kernels may cut their results toward zero.
    pub fn shrinking(self, shrinks: bool) -> Self {
        Self { shrinks, ..self }.with_shrink()
    }

    /// Cutting takes 0.72 of the unit roundoff on average. Each place takes from none to twice that.
    fn with_shrink(self) -> Self {
        let shrink = f32::from(self.shrinks) * 1.44 * self.unit * (self.stretch - 1.0);
        Self { shrink, ..self }
    }

    #[inline(always)]
    pub fn is_exact(&self) -> bool {
        self.unit == 0.0
    }

    pub fn unit(&self) -> f32 {
        self.unit
    }

    /// Whether a relative error this large counts beside a move.
    pub fn notices(&self, error: f32) -> bool {
        !self.is_exact() && error > self.unit / 4.0
    }

    /// An independent jitter for another place.
    pub fn at(&self, place: u64) -> Self {
        // The finaliser of SplitMix64.
        let mut z = self
            .seed
            .wrapping_add(place.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        let seed = z ^ (z >> 31);
        let stretch = 1.0 + (seed >> 41) as f32 / (1 << 23) as f32;
        Self {
            seed,
            stretch,
            ..*self
        }
        .with_shrink()
    }

    /// A choice below `count` that engines make differently, such as the first rank of a sum.
    pub fn choose(&self, count: usize) -> usize {
        if self.is_exact() {
            0
        } else {
            (self.seed % count as u64) as usize
        }
    }

    /// Where `x` falls between two grid points, in `[-1, 1)`.
    #[inline(always)]
    pub fn phase(&self, x: f32) -> f32 {
        f32::from((x * self.stretch).to_bits() as i16) / 32768.0
    }

    #[inline(always)]
    pub fn round(&self, x: f32) -> f32 {
        if self.is_exact() {
            x
        } else {
            x + (self.phase(x) * (self.unit * x.abs() + self.floor) - self.shrink * x)
        }
    }

    /// What is left of a value, on average, once it is cut off.
    pub fn kept_share(&self) -> f32 {
        1.0 - self.shrink
    }

    /// What some roundings in the run's format (`narrow`) and in f32 (`wide`) add to a value of
    /// the given size. It is a function of `x`.
    #[inline]
    pub fn error(&self, x: f32, size: f32, narrow: f32, wide: f32) -> f32 {
        if self.is_exact() {
            return 0.0;
        }
        let variance = narrow * self.unit * self.unit + wide * (f32::EPSILON / 2.0).powi(2);
        self.phase(x) * size.abs() * variance.sqrt()
    }

    pub fn round_all(self, mut x: Matrix) -> Matrix {
        if !self.is_exact() {
            match x.as_slice_memory_order_mut() {
                Some(values) => simd::update(values, move |x| self.round(x)),
                None => x.mapv_inplace(|x| self.round(x)),
            }
        }
        x
    }

    /// As [`Self::round_all`], of a copy.
    pub fn rounded(self, x: &Matrix) -> Matrix {
        map(x.view(), move |x| self.round(x))
    }

    /// Moves a dot product of `terms` terms, whose squares add up to `energy`, as far as the
    /// roughest correct kernel would: one that cuts it in 8, rounds each part and adds the parts in
    /// the narrow format.
    ///
    /// After a share f of the terms, in any order, the running sum has the mean square
    /// f²·sum² + f(1 − f)·energy. Each rounding adds that to the variance: over 8 parts and 7
    /// additions it comes to 3.3·sum² + 2.2·energy, and over a plain f32 loop to
    /// terms·(sum²/3 + energy/6). Rounding the inputs adds the energy once more.
    #[inline(always)]
    pub fn round_sum(&self, sum: f32, energy: f32, terms: usize) -> f32 {
        let narrow = self.unit * self.unit;
        let wide = terms as f32 * (f32::EPSILON / 2.0).powi(2);
        let of_energy = if self.covers_inputs { 3.2 } else { 2.2 };
        let variance =
            (3.3 * narrow + wide / 3.0) * sum * sum + (of_energy * narrow + wide / 6.0) * energy;
        // Truncating both factors of every term shrinks the sum.
        let shrink = if self.truncates {
            2.0 * self.unit * (self.stretch - 1.0)
        } else {
            0.0
        };
        sum * (1.0 - shrink) + self.phase(sum) * (variance.sqrt() + 4.0 * self.floor)
    }
}
