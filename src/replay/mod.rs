//! The reference's operations, fast, and as ranks compute them: many replays at once, each exact
//! or with jitter where an engine might round.

mod audit;
pub mod backend;
mod early_residual;
mod f32_pass;
mod jitter;
mod layout;
mod matrix;
mod quantise;
pub mod resources;
mod sample;
mod step;
#[cfg(test)]
mod tests;
mod value;
mod variants;
mod weights;

pub use audit::audit;
pub use early_residual::EarlyResidual;
pub use f32_pass::F32Pass;
pub use jitter::unit_roundoff;
pub use layout::{Layout, RowBias};
pub use matrix::{as_slice, copy, in_place, put_columns, replace_rows, row_slices, take_columns};
pub use sample::{Rows, Sample};
pub use step::{Call, Quantisation, Step, each_rank, ranking, sum};
pub use value::Value;
pub use variants::{Adjust, Along, OpOverride, Recorded, Replay, ReplayVariant};
pub use weights::HeldWeights;
