//! The naive f32 reference.
//!
//! A family (`t5`, `llama`) lists its operations as a [`Graph`], one node for each checkpoint. The
//! other files hold the arithmetic, and a [`Step`] applies it to the state of each rank. Nothing
//! here is shared with the engine: a shared bug would cancel out.
//!
//! Activations are matrices `[B·T, C]`: B batch rows of T positions, C channels. Weights are
//! `[out, in]`, as transformers stores them.

pub mod attention;
mod batch;
mod bias;
mod exp;
mod few_rows;
mod graph;
mod linear;
mod llama;
mod many_rows;
pub mod ops;
mod plain;
mod plain_loop;
pub mod rotary;
mod step;
mod t5;
mod tap;
#[cfg(test)]
mod tests;
mod value;
mod weights;

use crate::model::{Config, Family};

pub use batch::{Batch, Sequence};
pub use bias::RowBias;
pub use graph::{Axis, AxisKind, Graph, Node, NodeId, Op, Spread};
pub use plain::Plain;
pub use step::{Call, Step, each_rank};
pub use tap::{Tap, unit_roundoff};
pub use value::{Layout, Matrix, Value, copy, in_rows, put_columns, take_columns};
pub use weights::HeldWeights;

/// A model's forward pass. Nothing after this knows its family.
pub fn graph(config: &Config) -> Graph {
    match &config.family {
        Family::T5(family) => t5::graph(config, family),
        Family::Llama(family) => llama::graph(config, family),
    }
}
