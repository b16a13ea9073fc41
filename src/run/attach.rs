//! Has a command's Python processes record themselves, with the capture package that the binary
//! carries. They and difftest share a scratch folder:
//!
//! | Entry | Written by | Holds |
//! |---|---|---|
//! | `settings.json` | difftest | the limits, and what to send to a server |
//! | `started` | any Python process | nothing |
//! | `seen/`, `hints/`, `changes/` | the capture | a sentence in each file |
//! | `importer`, `recorder` | the capture | a link to an interpreter that imported, or recorded, an engine |
//! | `served` | a server that has answered | nothing |

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::case::{self, Case, Prompts};
use crate::launch::{self, Echo, Status};
use crate::support::python;
use crate::support::signals::Scratch;

pub struct Attachment {
    _package: Scratch,
    shared: PathBuf,
    /// The command's `PYTHONPATH`.
    pub python_path: OsString,
}

impl Attachment {
    /// `trace` is the absolute path of the folder that the command is told to write into.
    pub fn new(case: &Case, trace: &Path) -> Result<Self> {
        let package = python::unpack("difftest_capture")?;
        let root = std::path::absolute(package.path())?;
        let shared = root.join("run");
        let settings = json!({
            "trace": trace.to_string_lossy(),
            "parent": std::process::id(),
            "tokens": case.capture_tokens.unwrap_or(case::DEFAULT_CAPTURE_TOKENS),
            "mebibytes": case.capture_mib.unwrap_or(case::DEFAULT_CAPTURE_MIB),
            "keep_compiled": case.keep_compiled.unwrap_or(false),
            "layers": case.layers.as_ref().map(|layers| layers.blocks()),
            "prompts": match &case.prompts {
                Some(Prompts::Texts(texts)) => json!(texts),
                Some(Prompts::Tokens(rows)) => json!(rows),
                None => json!(case::DEFAULT_PROMPTS),
            },
            "has_prompts": case.prompts.is_some(),
            "max_new_tokens": case.max_new_tokens.unwrap_or(case::DEFAULT_NEW_TOKENS),
            "ignore_eos": case.ignore_eos.unwrap_or(false),
        });
        (["seen", "hints", "changes"].iter())
            .try_for_each(|topic| fs::create_dir_all(shared.join(topic)))
            .and_then(|()| fs::write(shared.join("settings.json"), settings.to_string()))
            .with_context(|| {
                format!("cannot write {shared:?} (set TMPDIR to a folder with room)")
            })?;

        let mut python_path = root.join("difftest_capture/_attach/site").into_os_string();
        // An empty entry would put the working directory on the path.
        if let Some(own) = env::var_os("PYTHONPATH").filter(|own| !own.is_empty()) {
            python_path.push(":");
            python_path.push(own);
        }
        Ok(Self {
            _package: package,
            shared,
            python_path,
        })
    }

    /// Whether a server has answered the prompts, and is now to be stopped.
    pub fn has_served(&self) -> bool {
        self.shared.join("served").exists()
    }

    pub fn has_recorded(&self) -> bool {
        self.link("recorder").is_some()
    }

    /// The Python that recorded this run, or else one that imported an engine in it.
    pub fn interpreter(&self) -> Option<PathBuf> {
        self.link("recorder").or_else(|| self.link("importer"))
    }

    /// Makes the trace of what was recorded, if anything was. `environment` sets the variables that
    /// the command had.
    pub fn finish(
        &self,
        environment: &[(&str, &OsStr)],
        has_ended_well: bool,
        timeout: Duration,
    ) -> Result<()> {
        let Some(interpreter) = self.link("recorder") else {
            return Ok(());
        };
        let mut python = Command::new(interpreter);
        python.args(["-m", "_difftest._attach.finish"]);
        python.args(has_ended_well.then_some("ended-well"));
        python.envs(environment.iter().copied());
        python.current_dir(&self.shared);
        let start = Instant::now();
        let ended = launch::run(python, Echo::Off, || start.elapsed() > timeout)?;
        let status = ended.status.context("it did not end within --timeout")?;
        let cause = ended.stderr.lines().next_back().unwrap_or_default();
        ensure!(status == Status::SUCCESS, "Python {status}: {cause}");
        Ok(())
    }

    /// What was seen of a command that left no tensors, and what to do.
    pub fn why_nothing(&self) -> Vec<String> {
        let mut told = ["seen", "hints"].into_iter().map(|x| self.sentences(x));
        if let Some(sentences) = told.find(|sentences| !sentences.is_empty()) {
            return sentences;
        }
        let reason = match self.shared.join("started").exists() {
            true => {
                "Python ran, but loaded no model with transformers, vLLM or SGLang. If it starts the engine in another process, pass PYTHONPATH on to that."
            }
            false => {
                "No process of Python 3.10 or later took up the capture. It comes through PYTHONPATH: add to that variable without replacing it, leave out Python's -E, -I and -S, and run difftest inside any container."
            }
        };
        vec![reason.to_owned()]
    }

    /// What the capture changed in the engine's settings.
    pub fn changes(&self) -> Vec<String> {
        self.sentences("changes")
    }

    fn link(&self, name: &str) -> Option<PathBuf> {
        fs::read_link(self.shared.join(name)).ok()
    }

    fn sentences(&self, topic: &str) -> Vec<String> {
        let files = fs::read_dir(self.shared.join(topic)).into_iter().flatten();
        let texts = files.filter_map(|file| fs::read_to_string(file.ok()?.path()).ok());
        let mut sentences = Vec::from_iter(texts.filter(|text| !text.is_empty()));
        sentences.sort();
        sentences
    }
}
