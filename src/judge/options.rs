//! What the judge is told, besides the model and the trace.

use std::sync::Arc;

use crate::replay::backend::{Backend, Cpu};
use crate::support::dtype::Precision;
use crate::support::layers::Layers;

#[derive(Debug, Clone)]
pub struct Options {
    /// The precision that the trace was computed in. It overrides the trace's own word.
    pub precision: Option<Precision>,
    /// The formats of the engine's activations and cache. They override the trace's and the model's.
    pub activations: Option<String>,
    pub kv_cache: Option<String>,
    /// Globs of checkpoints that must be judged.
    pub require: Vec<String>,
    /// How the engine's decoding was limited, so that the reference's is limited alike.
    pub max_new_tokens: Option<usize>,
    pub ignore_eos: bool,
    /// The only blocks to judge.
    pub layers: Option<Layers>,
    /// Diagnosis and the drift may take this many times their usual work.
    pub effort: f64,
    pub backend: Arc<dyn Backend>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            precision: None,
            activations: None,
            kv_cache: None,
            require: Vec::new(),
            max_new_tokens: None,
            ignore_eos: false,
            effort: 1.0,
            layers: None,
            backend: Arc::new(Cpu),
        }
    }
}
