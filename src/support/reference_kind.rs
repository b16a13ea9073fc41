//! The values of `--reference`.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What computes the values that an engine's are compared with.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReferenceKind {
    /// Native where difftest has the family, and otherwise transformers.
    Auto,
    #[default]
    Native,
    Transformers,
}

impl fmt::Display for ReferenceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
