//! A model in llama.cpp's file format, as the config and the tensors that transformers would have.
//!
//! The crates for GGUF do not serve. `ggml-quants` 0.1 leaves the K types unimplemented, and a
//! header from a stranger must not choose how much is allocated.

mod blocks;
mod families;
mod header;
mod vocabulary;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};

use super::decoded::{Decoded, Quantised, Tensor};
use super::files::open_file;
use super::settings::Settings;
use super::weights::Source;
use crate::support::limits;
use blocks::Kind;
use families::Family;
pub use header::is_gguf;
pub use vocabulary::Vocabulary;

pub struct Gguf {
    /// As in `config.json`.
    pub settings: Map<String, Value>,
    pub decoded: Decoded,
    metadata: Settings,
}

impl Gguf {
    /// `path` is the first file, if the model is split.
    pub fn open(path: &Path) -> Result<Self> {
        Self::read(path).with_context(|| format!("cannot use the GGUF {path:?}"))
    }

    fn read(path: &Path) -> Result<Self> {
        let (metadata, mut tensors) = part(path)?;
        let metadata = Settings::new(metadata);
        let parts = metadata.within("split.count", 1, [0, 99_999])?;
        for number in 2..=parts {
            let first = path.to_string_lossy();
            let stem = first.strip_suffix(&format!("-00001-of-{parts:05}.gguf"));
            let stem =
                stem.with_context(|| format!("it is one of {parts} parts: name the first"))?;
            let next = PathBuf::from(format!("{stem}-{number:05}-of-{parts:05}.gguf"));
            tensors.extend(part(&next).with_context(|| format!("in {next:?}"))?.1);
        }
        let family = Family::of(&metadata)?;
        Ok(Self {
            settings: family.settings(&metadata, &tensors)?,
            decoded: family.decoded(&metadata, tensors)?,
            metadata,
        })
    }

    /// `None` if it has none, or one of a kind that is not read.
    pub fn vocabulary(&self) -> Result<Option<Vocabulary>> {
        Vocabulary::of(&self.metadata)
    }
}

/// The metadata and the tensors of one file.
fn part(path: &Path) -> Result<(Map<String, Value>, Vec<Stored>)> {
    let file = Arc::new(open_file(path)?);
    let (header, length) = (header::read(&file)?, file.metadata()?.len());
    let stored = |entry: header::Entry| {
        let name = &entry.name;
        let kind = Kind::of(entry.kind).with_context(|| format!("its tensor {name:?}"))?;
        let count = (entry.shape.iter()).try_fold(1_u64, |count, &size| count.checked_mul(size));
        let width = entry.shape.last().copied().unwrap_or(0);
        let is_sound = |&count: &u64| {
            (1..=limits::WEIGHT_ELEMENTS << 8).contains(&count)
                && width > 0
                && width % kind.values as u64 == 0
        };
        let count = count.filter(is_sound).with_context(|| {
            format!(
                "its tensor {name:?} has the shape {:?}, which {} cannot hold",
                entry.shape, kind.name
            )
        })?;
        let end = (entry.start).saturating_add(count / kind.values as u64 * kind.bytes as u64);
        ensure!(
            end <= length,
            "it is truncated: its tensor {name:?} ends at byte {end}, of {length}. Download it again"
        );
        Ok(Stored {
            file: Arc::clone(&file),
            start: entry.start,
            shape: entry.shape.iter().map(|&size| size as usize).collect(),
            about: kind.input.map(|input| Quantised {
                format: kind.name.to_lowercase(),
                input: Some(input),
                is_input_optional: true,
                ..Quantised::default()
            }),
            name: entry.name,
            kind,
            interleaved: None,
            offset: 0.0,
        })
    };
    let tensors = header.tensors.into_iter().map(stored);
    Ok((header.metadata, tensors.collect::<Result<_>>()?))
}

/// One tensor, which lies within its file.
#[derive(Clone)]
struct Stored {
    name: String,
    file: Arc<File>,
    start: u64,
    /// With the axis that is stored in runs last. It has no 0.
    shape: Vec<usize>,
    kind: &'static Kind,
    about: Option<Quantised>,
    /// The width of a head whose two halves alternate along the first axis. It divides that.
    interleaved: Option<usize>,
    /// What the converter added to each value.
    offset: f32,
}

impl Stored {
    fn width(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    fn row_bytes(&self) -> usize {
        self.width() / self.kind.values * self.kind.bytes
    }

    /// The matrix of one expert.
    fn expert(&self, expert: usize) -> Self {
        Self {
            start: self.start + (expert * self.shape[1] * self.row_bytes()) as u64,
            shape: self.shape[1..].to_vec(),
            ..self.clone()
        }
    }

    fn into_tensor(self) -> Tensor {
        Tensor {
            shape: self.shape.clone(),
            source: Arc::new(self),
            is_transposed: false,
        }
    }

    /// Where the file has an index of transformers', along the given axis.
    fn place(&self, index: usize, is_first_axis: bool) -> usize {
        match self.interleaved.filter(|_| is_first_axis) {
            Some(d) => index - index % d + index % (d / 2) * 2 + index % d / (d / 2),
            None => index,
        }
    }
}

impl Source for Stored {
    fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32]) -> Result<()> {
        let (kind, is_vector) = (self.kind, self.shape.len() == 1);
        let (mut bytes, mut values) = (vec![0; self.row_bytes()], vec![0.0; self.width()]);
        for (row, out) in rows.zip(out.chunks_exact_mut(columns.len())) {
            let start = self.start + (self.place(row, !is_vector) * bytes.len()) as u64;
            self.file.read_exact_at(&mut bytes, start)?;
            (kind.decode)(&bytes, &mut values);
            for (out, column) in out.iter_mut().zip(columns.clone()) {
                *out = values[self.place(column, is_vector)] - self.offset;
            }
        }
        Ok(())
    }

    fn quantised(&self) -> Option<&Quantised> {
        self.about.as_ref()
    }
}
