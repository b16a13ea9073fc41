//! Running someone else's engine, which writes its trace where it is told to.

use std::env;
use std::hash::{BuildHasher, RandomState};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use super::ending::Ending;
use super::{conclude, destination, examine, model_of, options, refuse_engine_settings};
use crate::case::{self, Case};
use crate::diagnose::Watch;
use crate::launch::{self, Echo, Failure, Status};
use crate::model::Model;
use crate::outcome::{Report, Run};
use crate::support::dtype::Precision;

/// Tells the command where its trace goes.
const TRACE_VARIABLE: &str = "DIFFTEST_TRACE_DIR";
/// Names the run, so that files that its ranks write can be told from any other run's.
const RUN_VARIABLE: &str = "DIFFTEST_RUN_ID";

pub fn judge(case: &Case, command: &case::Command, watch: &mut Watch) -> Result<Report> {
    refuse_engine_settings(case, &[], "COMMAND runs another")?;
    // A mistyped model should not cost a whole run.
    let reference = case.opening(None).reference;
    let check = |name| Model::check(name, case.revision.as_deref(), reference);
    case.model.as_deref().map(check).transpose()?;
    // Nor a mistyped program an earlier trace.
    let child = prepare(command)?;

    let destination = destination(case)?;
    let timeout = case.timeout.unwrap_or(case::DEFAULT_TIMEOUT);
    let ending = run(child, destination.path(), timeout)?;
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
    conclude(destination.path(), ending, known.clone(), |trace| {
        if trace.is_empty() {
            let doubt = format!(
                "The command left no tensors: have it write its trace into the folder that {TRACE_VARIABLE} names."
            );
            let world_size = trace.world_size;
            return Ok(Report::unjudged(
                Run {
                    world_size,
                    ..known
                },
                doubt,
            ));
        }
        let model = model_of(case, trace, None)?;
        let report = examine(&model, trace, options(case), watch);
        report.context("cannot judge the command's trace (--save-trace keeps it)")
    })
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

/// Fails only if it cannot be started, or has no room to write.
fn run(mut child: Command, trace: &Path, timeout: Duration) -> Result<Option<Ending>> {
    let trace = std::path::absolute(trace)?;
    // Each `RandomState` has keys of its own, which come from the system's randomness.
    let [high, low] = [0, 1].map(|half: u8| RandomState::new().hash_one(half));
    let id = format!("{high:016x}{low:016x}");
    let variables = [
        (TRACE_VARIABLE, trace.as_ref()),
        (RUN_VARIABLE, id.as_ref()),
    ];
    let _exports = launch::export(&mut child, &variables)?;
    let start = Instant::now();
    let ended = launch::run(child, Echo::On, || start.elapsed() > timeout);
    let ended = ended.map_err(|error| anyhow!("{error:#}. {REMEDY}"))?;
    if ended.status == Some(Status::SUCCESS) {
        return Ok(None);
    }
    let blamed = ended.status.and(launch::first_failed_rank(&ended.stderr));
    let failure = Failure {
        ranks: Vec::from_iter(blamed.map(|(rank, _)| rank)),
        status: blamed.map(|(_, status)| status).or(ended.status),
        stderr: blamed
            .and_then(|(rank, _)| launch::lines_of_rank(&ended.stderr, rank))
            .unwrap_or(ended.stderr),
    };
    launch::check_file_size_limit(failure.status, &failure.stderr)?;
    Ok(Some(Ending {
        failure,
        timeout,
        reached: None,
    }))
}
