//! Running someone else's engine, which is recorded or writes its trace where it is told to.

use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, anyhow};

use super::attach::Attachment;
use super::ending::Ending;
use super::{conclude, destination, examine, model_of, options, refuse_engine_settings};
use crate::case::{self, Case};
use crate::diagnose::Watch;
use crate::launch::{self, Echo, Ended, Failure, Status};
use crate::model::Model;
use crate::outcome::{Report, Run};
use crate::support::dtype::Precision;
use crate::trace::{self, Trace};

/// Tells the command where its trace goes.
const TRACE_VARIABLE: &str = "DIFFTEST_TRACE_DIR";
/// Names the run, so that files that its ranks write can be told from any other run's.
const RUN_VARIABLE: &str = "DIFFTEST_RUN_ID";

pub fn judge(case: &Case, command: &case::Command, watch: &mut Watch) -> Result<Report> {
    refuse_engine_settings(case, &[], "COMMAND runs another")?;
    // A mistyped model should not cost a whole run.
    let opening = case.opening(None);
    let check = |name| Model::check(name, case.revision.as_deref(), &opening);
    case.model.as_deref().map(check).transpose()?;
    // Nor a mistyped program an earlier trace.
    let (child, _recorder) = super::llama_cpp::record(prepare(command)?, case)?;

    let destination = destination(case)?;
    let folder = std::path::absolute(destination.path())?;
    // A command that writes its own trace needs none.
    let attached = Attachment::new(case, &folder);
    let attachment = attached.as_ref().ok();
    let timeout = case.timeout.unwrap_or(case::DEFAULT_TIMEOUT);
    let (ending, failed_conversion) = run(child, &folder, attachment, timeout)?;
    let python = attachment.and_then(Attachment::interpreter);
    let known = Run {
        model: case
            .model
            .as_deref()
            .unwrap_or("an unknown model")
            .to_owned(),
        revision: case.revision.clone(),
        engine: command
            .words
            .first()
            .map(|program| program.display().to_string()),
        dtype: case.dtype.unwrap_or(Precision::F32),
        is_dtype_guessed: false,
        world_size: 1,
        reference: Default::default(),
        python: None,
    };
    let mut report = match failed_conversion {
        Some(error) => {
            let error = error.context("the recording could not be made into a trace");
            match ending {
                Some(ending) => ending.report(Err(error), None, known),
                None => Report::unjudged(known, format!("Nothing was judged: {error:#}.")),
            }
        }
        None => conclude(destination.path(), ending, known.clone(), |trace| {
            if trace.is_empty() {
                return Ok(nothing_recorded(known, trace, &attached));
            }
            let model = model_of(case, trace, python.clone())?;
            let report = examine(case, &model, trace, options(case), watch);
            report.context("cannot judge the command's trace (--save-trace keeps it)")
        })?,
    };
    // A trace that the command wrote by itself stays as it is.
    if case.save_trace.is_some()
        && attachment.is_some_and(Attachment::has_recorded)
        && let Err(error) = trace::compact(&folder)
    {
        (report.notes).push(format!("The saved trace is not compacted: {error:#}."));
    }
    report.run.python = python;
    let unused =
        (case.prompts.is_some() && !attachment.is_some_and(Attachment::has_served)).then(|| {
            "The prompts were not sent: only vLLM's and SGLang's servers take them from difftest."
                .to_owned()
        });
    for note in attachment
        .into_iter()
        .flat_map(Attachment::changes)
        .chain(unused)
    {
        if !report.notes.contains(&note) {
            report.notes.push(note);
        }
    }
    Ok(report)
}

