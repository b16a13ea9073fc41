//! The bugs that diagnosis can name, each as a change to one of the reference's operations.
//!
//! They are written apart from the engine's injected faults, and know only kinds of operation, so
//! they serve any engine. docs/faults.md gives the formulas.

pub mod attention;
mod bug;
pub mod cuts;
pub mod gate_up;
pub mod key_heads;
pub mod local;
pub mod mixture;
pub mod norm;
pub mod reduce;
pub mod rotary;
pub mod row_bias;
pub mod scales;
pub mod setting;
pub mod weights;

pub use bug::{Bug, Bugs, Description, boxed};
pub use rotary::OtherBase;
pub use weights::{Borrowed, UnevenSplit};
