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
    let failed = || format!("cannot compact {}", trace.display());
    let _lock = trace::lock(&trace).with_context(failed)?;
    let [before, after] = trace::compact(&trace).with_context(failed)?.map(HumanBytes);
    print(&format!("From {before} to {after}.\n"))?;
    Ok(Exit::Success)
}
