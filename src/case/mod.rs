//! A case: the settings of one run, from a YAML file or from flags.

mod file;
#[cfg(test)]
mod tests;
pub mod value;
mod yaml;

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::engine::Padding;
use crate::launch::Launcher;
use crate::model::{Opening, ReferenceKind, Wanted};
use crate::outcome::Verdict;
use crate::support::dtype::Precision;
use crate::support::layers::Layers;

/// The model of a run that names none. It needs no download.
pub const DEFAULT_MODEL: &str = "seeded:small";
/// They differ in length, so that a default run has padding.
pub const DEFAULT_PROMPTS: [&str; 2] = [
    "Translate to German: The river runs past the old mill.",
    "Name a river.",
];
pub const DEFAULT_NEW_TOKENS: usize = 16;
pub const DEFAULT_CAPTURE_TOKENS: usize = 1024;
pub const DEFAULT_CAPTURE_MIB: usize = 2048;
pub const DEFAULT_RANKS: usize = 2;
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// Whoever injects a hang wants to see it reported, not to wait ten minutes.
pub const INJECTED_HANG_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Threads,
    Mpi,
}

/// The rows of a batch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Prompts {
    Texts(Vec<String>),
    Tokens(Vec<Vec<u32>>),
}

/// Someone else's engine.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Command {
    /// The program and its arguments. No shell reads them.
    pub words: Vec<OsString>,
    /// Where it runs, if it comes from a case file.
    pub folder: Option<PathBuf>,
}

impl fmt::Display for Command {
    /// As it would be typed into a shell.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let words = Vec::from_iter(self.words.iter().map(|word| word.to_string_lossy()));
        let quoter = shlex::Quoter::new().allow_nul(true);
        f.write_str(
            &quoter
                .join(words.iter().map(|word| &**word))
                .unwrap_or_default(),
        )
    }
}

/// The settings of a run. What is unset takes its default when the case is run.
#[derive(Debug, Clone, PartialEq, Default)]
pub struct Case {
    pub model: Option<String>,
    pub revision: Option<String>,
    pub reference: Option<ReferenceKind>,
    /// No case file sets it: a case from someone else must not run a repository's code.
    pub trust_remote_code: bool,
    pub prompts: Option<Prompts>,
    pub max_new_tokens: Option<usize>,
    pub ignore_eos: Option<bool>,
    pub padding: Option<Padding>,
    pub tp: Option<usize>,
    pub dtype: Option<Precision>,
    /// The formats that another engine quantises to, as `quantisation` reads them.
    pub activations: Option<String>,
    pub kv_cache: Option<String>,
    /// The only blocks to record and judge.
    pub layers: Option<Layers>,
    /// Diagnosis may take this many times its usual work.
    pub effort: Option<usize>,
    pub device: Option<Device>,
    pub transport: Option<Transport>,
    /// What starts MPI ranks. It belongs to the machine, so no case file sets it.
    pub launcher: Option<Launcher>,
    /// Another engine to run, in place of difftest's.
    pub command: Option<Command>,
    /// The most that is recorded of it: rows times positions, and mebibytes on each rank.
    pub capture_tokens: Option<usize>,
    pub capture_mib: Option<usize>,
    /// Leaves its compilation and CUDA graphs on, so that only its logits can be recorded.
    pub keep_compiled: Option<bool>,
    /// Faults, as `--inject` spells them.
    pub inject: Vec<String>,
    /// Patterns of checkpoints that must be judged.
    pub require: Vec<String>,
    pub timeout: Option<Duration>,
    /// A recorded trace to judge, in place of running the engine.
    pub trace: Option<PathBuf>,
    /// Where to keep the engine's trace. No case file sets it: a case from someone else must not
    /// choose where files are written.
    pub save_trace: Option<PathBuf>,
    /// The verdict that the case should have. Running it does not look at this.
    pub expect: Option<Verdict>,
    /// Why `snapshot` runs the case only when it is named.
    pub skip: Option<String>,
}

impl Case {
    /// How the judge opens the model. `python` is the interpreter that a command recorded with.
    pub fn opening(&self, python: Option<PathBuf>) -> Opening {
        Opening {
            reference: self.reference.unwrap_or(ReferenceKind::Auto),
            trust_remote_code: self.trust_remote_code,
            python,
            wanted: Wanted {
                layers: self.layers.clone(),
                with_ends: false,
            },
        }
    }

    /// These settings, with those of `base` where they are unset. Lists are replaced whole.
    pub fn or(self, base: Self) -> Self {
        let list = |own: Vec<String>, base| if own.is_empty() { base } else { own };
        // A revision belongs to its model.
        let other_model = matches!((&self.model, &base.model), (Some(a), Some(b)) if a != b);
        Self {
            model: self.model.or(base.model),
            revision: self.revision.or(base.revision.filter(|_| !other_model)),
            reference: self.reference.or(base.reference),
            trust_remote_code: self.trust_remote_code,
            prompts: self.prompts.or(base.prompts),
            max_new_tokens: self.max_new_tokens.or(base.max_new_tokens),
            ignore_eos: self.ignore_eos.or(base.ignore_eos),
            padding: self.padding.or(base.padding),
            tp: self.tp.or(base.tp),
            dtype: self.dtype.or(base.dtype),
            activations: self.activations.or(base.activations),
            kv_cache: self.kv_cache.or(base.kv_cache),
            layers: self.layers.or(base.layers),
            effort: self.effort.or(base.effort),
            device: self.device.or(base.device),
            transport: self.transport.or(base.transport),
            launcher: self.launcher.or(base.launcher),
            command: self.command.or(base.command),
            capture_tokens: self.capture_tokens.or(base.capture_tokens),
            capture_mib: self.capture_mib.or(base.capture_mib),
            keep_compiled: self.keep_compiled.or(base.keep_compiled),
            inject: list(self.inject, base.inject),
            require: list(self.require, base.require),
            timeout: self.timeout.or(base.timeout),
            trace: self.trace.or(base.trace),
            save_trace: self.save_trace.or(base.save_trace),
            expect: self.expect.or(base.expect),
            skip: self.skip.or(base.skip),
        }
    }
}
