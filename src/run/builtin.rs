//! Running difftest's own engine.

use anyhow::{Result, bail, ensure};

use super::ending::Ending;
use super::{destination, examine, options, progress, say};
use crate::case::{self, Case, Device, Prompts, Transport};
use crate::diagnose::Watch;
use crate::engine::device::DeviceKind;
use crate::engine::{self, Fault};
use crate::judge;
use crate::launch::Launcher;
use crate::model::{Model, Opening, ReferenceKind};
use crate::outcome::{Report, Run};
use crate::reference::{self, Graph};
use crate::replay::resources::{self, Size};
use crate::support::binary;
use crate::support::dtype::Precision;
use crate::support::limits;

pub fn judge(case: &Case, watch: &mut Watch) -> Result<Report> {
    let launcher = launcher(case)?;
    let settings = settings(case)?;
    let (model, prompts, rows) = inputs(case)?;
    engine::check(&model, &settings, &rows)?;

    let graph = reference::graph(&model.config);
    let size = Size {
        layers: case.layers.as_ref(),
        ..Size::of_run(&graph, &rows, settings.max_new_tokens, settings.tp)
    };
    let folder = case.save_trace.clone().unwrap_or_else(std::env::temp_dir);
    resources::for_run(&size, settings.dtype, &folder)?;

    let open = |_| Model::open_as(&model.name, model.revision.as_deref(), &case.opening(None));
    let other = case
        .reference
        .filter(|&kind| kind == ReferenceKind::Transformers);
    let other = other.map(open).transpose()?;

    let destination = destination(case)?;
    let running = progress("Running the engine");
    running.set_length(collectives(&graph, settings.max_new_tokens));
    let ending = if binary::is_running() {
        let tell = |done| running.set_position(done);
        let outcome = engine::supervise(
            &model,
            &settings,
            &rows,
            destination.path(),
            launcher,
            &tell,
        )?;
        outcome.failure.map(|failure| Ending {
            failure,
            timeout: settings.timeout,
            reached: Some(outcome.reached),
        })
    } else {
        engine::run(&model, &settings, &rows, destination.path())?;
        None
    };
    drop(running);

    // The judge gets what it would get from anyone's engine: nothing here tells of the faults.
    let options = judge::Options {
        max_new_tokens: Some(settings.max_new_tokens),
        // It runs dequantised weights, whatever else their files call for.
        activations: Some("none".to_owned()),
        kv_cache: Some("none".to_owned()),
        ..options(case)
    };
    let run = Run {
        model: model.name.clone(),
        revision: model.revision.clone(),
        engine: None,
        dtype: settings.dtype.into(),
        is_dtype_guessed: false,
        world_size: settings.tp,
        reference: model.reference(),
        python: None,
    };
    let mut report = super::conclude(destination.path(), ending, run.clone(), |trace| {
        let mut report = examine(
            case,
            other.as_ref().unwrap_or(&model),
            trace,
            options,
            watch,
        )?;
        // Ranks that died before they wrote anything have not said how they ran.
        (report.run.dtype, report.run.world_size) = (run.dtype, run.world_size);
        Ok(report)
    })?;
    // A prompt decoded from its tokens has lost whatever the tokenizer does not know.
    if let Prompts::Texts(texts) = prompts {
        for (generation, text) in report.generations.iter_mut().zip(texts) {
            generation.prompt = Some(text);
        }
    }
    Ok(report)
}

/// About how many collectives the engine makes, if it does not stop early: one for each section.
fn collectives(graph: &Graph, steps: usize) -> u64 {
    let passes = |stack: usize| {
        if stack + 1 == graph.stacks.len() {
            steps as u64
        } else {
            1
        }
    };
    graph
        .sections
        .iter()
        .map(|section| passes(section.stack))
        .sum()
}

/// The model, the prompts and their tokens.
pub fn inputs(case: &Case) -> Result<(Model, Prompts, Vec<Vec<u32>>)> {
    let name = case.model.as_deref().unwrap_or(case::DEFAULT_MODEL);
    let opening = Opening::for_engine(case.layers.clone());
    let model = Model::open_as(name, case.revision.as_deref(), &opening)?;
    let prompts = case
        .prompts
        .clone()
        .unwrap_or_else(|| default_prompts(&model));
    let rows = tokens(&model, &prompts)?;
    Ok((model, prompts, rows))
}

