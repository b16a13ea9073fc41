//! `difftest layer-by-layer`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;

use super::{Exit, Format, print};
use crate::case::{Case, Command, Device, Prompts, Transport, value};
use crate::engine::Padding;
use crate::launch::Launcher;
use crate::model::ReferenceKind;
use crate::report::{Folder, json, terminal};
use crate::reproducer;
use crate::support::dtype::Precision;

const ENGINE: &str = "Running difftest's engine";
const RECORDING: &str = "Recording COMMAND";
const JUDGING: &str = "Judging";

const AFTER_HELP: &str = "\
Examples:
  difftest layer-by-layer
  difftest layer-by-layer --model google/flan-t5-small --prompt \"Name a river.\" --tp 2
  difftest layer-by-layer --inject missing-all-reduce@encoder.block.3.layer.0
  difftest layer-by-layer --trace my-trace --model google/flan-t5-small
  difftest layer-by-layer -- torchrun --nproc-per-node 2 run.py

Exit codes:
  0  consistent: rounding explains everything that was compared
  1  diverged: a checkpoint is wrong
  1  failed: nothing compared is wrong, but a rank crashed, hung or aborted at exit
  2  bad usage or input
  3  inconclusive: too little could be judged, or a rank's data is missing";

/// Judge a tensor-parallel run against an f32 reference, and find the first wrong shard
#[derive(Args)]
#[command(after_help = AFTER_HELP, args_override_self = true, allow_negative_numbers = true)]
pub struct Arguments {
    /// A YAML file of these settings; flags win over it
    #[arg(value_name = "CASE.yaml")]
    case: Option<PathBuf>,
    /// Another engine to run: transformers, vLLM, SGLang or llama.cpp as it is, or any that
    /// writes its trace into $DIFFTEST_TRACE_DIR
    #[arg(last = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,
    /// A hub id, a folder, a GGUF file or seeded:NAME [default: seeded:small, or the trace's]
    #[arg(long, value_name = "ID|PATH")]
    model: Option<String>,
    /// The branch, tag or commit of a hub model
    #[arg(long, value_name = "REV")]
    revision: Option<String>,
    /// bf16 (default), f16 or f32; with --trace, what it was computed in, or tf32
    #[arg(long, value_name = "TYPE", value_parser = value::precision)]
    dtype: Option<Precision>,
    /// The most tokens to decode for each prompt [default: 16]
    #[arg(long, value_name = "N", value_parser = value::new_tokens)]
    max_new_tokens: Option<usize>,
    /// Keep decoding past the end token
    #[arg(long, value_name = "BOOL", value_parser = value::switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    ignore_eos: Option<bool>,

