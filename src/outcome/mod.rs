//! The result of a run: what `--format json` prints, and what every rendering reads.

mod evidence;

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::support::dtype::Precision;
use crate::support::reference_kind::ReferenceKind;

pub use evidence::Evidence;

/// The `version` of the results that this build writes.
pub const VERSION: u32 = 1;

/// The answer to "is it rounding, or a bug?".
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Verdict {
    /// Everything compared is explained by rounding, and every process ended well.
    Consistent,
    /// A checkpoint is wrong.
    Diverged,
    /// Nothing compared is wrong, but a rank crashed, hung or aborted at exit.
    Failed,
    /// Too little could be judged, or a rank's data is missing.
    Inconclusive,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Consistent => "consistent",
            Self::Diverged => "diverged",
            Self::Failed => "failed",
            Self::Inconclusive => "inconclusive",
        })
    }
}

/// The result of judging one run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    pub verdict: Verdict,
    /// Why the run cannot be called consistent, each with its remedy. Set whatever the verdict.
    pub doubts: Vec<String>,
    pub run: Run,
    /// A text for each prompt; empty without a tokenizer.
    pub outputs: Outputs,
    /// The tokens and scores behind `outputs`, one entry for each prompt.
    pub generations: Vec<Generation>,
    /// Every occurrence, in execution order.
    pub findings: Vec<Finding>,
    /// Every checkpoint that the trace holds, in execution order.
    pub checkpoints: Vec<Checkpoint>,
    /// What a pass is worth.
    pub coverage: Coverage,
    /// Names in the trace that are no checkpoint of this model.
    pub unknown_names: Vec<String>,
    pub notes: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quantisation: Option<Quantisation>,
    /// The first wrong tensor, for the page to draw. It is too bulky for the JSON.
    #[serde(skip)]
    pub closeup: Option<Closeup>,
}

impl Report {
    /// The report of a run of which nothing could be judged, for the reason that `doubt` gives.
    pub fn unjudged(run: Run, doubt: String) -> Self {
        Self {
            version: VERSION,
            verdict: Verdict::Inconclusive,
            doubts: vec![doubt],
            run,
            outputs: Outputs::default(),
            generations: Vec::new(),
            findings: Vec::new(),
            checkpoints: Vec::new(),
            coverage: Coverage::default(),
            unknown_names: Vec::new(),
            notes: Vec::new(),
            quantisation: None,
            closeup: None,
        }
    }
}

/// What a run quantises. The verdict says whether it does that rightly.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Quantisation {
    /// The formats, such as `awq` or `fp8-token`.
    pub weights: Vec<String>,
    pub activations: Vec<String>,
    pub kv_cache: Option<String>,
    /// Which of the correct ways the engine takes, in sentences.
    pub variants: Vec<String>,
    /// The relative L2 distance that the quantisers alone put between the logits of two f32 runs on
    /// the same weights. It does not decide.
    pub cost: Option<f64>,
}

/// What was judged.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub model: String,
    pub revision: Option<String>,
    /// The engine's own description of itself.
    pub engine: Option<String>,
    /// The precision that noise was reckoned at.
    pub dtype: Precision,
    /// Neither the trace nor its values tell the precision, and `dtype` is the finest that fits.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dtype_guessed: bool,
    pub world_size: usize,
    /// `native` or `transformers`.
    #[serde(default)]
    pub reference: ReferenceKind,
    /// The interpreter that recorded the trace, if a command did in this run.
    #[serde(skip)]
    pub python: Option<PathBuf>,
}

#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Outputs {
    pub reference: Vec<String>,
    pub engine: Vec<String>,
}

