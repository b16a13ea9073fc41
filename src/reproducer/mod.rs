//! The first divergence of a run, cut out so that anyone can judge it again.
//!
//! A reproducer is a small trace, the weights that its one checkpoint needs, and what the judge
//! had inferred from the rest of the run. docs/replay.md lists the files.

mod case;
mod cut;
mod needs;
mod replay;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::case::Case;
use crate::judge::Inferred;
use crate::model::{ReferenceKind, Selection};
use crate::outcome::{Finding, Report};
use crate::reference::Matrix;
use crate::replay::HeldWeights;
use crate::report::Folder;
use crate::report::files::{self, Contents};

pub use cut::Reproducer;
pub use replay::replay;

/// The newest format that this build reads, and the one that it writes.
const VERSION: u32 = 1;
/// Its folder within a report's.
const FOLDER: &str = "reproducer";
const MANIFEST: &str = "reproducer.json";
const WEIGHTS: &str = "weights.safetensors";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    model: String,
    revision: Option<String>,
    /// With transformers, the weights are always given by their hashes.
    #[serde(default)]
    reference: ReferenceKind,
    /// As the run reported it. Replay takes only the checkpoint's name from it.
    finding: Finding,
    inferred: Inferred,
    /// The ranks that have a file, so that a lost one is not taken for a rank that recorded nothing.
    files_of_ranks: Vec<usize>,
    weights: Selection,
    /// The [`digest`] of each, where the weights are too large to be in the folder.
    sha256: Option<BTreeMap<String, String>>,
}

/// Runs a case, and cuts out its first divergence if it has one.
pub fn run(case: &Case) -> Result<(Report, Option<Reproducer>)> {
    let mut first = None;
    let report = crate::run::run(case, &mut |context, finding| {
        if first.is_none() {
            first = Some((
                finding.checkpoint.clone(),
                Reproducer::cut(context, finding)?,
            ));
        }
        Ok(())
    })?;
    // The rest of the run may have shown that finding to be quantisation.
    let first = first.filter(|(name, _)| report.findings.iter().any(|x| x.checkpoint == *name));
    Ok((report, first.map(|(_, reproducer)| reproducer)))
}

/// Fills a folder with the report's files and the reproducer, and commits it.
pub fn write_report(
    mut folder: Folder,
    case: &Case,
    report: &Report,
    reproducer: Option<&Reproducer>,
    redact: bool,
) -> Result<()> {
    let mut contents = Contents {
        redact,
        ..Contents::default()
    };
    if let Some(reproducer) = reproducer.filter(|_| !redact) {
        let mut add = |name: &str, bytes: &[u8]| folder.add(&format!("{FOLDER}/{name}"), bytes);
        add("case.yaml", case::resolved(case, report).as_bytes())?;
        for (name, bytes) in &reproducer.files {
            add(name, bytes)?;
        }
        contents.reproducer = reproducer.kind;
    }
    files::write(&mut folder, case, report, contents)?;
    folder.commit()
}

fn rank_file(rank: usize) -> String {
    format!("rank{rank}.safetensors")
}

/// A model's name with no path of this machine in it: of a folder or a file, only its own name is left.
fn public_name(model: &str) -> String {
    let path = Path::new(model);
    if !path.exists() {
        return model.to_owned();
    }
    let own = path.file_name().unwrap_or_default();
    format!("./{}", own.to_string_lossy())
}

/// A weight, or its listed rows, as the engine holds it.
fn held(weights: &HeldWeights, name: &str, rows: Option<&[usize]>) -> Result<Matrix> {
    match rows {
        Some(rows) => weights.rows(name, rows.iter().copied()),
        None => weights.rows(name, 0..weights.shape(name)?[0]),
    }
}

/// The SHA-256 of the values, as little-endian f32 in row-major order.
fn digest(weight: &Matrix) -> String {
    let mut hasher = Sha256::new();
    for row in weight.rows() {
        let bytes: Vec<[u8; 4]> = row.iter().map(|x| x.to_le_bytes()).collect();
        hasher.update(bytes.as_flattened());
    }
    format!("{:x}", hasher.finalize())
}
