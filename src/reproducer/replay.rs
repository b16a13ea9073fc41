//! Judges a reproducer.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{FOLDER, MANIFEST, Manifest, VERSION, WEIGHTS, digest, held, rank_file};
use crate::diagnose;
use crate::judge;
use crate::model::{Config, Model, Opening, ReferenceKind, read_config, read_json, read_settings};
use crate::outcome;
use crate::outcome::{Finding, Report};
use crate::replay::HeldWeights;
use crate::trace::Trace;

const REMEDY: &str = "get the report's folder again, whole";

/// `folder` is a report's, or its reproducer's. `model` stands in for the one that it names.
pub fn replay(
    folder: &Path,
    model: Option<&str>,
    trust_remote_code: bool,
    effort: f64,
) -> Result<Report> {
    let folder = &locate(folder)?;
    let manifest: Manifest = read_versioned(&folder.join(MANIFEST), VERSION)?;
    let damaged = || format!("the reproducer {} is damaged ({REMEDY})", folder.display());
    for name in manifest.files_of_ranks.iter().copied().map(rank_file) {
        ensure!(
            folder.join(&name).exists(),
            "{}: it lacks {name}",
            damaged()
        );
    }
    let is_unused = model.is_some() && manifest.sha256.is_none();
    let mut model = match &manifest.sha256 {
        None => Model::open_part(
            &manifest.model,
            folder,
            &folder.join(WEIGHTS),
            &manifest.weights,
        )
        .with_context(damaged)?,
        Some(hashes) => {
            let opening = Opening {
                reference: manifest.reference,
                trust_remote_code,
                python: None,
                wanted: manifest.inferred.wanted(),
            };
            let is_alike = |config: &Config| match manifest.reference {
                ReferenceKind::Transformers => {
                    Ok(config.to_json() == json!(read_settings(folder)?))
                }
                _ => Ok(config.computes_like(&read_config(folder).with_context(damaged)?)),
            };
            open_named(&manifest, hashes, &is_alike, model, &opening)?
        }
    };
    model.keep_only(&manifest.weights).with_context(damaged)?;
    model.revision.clone_from(&manifest.revision);

    let trace = Trace::open(folder).with_context(damaged)?;
    let checkpoint = manifest.finding.checkpoint.as_deref().unwrap_or_default();
    let explain = &mut *diagnose::explainer(effort);
    let report = judge::judge_excerpt(&model, &trace, &manifest.inferred, checkpoint, explain);
    let mut report = report.with_context(damaged)?;
    let reached = report.findings.first();
    let note = comparison(&manifest.finding, reached);
    report.notes.push(note);
    let unused = "The report holds its own weights, so --model had no effect.";
    report.notes.extend(is_unused.then(|| unused.to_owned()));
    Ok(report)
}

fn comparison(reported: &Finding, reached: Option<&Finding>) -> String {
    let is_same = reached.is_some_and(|reached| {
        (&reached.cause, &reached.ranks, &reached.blamed_ranks)
            == (&reported.cause, &reported.ranks, &reported.blamed_ranks)
    });
    if is_same {
        return "This is the finding that the run reported. Only its checkpoint was replayed."
            .to_owned();
    }
    format!(
        "The run reported another finding here: {} on {}. Its files have changed since, or it \
         was judged by another version of difftest or with a higher --effort.",
        reported.cause,
        crate::support::words::ranks(&reported.ranks)
    )
}

/// The reproducer's own folder, or why there is none.
fn locate(folder: &Path) -> Result<PathBuf> {
    let places = [folder.join(FOLDER), folder.to_owned()];
    if let Some(place) = places.into_iter().find(|x| x.join(MANIFEST).exists()) {
        return Ok(place);
    }
    let (shown, path) = (folder.display(), folder.join("report.json"));
    ensure!(
        path.exists(),
        "{shown} is no folder with a report in it: name the one that --report wrote (unpack an \
         archive first)"
    );
    let report: Value = read_versioned(&path, outcome::VERSION)?;
    let findings = report["findings"].as_array().map_or(&[][..], Vec::as_slice);
    let reason = if findings.is_empty() {
        "its run found nothing wrong, and only a divergence leaves a reproducer"
    } else if findings[0]["cause"] == judge::RANKS_DISAGREE {
        "its ranks disagree on their tokens, which report.md shows in full"
    } else if findings.iter().all(|finding| finding["kind"] != "tensor") {
        "its findings are about processes or collectives, not a model's tensors. Run the command in report.md to see them \
         again"
    } else {
        "it has no reproducer/. It was written with --redact, or copied in part: ask for the whole \
         folder of a run without --redact"
    };
    bail!("there is nothing to replay in {shown}: {reason}")
}

/// Reads a JSON file. The version comes first: in a newer format, all else may have changed.
fn read_versioned<T: DeserializeOwned>(path: &Path, newest: u32) -> Result<T> {
    let json: Value = read_json(path)?;
    let malformed = || format!("{} is malformed ({REMEDY})", path.display());
    let version = json["version"].as_u64().with_context(malformed)?;
    ensure!(
        version <= newest.into(),
        "{} has format version {version}, which is newer than the version {newest} that this \
         difftest reads: upgrade difftest",
        path.display()
    );
    serde_json::from_value(json).with_context(malformed)
}

/// The model of a reproducer that holds no weights, checked against their hashes.
fn open_named(
    manifest: &Manifest,
    hashes: &BTreeMap<String, String>,
    is_alike: &dyn Fn(&Config) -> Result<bool>,
    given: Option<&str>,
    opening: &Opening,
) -> Result<Model> {
    let name = given.unwrap_or(&manifest.model);
    let revision = manifest.revision.as_deref();
    let remedy = || {
        let at = revision.map(|revision| format!(" at revision {revision}"));
        let wanted = format!("{}{}", manifest.model, at.unwrap_or_default());
        format!("give --model a copy of {wanted}")
    };
    let model = Model::open_as(name, revision, opening).with_context(|| {
        format!(
            "{}, so replay needs the model ({})",
            match manifest.reference {
                ReferenceKind::Transformers => "transformers is the reference",
                _ => "the weights were quantised, or too large for the report",
            },
            remedy()
        )
    })?;
    ensure!(
        is_alike(&model.config)?,
        "{name} has another config.json than the model of the run: {}",
        remedy()
    );
    let weights = HeldWeights::new(&model.weights, manifest.inferred.weight_dtype);
    for (weight, rows) in &manifest.weights {
        ensure!(
            hashes.get(weight) == Some(&digest(&held(&weights, weight, rows.as_deref())?)),
            "{weight} of {name} does not have the hash of the run's weight: {}",
            remedy()
        );
    }
    Ok(model)
}
