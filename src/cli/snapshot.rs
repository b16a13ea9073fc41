//! `difftest snapshot`.

use std::path::PathBuf;
use std::time::Instant;

use anstyle::AnsiColor;
use anyhow::Result;
use clap::Args;

use super::{Exit, complain, print, shorten};
use crate::case::{Device, value};
use crate::report::junit::{self, Problem, Test};
use crate::snapshot::golden;
use crate::snapshot::suite::{self, Outcome, Settings, State};
use crate::support::text::escape;

const AFTER_HELP: &str = "\
Examples:
  difftest snapshot --update
  difftest snapshot --junit junit.xml
  difftest snapshot head-order

Exit codes:
  0  every case matches its snapshot
  1  a case does not, or a snapshot is missing or has no case
  2  bad usage, no case at all, or a case that could not be run";

/// Run cases, and compare each with its stored snapshot
#[derive(Args)]
#[command(after_help = AFTER_HELP, args_override_self = true)]
pub struct Arguments {
    /// A folder of case files, or some cases by file or name [default: cases]
    #[arg(value_name = "CASES")]
    cases: Vec<PathBuf>,
    /// The folder of snapshots [default: golden; golden/X for cases/X]
    #[arg(long, value_name = "DIR")]
    golden: Option<PathBuf>,
    /// Accept changes, but never another verdict than a case's `expect`
    #[arg(long)]
    update: bool,
    /// Write the results as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Where each failing case leaves a folder with its report
    #[arg(long, value_name = "DIR", default_value = "difftest-reports")]
    report: PathBuf,
    /// Leave prompts, tokens, generated text and weights out of those reports
    #[arg(long)]
    redact: bool,
    /// Let transformers run the code in the model's repository
    #[arg(long)]
    trust_remote_code: bool,
    /// Run difftest's engine and replay on this device, whatever the cases say: auto, cpu or cuda
    #[arg(long, value_name = "NAME", value_parser = value::device)]
    device: Option<Device>,
}

pub fn run(arguments: Arguments) -> Result<Exit> {
    let listing = golden::list(&arguments.cases, arguments.golden.as_deref())?;
    listing.keep_out("--report", &arguments.report)?;
    if let Some(path) = &arguments.junit {
        listing.keep_out("--junit", path)?;
        junit::check_replaceable(path)?;
    }
    let settings = Settings {
        update: arguments.update,
        device: arguments.device,
        reports: arguments.report,
        redact: arguments.redact,
        trust_remote_code: arguments.trust_remote_code,
    };
    let (mut tests, mut states) = (Vec::new(), Vec::new());
    let mut run = |name: &str, check: &dyn Fn() -> Outcome| {
        let start = Instant::now();
        let outcome = check();
        states.push(outcome.state);
        tests.push(Test {
            name: name.to_owned(),
            outcome: for_junit(&outcome),
            time: Some(start.elapsed()),
        });
        if let (State::Error, [message]) = (outcome.state, &outcome.lines[..]) {
            complain(&format!("error: {name}: {message}"));
        }
        print(&for_terminal(name, &outcome))
    };
    for entry in &listing.entries {
        run(&entry.name, &|| suite::check(entry, &settings))?;
    }
    for path in &listing.orphans {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        run(&name, &|| suite::check_orphan(path, &settings))?;
    }

    let totals = [
        (State::Matched, "matched"),
        (State::Updated, "updated"),
        (State::Skipped, "skipped"),
        (State::Failed, "failed"),
        (State::Error, "could not be checked"),
    ];
    let totals = totals.into_iter().filter_map(|(state, word)| {
        let count = states.iter().filter(|&&other| other == state).count();
        (count > 0).then(|| format!("{count} {word}"))
    });
    print(&format!("\n{}\n", totals.collect::<Vec<_>>().join(", ")))?;
    if let Some(path) = &arguments.junit {
        golden::write(path, &junit::render("snapshot", &tests)?)?;
    }
    anyhow::ensure!(
        states.iter().any(|&state| state != State::Skipped),
        "every case is skipped, so nothing was checked: name one, or remove its `skip`"
    );
    Ok(if states.contains(&State::Failed) {
        Exit::Bug
    } else if states.contains(&State::Error) {
        Exit::BadInput
    } else {
        Exit::Success
    })
}

fn for_terminal(name: &str, outcome: &Outcome) -> String {
    let (word, colour) = match outcome.state {
        State::Matched => ("ok", AnsiColor::Green),
        State::Updated => ("updated", AnsiColor::Yellow),
        State::Skipped => ("skipped", AnsiColor::Yellow),
        State::Failed => ("FAILED", AnsiColor::Red),
        State::Error => ("ERROR", AnsiColor::Red),
    };
    let style = colour.on_default().bold();
    let mut text = format!("{style}{word:8}{style:#} {}\n", escape(name));
    // An error's message goes to standard error.
    for line in outcome
        .lines
        .iter()
        .filter(|_| outcome.state != State::Error)
    {
        text += &format!("{:11}{}\n", "", escape(&shorten(line)));
    }
    text
}

fn for_junit(outcome: &Outcome) -> junit::Outcome {
    let problem = |kind: &str| Problem {
        kind: kind.to_owned(),
        message: outcome.lines.first().cloned().unwrap_or_default(),
        details: outcome.lines.join("\n"),
    };
    match outcome.state {
        State::Matched | State::Updated => junit::Outcome::Passed,
        State::Skipped => junit::Outcome::Skipped(outcome.lines.concat()),
        State::Failed => junit::Outcome::Failure(problem("mismatch")),
        State::Error => junit::Outcome::Error(problem("error")),
    }
}
