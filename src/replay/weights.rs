//! The model's weights as an engine holds them.

use std::sync::Arc;

use anyhow::Result;
use rayon::prelude::*;

use super::backend::Weight;
use super::matrix::in_place;
use crate::model::Weights;
use crate::quantisation::Requantisation;
use crate::reference::Matrix;
use crate::support::cache::Cache;
use crate::support::dtype::Dtype;

/// Values that one thread loads at a time.
const BAND: usize = 1 << 17;

/// Weights rounded to one format, in f32.
pub struct HeldWeights<'a> {
    weights: &'a Weights,
    dtype: Dtype,
    requantisation: Option<Requantisation>,
    /// As the model has them, or once they are quantised again.
    loaded: Arc<Cache<(String, Option<Requantisation>), Matrix>>,
    rounded: Cache<String, Matrix>,
}

impl<'a> HeldWeights<'a> {
    pub fn new(weights: &'a Weights, dtype: Dtype) -> Self {
        Self {
            weights,
            dtype,
            requantisation: None,
            loaded: Arc::default(),
            rounded: Cache::default(),
        }
    }

    /// The model's own values, from the same loads as these.
    pub fn unrounded(&self) -> Self {
        Self {
            loaded: Arc::clone(&self.loaded),
            ..Self::new(self.weights, Dtype::F32)
        }
    }

    /// These in the same format and from the same loads, with fused ones quantised again or not.
    pub fn requantised(&self, requantisation: Option<Requantisation>) -> Self {
        Self {
            requantisation,
            dtype: self.dtype,
            ..self.unrounded()
        }
    }

    /// Where the values come from.
    pub fn source(&self) -> &'a Weights {
        self.weights
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn shape(&self, name: &str) -> Result<[usize; 2]> {
        self.weights.shape(name)
    }

    /// Lends a weight for products, which round it as they go.
    pub fn with<T>(&self, name: &str, f: impl FnOnce(Weight) -> T) -> Result<T> {
        Ok(f(Weight::held_in(&*self.load(name)?, self.dtype)))
    }

    /// A whole weight. A vector is one row.
    pub fn get(&self, name: &str) -> Result<Arc<Matrix>> {
        if self.dtype == Dtype::F32 {
            return self.load(name);
        }
        self.rounded.get(name.to_owned(), || {
            let weight = self.round(Matrix::clone(&*self.load(name)?));
            let bytes = 4 * weight.len();
            Ok((weight, bytes))
        })
    }

    /// The given rows of a weight, `[rows, columns]`.
    pub fn rows(&self, name: &str, rows: impl ExactSizeIterator<Item = usize>) -> Result<Matrix> {
        let [_, columns] = self.shape(name)?;
        let mut found = Matrix::zeros((rows.len(), columns));
        for (mut target, row) in found.rows_mut().into_iter().zip(rows) {
            target.assign(&self.weights.read(name, row..row + 1, 0..columns)?.row(0));
        }
        Ok(self.round(found))
    }

    fn load(&self, name: &str) -> Result<Arc<Matrix>> {
        let scales = (self.weights.quantised(name)).and_then(|x| x.tensor_scale.zip(x.fused_scale));
        let again = self.requantisation.zip(scales);
        self.loaded
            .get((name.to_owned(), again.map(|(way, _)| way)), || {
                let [rows, columns] = self.shape(name)?;
                self.loaded.make_room(4 * rows * columns);
                let (mut values, band) = (vec![0.0; rows * columns], BAND.div_ceil(columns));
                let bands = values.par_chunks_mut(band * columns).enumerate();
                bands.try_for_each(|(i, values)| {
                    let rows = i * band..i * band + values.len() / columns;
                    self.weights.read_into(name, rows, 0..columns, values)
                })?;
                if let Some((way, (own, fused))) = again {
                    values
                        .par_iter_mut()
                        .for_each(|x| *x = way.apply(*x, own, fused));
                }
                let weight = Matrix::from_shape_vec((rows, columns), values)?;
                Ok((weight, 4 * rows * columns))
            })
    }

    fn round(&self, mut weight: Matrix) -> Matrix {
        in_place(&mut weight, |values| self.dtype.round_all(values));
        weight
    }
}
