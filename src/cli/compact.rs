//! `difftest compact`

use std::path::PathBuf;

use anyhow::{Context, Result};
use indicatif::HumanBytes;

use super::{Exit, print};
use crate::trace;

/// Make a trace smaller, in place: store once what ranks, padding and shared prefixes repeat
#[derive(clap::Args)]
pub struct Arguments {
    /// The trace's folder
    #[arg(value_name = "DIR")]
    trace: PathBuf,
}

pub fn run(Arguments { trace }: Arguments) -> Result<Exit> {
    let sizes =
        trace::compact(&trace).with_context(|| format!("cannot compact {}", trace.display()));
    let [before, after] = sizes?.map(HumanBytes);
    print(&format!("From {before} to {after}.\n"))?;
    Ok(Exit::Success)
}