/// What the reference and the engine made of one prompt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Generation {
    /// Absent without a tokenizer.
    pub prompt: Option<String>,
    pub prompt_tokens: Vec<u32>,
    /// Greedy decoding in f32.
    pub reference: Continuation,
    pub engine: Continuation,
    /// Where the two first choose different tokens.
    pub fork: Option<Fork>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Continuation {
    pub tokens: Vec<u32>,
    /// The sum of the tokens' log-probabilities under this side's own logits, where known.
    pub score: Option<f64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fork {
    pub position: usize,
    /// By how much the f32 logits prefer the reference's token to the engine's.
    pub margin: f64,
    /// How far the engine's logits have moved that margin, where they were recorded.
    pub drift: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FindingKind {
    Tensor,
    Process,
}

/// One thing that is wrong.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub kind: FindingKind,
    /// Absent for a finding about a process.
    pub checkpoint: Option<String>,
    /// The ranks whose tensor is wrong there, or that failed.
    pub ranks: Vec<usize>,
    /// The error as a multiple of the most that rounding explains. Absent where there is no
    /// finite error to measure, as with a NaN or a wrong width.
    pub error_over_noise: Option<f64>,
    /// An id of the fault catalogue, `unexplained` or `ambiguous`.
    pub cause: String,
    /// The causes that fit, when `cause` is `ambiguous`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub candidates: Vec<String>,
    /// The ranks that made the mistake; empty if unknown.
    pub blamed_ranks: Vec<usize>,
    /// What is wrong with the values, in one sentence.
    pub symptom: String,
    /// In which passes and requests, in one sentence.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub when: Option<String>,
    /// For the first finding, until the closeup takes it.
    #[serde(skip)]
    pub keys: Option<KeyWeights>,
    /// The recorded checkpoints that replay started from: the mistake lies after them.
    pub replayed_from: Vec<String>,
    #[serde(flatten)]
    pub extent: Extent,
    /// The proof of a named cause.
    pub explanation: Option<Explanation>,
    /// What else the data shows.
    pub evidence: Vec<Evidence>,
    /// For a finding about a process.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub process: Option<Process>,
}

/// How a process ended. One that hung has neither a signal nor an exit code.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Process {
    /// Such as `SIGABRT`.
    pub signal: Option<String>,
    pub exit_code: Option<i32>,
    /// The last one that the rank reached, with `@P` in cached decoding.
    pub last_checkpoint: Option<String>,
    /// The last lines of its standard error.
    pub stderr: Vec<String>,
}

/// Which part of a tensor is wrong. Heads and columns count across the whole model, not one rank.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Extent {
    /// Empty where the tensor has no heads.
    pub heads: Vec<usize>,
    /// Runs of columns, each `[first, last]`.
    pub columns: Vec<[usize; 2]>,
    /// Runs of positions, each `[first, last]`.
    pub positions: Vec<[usize; 2]>,
    pub batch_rows: Vec<usize>,
    /// Of a mixture: those wrongly chosen or weighed, or those that only the wrong tokens chose.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub experts: Vec<usize>,
}

/// A wrong tensor from close by. Its size is bounded, whatever the tensor's.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Closeup {
    pub checkpoint: String,
    /// What `features` counts: `head` or `column`.
    pub unit: &'static str,
    /// Runs of heads or columns, each `[first, last]`.
    pub features: Vec<[usize; 2]>,
    /// Runs of positions, each `[first, last]`.
    pub positions: Vec<[usize; 2]>,
    /// Those that were recorded.
    pub patches: Vec<Patch>,
    /// The values that are furthest off, worst first.
    pub worst: Vec<Sample>,
    /// Values from all over the tensor.
    pub samples: Vec<Sample>,
    pub keys: Option<KeyWeights>,
}

/// How some queries of one head weigh their keys, against how they should.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct KeyWeights {
    pub head: usize,
    pub batch_row: usize,
    pub queries: Vec<usize>,
    /// Runs of positions, each `[first, last]`.
    pub keys: Vec<[usize; 2]>,
    /// `[queries, keys + 2]`: the last two are other requests' keys, and empty slots.
    pub right: Vec<Vec<f32>>,
    pub used: Vec<Vec<f32>>,
}

