//! One operation, applied to the state of each rank.

mod bias;
mod call;
mod heads;
mod module;
mod projection;
mod quantised;
mod run;

pub use call::{Call, Step, each_rank, sum};
pub use module::{pass, ranking};
pub use quantised::Quantisation;
