//! From a case to its report: run an engine, or take a recorded trace, and judge it.

mod attach;
mod builtin;
mod command;
mod ending;
#[cfg(test)]
pub mod fixtures;
mod gpu;
mod llama_cpp;
mod sweep;

use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{HumanDuration, ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

use crate::case::{Case, Prompts};
use crate::diagnose;
use crate::diagnose::Watch;
use crate::judge;
use crate::model::Model;
use crate::outcome::{Report, Run};
use crate::support::text;
use crate::trace::{Destination, Trace};
use ending::Ending;
pub use sweep::sweep;

pub fn run(case: &Case, watch: &mut Watch) -> Result<Report> {
    let capture_settings = [
        ("--capture-tokens", case.capture_tokens.is_some()),
        ("--capture-mib", case.capture_mib.is_some()),
        ("--keep-compiled", case.keep_compiled == Some(true)),
    ];
    for (flag, is_set) in capture_settings {
        ensure!(
            !is_set || case.command.is_some(),
            "{flag} says how to record COMMAND, and there is none: put one after --, or leave the \
             setting out"
        );
    }
    match (&case.trace, &case.command) {
        (Some(_), Some(_)) => bail!(
            "--trace gives a recorded run, and COMMAND makes a new one: leave one of them out of \
             the flags and the case file"
        ),
        (Some(folder), None) => judge_recorded(case, folder, watch),
        (None, Some(command)) => {
            // A missing GPU must not cost the whole run.
            gpu::backend(case)?;
            command::judge(case, command, watch)
        }
        (None, None) if case.activations.is_some() || case.kv_cache.is_some() => bail!(
            "--activations and --kv-cache say what another engine quantises, and difftest's own \
             quantises nothing: give a --trace or a COMMAND, or leave them out"
        ),
        (None, None) => builtin::judge(case, watch),
    }
}

fn judge_recorded(case: &Case, folder: &Path, watch: &mut Watch) -> Result<Report> {
    let run_settings = [
        ("--prompt", matches!(case.prompts, Some(Prompts::Texts(_)))),
        ("--input-ids", case.prompts.is_some()),
        ("--timeout", case.timeout.is_some()),
        ("--save-trace", case.save_trace.is_some()),
    ];
    refuse_engine_settings(case, &run_settings, "--trace gives a recorded run")?;
    let trace = Trace::open(folder)?;
    ensure!(
        case.model.is_some() || trace.metadata.model.is_some() || !trace.is_empty(),
        "{} holds no tensors: give --trace the folder that holds rank0.safetensors or rank0/",
        folder.display()
    );
    let report = examine(
        case,
        &model_of(case, &trace, None)?,
        &trace,
        options(case),
        watch,
    );
    report.with_context(|| format!("cannot judge the trace {}", folder.display()))
}

/// Fails if `case` sets up difftest's engine, or one of `more` is set, `when` that does not run.
fn refuse_engine_settings(case: &Case, more: &[(&str, bool)], when: &str) -> Result<()> {
    let settings = [
        ("--inject", !case.inject.is_empty()),
        ("--tp", case.tp.is_some()),
        ("--padding", case.padding.is_some()),
        ("--transport", case.transport.is_some()),
        ("--launcher", case.launcher.is_some()),
    ];
    match settings.iter().chain(more).find(|(_, is_set)| *is_set) {
        Some((flag, _)) => bail!(
            "{flag} is a setting of difftest's engine, which does not run when {when}: leave one \
             of them out of the flags and the case file"
        ),
        None => Ok(()),
    }
}

/// The model that the case names, or else the trace.
fn model_of(case: &Case, trace: &Trace, python: Option<PathBuf>) -> Result<Model> {
    let recorded = Case {
        model: trace.metadata.model.clone(),
        revision: trace.metadata.revision.clone(),
        layers: trace.metadata.layers.clone(),
        ..Case::default()
    };
    let own = case.clone().or(recorded);
    let name = (own.model.as_ref())
        .context("the trace does not say which model it is of: name it with --model")?;
    let model = Model::open_as(name, own.revision.as_deref(), &own.opening(python));
    match case.model {
        Some(_) => model,
        None => model.context("cannot open the model that the trace names (--model overrides it)"),
    }
}

fn destination(case: &Case) -> Result<Destination> {
    match &case.save_trace {
        Some(folder) => Destination::keep(folder),
        None => Destination::scratch(),
    }
}

/// Judges the trace that a run has left in `folder`, and the way that the run ended. `run` is what
/// is known of it without the trace.
fn conclude(
    folder: &Path,
    ending: Option<Ending>,
    mut run: Run,
    judge: impl FnOnce(&Trace) -> Result<Report>,
) -> Result<Report> {
    match (Trace::open(folder), ending) {
        (trace, None) => judge(&trace?),
        (Err(error), Some(ending)) => Ok(ending.report(Err(error), None, run)),
        (Ok(trace), Some(ending)) => {
            run.world_size = run.world_size.max(trace.world_size);
            Ok(ending.report(judge(&trace), Some(&trace), run))
        }
    }
}

fn options(case: &Case) -> judge::Options {
    judge::Options {
        precision: case.dtype,
        activations: case.activations.clone(),
        kv_cache: case.kv_cache.clone(),
        require: case.require.clone(),
        layers: case.layers.clone(),
        effort: case.effort.unwrap_or(1) as f64,
        max_new_tokens: case.max_new_tokens,
        ignore_eos: case.ignore_eos.unwrap_or(false),
        ..judge::Options::default()
    }
}

fn examine(
    case: &Case,
    model: &Model,
    trace: &Trace,
    mut options: judge::Options,
    watch: &mut Watch,
) -> Result<Report> {
    let (gpu, bar) = (gpu::backend(case)?, progress("Replaying"));
    if let Some(gpu) = gpu.clone() {
        options.backend = gpu;
    }
    let mut report = diagnose::examine(model, trace, &options, watch, &|done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    })?;
    report
        .notes
        .extend(gpu.iter().flat_map(|gpu| gpu::notes(gpu)));
    Ok(report)
}

/// A line on standard error, drawn only on a terminal and cleared on drop.
fn progress(message: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{bar:24}] {percent}%{left}");
    let left = |state: &ProgressState, out: &mut dyn fmt::Write| {
        if state.pos() > 0 {
            let _ = write!(out, ", {:#} left", HumanDuration(state.eta()));
        }
    };
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::new(1)
        .with_style(style.with_key("left", left).progress_chars("=> "))
        .with_finish(ProgressFinish::AndClear);
    bar.set_message(message);
    bar
}

/// A line of progress on standard error. Nothing is lost if it cannot be written.
fn say(message: &str) {
    let _ = writeln!(std::io::stderr(), "{}", text::escape(message));
}
