//! A model of any family, computed by transformers in a Python process: see tools/worker.

mod outline;
mod worker;

use std::fmt;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ndarray::{Array2, ArrayView2};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::architecture::{HEAD, Head, Tying};
use super::config::{Config, Sizes};
use super::files::{read_settings, weight_files, with_end_tokens};
use super::open::Opening;
use super::weights::{Source, Weights};
use crate::support::dtype::Dtype;
pub use outline::{Module, ModuleOp, Outline};
use worker::Worker;

/// The suffix of a weight that the model holds as `[inputs, outputs]`.
const TRANSPOSED: &str = ".T";

pub struct Transformers {
    pub outline: Outline,
    worker: Worker,
}

/// One forward pass.
#[derive(Serialize)]
pub struct Pass {
    /// For each stack, its rows of tokens. One at padding is given as -1 less its id.
    pub tokens: Vec<Vec<Vec<i64>>>,
    /// The model is given no `position_ids`.
    pub own_positions: bool,
    /// The format that the model is loaded in, which tells what transformers keeps in f32.
    pub compute: Dtype,
    pub weights: Dtype,
    /// Attention keeps its running sum over the keys in f16.
    pub sums_in_f16: bool,
}

/// One replay of a module.
#[derive(Serialize)]
pub struct Request<'a, J: Serialize> {
    pub name: &'a str,
    pub run: &'a Pass,
    /// A JSON object of settings that replace the config's.
    pub change: Option<&'a str>,
    pub jitter: Option<J>,
    /// `[rank, ranks]`, for a rank's term of experts that tensor parallelism cuts.
    pub share: Option<[usize; 2]>,
}

impl Transformers {
    /// `inputs` and the result are `[B·T, C]`.
    pub fn replay(
        &self,
        request: &Request<impl Serialize>,
        inputs: &[ArrayView2<f32>],
    ) -> Result<Array2<f32>> {
        self.worker.matrix("node", request, inputs)
    }

    /// By the model's own forward pass in f32, from position `first` on: `[B·(T − first), V]`.
    pub fn logits(&self, run: &Pass, first: usize) -> Result<Array2<f32>> {
        let request = json!({"run": run, "first": first});
        self.worker.matrix("logits", &request, &[])
    }

    /// Those of the named modules that a `change` of the config, as in [`Request`], makes others.
    pub fn changed(&self, run: &Pass, change: &str, names: &[&str]) -> Result<Vec<String>> {
        let request = json!({"run": run, "change": change, "names": names});
        self.worker.value("changed", &request)
    }

    /// The text model's settings as transformers reads them, and its class's defaults.
    pub fn settings(&self) -> Result<[Map<String, Value>; 2]> {
        self.worker.value("settings", &json!({}))
    }
}

impl fmt::Debug for Transformers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "transformers {}", self.outline.version)
    }
}

impl PartialEq for Transformers {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

/// `source` and `revision` say where the model in `folder` came from, and so where its code is.
pub(super) fn open(
    folder: &Path,
    source: &str,
    revision: Option<&str>,
    opening: &Opening,
) -> Result<(Config, Weights)> {
    let mut stated = read_settings(folder)?;
    stated.remove("_name_or_path");
    let place = json!({
        "folder": std::path::absolute(folder)?,
        "files": weight_files(folder)?,
        "source": source,
        "revision": revision,
        "trust": opening.trust_remote_code,
    });
    let worker = Worker::start(opening)?;
    let outline: Outline = worker.value("open", &place)?;
    outline.check()?;
    let vocab_size = outline.nodes.last().map_or(0, |logits| logits.width);
    let is_token = |token: &u32| (*token as usize) < vocab_size;
    ensure!(
        outline.start_token.iter().all(is_token),
        "decoder_start_token_id is outside the vocabulary of {vocab_size}: correct config.json"
    );
    let eos_tokens = Vec::from_iter(outline.eos_tokens.iter().copied().filter(is_token));
    let pad_token = outline.pad_token.filter(is_token);
    let model = Arc::new(Transformers { outline, worker });
    let config = Config {
        // The other sizes and the layers are for difftest's own graph and engine.
        sizes: Sizes {
            vocab_size,
            ..Sizes::default()
        },
        tables: &[],
        stacks: Vec::new(),
        head: Head {
            weight: HEAD,
            tying: Tying::Untied,
            scale: 1.0,
            soft_cap: None,
        },
        start_token: model.outline.start_token,
        prompt_suffix: None,
        pad_token: pad_token.or(eos_tokens.first().copied()).unwrap_or(0),
        eos_tokens,
        unread_window: None,
        readings: Vec::new(),
        transformers: Some(Arc::clone(&model)),
        stated,
    };
    Ok((with_end_tokens(config, folder), weights(&model)))
}

fn weights(model: &Arc<Transformers>) -> Weights {
    let mut weights = Weights::default();
    for (name, &[rows, columns]) in &model.outline.weights {
        for (name, shape) in [
            (name.clone(), [rows, columns]),
            ([name, TRANSPOSED].concat(), [columns, rows]),
        ] {
            let source = Served(Arc::clone(model), name.clone());
            weights.insert(&name, shape, Arc::new(source));
        }
    }
    weights
}

/// A weight by the name, and in the form, that transformers gives it as it loads the files.
struct Served(Arc<Transformers>, String);

impl Source for Served {
    fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32]) -> Result<()> {
        let [rows, columns] = [rows, columns].map(|range| [range.start, range.end]);
        let request = json!({"name": self.1, "rows": rows, "columns": columns});
        let block = self.0.worker.matrix("weight", &request, &[])?;
        let values = block.as_slice().filter(|values| values.len() == out.len());
        out.copy_from_slice(values.context("transformers gave a block of another size")?);
        Ok(())
    }
}
