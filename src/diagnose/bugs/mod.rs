//! The bugs that diagnosis can name, each as a change to one of the reference's operations.
//!
//! They are written apart from the engine's injected faults, and know only kinds of operation, so
//! they serve any engine. docs/faults.md gives the formulas.

pub mod attention;
pub mod block_table;
pub mod borrowed;
mod bug;
pub mod cache;
pub mod columns;
pub mod cuts;
pub mod foreign_slot;
pub mod free_mask;
pub mod frequencies;
pub mod gate_up;
pub mod head_map;
pub mod key_heads;
pub mod local;
mod lookup;
pub mod mask;
pub mod mixture;
pub mod norm;
pub mod norm_variants;
pub mod positions;
mod queries;
pub mod reduce;
pub mod rotary;
pub mod row_bias;
pub mod scales;
pub mod score_scale;
pub mod setting;
pub mod stale;
pub mod unloaded;
pub mod weights;

pub use bug::{Bug, Bugs, Description, boxed, in_words};
pub use weights::UnevenSplit;
