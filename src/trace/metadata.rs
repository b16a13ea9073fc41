//! What a trace says of itself, in `trace.json` and in safetensors headers.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Map, Value, json};

use super::arithmetic::Arithmetic;
use super::pools::VERSION;
use super::stored::number;
use crate::support::dtype::{Dtype, Precision};
use crate::support::layers::Layers;
use crate::support::limits;

/// The `difftest_trace` of a file that holds all of its own values.
const PLAIN: usize = 1;

/// The header entry that marks a file as difftest's own, which a later run may replace.
pub const SIGNATURE: (&str, &str) = ("written_by", "difftest");
const MOST_NOTES: usize = 20;

/// How the engine chose `output_ids`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default)]
pub enum Decoding {
    Greedy,
    Sampled,
    #[default]
    Forced,
}

impl Decoding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Greedy => "greedy",
            Self::Sampled => "sampled",
            Self::Forced => "forced",
        }
    }
}

/// What a trace says of itself.
#[derive(Debug, Clone, PartialEq, Default)]
pub struct Metadata {
    pub model: Option<String>,
    pub revision: Option<String>,
    pub engine: Option<String>,
    pub world_size: Option<usize>,
    pub recorded_ranks: Option<Vec<usize>>,
    pub compute_dtype: Option<Precision>,
    pub weight_dtype: Option<Dtype>,
    pub arithmetic: Arithmetic,
    pub decoding: Decoding,
    /// The only blocks that were recorded.
    pub layers: Option<Layers>,
    /// The same in every file of one run, and in no other run's.
    pub run_id: Option<String>,
    /// The writer marks each rank that finishes, so one without the mark did not.
    pub marks_done: bool,
    /// Why the writer holds that the run must not pass, such as that it had to stop recording.
    pub doubts: Vec<String>,
}

impl Metadata {
    /// The strings of a safetensors header of `rank`.
    pub fn header(&self, rank: usize) -> HashMap<String, String> {
        let ranks = self.recorded_ranks.as_ref();
        let doubts = Some(&self.doubts).filter(|doubts| !doubts.is_empty());
        [
            ("difftest_trace", Some(PLAIN.to_string())),
            ("rank", Some(rank.to_string())),
            ("model", self.model.clone()),
            ("revision", self.revision.clone()),
            ("engine", self.engine.clone()),
            ("world_size", self.world_size.map(|n| n.to_string())),
            ("recorded_ranks", ranks.map(|ranks| format!("{ranks:?}"))),
            ("compute_dtype", self.compute_dtype.map(|p| p.to_string())),
            ("weight_dtype", self.weight_dtype.map(|d| d.to_string())),
            ("layers", self.layers.as_ref().map(Layers::to_string)),
            ("run_id", self.run_id.clone()),
            ("marks_done", self.marks_done.then(|| true.to_string())),
            ("doubts", doubts.map(|doubts| json!(doubts).to_string())),
            ("decoding", Some(self.decoding.name().to_owned())),
        ]
        .into_iter()
        .filter_map(|(key, value)| Some((key.to_owned(), value?)))
        .chain(self.arithmetic.0.clone())
        .collect()
    }
}

/// Gathers the metadata of a trace's files, which must agree.
#[derive(Default)]
pub struct Collector {
    pub metadata: Metadata,
    /// What the writer wants the user to know.
    pub notes: Vec<String>,
    /// For each key, its value in one spelling and the first file that gave it.
    seen: HashMap<String, (String, PathBuf)>,
}

impl Collector {
    /// Adds `trace.json`, and returns the keys in it that mean nothing.
    pub fn add_json(&mut self, path: &Path) -> Result<Vec<String>> {
        let read = || -> Result<Map<String, Value>> {
            let file = File::open(path)?;
            ensure!(
                file.metadata()?.len() <= limits::HEADER_BYTES,
                "it is over the limit of {} bytes",
                limits::HEADER_BYTES
            );
            let mut bytes = Vec::new();
            file.take(limits::HEADER_BYTES).read_to_end(&mut bytes)?;
            Ok(serde_json::from_str(&crate::support::text::decode(
                &bytes,
            )?)?)
        };
        let table = read().map_err(|error| {
            let path = path.display();
            anyhow!("cannot read {path}: {error}. It should hold one JSON object of metadata")
        })?;
        self.add(path, None, &table)
    }

    /// Adds the table of a file that belongs to `rank`, and returns the keys that mean nothing.
    pub fn add(
        &mut self,
        path: &Path,
        rank: Option<usize>,
        table: &Map<String, Value>,
    ) -> Result<Vec<String>> {
        let mut unknown = Vec::new();
        // The version first: in a newer format, any other key may have changed its meaning.
        let (version, rest): (Vec<_>, Vec<_>) =
            table.iter().partition(|(key, _)| *key == "difftest_trace");
        for (key, value) in version.into_iter().chain(rest) {
            let text = match value {
                Value::Null => continue,
                Value::String(text) => text.trim().to_owned(),
                other => other.to_string(),
            };
            // Python's `str(None)`, since a header holds only strings.
            if text.is_empty() || text == "None" {
                continue;
            }
            let set = self.set(key, &text, rank);
            match set.with_context(|| format!("{key} in {}", path.display()))? {
                Said::Shared(value) => self.agree(key, value, path)?,
                Said::Own => {}
                Said::Nothing => unknown.push(key.clone()),
            }
        }
        Ok(unknown)
    }

