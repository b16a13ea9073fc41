//! Reads a trace as values of the model's graph.

mod extra_columns;
mod fused;
mod inputs;
mod locate;
mod names;
mod record;
mod rows;
mod shapes;
mod stages;
mod values;

pub use inputs::{holds_prompts, read as read_inputs};
pub use locate::Form;
pub use names::Names;
pub use record::{OTHER_MODEL, Record};
pub use values::{Recording, Shard};
