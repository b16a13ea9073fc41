//! The weights that a run needs, and the files that hold them.

use crate::reference::block;
use crate::support::layers::Layers;

/// By default all.
#[derive(Debug, Clone, Default)]
pub struct Wanted {
    pub layers: Option<Layers>,
    /// With some layers: the embedding, the last norm and the head too, as an engine needs them.
    pub with_ends: bool,
}

impl Wanted {
    pub fn for_engine(layers: Option<Layers>) -> Self {
        Self {
            layers,
            with_ends: true,
        }
    }

    pub fn has(&self, weight: &str) -> bool {
        let Some(layers) = &self.layers else {
            return true;
        };
        // T5 keeps every block's position bias in the first.
        (weight.contains("relative_attention_bias") && block(weight) == Some(0))
            || block(weight).map_or(self.with_ends, |block| layers.contains(block))
    }
}