    /// A prompt, for vLLM's or SGLang's server too; repeat it for a padded batch [default: two prompts]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = ENGINE)]
    prompt: Vec<String>,
    /// A prompt as token ids, such as 1,2,3; repeatable
    #[arg(long, value_name = "IDS", value_parser = value::token_ids, help_heading = ENGINE)]
    #[arg(conflicts_with = "prompt")]
    input_ids: Vec<TokenIds>,
    /// Where short prompts are padded: left or right [default: left; a T5 takes only right]
    #[arg(long, value_name = "SIDE", value_parser = value::padding, help_heading = ENGINE)]
    padding: Option<Padding>,
    /// The number of ranks, up to the number of heads [default: 2]
    #[arg(long, value_name = "N", value_parser = value::ranks, help_heading = ENGINE)]
    tp: Option<usize>,
    /// A bug to put in, as CAUSE[:KEY=VALUE,...][@PREFIX]; repeatable
    #[arg(long, value_name = "FAULT", help_heading = ENGINE)]
    inject: Vec<String>,
    /// Where the engine, and replay's large products, run: auto (default), cpu or cuda
    #[arg(long, value_name = "NAME", value_parser = value::device, help_heading = ENGINE)]
    device: Option<Device>,
    /// How ranks communicate: threads (default) or mpi
    #[arg(long, value_name = "NAME", value_parser = value::transport, help_heading = ENGINE)]
    transport: Option<Transport>,
    /// What starts MPI ranks, with its arguments [default: mpirun, on this machine]
    #[arg(long, value_name = "COMMAND", value_parser = value::launcher, help_heading = ENGINE)]
    launcher: Option<Launcher>,
    /// The longest that ranks may make no progress, or that COMMAND may run [default: 600]
    #[arg(long, value_name = "SECONDS", value_parser = value::seconds, help_heading = ENGINE)]
    timeout: Option<Duration>,
    /// Try padding, batches, cached steps and long inputs on several rank counts, and report on
    /// the smallest setting that fails
    #[arg(long,  help_heading = ENGINE)]
    sweep: bool,
    /// Keep the trace in this folder: a new one, or one that an earlier run filled
    #[arg(long, value_name = "DIR", help_heading = ENGINE)]
    save_trace: Option<PathBuf>,
    /// The most tokens to record, over all prompts and with padding [default: 1024]
    #[arg(long, value_name = "N", value_parser = value::capture_tokens, help_heading = RECORDING)]
    capture_tokens: Option<usize>,
    /// The most mebibytes to record on each rank [default: 2048]
    #[arg(long, value_name = "N", value_parser = value::mebibytes, help_heading = RECORDING)]
    capture_mib: Option<usize>,
    /// Leave the engine's compilation, CUDA graphs and fused kernels on, and record the logits alone
    #[arg(long, value_name = "BOOL", value_parser = value::switch, help_heading = RECORDING)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    keep_compiled: Option<bool>,
    /// Record and judge only these blocks, from the engine's own inputs, as in 0-3,79
    #[arg(long, value_name = "LIST", help_heading = JUDGING)]
    layers: Option<crate::support::layers::Layers>,
    /// Let diagnosis and the drift take this many times their usual work [default: 1]
    #[arg(long, value_name = "N", value_parser = value::effort, help_heading = JUDGING)]
    effort: Option<usize>,
    /// Judge this recorded trace in place of running the engine
    #[arg(long, value_name = "DIR", help_heading = JUDGING)]
    trace: Vec<PathBuf>,
    /// auto (default), native or transformers; auto is native where difftest has the family
    #[arg(long, value_name = "NAME", value_parser = value::reference, help_heading = JUDGING)]
    reference: Option<ReferenceKind>,
    /// What the engine quantises its products' inputs to, such as fp8-token, fp8-group128, int8-static
    /// or none [default: the trace's, or the model's]
    #[arg(long, value_name = "FORMAT", value_parser = value::activations, help_heading = JUDGING)]
    activations: Option<String>,
    /// What it keeps keys and values in, such as fp8, q8_0, f16 or none; KEYS,VALUES if they differ
    /// [default: the trace's, or the model's]
    #[arg(long, value_name = "FORMAT", value_parser = value::kv_cache, help_heading = JUDGING)]
    kv_cache: Option<String>,
    /// Let transformers run the code in the model's repository
    #[arg(long, help_heading = JUDGING)]
    trust_remote_code: bool,
    /// Be inconclusive unless these checkpoints are judged; repeatable
    #[arg(long, value_name = "GLOB", help_heading = JUDGING)]
    require: Vec<String>,
    /// How to print the result
    #[arg(long, value_enum, ignore_case = true, default_value = "text", help_heading = JUDGING)]
    format: Format,
    /// Write a bug report into this folder: Markdown, a web page, JSON and JUnit
    #[arg(long, value_name = "DIR", help_heading = JUDGING)]
    report: Option<PathBuf>,
    /// Leave prompts, tokens, generated text and weights out of the report's files
    #[arg(long,  requires = "report", help_heading = JUDGING)]
    redact: bool,
}

/// An alias, so that clap takes one flag's ids for one value.
type TokenIds = Vec<u32>;

