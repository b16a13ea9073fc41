//! `difftest replay`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;

use super::{Exit, Format, print};
use crate::case::value;
use crate::report::{json, terminal};

const AFTER_HELP: &str = "\
Examples:
  difftest layer-by-layer --inject head-order --report my-report
  difftest replay my-report

Exit codes:
  0  consistent: rounding explains the checkpoint
  1  diverged: the checkpoint is wrong
  2  bad usage or input, or the report has no reproducer
  3  inconclusive: the checkpoint could not be judged";

/// Judge the first divergence of a report again, from the report's folder alone
#[derive(Args)]
#[command(after_help = AFTER_HELP, args_override_self = true)]
pub struct Arguments {
    /// The folder that --report wrote
    #[arg(value_name = "REPORT-DIR")]
    report: PathBuf,
    /// The model, if the report does not hold its weights [default: the one it names]
    #[arg(long, value_name = "ID|DIR")]
    model: Option<String>,
    /// Let transformers run the code in the model's repository
    #[arg(long)]
    trust_remote_code: bool,
    /// Let diagnosis take this many times its usual work
    #[arg(long, value_name = "N", value_parser = value::effort, default_value = "1")]
    effort: usize,
    /// How to print the result
    #[arg(long, value_enum, ignore_case = true, default_value = "text")]
    format: Format,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    let report = crate::reproducer::replay(
        &arguments.report,
        arguments.model.as_deref(),
        arguments.trust_remote_code,
        arguments.effort as f64,
    )?;
    print(&match arguments.format {
        Format::Text => terminal::render(&report),
        Format::Json => json::render(&report)?,
    })?;
    Ok(report.verdict.into())
}
