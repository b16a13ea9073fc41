//! A stored tensor as a matrix of numbers, however they are packed.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use half::{bf16, f16};
use ndarray::Array2;

use crate::model::stored::Raw;
use crate::quantisation::Grid;

/// The place within a word of each of AWQ's eight columns.
const AWQ_ORDER: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// The tensors of a few weights.
const RECENT: usize = 8;

/// How several numbers share a word, the first in its low bits.
#[derive(Clone, Copy, PartialEq)]
pub enum Packing {
    Columns,
    AwqColumns,
    Rows,
}

#[derive(Clone)]
enum Number {
    F32,
    F16,
    Bf16,
    I32,
    /// The value of each code of up to 8 bits.
    Codes(Arc<[f32]>),
}

/// The bytes of the transposed tensors that were read last. A few rows of one lie all over it.
#[derive(Default)]
pub struct Recent(Mutex<VecDeque<(String, Arc<Vec<u8>>)>>);

#[derive(Clone)]
pub struct Table {
    raw: Raw,
    number: Number,
    /// The bytes of a word, and the words of a stored row.
    word: usize,
    stride: usize,
    bits: usize,
    packing: Packing,
    /// Set if the file has the transpose.
    transposed: Option<Arc<Recent>>,
}

fn codes(bits: usize, value: impl Fn(u8) -> f32) -> Number {
    Number::Codes((0..1_u32 << bits).map(|code| value(code as u8)).collect())
}

impl Table {
    /// One number to a word, in rows of `stride`. Unsigned bytes are exponents, as in MXFP4.
    pub fn plain(raw: Raw, stride: usize) -> Result<Self> {
        let (word, number) = match &*raw.dtype {
            "F32" => (4, Number::F32),
            "I32" => (4, Number::I32),
            // Its low half comes first, and no size needs more.
            "I64" => (8, Number::I32),
            "F16" => (2, Number::F16),
            "BF16" => (2, Number::Bf16),
            "F8_E4M3" => (1, codes(8, |code| Grid::E4m3.decode(code, 8))),
            "F8_E5M2" => (1, codes(8, |code| Grid::E5m2.decode(code, 8))),
            "I8" => (1, codes(8, |code| f32::from(code as i8))),
            "U8" | "F8_E8M0" => (1, codes(8, |code| (f32::from(code) - 127.0).exp2())),
            other => bail!("{} is {other}, which is not read", raw.name),
        };
        Ok(Self {
            raw,
            number,
            word,
            stride,
            bits: 8 * word.min(4),
            packing: Packing::Columns,
            transposed: None,
        })
    }

    /// Two e2m1 numbers to a byte.
    pub fn e2m1(raw: Raw, stride: usize) -> Result<Self> {
        raw.expect_dtype(&["U8", "I8"])?;
        Ok(Self {
            number: codes(4, |code| Grid::E2m1.decode(code, 4)),
            bits: 4,
            ..Self::plain(raw, stride)?
        })
    }

    /// Integers of 2, 4 or 8 bits in words of 32.
    pub fn packed(
        raw: Raw,
        bits: usize,
        packing: Packing,
        value: impl Fn(i32) -> i32,
    ) -> Result<Self> {
        raw.expect_dtype(&["I32"])?;
        let stride = raw.shape.last().copied().unwrap_or(1);
        Ok(Self {
            number: codes(bits, |code| value(code.into()) as f32),
            bits,
            packing,
            ..Self::plain(raw, stride)?
        })
    }

    pub fn transposed(self, recent: &Arc<Recent>) -> Self {
        Self {
            transposed: Some(Arc::clone(recent)),
            ..self
        }
    }

    /// A block, which lies within the table and is not empty.
    pub fn read(&self, rows: Range<usize>, columns: Range<usize>) -> Result<Array2<f32>> {
        let (row_bytes, per_word) = (self.stride * self.word, 8 * self.word.min(4) / self.bits);
        let rows_per_word = if self.packing == Packing::Rows {
            per_word
        } else {
            1
        };
        let (bytes, first) = match &self.transposed {
            Some(recent) => (recent.get(&self.raw)?, 0),
            None => {
                let (first, end) = (rows.start / rows_per_word, rows.end.div_ceil(rows_per_word));
                (
                    Arc::new(self.raw.bytes(first * row_bytes..end * row_bytes)?),
                    first,
                )
            }
        };
        // A power of two.
        let (shift, mask) = (per_word.trailing_zeros(), per_word - 1);
        Ok(Array2::from_shape_fn(
            (rows.len(), columns.len()),
            |(i, j)| {
                let (i, j) = match self.transposed {
                    Some(_) => (columns.start + j, rows.start + i),
                    None => (rows.start + i, columns.start + j),
                };
                let (row, word, place) = match self.packing {
                    Packing::Columns => (i, j >> shift, j & mask),
                    Packing::AwqColumns => (i, j >> shift, AWQ_ORDER[j & mask]),
                    Packing::Rows => (i >> shift, j, i & mask),
                };
                let at = (row - first) * row_bytes + word * self.word;
                let pair = |at: usize| [bytes[at], bytes[at + 1]];
                let four = || [bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]];
                match &self.number {
                    Number::F32 => f32::from_le_bytes(four()),
                    Number::I32 => i32::from_le_bytes(four()) as f32,
                    Number::F16 => f16::from_le_bytes(pair(at)).to_f32(),
                    Number::Bf16 => bf16::from_le_bytes(pair(at)).to_f32(),
                    Number::Codes(values) => {
                        let bit = place * self.bits;
                        values[usize::from(bytes[at + bit / 8] >> (bit % 8)) & (values.len() - 1)]
                    }
                }
            },
        ))
    }
}

impl Recent {
    fn get(&self, raw: &Raw) -> Result<Arc<Vec<u8>>> {
        let mut held = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, bytes)) = held.iter().find(|(name, _)| *name == raw.name) {
            return Ok(Arc::clone(bytes));
        }
        held.truncate(RECENT - 1);
        let bytes = Arc::new(raw.bytes(0..raw.length)?);
        held.push_front((raw.name.clone(), Arc::clone(&bytes)));
        Ok(bytes)
    }
}
