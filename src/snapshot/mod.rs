//! Snapshots: what a run must go on doing, in a form that rounding does not disturb.

mod compare;
mod fingerprint;
mod format;
pub mod golden;
pub mod suite;
mod summary;

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;

use crate::case::Case;
use crate::model::Model;
use crate::outcome;
use crate::outcome::{Report, Status, Verdict};
use crate::reference;
use crate::support::words::{count, ranks};
use fingerprint::Fingerprint;

pub use summary::summary;

/// An error of this many times the noise shows, and is named, however the engine rounds.
const CLEAR: f64 = 10.0;
/// With more relative noise than this, other rounding could leave a checkpoint unjudged.
const QUIET: f64 = 0.05;

/// The facts that must not be lost unnoticed, each with its name in a sentence.
const BASIS: [(&str, &str); 3] = [
    ("engine", "The engine"),
    ("recorded", "What recorded checkpoints"),
    ("decoding", "The decoding"),
];

#[derive(Debug, Clone, PartialEq)]
struct Snapshot {
    verdict: Verdict,
    /// The format and the number of ranks, in words.
    run: String,
    /// What the verdict rests on, by the keys of [`BASIS`]. Version 1 has none of it.
    basis: BTreeMap<String, String>,
    findings: Vec<Finding>,
    rows: Vec<Row>,
    /// Every checkpoint of the model, recorded or not, in execution order.
    checkpoints: Vec<Checkpoint>,
}

#[derive(Debug, Clone, PartialEq, Default)]
struct Finding {
    /// Absent for a finding about a process.
    checkpoint: Option<String>,
    /// The cause, or the candidates if it is ambiguous.
    causes: Vec<String>,
    /// The ranks that are clearly wrong.
    ranks: Vec<usize>,
    /// The ranks that are wrong by so little that other rounding could hide it.
    faint: Vec<usize>,
    blamed: Vec<usize>,
}

/// A prompt, and what the engine made of it.
#[derive(Debug, Clone, PartialEq, Default)]
struct Row {
    prompt: Tokens,
    output: Tokens,
}

#[derive(Debug, Clone, PartialEq, Default)]
struct Tokens {
    ids: Vec<u32>,
    /// For the reader only.
    text: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
struct Checkpoint {
    /// The innermost of its names.
    name: String,
    standing: Standing,
    reference: Fingerprint,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Standing {
    Absent,
    /// In the trace, and too noisy to judge or downstream of a NaN.
    Unjudged,
    /// Judged, though other rounding might not have allowed it.
    Barely,
    Judged,
}

impl Snapshot {
    /// A run, with the reference's fingerprints on the tokens of `fed`.
    fn take(case: &Case, report: &Report, model: &Model, fed: &[Row]) -> Result<Self> {
        let graph = reference::graph(&model.config);
        let recorded: HashMap<&str, &outcome::Checkpoint> = (report.checkpoints.iter())
            .map(|checkpoint| (checkpoint.name.as_str(), checkpoint))
            .collect();
        let fingerprints = match report.coverage.layers {
            // Only some blocks' weights are at hand, so there is no f32 run to take them of.
            Some(_) => vec![Fingerprint([0.0; 3]); graph.nodes.len()],
            None => fingerprint::of_reference(model, &graph, fed)?,
        };
        let checkpoints = graph.nodes.iter().zip(fingerprints);
        let checkpoints = checkpoints.map(|(node, reference)| {
            let record = node.names.iter().find_map(|name| recorded.get(&**name));
            Checkpoint {
                name: node.name().to_owned(),
                standing: record.map_or(Standing::Absent, |record| Standing::of(record)),
                reference,
            }
        });

        let ids = graph.by_name();
        let findings = report.findings.iter().map(|finding| {
            let name = finding.checkpoint.as_deref();
            let innermost = |name| ids.get(name).map_or(name, |&id| graph.nodes[id].name());
            let record = name.and_then(|name| recorded.get(name));
            let is_faint = |rank: &usize| {
                let results = record.iter().flat_map(|record| &record.ranks);
                let own = results.filter(|result| result.rank == *rank);
                own.filter_map(|result| result.error_over_noise)
                    .any(|ratio| ratio < CLEAR)
            };
            let (faint, ranks) = finding.ranks.iter().copied().partition(is_faint);
            Finding {
                checkpoint: name.map(innermost).map(str::to_owned),
                causes: match finding.candidates.is_empty() {
                    true => vec![finding.cause.clone()],
                    false => finding.candidates.clone(),
                },
                ranks,
                faint,
                blamed: finding.blamed_ranks.clone(),
            }
        });
        Ok(Self {
            verdict: report.verdict,
            run: describe_run(report),
            basis: basis(case, report),
            findings: findings.collect(),
            rows: Row::all(report),
            checkpoints: checkpoints.collect(),
        })
    }

    /// Keeps the figures of `earlier` where they have not moved, so that a diff shows what has.
    fn keep_figures(&mut self, earlier: &Self) {
        for (own, old) in self.checkpoints.iter_mut().zip(&earlier.checkpoints) {
            if own.reference.distance(&old.reference) < fingerprint::TOLERANCE / 10.0 {
                own.reference = old.reference;
            }
        }
    }
}

fn basis(case: &Case, report: &Report) -> BTreeMap<String, String> {
    let (coverage, is_ours) = (
        &report.coverage,
        case.trace.is_none() && case.command.is_none(),
    );
    let facts = [
        if is_ours { "built-in" } else { "external" }.to_owned(),
        match &coverage.recorded_ranks[..] {
            [] => "nothing".to_owned(),
            recorded => ranks(recorded),
        },
        coverage
            .decoding
            .as_deref()
            .unwrap_or("not recorded")
            .to_owned(),
    ];
    BASIS
        .iter()
        .map(|(key, _)| (*key).to_owned())
        .zip(facts)
        .collect()
}

fn describe_run(report: &Report) -> String {
    let ranks = count(report.run.world_size, "rank");
    format!("{} on {ranks}", report.run.dtype)
}

impl Row {
    fn all(report: &Report) -> Vec<Self> {
        let rows = report.generations.iter().enumerate();
        let row = |(b, generation): (usize, &outcome::Generation)| Self {
            prompt: Tokens {
                ids: generation.prompt_tokens.clone(),
                text: generation.prompt.clone(),
            },
            output: Tokens {
                ids: generation.engine.tokens.clone(),
                text: report.outputs.engine.get(b).cloned(),
            },
        };
        rows.map(row).collect()
    }

    fn have_same_prompts(a: &[Self], b: &[Self]) -> bool {
        a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.prompt.ids == b.prompt.ids)
    }
}

impl Standing {
    fn of(checkpoint: &outcome::Checkpoint) -> Self {
        let mut ranks = checkpoint.ranks.iter();
        if (ranks.clone()).any(|rank| matches!(rank.status, Status::Unjudged | Status::Inherited)) {
            Self::Unjudged
        } else if ranks.any(|rank| rank.noise > Some(QUIET)) {
            Self::Barely
        } else {
            Self::Judged
        }
    }
}
