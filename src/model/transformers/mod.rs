//! A model of any family, computed by transformers in a Python process: see tools/worker.

mod outline;
mod worker;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use ndarray::{Array2, ArrayView2};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::architecture::{HEAD, Head, Tying};
use super::config::{Config, Sizes};
use super::decoded::{Decoded, Quantised};
use super::files::{CONFIG, read_settings, weight_files, with_end_tokens};
use super::open::Opening;
use super::quantised;
use super::weights::{Part, Source, Weights, read_whole};
use crate::support::dtype::Dtype;
use crate::support::signals::Scratch;
pub use outline::{Module, ModuleOp, Outline};
pub use worker::Need;
use worker::{Answer, Worker};

/// The suffix of a weight that the model holds as `[inputs, outputs]`.
const TRANSPOSED: &str = ".T";

pub struct Transformers {
    pub outline: Outline,
    worker: Worker,
    decoded: Decoded,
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
    /// The worker asks for the inputs of products, and for those of attention.
    pub quantises_inputs: bool,
    pub quantises_cache: bool,
    pub scales: Option<ScaleChange>,
}

/// A suspected mistake in the scales of experts.
#[derive(Clone, Copy, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum ScaleChange {
    Inverted,
    /// Each shard, `of` so many, has those of the one that comes `by` before it.
    Shifted {
        by: isize,
        of: usize,
        weights: ExpertWeights,
    },
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ExpertWeights {
    All,
    Inward,
    Outward,
}

/// Answers the worker's needs of tensors, and leaves any other to `other`.
fn serving<'a>(
    decoded: &'a Decoded,
    other: Option<&'a Answer>,
) -> impl Fn(Need, Array2<f32>) -> Result<Array2<f32>> + 'a {
    move |need, given| match (need, other) {
        (Need::Tensor(name, part), _) => {
            let tensor = decoded
                .tensors
                .get(&name)
                .context("no tensor has that name")?;
            read_whole(&*tensor.source, part, tensor.matrix_shape())
                .with_context(|| format!("cannot read {name}"))
        }
        (need, Some(other)) => other(need, given),
        (_, None) => bail!("the worker asked for a quantiser out of turn"),
    }
}

impl Transformers {
    /// `inputs` and the result are `[B·T, C]`.
    pub fn replay(
        &self,
        request: &Request<impl Serialize>,
        inputs: &[ArrayView2<f32>],
        quantise: &Answer,
    ) -> Result<Array2<f32>> {
        self.worker.matrix(
            "node",
            request,
            inputs,
            &serving(&self.decoded, Some(quantise)),
        )
    }

    /// Of a decoded tensor, by its name in the files.
    pub fn quantised(&self, name: &str) -> Option<&Quantised> {
        self.decoded.tensors.get(name)?.source.quantised()
    }

    /// By the model's own forward pass in f32, from position `first` on: `[B·(T − first), V]`.
    pub fn logits(&self, run: &Pass, first: usize) -> Result<Array2<f32>> {
        let request = json!({"run": run, "first": first});
        self.worker
            .matrix("logits", &request, &[], &serving(&self.decoded, None))
    }

    /// Those of the named modules that a `change` of the config, as in [`Request`], makes others.
    pub fn changed(&self, run: &Pass, change: &str, names: &[&str]) -> Result<Vec<String>> {
        let request = json!({"run": run, "change": change, "names": names});
        self.worker
            .value("changed", &request, &serving(&self.decoded, None))
    }

    /// The text model's settings as transformers reads them, and its class's defaults.
    pub fn settings(&self) -> Result<[Map<String, Value>; 2]> {
        self.worker
            .value("settings", &json!({}), &serving(&self.decoded, None))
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
        "files": weight_files(folder, &Default::default())?,
        "source": source,
        "revision": revision,
        "trust": opening.trust_remote_code,
    });
    let decoded = quantised::open(folder, &stated, &Default::default())?;
    let (config, weights) = start(place, stated, decoded, opening)?;
    Ok((with_end_tokens(config, folder), weights))
}

