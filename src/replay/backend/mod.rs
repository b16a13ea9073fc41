//! The kernels that replay runs. They take plain data, so that a back end can be another device.

mod cpu;
mod interface;
mod offloaded;
mod plan;
#[cfg(test)]
mod tests;

pub use cpu::Cpu;
pub use interface::{Backend, Norm, Weight};
pub use offloaded::Offloaded;
pub use plan::{AttentionPlan, CachePlan, Lookup, Positions, Slot};
