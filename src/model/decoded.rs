//! Tensors that have to be decoded: quantised ones, and all of a GGUF. Both references read these.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::weights::Source;
use crate::quantisation::Quantiser;

#[derive(Default)]
pub struct Decoded {
    /// By the names that they would have in an unquantised safetensors file.
    pub tensors: BTreeMap<String, Tensor>,
    /// The tensors of the files that those take the place of.
    pub replaced: Vec<String>,
    pub cache: StatedCache,
}

pub struct Tensor {
    pub shape: Vec<usize>,
    /// It is the matrix `[all but the last axis, the last axis]`.
    pub source: Arc<dyn Source>,
    /// transformers has its last two axes the other way.
    pub is_transposed: bool,
}

impl Tensor {
    pub fn matrix_shape(&self) -> [usize; 2] {
        let (width, rest) = self.shape.split_last().unwrap_or((&1, &[]));
        [rest.iter().product(), *width]
    }
}

/// What a checkpoint says of the key/value cache.
#[derive(Clone, Default)]
pub struct StatedCache {
    pub format: Option<Quantiser>,
    /// By block: those of the queries, the keys and the values.
    pub scales: BTreeMap<usize, [f32; 3]>,
}

/// What is known of a quantised weight besides its values.
#[derive(Clone, Default)]
pub struct Quantised {
    /// Such as `awq` or `q4_k`.
    pub format: String,
    /// What the files call for on the input of its product.
    pub input: Option<Quantiser>,
    /// Kernels for many tokens may leave the input as it is, as ggml's BLAS does.
    pub is_input_optional: bool,
    /// Its static scale, and the largest among the layers that engines fuse with this one.
    pub input_scales: Option<[f32; 2]>,
    /// A factor of the whole weight.
    pub tensor_scale: Option<f32>,
    /// Of FP8 by tensor: the largest scale among those layers, unless that is its own.
    pub fused_scale: Option<f32>,
    /// Its scales and zero points can be read.
    pub has_scales: bool,
    pub has_zeros: bool,
}
