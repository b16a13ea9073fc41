//! The naive f32 reference: a model's graph, and each operation in plain ndarray.
//!
//! Nothing here knows of ranks, rounding, threads or SIMD. Tests pin it to transformers, and hold
//! replay's fast kernels to it. It shares no arithmetic with the engine: a shared bug would cancel.
//!
//! Activations are matrices `[B·T, C]`: B batch rows of T positions, C channels. Attention has H
//! query heads and G key/value heads, each D wide. Weights are `[out, in]`, as in transformers.

pub mod attention;
mod batch;
mod build;
mod forward;
mod graph;
pub mod ops;
mod outlined;
pub mod rotary;
#[cfg(test)]
mod tests;

pub use batch::{Batch, Sequence};
pub use build::graph;
pub use forward::Reference;
pub use graph::{Axis, AxisKind, Graph, Node, NodeId, Op, Placement, Reach, block, kinds};
pub use ops::Matrix;