/// A model with these settings of `config.json`, all of whose tensors are decoded.
pub(super) fn open_decoded(
    stated: Map<String, Value>,
    decoded: Decoded,
    opening: &Opening,
) -> Result<(Config, Weights)> {
    let folder = Scratch::new()?;
    fs::write(folder.path().join(CONFIG), json!(stated).to_string())?;
    let place = json!({"folder": folder.path(), "files": [], "source": "", "revision": null, "trust": false});
    start(place, stated, decoded, opening)
}

fn start(
    mut place: Value,
    stated: Map<String, Value>,
    decoded: Decoded,
    opening: &Opening,
) -> Result<(Config, Weights)> {
    let shapes = decoded
        .tensors
        .iter()
        .map(|(name, x)| (name, (&x.shape, x.is_transposed)));
    (place["decoded"], place["replaced"]) =
        (json!(BTreeMap::from_iter(shapes)), json!(decoded.replaced));
    let worker = Worker::start(opening)?;
    let outline: Outline = worker.value("open", &place, &serving(&decoded, None))?;
    outline.check()?;
    let vocab_size = outline.nodes.last().map_or(0, |logits| logits.width);
    let is_token = |token: &u32| (*token as usize) < vocab_size;
    ensure!(
        outline.start_token.iter().all(is_token),
        "decoder_start_token_id is outside the vocabulary of {vocab_size}: correct config.json"
    );
    let eos_tokens = Vec::from_iter(outline.eos_tokens.iter().copied().filter(is_token));
    let pad_token = outline.pad_token.filter(is_token);
    let model = Arc::new(Transformers {
        outline,
        worker,
        decoded,
    });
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
    Ok((config, weights(&model)))
}

fn weights(model: &Arc<Transformers>) -> Weights {
    let mut weights = Weights::default();
    weights.cache = model.decoded.cache.clone();
    for (name, &[rows, columns]) in &model.outline.weights {
        let origin = model.outline.origins.get(name);
        let tensor =
            origin.and_then(|(name, is_whole)| Some((model.decoded.tensors.get(name)?, *is_whole)));
        let about = tensor
            .and_then(|(tensor, _)| tensor.source.quantised())
            .cloned();
        let served = |name: &str| {
            let (model, name) = (Arc::clone(model), name.to_owned());
            Arc::new(Served {
                model,
                name,
                about: about.clone(),
            })
        };
        let source = match tensor {
            Some((tensor, true)) if tensor.matrix_shape() == [rows, columns] => {
                Arc::clone(&tensor.source)
            }
            _ => served(name),
        };
        weights.insert(name, [rows, columns], source);
        let name = [name, TRANSPOSED].concat();
        weights.insert(&name, [columns, rows], served(&name));
    }
    weights
}

/// A weight by the name, and in the form, that transformers gives it as it loads the files.
struct Served {
    model: Arc<Transformers>,
    name: String,
    about: Option<Quantised>,
}

impl Source for Served {
    fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32]) -> Result<()> {
        self.read_part(Part::Values, rows, columns, out)
    }

    fn quantised(&self) -> Option<&Quantised> {
        self.about.as_ref()
    }

    fn read_part(
        &self,
        part: Part,
        rows: Range<usize>,
        columns: Range<usize>,
        out: &mut [f32],
    ) -> Result<()> {
        let [rows, columns] = [rows, columns].map(|range| [range.start, range.end]);
        let request = json!({"name": self.name, "part": part, "rows": rows, "columns": columns});
        let block = self.model.worker.matrix(
            "weight",
            &request,
            &[],
            &serving(&self.model.decoded, None),
        )?;
        let values = block.as_slice().filter(|values| values.len() == out.len());
        out.copy_from_slice(values.context("transformers gave a block of another size")?);
        Ok(())
    }
}