/// One run of features at one run of positions, on the rank and batch row where it is worst.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Patch {
    /// Indices into [`Closeup::features`] and [`Closeup::positions`].
    pub feature: usize,
    pub position: usize,
    pub rank: usize,
    pub batch_row: usize,
    /// Infinite where a value is not finite.
    pub error_over_noise: f32,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Sample {
    pub rank: usize,
    pub batch_row: usize,
    pub position: usize,
    pub column: usize,
    pub expected: f32,
    pub observed: f32,
    /// Whether this value alone is further off than rounding explains.
    pub is_wrong: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// The mistake, such as "Rank 1 uses position-bias heads 0-2 in place of 3-5."
    pub mistake: String,
    /// The operations that make it: a checkpoint, or a pattern with `*`.
    pub site: String,
    /// `error_over_noise` once the reference makes the same mistake.
    pub error_over_noise_after: Option<f64>,
    /// What to look for in the engine's code.
    pub advice: String,
}

/// How one checkpoint fared.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub name: String,
    /// The part of the model that it belongs to, such as `encoder`.
    pub stack: String,
    /// Absent for the embedding, the final norm and the head.
    pub block: Option<usize>,
    /// The operation in words, such as "self-attention, all-reduce".
    pub operation: String,
    /// How many operations were replayed to reach it.
    pub stretch: usize,
    /// Relative L2 distance from a plain f32 run, end to end. It does not decide.
    pub drift: Option<f64>,
    /// One entry for each rank that recorded it.
    pub ranks: Vec<RankResult>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RankResult {
    pub rank: usize,
    pub status: Status,
    /// As in [`Finding::error_over_noise`]: at most 1 when the status is `ok`.
    pub error_over_noise: Option<f64>,
    /// Relative L2 distance from the replayed value.
    pub error: Option<f64>,
    /// Relative L2 size of the rounding noise allowed.
    pub noise: Option<f64>,
}

/// Least alarming first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Ok,
    /// Its inputs were not finite already, so there is nothing to compare.
    Inherited,
    /// Rounding alone could change it too much for a comparison to mean anything.
    Unjudged,
    Wrong,
}

/// What a pass is worth.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Coverage {
    /// Operations of the model that lie on a judged stretch, at every position that matters.
    pub operations_judged: usize,
    pub operations: usize,
    /// Positions, over all stacks, at which every recorded block is vouched for.
    #[serde(default)]
    pub positions_judged: usize,
    #[serde(default)]
    pub positions: usize,
    /// The ranks that recorded any checkpoint.
    #[serde(default)]
    pub recorded_ranks: Vec<usize>,
    /// How the listed tokens were chosen; absent if none are listed. Only `greedy` ones are checked
    /// against the logits.
    #[serde(default)]
    pub decoding: Option<String>,
    /// Why a pass says less than "the whole model is right": it is of a part, or weak.
    #[serde(default)]
    pub limits: Vec<String>,
    /// Checkpoints that the engine keeps in another form.
    #[serde(default)]
    pub set_aside: Vec<String>,
    /// Tokens, over all checkpoints, that went unjudged after a near tie in a router.
    #[serde(default)]
    pub near_ties: usize,
    /// The smallest relative error, spread over a tensor, that would have been seen at the
    /// median checkpoint.
    pub typical_detectable_error: Option<f64>,
    /// The same at the least sensitive checkpoint.
    pub worst_detectable_error: Option<f64>,
    pub least_sensitive_checkpoint: Option<String>,
    /// Conditions that hide bugs and that these inputs did not reach, such as "padding".
    pub untried: Vec<String>,
    /// Bugs that replay shows would have passed on these inputs, each with what would expose it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unseen: Vec<String>,
    /// The runs of `--sweep`, in order. The report is of the last that has a verdict.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sweep: Vec<SweepRun>,
    /// The only blocks that were judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layers: Option<crate::support::layers::Layers>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct SweepRun {
    /// Such as "padding".
    pub condition: String,
    pub ranks: usize,
    pub prompt_lengths: Vec<usize>,
    pub new_tokens: usize,
    /// Absent if an injected fault could not take effect.
    pub verdict: Option<Verdict>,
}
