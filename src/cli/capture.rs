//! `difftest capture`.

use std::env;
use std::ffi::OsString;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;

use super::Exit;
use crate::support::python;

/// Runs the package in the folder that is its first argument, in place of any that is installed.
const START: &str = "import sys; sys.path[0:sys.path[0] == ''] = [sys.argv.pop(1)]
if sys.version_info < (3, 11): sys.exit('error: set DIFFTEST_PYTHON to a Python 3.11 or later')
from difftest_capture.__main__ import main; sys.exit(main())";

/// Make a trace of a server's log-probabilities, of CTranslate2 or of dumps (needs Python)
#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Arguments {
    /// The arguments of difftest-capture
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    let package = python::unpack("difftest_capture")?;
    let named = env::var_os("DIFFTEST_PYTHON").filter(|name| !name.is_empty());
    let python = named.unwrap_or_else(|| "python3".into());
    let status = Command::new(&python)
        .args(["-c", START])
        .arg(package.path())
        .args(arguments.words)
        .status()
        .with_context(|| format!("cannot start {python:?} (DIFFTEST_PYTHON names another)"))?;
    Ok(match status.success() {
        true => Exit::Success,
        false => Exit::BadInput,
    })
}