/// What starts the ranks, if they are MPI processes.
fn launcher(case: &Case) -> Result<Option<Launcher>> {
    if case.transport != Some(Transport::Mpi) {
        ensure!(
            case.launcher.is_none(),
            "--launcher starts MPI ranks: add --transport mpi"
        );
        return Ok(None);
    }
    ensure!(
        cfg!(feature = "mpi"),
        "{}, or use --transport threads",
        engine::NO_MPI
    );
    ensure!(
        binary::is_running(),
        "the library cannot start MPI ranks: run the case with the difftest command"
    );
    Ok(Some(case.launcher.clone().unwrap_or_default()))
}

/// Checks all that can be checked before a model is downloaded.
pub fn settings(case: &Case) -> Result<engine::Settings> {
    let precision = case.dtype.unwrap_or(Precision::Bf16);
    ensure!(
        precision != Precision::Tf32,
        "--dtype tf32 only describes a recorded trace: run the engine in bf16, f16 or f32"
    );
    case.prompts.iter().try_for_each(check_size)?;
    let faults = case.inject.iter().map(|fault| fault.parse());
    let faults: Vec<Fault> = faults.collect::<Result<_>>()?;
    let usual_timeout = match faults.iter().any(Fault::is_hang) {
        true => case::INJECTED_HANG_TIMEOUT,
        false => case::DEFAULT_TIMEOUT,
    };
    let wanted = match case.device {
        Some(Device::Cpu) => Some(DeviceKind::Cpu),
        Some(Device::Cuda) => Some(DeviceKind::Cuda),
        Some(Device::Auto) | None => None,
    };
    let choice = engine::device::choose(wanted, precision.storage())?;
    if let Some(note) = choice.note {
        // A process that runs many cases would repeat it for each.
        static SAID: std::sync::Once = std::sync::Once::new();
        SAID.call_once(|| say(&note));
    }
    Ok(engine::Settings {
        device: choice.kind,
        tp: case.tp.unwrap_or(case::DEFAULT_RANKS),
        dtype: precision.storage(),
        max_new_tokens: case.max_new_tokens.unwrap_or(case::DEFAULT_NEW_TOKENS),
        ignore_eos: case.ignore_eos.unwrap_or(false),
        padding: case.padding,
        faults,
        layers: case.layers.clone(),
        timeout: case.timeout.unwrap_or(usual_timeout),
    })
}

fn check_size(prompts: &Prompts) -> Result<()> {
    let (rows, texts) = match prompts {
        Prompts::Texts(texts) => (texts.len(), &texts[..]),
        Prompts::Tokens(rows) => (rows.len(), &[][..]),
    };
    ensure!(
        rows <= limits::BATCH,
        "there are {rows} prompts, and the limit is {}: split them over several runs",
        limits::BATCH
    );
    for (number, text) in (1..).zip(texts) {
        ensure!(
            text.len() <= limits::PROMPT_BYTES,
            "prompt {number} has {} bytes, and the limit is {}: shorten it",
            text.len(),
            limits::PROMPT_BYTES
        );
    }
    Ok(())
}

fn default_prompts(model: &Model) -> Prompts {
    let texts = case::DEFAULT_PROMPTS;
    if model.tokenizer.is_some() {
        return Prompts::Texts(texts.map(str::to_owned).into());
    }
    // Any ids will do, so take the bytes of the texts.
    let id = |byte: u8| (usize::from(byte) % model.config.sizes.vocab_size) as u32;
    Prompts::Tokens(texts.map(|text| text.bytes().map(id).collect()).into())
}

fn tokens(model: &Model, prompts: &Prompts) -> Result<Vec<Vec<u32>>> {
    match (prompts, &model.tokenizer) {
        (Prompts::Tokens(rows), _) => Ok(rows.clone()),
        (Prompts::Texts(texts), Some(tokenizer)) => {
            texts.iter().map(|text| tokenizer.encode(text)).collect()
        }
        (Prompts::Texts(_), None) => bail!(
            "the model {} has no tokenizer.json: add one, or give token ids with --input-ids",
            model.name
        ),
    }
}
