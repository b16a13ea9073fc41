//! Runs a case against its snapshot.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::compare::compare;
use super::golden::{self, Entry};
use super::{Row, Snapshot};
use crate::case::{Case, Device};
use crate::model::Model;
use crate::outcome::{Report, Verdict};
use crate::reference;
use crate::report::Folder;
use crate::reproducer;

pub struct Settings {
    pub update: bool,
    /// For the cases that run our engine, in place of their own.
    pub device: Option<Device>,
    /// Gets a folder for each case that fails.
    pub reports: PathBuf,
    pub redact: bool,
    pub trust_remote_code: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Matched,
    Updated,
    Failed,
    Skipped,
    /// It could not be run or compared.
    Error,
}

pub struct Outcome {
    pub state: State,
    /// What there is to say, the most important first.
    pub lines: Vec<String>,
}

impl Outcome {
    fn new(state: State, lines: impl IntoIterator<Item = String>) -> Self {
        let lines = lines.into_iter().collect();
        Self { state, lines }
    }

    fn error(error: anyhow::Error) -> Self {
        Self::new(State::Error, [format!("{error:#}")])
    }
}

pub fn check(entry: &Entry, settings: &Settings) -> Outcome {
    try_check(entry, settings).unwrap_or_else(Outcome::error)
}

pub fn check_orphan(path: &Path, settings: &Settings) -> Outcome {
    let shown = path.display();
    if !settings.update {
        let line = format!("{shown} has no case: restore the case, or remove it with --update.");
        return Outcome::new(State::Failed, [line]);
    }
    let line = format!("Removed {shown}, which has no case.");
    golden::remove(path).map_or_else(Outcome::error, |()| Outcome::new(State::Updated, [line]))
}

fn try_check(entry: &Entry, settings: &Settings) -> Result<Outcome> {
    let mut case = Case::load(&entry.case)?;
    if let Some(reason) = case.skip.take().filter(|_| !entry.is_named) {
        return Ok(Outcome::new(State::Skipped, [reason]));
    }
    case.trust_remote_code = settings.trust_remote_code;
    if case.trace.is_none() && case.command.is_none() {
        case.device = settings.device.or(case.device);
    }
    let stored = match golden::read(&entry.snapshot)?.map(|text| text.parse()) {
        Some(Err(_)) if settings.update => None,
        stored => stored.transpose().with_context(|| {
            let path = entry.snapshot.display();
            format!("the snapshot {path} is damaged (restore it, or write it anew with --update)")
        })?,
    };
    let (mut report, reproducer) = reproducer::run(&case)?;
    let mut outcome = settle(entry, &case, &report, stored.as_ref(), settings.update)?;

    let place = settings.reports.join(&entry.name);
    if outcome.state != State::Failed {
        // The report of an earlier failure would pass for this run's.
        if place.is_dir() && Folder::claim(&place).and_then(Folder::commit).is_ok() {
            let _ = fs::remove_dir(&place);
        }
        return Ok(outcome);
    }
    let reasons = outcome.lines.iter();
    (report.notes).extend(reasons.map(|line| format!("Snapshot {}: {line}", entry.name)));
    let written = Folder::claim(&place).and_then(|folder| {
        reproducer::write_report(folder, &case, &report, reproducer.as_ref(), settings.redact)
    });
    outcome.lines.push(match written {
        Ok(()) => format!("The report is in {}.", place.display()),
        Err(error) => format!("No report was left: {error:#}"),
    });
    Ok(outcome)
}

/// Compares a run with its snapshot. This alone decides whether a snapshot is written.
fn settle(
    entry: &Entry,
    case: &Case,
    report: &Report,
    stored: Option<&Snapshot>,
    update: bool,
) -> Result<Outcome> {
    let model = Model::open_as(
        &report.run.model,
        report.run.revision.as_deref(),
        &case.opening(report.run.python.clone()),
    )?;
    let rows = Row::all(report);
    let (changes, fork) = match stored {
        Some(stored) => {
            let is_comparable = Row::have_same_prompts(&stored.rows, &rows);
            let fed = if is_comparable { &stored.rows[..] } else { &[] };
            let (graph, eos) = (reference::graph(&model.config), &model.config.eos_tokens);
            let found = compare(
                stored,
                &Snapshot::take(case, report, &model, fed)?,
                &graph,
                eos,
            );
            (found.changes, found.fork)
        }
        None => (Vec::new(), None),
    };

    let expected = case.expect.unwrap_or(Verdict::Consistent);
    if report.verdict != expected {
        let lines = [unexpected(report, expected)].into_iter();
        return Ok(Outcome::new(State::Failed, lines.chain(changes)));
    }
    if stored.is_some() && changes.is_empty() {
        let note = fork.map(|fork| format!("{fork} That alone is no change."));
        return Ok(Outcome::new(State::Matched, note));
    }
    if !update {
        let advice = match stored {
            Some(_) => "If that is as it should be, accept it with --update.".to_owned(),
            None => format!(
                "There is no {}: write it with --update.",
                entry.snapshot.display()
            ),
        };
        return Ok(Outcome::new(
            State::Failed,
            changes.into_iter().chain([advice]),
        ));
    }
    let mut snapshot = Snapshot::take(case, report, &model, &rows)?;
    stored.inspect(|stored| snapshot.keep_figures(stored));
    golden::write(&entry.snapshot, &snapshot.to_string())?;
    Ok(Outcome::new(State::Updated, changes))
}

fn unexpected(report: &Report, expected: Verdict) -> String {
    let reason = match (report.findings.first(), report.doubts.first()) {
        (Some(finding), _) => {
            let at = finding.checkpoint.iter().map(|name| format!(" at {name}"));
            format!(
                " First finding: {}{}.",
                finding.cause,
                at.collect::<String>()
            )
        }
        (None, Some(doubt)) => format!(" {doubt}"),
        (None, None) => String::new(),
    };
    format!(
        "The verdict is {}, and the case expects {expected}, which --update cannot change.{reason}",
        report.verdict
    )
}
