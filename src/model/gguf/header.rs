//! The metadata and the list of tensors. Memory grows only with bytes that have been read.

use std::fs::File;
use std::io::{BufReader, ErrorKind, Read, Take};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};

use crate::model::files::open_file;
use crate::support::limits;

const MAGIC: [u8; 4] = *b"GGUF";
const STRING: u32 = 8;
const ARRAY: u32 = 9;
const MOST_AXES: u32 = 4;

pub struct Header {
    pub metadata: Map<String, Value>,
    pub tensors: Vec<Entry>,
}

pub struct Entry {
    pub name: String,
    /// In row-major order, which is the reverse of the file's.
    pub shape: Vec<u64>,
    pub kind: u32,
    /// Where it begins in the file.
    pub start: u64,
}

/// Whether a file begins as a GGUF does, or is named as one.
pub fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let has_magic =
        open_file(path).is_ok_and(|mut file| file.read_exact(&mut magic).is_ok()) && magic == MAGIC;
    has_magic
        || (path.is_file()
            && path
                .extension()
                .is_some_and(|extension| extension == "gguf"))
}

pub fn read(file: &File) -> Result<Header> {
    let mut reader = Reader {
        bytes: BufReader::new(file).take(limits::HEADER_BYTES),
        values: 0,
    };
    ensure!(
        reader.array()? == MAGIC,
        "it does not begin with GGUF: download it again (or run `git lfs pull`)"
    );
    let version = reader.u32()?;
    ensure!(
        (2..=3).contains(&version),
        "it has version {version}: only 2 and 3 are read, in little-endian order"
    );
    let (tensor_count, key_count) = (reader.u64()?, reader.u64()?);
    let (mut metadata, mut tensors) = (Map::new(), Vec::new());
    for _ in 0..key_count {
        let (key, kind) = (reader.string()?, reader.u32()?);
        let value = reader
            .value(kind)
            .with_context(|| format!("in its key {key:.80?}"))?;
        metadata.insert(key, value);
    }
    for _ in 0..tensor_count {
        reader.count()?;
        let (name, axes) = (reader.string()?, reader.u32()?);
        ensure!(axes <= MOST_AXES, "its tensor {name:.80?} has {axes} axes");
        let mut shape = (0..axes)
            .map(|_| reader.u64())
            .collect::<Result<Vec<_>>>()?;
        shape.reverse();
        tensors.push(Entry {
            name,
            shape,
            kind: reader.u32()?,
            start: reader.u64()?,
        });
    }
    let alignment = metadata
        .get("general.alignment")
        .map_or(Some(32), Value::as_u64);
    let end = limits::HEADER_BYTES - reader.bytes.limit();
    let data = alignment.and_then(|alignment| end.checked_next_multiple_of(alignment));
    let data = data.context("general.alignment must be a whole number above 0")?;
    (tensors.iter_mut()).for_each(|entry| entry.start = entry.start.saturating_add(data));
    Ok(Header { metadata, tensors })
}

struct Reader<'a> {
    bytes: Take<BufReader<&'a File>>,
    values: usize,
}

impl Reader<'_> {
    fn ended(&self) -> anyhow::Error {
        match self.bytes.limit() {
            0 => anyhow!(
                "its header is over the limit of {} bytes",
                limits::HEADER_BYTES
            ),
            _ => {
                anyhow!("it is truncated or corrupt, and ends within its header: download it again")
            }
        }
    }

    fn count(&mut self) -> Result<()> {
        self.values += 1;
        ensure!(
            self.values <= limits::GGUF_VALUES,
            "its header is over the limit of {} values",
            limits::GGUF_VALUES
        );
        Ok(())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        match self.bytes.read_exact(&mut bytes) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Err(self.ended()),
            result => Ok(result.map(|()| bytes)?),
        }
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn string(&mut self) -> Result<String> {
        let (length, mut bytes) = (self.u64()?, Vec::new());
        if (&mut self.bytes).take(length).read_to_end(&mut bytes)? as u64 != length {
            return Err(self.ended());
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        self.count()?;
        Ok(match kind {
            0 => json!(u8::from_le_bytes(self.array()?)),
            1 => json!(i8::from_le_bytes(self.array()?)),
            2 => json!(u16::from_le_bytes(self.array()?)),
            3 => json!(i16::from_le_bytes(self.array()?)),
            4 => json!(self.u32()?),
            5 => json!(i32::from_le_bytes(self.array()?)),
            6 => json!(f32::from_le_bytes(self.array()?)),
            7 => json!(self.array()? != [0]),
            STRING => Value::String(self.string()?),
            ARRAY => {
                let (kind, length, mut items) = (self.u32()?, self.u64()?, Vec::new());
                ensure!(
                    kind != ARRAY,
                    "it is an array of arrays, which llama.cpp does not read either"
                );
                for _ in 0..length {
                    items.push(self.value(kind)?);
                }
                Value::Array(items)
            }
            10 => json!(self.u64()?),
            11 => json!(i64::from_le_bytes(self.array()?)),
            12 => json!(f64::from_le_bytes(self.array()?)),
            _ => bail!("it is corrupt: there is no type of value {kind}"),
        })
    }
}
