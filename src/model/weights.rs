//! Weights by name, wherever their values come from.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use ndarray::Array2;

use super::seeded::Recipe;
use super::stored::Tensor;

/// Where the values of one weight come from.
pub(super) enum Source {
    Stored(Tensor),
    Seeded(Recipe),
    /// Only the rows listed, in rising order.
    Rows(Vec<usize>, Tensor),
}

/// Weights by their transformers names, read on demand.
pub struct Weights {
    pub(super) sources: HashMap<String, ([usize; 2], Source)>,
    /// How many values of each have been read.
    #[cfg(test)]
    pub read: std::sync::Mutex<HashMap<String, usize>>,
}

impl Weights {
    pub(super) fn new(sources: HashMap<String, ([usize; 2], Source)>) -> Self {
        Self {
            sources,
            #[cfg(test)]
            read: Default::default(),
        }
    }

    /// `[rows, columns]` of a weight. A vector is one row.
    pub fn shape(&self, name: &str) -> Result<[usize; 2]> {
        Ok(self.find(name)?.0)
    }

    /// Whether two names are of one tensor. A config that ties them does not prove it: the files
    /// may hold both.
    pub fn are_one(&self, names: [&str; 2]) -> bool {
        match names.map(|name| self.sources.get(name).map(|(_, source)| source)) {
            [Some(Source::Stored(a)), Some(Source::Stored(b))] => a.is(b),
            [Some(Source::Seeded(a)), Some(Source::Seeded(b))] => a.is(b),
            _ => false,
        }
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
        let (width, source) = self.source_of(name, &rows, &columns)?;
        #[cfg(test)]
        {
            *self.read.lock().unwrap().entry(name.into()).or_default() += values.len();
        }
        if values.is_empty() {
            return Ok(());
        }
        if let (Source::Stored(tensor), true) = (source, columns.len() == width) {
            return tensor.widen(rows.start * width, values);
        }
        for (row, out) in rows.zip(values.chunks_exact_mut(columns.len())) {
            match source {
                Source::Stored(tensor) => tensor.widen(row * width + columns.start, out)?,
                Source::Seeded(recipe) => recipe.generate(row, columns.start, out),
                Source::Rows(held, tensor) => {
                    let place = held.binary_search(&row).ok();
                    let place = place.with_context(|| format!("{name} lacks row {row}"))?;
                    tensor.widen(place * width + columns.start, out)?;
                }
            }
        }
        Ok(())
    }

    /// The width and source of a weight that has this block.
    fn source_of(
        &self,
        name: &str,
        rows: &Range<usize>,
        columns: &Range<usize>,
    ) -> Result<(usize, &Source)> {
        let ([height, width], source) = self.find(name)?;
        let within = |range: &Range<usize>, size| range.start <= range.end && range.end <= size;
        ensure!(
            within(rows, *height) && within(columns, *width),
            "rows {rows:?} and columns {columns:?} lie outside {name}, which is [{height}, {width}]"
        );
        Ok((*width, source))
    }

    /// A whole weight, widened to f32.
    #[cfg(test)]
    pub fn read_all(&self, name: &str) -> Result<Array2<f32>> {
        let [rows, columns] = self.shape(name)?;
        self.read(name, 0..rows, 0..columns)
    }

    fn find(&self, name: &str) -> Result<&([usize; 2], Source)> {
        (self.sources.get(name)).with_context(|| format!("the model has no weight {name:?}"))
    }
}
