//! Names the bug behind a finding.
//!
//! Diagnosis is replay again, with a suspected bug in the reference. A cause is named only if that
//! reproduces the engine's wrong tensor to within noise, and clearly better than no bug does.

mod bugs;
mod catalogue;
mod clues;
mod confinement;
mod costs;
mod describe;
mod examine;
mod experts;
mod explain;
mod fit;
mod hypothesis;
mod lookalikes;
mod naming;
mod not_finite;
mod overflow;
mod overview;
mod passes;
mod patterns;
mod rivals;
mod scopes;
mod search;
mod selection;
#[cfg(test)]
mod tests;
mod unreduced;
mod weighed;
mod when;

pub use examine::{Watch, examine};
pub use explain::explainer;
pub use overflow::CAUSE as OVERFLOW;
