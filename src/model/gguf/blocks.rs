//! ggml's types of tensor. Each stores a row in blocks, which hold their own scales.

use anyhow::{Context, Result};
use half::{bf16, f16};

use crate::quantisation::Quantiser;

pub struct Kind {
    id: u32,
    pub name: &'static str,
    /// Of one block.
    pub values: usize,
    pub bytes: usize,
    /// From whole blocks to their values.
    pub decode: fn(&[u8], &mut [f32]),
    /// What ggml's kernel for it does to the other factor of a product.
    pub input: Option<Quantiser>,
}

macro_rules! kind {
    ($id:literal, $name:literal, $values:literal, $bytes:literal, $input:expr, $value:expr) => {
        Kind {
            id: $id,
            name: $name,
            values: $values,
            bytes: $bytes,
            decode: |bytes, out| decode::<$values, $bytes>(bytes, out, $value),
            input: $input,
        }
    };
}

// Q4_1 and Q5_1 take Q8_1, which is Q8_0 with each block's sum.
const Q8_0: Option<Quantiser> = Some(Quantiser::Q8_0);
const Q8_K: Option<Quantiser> = Some(Quantiser::Q8_K);

static KINDS: [Kind; 13] = [
    kind!(0, "F32", 1, 4, None, |b, _| f32::from_le_bytes(*b)),
    kind!(1, "F16", 1, 2, None, |b, _| half(b, 0)),
    kind!(30, "BF16", 1, 2, None, |b, _| bf16::from_le_bytes(*b)
        .to_f32()),
    kind!(2, "Q4_0", 32, 18, Q8_0, |b, i| half(b, 0)
        * (field(&b[2..], 4, 16, i) - 8.0)),
    kind!(3, "Q4_1", 32, 20, Q8_0, |b, i| half(b, 0)
        * field(&b[4..], 4, 16, i)
        + half(b, 2)),
    kind!(6, "Q5_0", 32, 22, Q8_0, |b, i| half(b, 0)
        * (five_bits(&b[2..], i) - 16.0)),
    kind!(7, "Q5_1", 32, 24, Q8_0, |b, i| half(b, 0)
        * five_bits(&b[4..], i)
        + half(b, 2)),
    kind!(8, "Q8_0", 32, 34, Q8_0, |b, i| half(b, 0)
        * f32::from(b[2 + i] as i8)),
    kind!(10, "Q2_K", 256, 84, Q8_K, q2_k),
    kind!(11, "Q3_K", 256, 110, Q8_K, q3_k),
    kind!(12, "Q4_K", 256, 144, Q8_K, |b, i| with_minimum(
        b,
        i,
        field(&b[16..], 4, 32, i)
    )),
    kind!(13, "Q5_K", 256, 176, Q8_K, q5_k),
    kind!(14, "Q6_K", 256, 210, Q8_K, q6_k),
];

/// By id, with a blank for one that is read or withdrawn.
const OTHERS: &str = ",,,,,,,,,Q8_1,,,,,,Q8_K,IQ2_XXS,IQ2_XS,IQ3_XXS,IQ1_S,IQ4_NL,IQ3_S,IQ2_S,IQ4_XS,\
                      I8,I16,I32,I64,F64,IQ1_M,,,,,TQ1_0,TQ2_0,,,,MXFP4,NVFP4,Q1_0";

impl Kind {
    pub fn of(id: u32) -> Result<&'static Self> {
        KINDS.iter().find(|kind| kind.id == id).with_context(|| {
            let name = OTHERS
                .split(',')
                .nth(id as usize)
                .filter(|name| !name.is_empty());
            format!(
                "has the type {}, and only {} are read: quantise the model to one of those",
                name.map_or(format!("number {id}"), str::to_owned),
                Vec::from_iter(KINDS.iter().map(|kind| kind.name)).join(", ")
            )
        })
    }
}

fn decode<const VALUES: usize, const BYTES: usize>(
    bytes: &[u8],
    out: &mut [f32],
    value: impl Fn(&[u8; BYTES], usize) -> f32,
) {
    for (block, out) in bytes
        .as_chunks()
        .0
        .iter()
        .zip(out.as_chunks_mut::<VALUES>().0)
    {
        for (i, out) in out.iter_mut().enumerate() {
            *out = value(block, i);
        }
    }
}

#[inline(always)]
fn half(block: &[u8], at: usize) -> f32 {
    // The software conversion can be lifted out of a block's loop.
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32_const()
}

/// Field `i` of `bits` bits. The first `run` fields are the lowest of as many bytes, the next `run`
/// lie above them, and when those bytes are full, the next ones follow.
#[inline(always)]
fn field(bytes: &[u8], bits: usize, run: usize, i: usize) -> f32 {
    let (layer, layers) = (i / run, 8 / bits);
    let byte = bytes[layer / layers * run + i % run];
    f32::from(byte >> (layer % layers * bits) & ((1 << bits) - 1))
}

/// The 32 high bits come first.
#[inline(always)]
fn five_bits(bytes: &[u8], i: usize) -> f32 {
    field(&bytes[4..], 4, 16, i) + 16.0 * field(bytes, 1, 1, i)
}

/// A scale and a minimum of 4 bits for each 16 values.
#[inline(always)]
fn q2_k(block: &[u8; 84], i: usize) -> f32 {
    let [scale, minimum] = [0, 1].map(|part| field(block, 4, 1, i / 16 * 2 + part));
    half(block, 80) * scale * field(&block[16..], 2, 32, i) - half(block, 82) * minimum
}

/// A signed scale of 6 bits for each 16 values.
#[inline(always)]
fn q3_k(block: &[u8; 110], i: usize) -> f32 {
    let scale = field(&block[96..], 4, 8, i / 16) + 16.0 * field(&block[104..], 2, 4, i / 16);
    let code = field(&block[32..], 2, 32, i) + 4.0 * field(block, 1, 32, i);
    half(block, 108) * (scale - 32.0) * (code - 4.0)
}

/// A scale and a minimum of 6 bits for each 32 values. The last four of each keep their high bits
/// above the first four.
#[inline(always)]
fn with_minimum(block: &[u8], i: usize, code: f32) -> f32 {
    let (packed, run) = (&block[4..16], i / 32);
    let [scale, minimum] = [0, 4].map(|part| match run {
        ..4 => packed[part + run] & 63,
        _ => (packed[4 + run] >> part & 15) | (packed[part + run - 4] >> 6 << 4),
    });
    half(block, 0) * f32::from(scale) * code - half(block, 2) * f32::from(minimum)
}

#[inline(always)]
fn q5_k(block: &[u8; 176], i: usize) -> f32 {
    let code = field(&block[48..], 4, 32, i) + 16.0 * field(&block[16..], 1, 32, i);
    with_minimum(block, i, code)
}

/// A signed byte as the scale of each 16 values.
#[inline(always)]
fn q6_k(block: &[u8; 210], i: usize) -> f32 {
    let code = field(block, 4, 64, i) + 16.0 * field(&block[128..], 2, 32, i);
    half(block, 208) * f32::from(block[192 + i / 16] as i8) * (code - 32.0)
}
