//! What a key/value cache does to the rotated keys and to the values.

use ndarray::{Array2, ArrayViewMut1, Axis};
use serde::{Deserialize, Serialize};

use super::quantiser::{Quantiser, Rounding};
use crate::support::dtype::Precision;

/// llama.cpp turns heads whose width is a multiple of this, and values in runs of it.
const HADAMARD: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, Serialize, Deserialize)]
pub struct Cache {
    pub keys: Option<Quantiser>,
    pub values: Option<Quantiser>,
    /// Queries are quantised too, for their product with the keys.
    pub queries: bool,
    /// Heads are turned by a Hadamard matrix first, which spreads their outliers.
    pub hadamard: bool,
    /// A head's two halves alternate in its keys, so that other channels share a scale.
    pub interleaved: bool,
    /// The prompt's pass attends to its own keys and values, and not to the cache's.
    pub spares_prompt: bool,
    /// If this is known, so is the side of a boundary that each key falls on.
    pub rotation: Option<RotationRounding>,
}

/// Where a rotation rounds to the run's format, besides its result.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct RotationRounding {
    /// The cosines and sines.
    pub tables: bool,
    pub products: bool,
    /// The result is cut off.
    pub toward_zero: bool,
}

/// In the order of attention's inputs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Queries,
    Keys,
    Values,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Queries, Self::Keys, Self::Values];
}

impl Cache {
    /// Without the formats that a run of this precision rounds to anyway.
    pub fn beyond(self, precision: Precision) -> Option<Self> {
        let [keys, values] =
            [self.keys, self.values].map(|x| x.filter(|x| x.is_narrower_than(precision)));
        keys.or(values).map(|_| Self {
            keys,
            values,
            ..self
        })
    }

    pub fn quantiser(&self, role: Role) -> Option<Quantiser> {
        match role {
            Role::Keys => self.keys,
            Role::Values => self.values,
            Role::Queries => {
                (self.keys.filter(|_| self.queries)).map(|keys| match keys.is_ggml() {
                    true => Quantiser::Q8_0,
                    false => keys,
                })
            }
        }
    }

    /// What attention gets of `x [tokens, heads·d]`. `stored` is the checkpoint's scale.
    pub fn apply(
        &self,
        role: Role,
        x: &Array2<f32>,
        d: usize,
        stored: f32,
        rounding: &impl Rounding,
    ) -> Array2<f32> {
        let Some(quantiser) = self.quantiser(role).filter(|_| d > 0) else {
            return x.clone();
        };
        let interleaves = self.interleaved && role != Role::Values && d.is_multiple_of(2);
        let channel = |c: usize| {
            if interleaves {
                c / 2 + c % 2 * (d / 2)
            } else {
                c
            }
        };
        let heads = x.ncols() / d;
        let place = |(i, c): (usize, usize)| [i / heads, i % heads * d + channel(c)];
        let mut by_head = Array2::from_shape_fn((x.nrows() * heads, d), |at| x[place(at)]);

        let turn = |by_head: &mut Array2<f32>| {
            if self.hadamard && quantiser.is_ggml() && d.is_multiple_of(HADAMARD) {
                let run = match role {
                    Role::Values => HADAMARD,
                    _ => 1 << d.trailing_zeros(),
                };
                for mut head in by_head.rows_mut() {
                    head.axis_chunks_iter_mut(Axis(0), run).for_each(hadamard);
                }
            }
        };
        turn(&mut by_head);
        quantiser.apply(&mut by_head, stored, |_| 0, rounding);
        turn(&mut by_head);

        let mut result = x.clone();
        for (at, &value) in by_head.indexed_iter() {
            result[place(at)] = value;
        }
        result
    }
}

/// The orthonormal transform of Sylvester's matrix, which is its own inverse.
fn hadamard(mut x: ArrayViewMut1<f32>) {
    let length = x.len();
    for half in (0..length.trailing_zeros()).map(|bit| 1 << bit) {
        for i in (0..length).filter(|i| i & half == 0) {
            (x[i], x[i + half]) = (x[i] + x[i + half], x[i] - x[i + half]);
        }
    }
    x /= (length as f32).sqrt();
}
