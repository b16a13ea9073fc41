//! Values to a narrow format and back.

use std::collections::HashMap;

use ndarray::{Array2, ArrayViewMut1, Axis};
use serde::{Deserialize, Serialize};

use super::grid::Grid;
use crate::support::dtype::{Dtype, Precision};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quantiser {
    pub grid: Grid,
    pub span: Span,
    pub rule: Rule,
    pub toward_zero: bool,
}

/// The values that share a scale.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Span {
    /// All, and the scale is the checkpoint's, or else 1.
    Static,
    /// Those of one forward pass.
    Tensor,
    Token,
    /// Each run of this many channels of a token.
    Group(usize),
}

/// How a scale follows from its values. `amax` is their largest magnitude.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    /// `amax` over the grid's largest number.
    Largest,
    /// That, rounded up to a power of two.
    PowerOfTwo,
    /// As compressed-tensors has it: scales and quotients in this format, and integers over their
    /// whole range.
    Narrow(Dtype),
    /// As `Largest`, and stored in f16: ggml's Q8_0.
    Ggml,
    /// The value that is furthest from zero becomes the least integer: Q4_0 and Q5_0.
    GgmlSigned,
    /// The integers run from the least value to the largest: Q4_1 and Q5_1.
    GgmlRange,
    /// As `Largest`, and stored in e4m3 as a multiple of the checkpoint's scale.
    Nvfp4,
}

/// A value over its scale.
#[derive(Clone, Copy)]
pub struct Scaled {
    pub value: f32,
    /// The root mean square of those that share the scale.
    pub typical: f32,
    /// Every engine gets this very number from the same input.
    pub is_exact: bool,
}

/// vLLM's least `amax` of a dynamic FP8 scale.
pub const VLLM_FLOOR: f32 = 1.0 / 512.0;

/// The two steps in which correct engines differ.
pub trait Rounding {
    /// The least `amax` of a dynamic FP8 scale.
    fn floor(&self) -> f32 {
        VLLM_FLOOR
    }

    fn round(&self, quantiser: &Quantiser, x: Scaled) -> f32 {
        quantiser.round(x.value)
    }
}

pub struct Exactly;

impl Rounding for Exactly {}

impl Quantiser {
    pub const Q8_0: Self = Self::new(Grid::Int8, Span::Group(32), Rule::Ggml);
    pub const Q8_K: Self = Self::new(Grid::Int8, Span::Group(256), Rule::Largest);
    pub const NVFP4: Self = Self::new(Grid::E2m1, Span::Group(16), Rule::Nvfp4);

    pub const fn new(grid: Grid, span: Span, rule: Rule) -> Self {
        Self {
            grid,
            span,
            rule,
            toward_zero: false,
        }
    }

    pub const fn plain(grid: Grid, span: Span) -> Self {
        Self::new(grid, span, Rule::Largest)
    }

    pub fn is_narrower_than(&self, precision: Precision) -> bool {
        match self.grid {
            Grid::F16 => precision == Precision::F32,
            Grid::Bf16 => precision > Precision::Bf16,
            _ => true,
        }
    }

    pub fn is_ggml(&self) -> bool {
        matches!(self.rule, Rule::Ggml | Rule::GgmlSigned | Rule::GgmlRange)
    }

    /// Puts a scaled value on the grid.
    pub fn round(&self, x: f32) -> f32 {
        self.grid.round(x, self.toward_zero)
    }

    /// Quantises and dequantises `x [tokens, channels]`. `stored` is the checkpoint's scale, and
    /// `pass` tells a row's forward pass.
    pub fn apply(
        &self,
        x: &mut Array2<f32>,
        stored: f32,
        pass: impl Fn(usize) -> usize,
        rounding: &impl Rounding,
    ) {
        let mut of_pass = HashMap::<usize, f32>::new();
        if self.span == Span::Tensor {
            for (i, row) in x.rows().into_iter().enumerate() {
                let amax = of_pass.entry(pass(i)).or_default();
                *amax = row.fold(*amax, |amax, x| amax.max(x.abs()));
            }
        }
        let width = match self.span {
            Span::Group(width) => width,
            _ => x.ncols(),
        };
        for (i, mut row) in x.rows_mut().into_iter().enumerate() {
            for values in row.axis_chunks_iter_mut(Axis(0), width.max(1)) {
                self.apply_to_span(values, stored, of_pass.get(&pass(i)).copied(), rounding);
            }
        }
    }

    fn apply_to_span(
        &self,
        mut values: ArrayViewMut1<f32>,
        stored: f32,
        amax: Option<f32>,
        rounding: &impl Rounding,
    ) {
        let least = values.fold(f32::INFINITY, |least, &x| least.min(x));
        let most = values.fold(f32::NEG_INFINITY, |most, &x| most.max(x));
        let (amax, largest) = (amax.unwrap_or(most.max(-least)), self.grid.largest());
        let scale = match (self.span, self.rule) {
            (Span::Static, Rule::Narrow(dtype)) => dtype.round(stored),
            (Span::Static, _) => stored,
            (_, Rule::Largest) if self.grid == Grid::E4m3 => amax.max(rounding.floor()) / largest,
            (_, Rule::Largest | Rule::Ggml) => amax / largest,
            (_, Rule::PowerOfTwo) => (amax / largest).log2().ceil().exp2(),
            (_, Rule::Narrow(dtype)) if self.grid.is_float() => dtype.round(amax / largest),
            (_, Rule::Narrow(dtype)) => dtype.round(amax / (largest + 0.5)),
            (_, Rule::GgmlSigned) => (if most > -least { most } else { least }) / -(largest + 1.0),
            (_, Rule::GgmlRange) => (most - least) / (2.0 * largest + 1.0),
            (_, Rule::Nvfp4) => Grid::E4m3.round(amax / largest / stored, false) * stored,
        };
        // What the file or the kernel keeps of the scale, and of the value of the least integer.
        let kept = |x: f32| match self.is_ggml() {
            true => Dtype::F16.round(x),
            false => x,
        };
        let (origin, shift) = match self.rule {
            Rule::GgmlRange => (least, largest + 1.0),
            _ => (0.0, 0.0),
        };
        if scale == 0.0 {
            return values.fill(kept(origin));
        }
        let is_power_of_two = scale.to_bits() & 0x007f_ffff == 0;
        let is_exact = matches!(self.rule, Rule::PowerOfTwo | Rule::Narrow(_))
            || (self.span == Span::Static && is_power_of_two);
        let squares: f32 = values.iter().map(|x| (x / scale).powi(2)).sum();
        let typical = (squares / values.len() as f32).sqrt();
        let (kept_scale, kept_origin) = (kept(scale), kept(origin));
        values.mapv_inplace(|x| {
            let value = match self.rule {
                Rule::Narrow(dtype) => dtype.round(x / scale),
                _ => (x - origin) / scale - shift,
            };
            let scaled = Scaled {
                value,
                typical,
                is_exact,
            };
            (rounding.round(self, scaled) + shift) * kept_scale + kept_origin
        });
    }
}
