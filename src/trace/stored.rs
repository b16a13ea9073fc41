//! Where a tensor lies on disk, and how its bytes become numbers.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use half::{bf16, f16};
use ndarray::{Array3, ShapeBuilder};

use super::pools::{self, Pools};
use crate::support::dtype::{Dtype, widen_bf16};
pub use crate::support::safetensors::Truncated;
use crate::support::simd;

/// The type of a tensor's elements.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Element {
    Bf16,
    F16,
    F32,
    F64,
    /// An integer of 1, 2, 4 or 8 bytes. A boolean is an unsigned byte.
    Integer {
        bytes: usize,
        signed: bool,
    },
    /// Any other type, by the name that its file gives it.
    Other(Box<str>),
}

impl Element {
    pub fn dtype(&self) -> Option<Dtype> {
        match self {
            Self::Bf16 => Some(Dtype::Bf16),
            Self::F16 => Some(Dtype::F16),
            Self::F32 | Self::F64 => Some(Dtype::F32),
            Self::Integer { .. } | Self::Other(_) => None,
        }
    }

    /// The bytes that a tensor of this type and shape takes, saturating; none for other types.
    pub fn bytes(&self, shape: &[usize]) -> Option<u64> {
        let size = match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
            Self::Integer { bytes, .. } => *bytes as u64,
            Self::Other(_) => return None,
        };
        Some(shape.iter().fold(size, |n, &d| n.saturating_mul(d as u64)))
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::Integer { .. } => "integer",
            Self::Other(name) => name,
        })
    }
}

/// A tensor in a file.
#[derive(Debug, Clone)]
pub struct Stored {
    pub path: Arc<Path>,
    /// As the file has it, with any `@P`.
    pub name: Box<str>,
    /// The `P` of its name, or 0.
    pub start: usize,
    pub element: Element,
    pub shape: Vec<usize>,
    /// Where its values begin in the file.
    pub offset: u64,
    pub big_endian: bool,
    pub column_major: bool,
    /// Set if the file has only a table of where its values are.
    pub pools: Option<Pools>,
}

/// Splits `name@P`. A name with anything but digits after its `@` has no position.
pub fn split_position(name: &str) -> (&str, usize) {
    match name.rsplit_once('@') {
        Some((bare, digits)) => number(digits).map_or((name, 0), |start| (bare, start)),
        None => (name, 0),
    }
}

/// The value of a string of digits, saturating.
pub fn number(digits: &str) -> Option<usize> {
    let valid = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    valid.then(|| digits.parse().unwrap_or(usize::MAX))
}

impl Stored {
    /// A little-endian, row-major tensor.
    pub fn new(
        path: Arc<Path>,
        name: &str,
        element: Element,
        shape: Vec<usize>,
        offset: u64,
    ) -> Self {
        Self {
            path,
            name: name.into(),
            start: split_position(name).1,
            element,
            shape,
            offset,
            big_endian: false,
            column_major: false,
            pools: None,
        }
    }

    /// Whether its name gives its position.
    pub fn is_step(&self) -> bool {
        self.name.contains('@')
    }

    /// The values in `shape`, which is the stored shape with axes of length 1 added.
    pub fn floats(&self, shape: [usize; 3]) -> Result<Array3<f32>> {
        match &self.element {
            Element::Bf16 => self.decode(shape, |b| widen_bf16(bf16::from_le_bytes(b))),
            Element::F16 => self.decode(shape, |b| f16::from_le_bytes(b).to_f32()),
            Element::F32 => self.decode(shape, f32::from_le_bytes),
            Element::F64 => self.decode(shape, |b| f64::from_le_bytes(b) as f32),
            other => bail!("it holds {other} values: save it as bf16, f16, f32 or f64"),
        }
    }

    /// As [`Self::floats`], for integers. Those above `i64::MAX` saturate.
    pub fn integers(&self, shape: [usize; 3]) -> Result<Array3<i64>> {
        let Element::Integer { bytes, signed } = self.element else {
            bail!("it holds {} values: save it as integers", self.element);
        };
        match (bytes, signed) {
            (1, true) => self.decode(shape, |b| i8::from_le_bytes(b).into()),
            (1, false) => self.decode(shape, |b| u8::from_le_bytes(b).into()),
            (2, true) => self.decode(shape, |b| i16::from_le_bytes(b).into()),
            (2, false) => self.decode(shape, |b| u16::from_le_bytes(b).into()),
            (4, true) => self.decode(shape, |b| i32::from_le_bytes(b).into()),
            (4, false) => self.decode(shape, |b| u32::from_le_bytes(b).into()),
            (_, true) => self.decode(shape, i64::from_le_bytes),
            (_, false) => self.decode(shape, |b| {
                u64::from_le_bytes(b).try_into().unwrap_or(i64::MAX)
            }),
        }
    }

    /// Reads through a small buffer, so that only the result is held in memory.
    fn decode<T: Clone, const N: usize>(
        &self,
        shape: [usize; 3],
        convert: impl Fn([u8; N]) -> T,
    ) -> Result<Array3<T>> {
        const CHUNK: usize = 1 << 15;
        let count: usize = shape.iter().product();
        let mut values = Vec::new();
        values
            .try_reserve_exact(count)
            .context("it does not fit in memory: record a smaller run")?;
        if let Some(pools) = &self.pools {
            pools::read(self, pools, |bytes| {
                simd::extend(&mut values, bytes.as_chunks().0, &convert)
            })?;
            return Ok(Array3::from_shape_vec(shape, values)?);
        }
        let mut file = File::open(&self.path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        let mut buffer = vec![[0; N]; count.min(CHUNK)];
        while values.len() < count {
            let chunk = &mut buffer[..(count - values.len()).min(CHUNK)];
            match file.read_exact(chunk.as_flattened_mut()) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    bail!("the file has changed: wait until the engine has finished writing")
                }
                other => other?,
            }
            if self.big_endian {
                chunk.iter_mut().for_each(|bytes| bytes.reverse());
            }
            simd::extend(&mut values, chunk, &convert);
        }
        let array = Array3::from_shape_vec(shape.set_f(self.column_major), values)?;
        Ok(if self.column_major {
            array.as_standard_layout().into_owned()
        } else {
            array
        })
    }
}

impl fmt::Display for Stored {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tensor {} in {}", self.name, self.path.display())
    }
}
