//! Tensors in safetensors files. They are read and not mapped, since a mapped file stays resident.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::files::{open_file, refuse_lfs_pointer};
use crate::support::dtype::{Dtype, widen_bf16};
use crate::support::safetensors::{Entry, read_header};
use crate::support::simd;
use crate::support::text::escape;

// Values go from the file into memory as they are.
const _: () = assert!(cfg!(target_endian = "little"));

/// One safetensors file, whose header has been checked against its length.
pub struct Archive {
    file: Arc<(PathBuf, File)>,
    tensors: HashMap<String, Entry>,
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_file(path)?;
        let mut start = Vec::new();
        ((&file).take(64).read_to_end(&mut start))
            .with_context(|| format!("cannot read {path:?}"))?;
        refuse_lfs_pointer(path, &start)?;
        let header = read_header(&file).map_err(|error| {
            let fault = escape(&format!("{error:#}"));
            anyhow!("{path:?} is truncated or corrupt ({fault}): download or save it again")
        })?;
        let entries = header.tensors.into_iter();
        Ok(Self {
            file: Arc::new((path.to_owned(), file)),
            tensors: entries.map(|entry| (entry.name.clone(), entry)).collect(),
        })
    }

    /// Every tensor, of whatever type.
    pub fn raw(&self) -> impl Iterator<Item = Raw> {
        self.tensors.values().map(|entry| Raw {
            file: Arc::clone(&self.file),
            start: entry.offset,
            name: entry.name.clone(),
            dtype: entry.dtype.clone(),
            shape: entry.shape.clone(),
            length: entry.length() as usize,
        })
    }

    /// The tensor of this name, if the file has one. It must have this shape.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Option<Tensor>> {
        let path = &self.file.0;
        let Some(info) = self.tensors.get(name) else {
            return Ok(None);
        };
        let dtype = match &*info.dtype {
            "BF16" => Dtype::Bf16,
            "F16" => Dtype::F16,
            "F32" => Dtype::F32,
            other => bail!(
                "{name} in {path:?} is {other}: save the model in f32, bf16 or f16, or with the quantization_config that describes it"
            ),
        };
        ensure!(
            info.shape == shape,
            "{name} in {path:?} has shape {:?}, but config.json calls for {shape:?}: \
             use the config.json that was saved with these weights",
            info.shape
        );
        Ok(Some(Tensor {
            file: Arc::clone(&self.file),
            start: info.offset,
            dtype,
        }))
    }
}

/// A tensor as bytes.
#[derive(Clone)]
pub struct Raw {
    file: Arc<(PathBuf, File)>,
    start: u64,
    pub name: String,
    /// As the file spells it. If the format has that type, `length` fits the shape.
    pub dtype: String,
    pub shape: Vec<usize>,
    pub length: usize,
}

impl Raw {
    pub fn expect_dtype(&self, dtypes: &[&str]) -> Result<()> {
        let (name, dtype) = (&self.name, &self.dtype);
        ensure!(
            dtypes.contains(&&**dtype),
            "{name} is {dtype}, and must be {}",
            dtypes[0]
        );
        Ok(())
    }

    pub fn bytes(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let (mut bytes, (path, file)) = (vec![0; range.len()], &*self.file);
        let done = file.read_exact_at(&mut bytes, self.start + range.start as u64);
        done.with_context(|| format!("cannot read {path:?} (do not change it during a run)"))?;
        Ok(bytes)
    }
}

/// Where the values of one tensor lie.
pub struct Tensor {
    file: Arc<(PathBuf, File)>,
    start: u64,
    dtype: Dtype,
}

impl Tensor {
    /// Fills `out` with the elements from `first` on, which must lie within the tensor.
    pub fn widen(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let done = match self.dtype {
            Dtype::F32 => self.read(first, out),
            Dtype::Bf16 => self.convert(first, out, |narrow: &[bf16], out| {
                simd::fill(out, narrow, widen_bf16);
            }),
            Dtype::F16 => self.convert(first, out, <[f16]>::convert_to_f32_slice),
        };
        let path = &self.file.0;
        done.with_context(|| format!("cannot read {path:?} (do not change it during a run)"))
    }

    fn read<T: bytemuck::Pod>(&self, first: usize, out: &mut [T]) -> io::Result<()> {
        let offset = self.start + (first * size_of::<T>()) as u64;
        (self.file.1).read_exact_at(bytemuck::cast_slice_mut(out), offset)
    }

    fn convert<T: bytemuck::Pod>(
        &self,
        first: usize,
        out: &mut [f32],
        widen: impl Fn(&[T], &mut [f32]),
    ) -> io::Result<()> {
        const RUN: usize = 1 << 15;
        let mut narrow = vec![T::zeroed(); out.len().min(RUN)];
        for (first, out) in (first..).step_by(RUN).zip(out.chunks_mut(RUN)) {
            let narrow = &mut narrow[..out.len()];
            self.read(first, narrow)?;
            widen(narrow, out);
        }
        Ok(())
    }
}
