//! What engines do to activations and to the key/value cache, as plain functions.
//!
//! Quantisation is no noise: replay applies it to the engine's own values, and what is left is
//! ordinary rounding. Stored weights are dequantised in `model`.

mod cache;
mod grid;
mod names;
mod quantiser;
mod scheme;
#[cfg(test)]
mod tests;

pub use cache::{Cache, Role, RotationRounding};
pub use grid::Grid;
pub use names::{activations, cache};
pub use quantiser::{Exactly, Quantiser, Rounding, Rule, Scaled, Span, VLLM_FLOOR};
pub use scheme::{Activations, Manner, Requantisation, Scheme};
