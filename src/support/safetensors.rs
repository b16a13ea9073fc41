//! The header of a safetensors file, be it a model's or a trace's.
//!
//! The `safetensors` crate wants the whole file in memory, keeps only one of two tensors of the
//! same name, refuses a file for one type that it does not know, and does not tell a file that is
//! still being written from a corrupt one.

use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::{self, IntoDeserializer, MapAccess, Visitor};
use serde_json::{Map, Value};

use super::limits;

/// What a file holds. It has been checked against the file's length.
#[derive(Default)]
pub struct Header {
    /// In the order of their values, repeated names included.
    pub tensors: Vec<Entry>,
    pub metadata: Map<String, Value>,
}

#[derive(Deserialize)]
pub struct Entry {
    #[serde(skip)]
    pub name: String,
    /// As the file spells it, such as `BF16`.
    pub dtype: String,
    pub shape: Vec<usize>,
    /// Where its values begin in the file.
    #[serde(skip)]
    pub offset: u64,
    data_offsets: [u64; 2],
}

impl Entry {
    /// In bytes.
    pub fn length(&self) -> u64 {
        self.data_offsets[1] - self.data_offsets[0]
    }

    /// The bytes that its type and shape take, saturating; none for an unknown type.
    fn bytes(&self) -> Option<u64> {
        let name: de::value::StrDeserializer<de::value::Error> = (*self.dtype).into_deserializer();
        let bits = safetensors::Dtype::deserialize(name).ok()?.bitsize() as u64;
        Some((self.shape.iter()).fold(bits, |n, &d| n.saturating_mul(d as u64)) / 8)
    }
}

impl<'de> Visitor<'de> for Header {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "__metadata__" {
                self.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
            } else {
                self.tensors.push(Entry {
                    name,
                    ..map.next_value()?
                });
            }
        }
        Ok(self)
    }
}

/// Fails with [`Truncated`] if the file ends early.
pub fn read_header(file: &File) -> Result<Header> {
    let file_bytes = file.metadata()?.len();
    Truncated::check(file_bytes, 8)?;
    let mut length = [0; 8];
    file.read_exact_at(&mut length, 0)?;
    let header_bytes = u64::from_le_bytes(length);
    ensure!(
        header_bytes <= limits::HEADER_BYTES,
        "it is corrupt or not a safetensors file: its header would take {header_bytes} bytes, \
         and the limit is {}",
        limits::HEADER_BYTES
    );
    let data_start = 8 + header_bytes;
    Truncated::check(file_bytes, data_start)?;
    let mut text = vec![0; header_bytes as usize];
    file.read_exact_at(&mut text, 8)?;
    let mut parser = serde_json::Deserializer::from_slice(&text);
    let mut header = serde::Deserializer::deserialize_map(&mut parser, Header::default())
        .context("its safetensors header is corrupt")?;

    header.tensors.sort_by_key(|entry| entry.data_offsets);
    let mut filled = 0;
    for entry in &mut header.tensors {
        let (name, [begin, end]) = (&entry.name, entry.data_offsets);
        ensure!(
            filled <= begin && begin <= end,
            "it is corrupt: the bytes of tensor {name} overlap others or run backwards"
        );
        ensure!(
            entry.bytes().is_none_or(|n| n == end - begin),
            "it is corrupt: tensor {name} has {} bytes, which do not make {} of shape {:?}",
            end - begin,
            entry.dtype,
            entry.shape
        );
        filled = end;
        entry.offset = data_start.saturating_add(begin);
    }
    let needs = data_start.saturating_add(filled);
    Truncated::check(file_bytes, needs)?;
    ensure!(
        file_bytes == needs,
        "it is corrupt: {} bytes follow its last tensor",
        file_bytes - needs
    );
    Ok(header)
}

/// The error of a file that ends before its header says it should.
#[derive(Debug)]
pub struct Truncated {
    has: u64,
    needs: u64,
}

impl Truncated {
    pub fn check(has: u64, needs: u64) -> Result<(), Self> {
        if has < needs {
            return Err(Self { has, needs });
        }
        Ok(())
    }
}

impl fmt::Display for Truncated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { has, needs } = self;
        write!(
            f,
            "it is truncated, with {has} bytes where it needs at least {needs}"
        )
    }
}

impl std::error::Error for Truncated {}
