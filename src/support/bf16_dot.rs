//! Matrix products by AVX-512's bf16 dot instruction, which does two terms at once and adds in f32.

use std::array::from_fn;

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

/// With fewer rows, rearranging the weight takes longer than is gained.
const LEAST_ROWS: usize = 48;
const LANES: usize = 16;
/// A tile has this many vectors of outputs, and meets this many rows at a time.
const VECTORS: usize = 4;
const ROWS: usize = 6;
/// Pairs of terms that are added in one go.
const RUN: usize = 256;

type Tile = [[u32; LANES]; VECTORS];
type Sums = [[[f32; LANES]; VECTORS]; ROWS];
/// Each row's dot products with a tile, over as many pairs as that has.
type Kernel = fn([&[u32]; ROWS], &[Tile]) -> Sums;

/// A matrix `[rows, terms]` of bf16 values, two to a word. An odd last one is paired with 0.
pub struct Pairs {
    words: Vec<u32>,
    width: usize,
    kernel: Kernel,
}

impl Pairs {
    /// `None` unless this CPU has the instruction, and it suits `x`.
    pub fn of(x: ArrayView2<f32>) -> Option<Self> {
        Self::for_kernel(x, native::kernel().filter(|_| x.nrows() >= LEAST_ROWS)?)
    }

    /// `None` unless every value is exactly bf16. The instruction takes a subnormal one for 0.
    fn for_kernel(x: ArrayView2<f32>, kernel: Kernel) -> Option<Self> {
        let width = x.ncols().div_ceil(2);
        let mut words = Vec::with_capacity(x.nrows() * width);
        for row in x.rows() {
            let (row, mut is_exact) = (row.to_slice()?, true);
            for x in row {
                is_exact &= (x.to_bits() as u16 == 0) & !x.is_subnormal();
            }
            is_exact.then_some(())?;
            let (pairs, last) = row.as_chunks();
            words.extend(pairs.iter().map(|[a, b]| a.to_bits() >> 16 | b.to_bits()));
            words.extend(last.iter().map(|a| a.to_bits() >> 16));
        }
        (width > 0).then_some(Self {
            words,
            width,
            kernel,
        })
    }

    /// `y += self · weightᵀ`, with `weight [out, terms]` and `y [rows, out]`. It does nothing, and
    /// gives false, unless the weight is exactly bf16 too.
    pub fn add_product(&self, weight: ArrayView2<f32>, mut y: ArrayViewMut2<f32>) -> bool {
        let Some(weight) = Self::for_kernel(weight, self.kernel) else {
            return false;
        };
        let x = Vec::from_iter(self.words.chunks(self.width));
        let (outputs, mut tile) = (VECTORS * LANES, vec![[[0; LANES]; VECTORS]; RUN]);
        let bands = weight.words.chunks(outputs * self.width);
        for (band, mut y) in bands.zip(y.axis_chunks_iter_mut(Axis(1), outputs)) {
            for first in (0..self.width).step_by(RUN) {
                let run = first..self.width.min(first + RUN);
                for (j, row) in band.chunks(self.width).enumerate() {
                    for (tile, &pair) in tile.iter_mut().zip(&row[run.clone()]) {
                        tile[j / LANES][j % LANES] = pair;
                    }
                }
                let mut y = y.rows_mut().into_iter();
                for x in x.chunks(ROWS) {
                    // Past the last row, it computes that one again.
                    let rows = from_fn(|i| &x[i.min(x.len() - 1)][run.clone()]);
                    let sums = (self.kernel)(rows, &tile[..run.len()]);
                    for (sums, mut y) in sums.iter().zip(&mut y) {
                        let sums = ndarray::aview1(&sums.as_flattened()[..y.len()]);
                        y += &sums;
                    }
                }
            }
        }
        true
    }
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod native {
    use std::arch::x86_64::{__m512, __m512bh, _mm512_dpbf16_ps, _mm512_setzero_ps};
    use std::mem::transmute;

    use super::{Kernel, LANES, ROWS, Sums, Tile, VECTORS};

    pub fn kernel() -> Option<Kernel> {
        let has = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16");
        // SAFETY: it is handed out only if the CPU has both features.
        has.then_some(|x, tile| unsafe { sums(x, tile) })
    }

    #[target_feature(enable = "avx512f,avx512bf16")]
    fn sums(x: [&[u32]; ROWS], tile: &[Tile]) -> Sums {
        // SAFETY: both types are 64 bytes, of which any are valid.
        let vector = |words: [u32; LANES]| unsafe { transmute::<[u32; LANES], __m512bh>(words) };
        let x: [_; ROWS] = std::array::from_fn(|i| &x[i][..tile.len()]);
        let mut sums = [[_mm512_setzero_ps(); VECTORS]; ROWS];
        for (k, weights) in tile.iter().enumerate() {
            for i in 0..ROWS {
                let x = vector([x[i][k]; LANES]);
                for j in 0..VECTORS {
                    sums[i][j] = _mm512_dpbf16_ps(sums[i][j], x, vector(weights[j]));
                }
            }
        }
        // SAFETY: each vector is `LANES` floats.
        unsafe { transmute::<[[__m512; VECTORS]; ROWS], Sums>(sums) }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod native {
    pub fn kernel() -> Option<super::Kernel> {
        None
    }
}

#[cfg(test)]
mod tests {
    use ndarray::Array2;

    use super::*;

    /// What the instruction is documented to do.
    fn emulated(x: [&[u32]; ROWS], tile: &[Tile]) -> Sums {
        let halves = |word: u32| [word << 16, word & 0xffff_0000].map(f32::from_bits);
        let term = |x, w| halves(x)[0] * halves(w)[0] + halves(x)[1] * halves(w)[1];
        let sum = |i: usize, j: usize, lane: usize| {
            (x[i].iter().zip(tile))
                .map(|(&x, tile)| term(x, tile[j][lane]))
                .sum()
        };
        from_fn(|i| from_fn(|j| from_fn(|lane| sum(i, j, lane))))
    }

    /// Also with the instruction itself, on a CPU that has it.
    #[test]
    fn it_agrees_with_ndarray_at_every_remainder() {
        let whole = |shape, period: usize| {
            Array2::from_shape_fn(shape, |(i, k)| ((i * k + 3 * i + k) % period) as f32 - 2.0)
        };
        for kernel in [emulated as Kernel].into_iter().chain(native::kernel()) {
            for (rows, outputs, terms) in [(1, 1, 1), (6, 64, 512), (7, 72, 513), (17, 131, 1100)] {
                let (x, weight) = (whole((rows, terms), 7), whole((outputs, terms), 11));
                let mut y = whole((rows, outputs), 5);
                let expected = &y + x.dot(&weight.t());
                let pairs = Pairs::for_kernel(x.view(), kernel).unwrap();
                assert!(pairs.add_product(weight.view(), y.view_mut()));
                assert_eq!(y, expected);
            }
        }
    }

    #[test]
    fn a_value_with_more_digits_or_a_subnormal_one_is_left_to_f32() {
        let pairs = Pairs::for_kernel(Array2::ones((1, 2)).view(), emulated).unwrap();
        for value in [1.001, f32::from_bits(0x0001_0000)] {
            let (weight, mut y) = (ndarray::array![[1.0, value]], Array2::zeros((1, 1)));
            assert!(!pairs.add_product(weight.view(), y.view_mut()));
            assert_eq!(y[[0, 0]], 0.0);
        }
    }
}