    fn set(&mut self, key: &str, text: &str, rank: Option<usize>) -> Result<Said> {
        let metadata = &mut self.metadata;
        let precision = || text.parse::<Precision>().map_err(anyhow::Error::msg);
        let shared = match key {
            "difftest_trace" => {
                let version = count(text)?;
                ensure!(
                    version <= VERSION,
                    "the trace has format version {version}, which is newer than the version \
                     {VERSION} that this difftest reads: upgrade difftest"
                );
                ensure!(version > 0, "there is no version 0: write {PLAIN}");
                return Ok(Said::Own);
            }
            "rank" => {
                let said = count(text)?;
                if let Some(rank) = rank.filter(|&rank| rank != said) {
                    bail!("it is {said}, but the file is named for rank {rank}: correct either");
                }
                return Ok(Said::Own);
            }
            "engine" => {
                metadata.engine.get_or_insert_with(|| text.to_owned());
                return Ok(Said::Own);
            }
            "run_id" => {
                metadata.run_id.get_or_insert_with(|| text.to_owned());
                return Ok(Said::Own);
            }
            "marks_done" => {
                let marks = text.to_lowercase().parse::<bool>();
                metadata.marks_done |=
                    marks.with_context(|| format!("{text:?} is not true or false"))?;
                return Ok(Said::Own);
            }
            // difftest's own engine has always marked its ranks.
            key if (key, text) == SIGNATURE => {
                metadata.marks_done = true;
                return Ok(Said::Own);
            }
            "notes" => {
                add_sentences(&mut self.notes, text);
                return Ok(Said::Own);
            }
            "doubts" => {
                add_sentences(&mut metadata.doubts, text);
                return Ok(Said::Own);
            }
            "model" => metadata.model.insert(text.to_owned()).clone(),
            "layers" => metadata.layers.insert(text.parse()?).to_string(),
            "revision" => metadata.revision.insert(text.to_owned()).clone(),
            "world_size" => {
                let size = count(text)?;
                ensure!(
                    (1..=limits::RANKS).contains(&size),
                    "it is {text}, and must be from 1 to the limit of {} ranks",
                    limits::RANKS
                );
                metadata.world_size.insert(size).to_string()
            }
            "recorded_ranks" => format!("{:?}", metadata.recorded_ranks.insert(ranks(text)?)),
            "compute_dtype" => metadata.compute_dtype.insert(precision()?).to_string(),
            "weight_dtype" => {
                let precision = precision().context(
                    "for quantised weights, leave this key out and give their checkpoint as --model",
                )?;
                ensure!(
                    precision != Precision::Tf32,
                    "weights are not held in tf32: use bf16, f16 or f32"
                );
                let dtype = precision.storage();
                metadata.weight_dtype.insert(dtype).to_string()
            }
            "decoding" => {
                metadata.decoding = [Decoding::Greedy, Decoding::Sampled, Decoding::Forced]
                    .into_iter()
                    .find(|decoding| text.eq_ignore_ascii_case(decoding.name()))
                    .with_context(|| {
                        format!("{text:?} is unknown: use greedy, sampled or forced")
                    })?;
                metadata.decoding.name().to_owned()
            }
            key if Arithmetic::has_key(key) => {
                metadata.arithmetic.set(key, text)?;
                text.to_owned()
            }
            _ => return Ok(Said::Nothing),
        };
        Ok(Said::Shared(shared))
    }

    fn agree(&mut self, key: &str, value: String, path: &Path) -> Result<()> {
        match self.seen.entry(key.to_owned()) {
            Entry::Vacant(entry) => {
                entry.insert((value, path.to_owned()));
            }
            Entry::Occupied(entry) => {
                let (first, source) = entry.get();
                ensure!(
                    *first == value,
                    "{key} is {first} in {}, but {value} in {}: correct one, and keep one run in \
                     a folder",
                    source.display(),
                    path.display()
                );
            }
        }
        Ok(())
    }
}

/// What a key turned out to say.
enum Said {
    /// Something of the whole run, in one spelling.
    Shared(String),
    /// Something that may differ from file to file.
    Own,
    Nothing,
}

/// `text` is one sentence, or a JSON list of them.
fn add_sentences(kept: &mut Vec<String>, text: &str) {
    for sentence in serde_json::from_str(text).unwrap_or_else(|_| vec![text.to_owned()]) {
        if kept.len() < MOST_NOTES && !kept.contains(&sentence) {
            kept.push(sentence);
        }
    }
}

fn count(text: &str) -> Result<usize> {
    number(text.strip_suffix(".0").unwrap_or(text))
        .with_context(|| format!("{text:?} is not a whole number: write one, such as 1"))
}

/// Ranks as JSON, Python or a person would list them.
fn ranks(text: &str) -> Result<Vec<usize>> {
    let words = text.split(|c: char| c.is_whitespace() || "[](),\"'".contains(c));
    let words = words.filter(|word| !word.is_empty());
    let mut ranks = words.map(count).collect::<Result<Vec<_>>>()?;
    ranks.sort_unstable();
    ranks.dedup();
    ensure!(
        ranks.last().is_some_and(|&rank| rank < limits::RANKS),
        "list at least one rank, each below the limit of {}",
        limits::RANKS
    );
    Ok(ranks)
}
