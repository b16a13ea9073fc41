//! The blocks that `--layers` names.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::words;

/// No model has more.
const MOST_BLOCKS: usize = 4096;

/// Never empty. With an encoder, it names the blocks of both stacks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Layers(BTreeSet<usize>);

impl Layers {
    pub fn contains(&self, block: usize) -> bool {
        self.0.contains(&block)
    }

    pub fn blocks(&self) -> Vec<usize> {
        self.0.iter().copied().collect()
    }

    pub fn is_within(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }

    /// Fails unless a model of `count` blocks has them all.
    pub fn check(&self, count: usize) -> Result<()> {
        ensure!(
            self.0.range(count..).next().is_none(),
            "--layers {self} is past the model's {}, which count from 0",
            words::count(count, "block")
        );
        Ok(())
    }

    /// Such as "blocks 0-3, 79".
    pub fn in_words(&self) -> String {
        words::spans("block", &words::runs(&self.blocks()), usize::MAX)
    }
}

impl FromStr for Layers {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let run = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
            (first <= last && last < MOST_BLOCKS).then_some(first..=last)
        };
        let runs: Option<Vec<_>> = text.split(',').map(run).collect();
        let runs = runs.with_context(|| {
            format!("list blocks from 0 to below {MOST_BLOCKS}, as in 0-3,79, not {text:?}")
        })?;
        Ok(Self(runs.into_iter().flatten().collect()))
    }
}

impl fmt::Display for Layers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let run = |[first, last]: [usize; 2]| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        };
        f.write_str(&Vec::from_iter(words::runs(&self.blocks()).into_iter().map(run)).join(","))
    }
}

impl TryFrom<String> for Layers {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Layers> for String {
    fn from(layers: Layers) -> Self {
        layers.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_read_in_any_order_and_written_in_one() {
        let layers: Layers = "79, 2-3,0 - 2".parse().unwrap();
        assert_eq!(layers.to_string(), "0-3,79");
        assert!(layers.check(80).is_ok() && layers.check(79).is_err());
        for text in ["", "3-1", "1,", "-1", "a", "0-99999999999"] {
            assert!(text.parse::<Layers>().is_err(), "{text}");
        }
    }
}
