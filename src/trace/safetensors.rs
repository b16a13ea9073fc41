//! The tensors of a trace's safetensors file.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

use super::stored::{Element, Stored};
use crate::support::safetensors::{Entry, read_header};

/// What a file holds.
#[derive(Default)]
pub struct Contents {
    pub tensors: Vec<Stored>,
    pub metadata: serde_json::Map<String, Value>,
}

pub fn read(path: &Path) -> Result<Contents> {
    let header = read_header(&File::open(path)?)?;
    let path: Arc<Path> = path.into();
    let stored = |entry: Entry| {
        let element = element(&entry.dtype);
        Stored::new(
            path.clone(),
            &entry.name,
            element,
            entry.shape,
            entry.offset,
        )
    };
    Ok(Contents {
        tensors: header.tensors.into_iter().map(stored).collect(),
        metadata: header.metadata,
    })
}

pub fn element(dtype: &str) -> Element {
    let integer = |bytes| Element::Integer {
        bytes,
        signed: dtype.starts_with('I'),
    };
    match dtype {
        "BF16" => Element::Bf16,
        "F16" => Element::F16,
        "F32" => Element::F32,
        "F64" => Element::F64,
        "BOOL" | "I8" | "U8" => integer(1),
        "I16" | "U16" => integer(2),
        "I32" | "U32" => integer(4),
        "I64" | "U64" => integer(8),
        other => Element::Other(other.into()),
    }
}
