//! Names the bug behind a finding.
//!
//! Diagnosis is replay again, with a suspected bug in the reference. A cause is named only if that
//! reproduces the engine's wrong tensor to within noise, and clearly better than no bug does.

mod bugs;
mod catalogue;
mod experts;
mod explain;
mod hypothesis;
mod lookalikes;
mod overflow;
mod overview;
mod patterns;
mod scopes;
mod search;
mod selection;
#[cfg(test)]
mod tests;
mod unreduced;

pub use explain::{Watch, examine, explainer};
pub use overflow::CAUSE as OVERFLOW;
