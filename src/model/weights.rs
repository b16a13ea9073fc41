//! Weights by name, wherever their values come from.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ndarray::Array2;
use serde::{Deserialize, Serialize};

use super::decoded::{Quantised, StatedCache};

/// Where the values of one weight come from.
pub trait Source: Send + Sync {
    /// Fills `out` with a block, in f32 and row-major order. The block lies within the weight, and
    /// is not empty.
    fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32]) -> Result<()>;

    /// The same for a number that goes into each of those values.
    fn read_part(
        &self,
        part: Part,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [f32],
    ) -> Result<()> {
        ensure!(part == Part::Values, "it has no scales");
        self.read(rows, columns, out)
    }

    fn quantised(&self) -> Option<&Quantised> {
        None
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    Values,
    Scales,
    Zeros,
}

/// The rows of a source from `first` on.
pub(super) struct Rows {
    pub source: Arc<dyn Source>,
    pub first: usize,
}

impl Source for Rows {
    fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32]) -> Result<()> {
        self.read_part(Part::Values, rows, columns, out)
    }

    fn read_part(
        &self,
        part: Part,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [f32],
    ) -> Result<()> {
        let rows = self.first + rows.start..self.first + rows.end;
        self.source.read_part(part, rows, columns, out)
    }

    fn quantised(&self) -> Option<&Quantised> {
        self.source.quantised()
    }
}

/// A part of all of a source of this shape, which is not empty.
pub(super) fn read_whole(
    source: &dyn Source,
    part: Part,
    [rows, columns]: [usize; 2],
) -> Result<Array2<f32>> {
    let mut values = vec![0.0; rows * columns];
    source.read_part(part, 0..rows, 0..columns, &mut values)?;
    Ok(Array2::from_shape_vec((rows, columns), values)?)
}

/// Weights by their transformers names, read on demand.
#[derive(Default)]
pub struct Weights {
    sources: HashMap<String, ([usize; 2], Arc<dyn Source>)>,
    is_quantised: bool,
    pub cache: StatedCache,
    /// How many values of each have been read.
    #[cfg(test)]
    pub read: std::sync::Mutex<HashMap<String, usize>>,
}

impl Weights {
    pub(super) fn insert(&mut self, name: &str, shape: [usize; 2], source: Arc<dyn Source>) {
        self.is_quantised |= source.quantised().is_some();
        self.sources.insert(name.to_owned(), (shape, source));
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        self.sources.retain(|name, _| keep(name));
    }

    pub(super) fn source(&self, name: &str) -> Result<Arc<dyn Source>> {
        Ok(Arc::clone(&self.find(name)?.1))
    }

    /// `[rows, columns]` of a weight. A vector is one row.
    pub fn shape(&self, name: &str) -> Result<[usize; 2]> {
        Ok(self.find(name)?.0)
    }

    /// Whether any is stored quantised.
    pub fn is_quantised(&self) -> bool {
        self.is_quantised
    }

    pub fn quantised(&self, name: &str) -> Option<&Quantised> {
        self.sources.get(name)?.1.quantised()
    }

    pub fn quantised_ones(&self) -> impl Iterator<Item = &Quantised> {
        self.sources
            .values()
            .filter_map(|(_, source)| source.quantised())
    }

    pub fn read_whole(&self, name: &str, part: Part) -> Result<Array2<f32>> {
        let (shape, source) = self.find(name)?;
        read_whole(&**source, part, *shape).with_context(|| format!("cannot read {name}"))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.sources.keys().map(String::as_str)
    }

    /// Whether two names are of one tensor. A config that ties them does not prove it: the files
    /// may hold both.
    pub fn are_one(&self, names: [&str; 2]) -> bool {
        matches!(names.map(|name| self.source(name)), [Ok(a), Ok(b)] if Arc::ptr_eq(&a, &b))
    }

    /// A block of a weight, widened to f32, in row-major order.
    pub fn read(
        &self,
        name: &str,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<Array2<f32>> {
        self.source_of(name, &rows, &columns)?;
        let shape = [rows.len(), columns.len()];
        let mut values = vec![0.0; rows.len() * columns.len()];
        self.read_into(name, rows, columns, &mut values)?;
        Ok(Array2::from_shape_vec(shape, values)?)
    }

    /// As [`Self::read`], into a buffer of the block's size.
    pub fn read_into(
        &self,
        name: &str,
        rows: Range<usize>,
        columns: Range<usize>,
        values: &mut [f32],
    ) -> Result<()> {
        let source = self.source_of(name, &rows, &columns)?;
        #[cfg(test)]
        {
            *self.read.lock().unwrap().entry(name.into()).or_default() += values.len();
        }
        if values.is_empty() {
            return Ok(());
        }
        (source.read(rows, columns, values)).with_context(|| format!("cannot read {name}"))
    }

    /// The source of a weight that has this block.
    fn source_of(
        &self,
        name: &str,
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) -> Result<&dyn Source> {
        let ([height, width], source) = self.find(name)?;
        let within = |range: &Range<usize>, size| range.start <= range.end && range.end <= size;
        ensure!(
            within(rows, *height) && within(columns, *width),
            "rows {rows:?} and columns {columns:?} lie outside {name}, which is [{height}, {width}]"
        );
        Ok(&**source)
    }

    /// A whole weight, widened to f32.
    #[cfg(test)]
    pub fn read_all(&self, name: &str) -> Result<Array2<f32>> {
        self.read_whole(name, Part::Values)
    }

    fn find(&self, name: &str) -> Result<&([usize; 2], Arc<dyn Source>)> {
        (self.sources.get(name)).with_context(|| format!("the model has no weight {name:?}"))
    }
}
