//! Faults: what they are, where they go, and whether they took effect.
//!
//! docs/faults.md gives each one's formula.

mod bug;
mod effects;
mod keys;
mod parse;
mod place;
mod plan;
mod preconditions;
mod process;
mod scope;
#[cfg(test)]
mod tests;

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

pub use bug::{
    Bug, Channels, Held, KvCache, KvMapping, Mask, Reduce, Rope, Scale, Selection, Span, Split,
    StrayRow, source_of, wrong_shard_ranks,
};
pub use effects::{Effects, NoEffect, require_effects};
pub use place::{At, Place};
pub use plan::{Injected, Plan};
use process::ProcessFaultKind;
pub use process::at_exit;
use scope::Scope;

/// A bug to inject, as `CAUSE[:KEY=VALUE,…][@PREFIX]` describes it.
#[derive(Debug, Clone, PartialEq)]
pub struct Fault {
    cause: &'static str,
    /// The keys that were given, in order.
    keys: Vec<(String, String)>,
    prefix: Option<String>,
    bug: Bug,
    scope: Scope,
}

impl Fault {
    /// Whether it ends a rank or holds it up, rather than change a value.
    pub fn is_of_process(&self) -> bool {
        matches!(self.bug, Bug::Process(_))
    }

    pub fn is_hang(&self) -> bool {
        matches!(self.bug, Bug::Process(fault) if fault.kind == ProcessFaultKind::Hang)
    }

    /// Whether the prefix, if there is one, matches whole segments of `checkpoint`.
    fn selects(&self, checkpoint: &str) -> bool {
        self.prefix.as_ref().is_none_or(|prefix| {
            let rest = checkpoint.strip_prefix(prefix);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        })
    }
}

impl Serialize for Fault {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Fault {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause)?;
        for (i, (key, value)) in self.keys.iter().enumerate() {
            write!(f, "{}{key}={value}", if i == 0 { ':' } else { ',' })?;
        }
        self.prefix
            .iter()
            .try_for_each(|prefix| write!(f, "@{prefix}"))
    }
}