fn nothing_recorded(mut run: Run, trace: &Trace, attached: &Result<Attachment>) -> Report {
    run.world_size = trace.world_size;
    let doubt = format!(
        "The command left no tensors. difftest records transformers, vLLM, SGLang and llama.cpp by itself; have any other engine write its trace into the folder that {TRACE_VARIABLE} names."
    );
    let mut report = Report::unjudged(run, doubt);
    report
        .doubts
        .extend(match (&trace.metadata.doubts[..], attached) {
            ([], Ok(attachment)) => attachment.why_nothing(),
            ([], Err(error)) => vec![format!("The capture could not be attached: {error:#}.")],
            (own, _) => own.to_vec(),
        });
    report
}

const REMEDY: &str =
    "Name a program that is executable and on PATH, with each argument a word of its own";

/// Fails if there is no such program.
fn prepare(command: &case::Command) -> Result<Command> {
    let (program, arguments) = command.words.split_first().context("COMMAND is empty")?;
    let folder = match &command.folder {
        Some(folder) => {
            // A case file may be someone else's, so what it runs is never hidden.
            super::say(&format!("running {command} in {}", folder.display()));
            std::path::absolute(folder)?
        }
        None => env::current_dir()?,
    };
    let is_path = program.as_encoded_bytes().contains(&b'/');
    let path = env::var_os("PATH").filter(|_| !is_path).unwrap_or_default();
    let mut places = env::split_paths(&path).map(|place| folder.join(place).join(program));
    let is_executable = |file: &PathBuf| {
        file.metadata()
            .is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    };
    let found = places.find(is_executable).with_context(|| {
        format!("cannot start {program:?}: there is no such executable file. {REMEDY}")
    })?;
    let mut child = Command::new(if is_path { found } else { program.into() });
    child.args(arguments).current_dir(folder);
    Ok(child)
}

/// How the command ended, if badly, and why what was recorded of it did not become a trace. Fails
/// only if it cannot be started, or has no room to write.
fn run(
    mut child: Command,
    trace: &Path,
    attachment: Option<&Attachment>,
    timeout: Duration,
) -> Result<(Option<Ending>, Option<anyhow::Error>)> {
    // Each `RandomState` has keys of its own, which come from the system's randomness.
    let [high, low] = [0, 1].map(|half: u8| RandomState::new().hash_one(half));
    let id = format!("{high:016x}{low:016x}");
    let mut variables = vec![
        (TRACE_VARIABLE, trace.as_ref()),
        (RUN_VARIABLE, id.as_ref()),
    ];
    variables.extend(attachment.map(|own| ("PYTHONPATH", own.python_path.as_os_str())));
    let has_served = || attachment.is_some_and(Attachment::has_served);
    let _exports = launch::export(&mut child, &variables)?;
    let start = Instant::now();
    let is_over = || start.elapsed() > timeout || has_served();
    let ended = launch::run(child, Echo::On, is_over);
    let ended = ended.map_err(|error| anyhow!("{error:#}. {REMEDY}"))?;
    let ending = match ended.status {
        Some(Status::SUCCESS) => None,
        None if has_served() => None,
        _ => Some(bad_ending(ended, timeout)?),
    };
    // A trace that the command wrote by itself stands.
    let is_empty = fs::read_dir(trace).is_ok_and(|mut files| files.next().is_none());
    let failed = (attachment.filter(|_| is_empty))
        .and_then(|own| own.finish(&variables, ending.is_none(), timeout).err());
    Ok((ending, failed))
}

fn bad_ending(ended: Ended, timeout: Duration) -> Result<Ending> {
    let blamed = ended.status.and(launch::first_failed_rank(&ended.stderr));
    let failure = Failure {
        ranks: Vec::from_iter(blamed.map(|(rank, _)| rank)),
        status: blamed.map(|(_, status)| status).or(ended.status),
        stderr: blamed
            .and_then(|(rank, _)| launch::lines_of_rank(&ended.stderr, rank))
            .unwrap_or(ended.stderr),
    };
    launch::check_file_size_limit(failure.status, &failure.stderr)?;
    Ok(Ending {
        failure,
        timeout,
        reached: None,
    })
}
