//! The public API. What is public here stays supported, so it wraps the crate's own types.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::Context;

use crate::case::{self, Prompts, value};
use crate::outcome;
use crate::outcome::Verdict;
use crate::report::{Folder, json, terminal};
use crate::reproducer::{self, Reproducer};
use crate::snapshot;
use crate::support::dtype::Precision;
use crate::support::text::escape;

/// The settings of one run. What is not set has the default of `difftest layer-by-layer`.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Case(case::Case);

impl Case {
    /// A run of difftest's own engine on a small seeded model, which needs no download.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads a case file. Its relative paths start from its own folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        case::Case::load(path.as_ref()).map(Self).map_err(Error)
    }

    /// Judges the trace that another engine has recorded in `folder`, and runs no engine.
    pub fn trace(mut self, folder: impl Into<PathBuf>) -> Self {
        self.0.trace = Some(folder.into());
        self
    }

    /// A hub id, a folder or a `seeded:` name. It drops the revision of any other model.
    pub fn model(self, model: impl Into<String>) -> Self {
        let own = case::Case {
            model: Some(model.into()),
            ..case::Case::default()
        };
        Self(own.or(self.0))
    }

    /// The branch, tag or commit of a hub model.
    pub fn revision(mut self, revision: impl Into<String>) -> Self {
        self.0.revision = Some(revision.into());
        self
    }

    /// The prompts, which make one padded batch.
    pub fn prompts(mut self, texts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.prompts = Some(Prompts::Texts(texts.into_iter().map(Into::into).collect()));
        self
    }

    /// The prompts as token ids, for a model with no tokenizer.
    pub fn input_ids(mut self, rows: impl IntoIterator<Item = impl Into<Vec<u32>>>) -> Self {
        self.0.prompts = Some(Prompts::Tokens(rows.into_iter().map(Into::into).collect()));
        self
    }

    /// The most tokens to decode for each prompt.
    pub fn max_new_tokens(mut self, tokens: usize) -> Self {
        self.0.max_new_tokens = Some(tokens);
        self
    }

    /// The number of ranks.
    pub fn tp(mut self, ranks: usize) -> Self {
        self.0.tp = Some(ranks);
        self
    }

    /// The format to run in; with a trace, the one that it was computed in.
    pub fn dtype(mut self, precision: Precision) -> Self {
        self.0.dtype = Some(precision);
        self
    }

    /// What a trace's engine quantises its products' inputs to, spelt as for `--activations`.
    pub fn activations(mut self, format: impl Into<String>) -> Self {
        self.0.activations = Some(format.into());
        self
    }

    /// What it keeps keys and values in, spelt as for `--kv-cache`.
    pub fn kv_cache(mut self, format: impl Into<String>) -> Self {
        self.0.kv_cache = Some(format.into());
        self
    }

    /// Adds a bug to difftest's engine, spelt as for `--inject`.
    pub fn inject(mut self, fault: impl Into<String>) -> Self {
        self.0.inject.push(fault.into());
        self
    }

    /// Makes the run inconclusive unless the checkpoints that match this pattern are judged.
    pub fn require(mut self, pattern: impl Into<String>) -> Self {
        self.0.require.push(pattern.into());
        self
    }

    /// Runs the case and judges it. A bug in the engine is a [`Report`], not an [`Error`].
    ///
    /// difftest's engine runs in this process, so MPI and the faults that end or block a rank are
    /// errors here. A case file's `command` runs as a child.
    pub fn run(&self) -> Result<Report, Error> {
        let (record, reproducer) = (self.check())
            .and_then(|()| reproducer::run(&self.0))
            .map_err(Error)?;
        Ok(Report {
            case: self.0.clone(),
            record,
            reproducer,
        })
    }

    /// Holds the settings to what flags and case files are held to.
    fn check(&self) -> anyhow::Result<()> {
        if let Some(ranks) = self.0.tp {
            value::ranks(&ranks.to_string()).context("tp")?;
        }
        if let Some(tokens) = self.0.max_new_tokens {
            value::new_tokens(&tokens.to_string()).context("max_new_tokens")?;
        }
        (self
            .0
            .activations
            .as_deref()
            .map(value::activations)
            .transpose())
        .context("activations")?;
        (self.0.kv_cache.as_deref().map(value::kv_cache).transpose()).context("kv_cache")?;
        Ok(())
    }
}

/// The result of a run. It displays as `difftest layer-by-layer` prints it, without colour.
#[must_use]
pub struct Report {
    case: case::Case,
    record: outcome::Report,
    reproducer: Option<Reproducer>,
}

impl Report {
    /// Whether rounding explains the run.
    pub fn verdict(&self) -> Verdict {
        self.record.verdict
    }

    /// Why a pass says less than that the whole model is right: it is of a part, or weak.
    pub fn limits(&self) -> &[String] {
        &self.record.coverage.limits
    }

    /// All that is wrong, in execution order: the first is the first divergence.
    pub fn findings(&self) -> impl ExactSizeIterator<Item = Finding<'_>> {
        self.record.findings.iter().map(Finding)
    }

    /// A few lines to keep in a snapshot: the verdict, the format and ranks, the first finding, the
    /// causes named, and how many checkpoints were recorded.
    ///
    /// They hold no token and no figure, and so are the same on every CPU and device, unless the
    /// first finding is so near the noise that rounding decides whether it shows.
    pub fn summary(&self) -> String {
        snapshot::summary(&self.record)
    }

    /// Everything, as `--format json` prints it.
    pub fn to_json(&self) -> Result<String, Error> {
        json::render(&self.record).map_err(Error)
    }

    /// Writes the files of `--report`, which hold prompts and weights, into a folder. Of what is
    /// there, only an earlier report is replaced.
    pub fn write(&self, folder: impl AsRef<Path>) -> Result<(), Error> {
        let reproducer = self.reproducer.as_ref();
        let write = |x| reproducer::write_report(x, &self.case, &self.record, reproducer, false);
        Folder::claim(folder.as_ref())
            .and_then(write)
            .map_err(Error)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        anstream::adapter::strip_str(&terminal::render(&self.record)).fmt(f)
    }
}

impl fmt::Debug for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Report"))
            .field("verdict", &self.verdict())
            .field("findings", &self.record.findings)
            .finish_non_exhaustive()
    }
}

/// One thing that is wrong.
#[derive(Debug, Clone, Copy)]
pub struct Finding<'a>(&'a outcome::Finding);

impl<'a> Finding<'a> {
    /// The name of the wrong tensor; `None` for a finding about a process.
    pub fn checkpoint(self) -> Option<&'a str> {
        self.0.checkpoint.as_deref()
    }

    /// The id of a known bug, `unexplained` or `ambiguous`.
    pub fn cause(self) -> &'a str {
        &self.0.cause
    }

    /// The ranks whose tensor is wrong, or that failed.
    pub fn ranks(self) -> &'a [usize] {
        &self.0.ranks
    }

    /// The ranks that made the mistake; empty if unknown.
    pub fn blamed_ranks(self) -> &'a [usize] {
        &self.0.blamed_ranks
    }

    /// The error as a multiple of the most that rounding explains; `None` where there is no finite
    /// error, as with a NaN.
    pub fn error_over_noise(self) -> Option<f64> {
        self.0.error_over_noise
    }
}

/// Bad input, or something needed that is missing. The message names the cause and the remedy.
pub struct Error(anyhow::Error);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let message = format!("{:#}", self.0);
        let lines: Vec<String> = message.split('\n').map(escape).collect();
        f.write_str(&lines.join("\n"))
    }
}

// `unwrap`, and `?` in a test, show this form.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