pub fn run(arguments: Arguments) -> Result<Exit> {
    let prompts = match (arguments.prompt, arguments.input_ids) {
        (texts, _) if !texts.is_empty() => Some(Prompts::Texts(texts)),
        (_, rows) if !rows.is_empty() => Some(Prompts::Tokens(rows)),
        _ => None,
    };
    // Any other flag that is given twice takes its last value, which the result then shows.
    let mut traces = arguments.trace;
    ensure!(
        traces.len() < 2,
        "--trace is given {} times, and one run has one trace: judge each by itself, or make each a case of `difftest snapshot`",
        traces.len()
    );
    let flags = Case {
        model: arguments.model,
        revision: arguments.revision,
        reference: arguments.reference,
        trust_remote_code: arguments.trust_remote_code,
        prompts,
        max_new_tokens: arguments.max_new_tokens,
        ignore_eos: arguments.ignore_eos,
        padding: arguments.padding,
        tp: arguments.tp,
        dtype: arguments.dtype,
        activations: arguments.activations,
        kv_cache: arguments.kv_cache,
        device: arguments.device,
        transport: arguments.transport,
        launcher: arguments.launcher,
        command: Some(arguments.command)
            .filter(|words| !words.is_empty())
            .map(|words| Command {
                words,
                folder: None,
            }),
        capture_tokens: arguments.capture_tokens,
        capture_mib: arguments.capture_mib,
        layers: arguments.layers,
        effort: arguments.effort,
        keep_compiled: arguments.keep_compiled,
        inject: arguments.inject,
        require: arguments.require,
        timeout: arguments.timeout,
        trace: traces.pop(),
        save_trace: arguments.save_trace,
        expect: None,
        skip: None,
    };
    let file = arguments.case.as_deref().map(Case::load).transpose()?;
    let case = flags.or(file.unwrap_or_default());
    let folder = arguments.report.as_deref().map(Folder::claim).transpose()?;
    if let (Some(report), Some(trace)) = (&arguments.report, &case.save_trace) {
        keep_apart(report, trace)?;
    }
    let is_overridden = case.max_new_tokens.is_some() || case.ignore_eos == Some(false);
    let sweep = arguments
        .sweep
        .then(|| crate::run::sweep(&case))
        .transpose()?;
    let case = sweep.as_ref().map_or(case, |sweep| sweep.case.clone());
    let (mut report, reproducer) = match folder.is_some() && !arguments.redact {
        true => reproducer::run(&case)?,
        false => (crate::run::run(&case, &mut |_, _| Ok(()))?, None),
    };
    if let Some(sweep) = sweep {
        (report.coverage.sweep, report.coverage.untried) = (sweep.runs, sweep.untried);
        let note = "--sweep chooses how many tokens each run decodes, so --max-new-tokens and \
                    --ignore-eos had no effect.";
        report.notes.extend(is_overridden.then(|| note.to_owned()));
    }
    if case.revision.is_some() && report.run.revision.is_none() {
        let note = "The model is not from the hub, so the revision had no effect.";
        report.notes.push(note.to_owned());
    }
    print(&match arguments.format {
        Format::Text => terminal::render(&report),
        Format::Json => json::render(&report)?,
    })?;
    if let Some(folder) = folder {
        reproducer::write_report(
            folder,
            &case,
            &report,
            reproducer.as_ref(),
            arguments.redact,
        )?;
    }
    Ok(report.verdict.into())
}

/// A trace's folder holds nothing else. `report` exists.
fn keep_apart(report: &Path, trace: &Path) -> Result<()> {
    if let (Ok(report_place), Ok(trace_place)) = (report.canonicalize(), trace.canonicalize()) {
        ensure!(
            !report_place.starts_with(trace_place),
            "--report would write into the folder of --save-trace, which may hold only the trace: \
             give the trace a folder of its own, such as {}",
            report.join("trace").display()
        );
    }
    Ok(())
}
