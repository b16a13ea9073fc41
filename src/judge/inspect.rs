//! What a trace holds, and how its names match a model's checkpoints. No value is judged.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use serde::Serialize;

use super::recording::Names;
use super::verdict::admit;
use crate::model::{Model, Opening};
use crate::outcome::VERSION;
pub use crate::reference::block;
use crate::reference::{self, Graph};
use crate::support::words::{self, count};
use crate::trace::{Inputs, Trace};

/// Finding the nearest checkpoint reads all of the model's, so only this many names get one.
const SUGGESTIONS: usize = 500;

#[derive(Serialize)]
pub struct Inspection {
    pub version: u32,
    pub metadata: BTreeMap<String, String>,
    /// The model that the names were matched against.
    pub model: Option<String>,
    pub world_size: usize,
    pub missing_ranks: Vec<usize>,
    pub finished_ranks: Vec<usize>,
    pub inputs: Vec<Tensor>,
    /// Checkpoints in execution order, then the other names.
    pub tensors: Vec<Tensor>,
    /// The model's checkpoints that the trace has under none of their names.
    pub not_recorded: Vec<String>,
    /// What keeps the trace from being judged.
    pub problems: Vec<String>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Tensor {
    pub name: String,
    /// `None` for an input, and without a model.
    pub matched: Option<bool>,
    pub nearest: Option<String>,
    pub ranks: Vec<usize>,
    /// Each distinct shape of a piece, as stored.
    pub shapes: BTreeSet<Vec<usize>>,
    pub formats: BTreeSet<String>,
    /// The first position of each piece.
    pub steps: BTreeSet<usize>,
}

pub fn inspect(
    folder: &Path,
    model: Option<&str>,
    revision: Option<&str>,
    opening: &Opening,
) -> Result<Inspection> {
    let trace = Trace::open(folder)?;
    if trace.is_empty() {
        bail!("{} holds no trace: {}", folder.display(), advice(folder));
    }
    let mut metadata: BTreeMap<_, _> = trace.metadata.header(0).into_iter().collect();
    metadata.retain(|key, _| !["rank", "difftest_trace"].contains(&key.as_str()));
    let inputs = Inputs::NAMES.iter().map(|name| describe(&trace, name));
    let names = trace.names().into_iter();
    let mut found = Inspection {
        version: VERSION,
        metadata,
        model: None,
        world_size: trace.world_size,
        missing_ranks: trace.missing_ranks(),
        finished_ranks: (0..trace.world_size)
            .filter(|&rank| trace.is_done(rank))
            .collect(),
        inputs: inputs.filter(|input| !input.ranks.is_empty()).collect(),
        tensors: names.map(|name| describe(&trace, name)).collect(),
        not_recorded: Vec::new(),
        problems: Vec::new(),
        notes: trace.notes.clone(),
    };
    if trace.inputs.input_ids.is_none() {
        let problem = "the trace has no input_ids: record the prompt's tokens on rank 0";
        found.problems.push(problem.to_owned());
    }
    if !found.missing_ranks.is_empty() {
        found.problems.push(format!(
            "{} left nothing: record every rank, or list those that write as recorded_ranks",
            words::ranks(&found.missing_ranks)
        ));
    }

    let model = match model {
        Some(name) => Ok(Model::open_as(name, revision, opening)?),
        None => own_model(&trace, revision, opening),
    };
    match model {
        Ok(model) => found.match_names(&model, &trace),
        Err(error) => found.notes.push(format!(
            "No name was matched: {error:#}. Name the model with --model."
        )),
    }
    Ok(found)
}

fn own_model(trace: &Trace, revision: Option<&str>, opening: &Opening) -> Result<Model> {
    let name = trace.metadata.model.as_deref().unwrap_or_default();
    ensure!(
        !name.is_empty(),
        "the trace does not say which model it is of"
    );
    Model::open_as(
        name,
        revision.or(trace.metadata.revision.as_deref()),
        opening,
    )
}

impl Inspection {
    fn match_names(&mut self, model: &Model, trace: &Trace) {
        let graph = reference::graph(&model.config);
        let (ids, names) = (graph.by_name(), Names::of(trace, &graph));
        let known: HashMap<&str, usize> = names
            .stored
            .iter()
            .map(|(own, stored)| (*stored, ids[own.as_str()]))
            .collect();
        self.model = Some(model.name.clone());
        let place = |tensor: &Tensor| known.get(tensor.name.as_str()).copied();
        self.tensors
            .sort_by_key(|tensor| place(tensor).unwrap_or(usize::MAX));
        let recorded: BTreeSet<_> = self.tensors.iter().filter_map(place).collect();
        let is_fused = |id: &usize| {
            graph.nodes[*id]
                .fused_in
                .as_deref()
                .is_some_and(|name| names.stored.contains_key(name))
        };
        let absent = (0..graph.nodes.len()).filter(|id| !recorded.contains(id) && !is_fused(id));
        self.not_recorded = absent.map(|id| graph.nodes[id].name().to_owned()).collect();

        let mut suggestions = 0..SUGGESTIONS;
        for tensor in &mut self.tensors {
            tensor.matched = Some(place(tensor).is_some());
            if place(tensor).is_none() && suggestions.next().is_some() {
                tensor.nearest = nearest(&tensor.name, &graph);
            }
        }
        if recorded.is_empty() {
            self.problems.push(format!(
                "no name is a checkpoint of {}: rename them with `difftest-capture convert --map`",
                model.name
            ));
        }
        let refusal = admit(model, trace).err();
        self.problems
            .extend(refusal.map(|error| format!("{error:#}")));
    }
}

fn describe(trace: &Trace, name: &str) -> Tensor {
    let mut tensor = Tensor {
        name: name.to_owned(),
        matched: None,
        nearest: None,
        ranks: Vec::new(),
        shapes: BTreeSet::new(),
        formats: BTreeSet::new(),
        steps: BTreeSet::new(),
    };
    for (rank, stored) in trace.stored(name) {
        tensor.ranks.push(rank);
        tensor.shapes.insert(stored.shape.clone());
        tensor.formats.insert(stored.element.to_string());
        tensor.steps.insert(stored.start);
    }
    tensor.ranks.dedup();
    tensor
}

/// The most similar checkpoint or input of the same block, if any is similar.
fn nearest(name: &str, graph: &Graph) -> Option<String> {
    let typed: String = name.to_lowercase().chars().take(120).collect();
    let checkpoints = graph.nodes.iter().flat_map(|node| &node.names);
    checkpoints
        .map(String::as_str)
        .chain(Inputs::NAMES)
        .filter(|other| block(other).is_none() || block(other) == block(name).or(Some(0)))
        .map(|other| {
            let likeness = strsim::normalized_levenshtein(&typed, &other.to_lowercase());
            (likeness, other)
        })
        .filter(|(likeness, _)| *likeness >= 0.5)
        .reduce(|best, next| if next.0 > best.0 { next } else { best })
        .map(|(_, other)| other.to_owned())
}

/// What to do with a folder that holds no trace, going by the files in and below it.
fn advice(folder: &Path) -> String {
    const MOST_ENTRIES: usize = 100_000;
    let mut dumps = HashMap::<String, usize>::new();
    let (mut pending, mut budget) = (vec![folder.to_owned()], 0..MOST_ENTRIES);
    while let Some(parent) = pending.pop() {
        let entries = fs::read_dir(&parent).into_iter().flatten().flatten();
        for (entry, _) in entries.zip(&mut budget) {
            let path = entry.path();
            let extension = path.extension().unwrap_or_default().to_string_lossy();
            let is_rank = ["rank0", "rank0.safetensors"].map(Path::new);
            if parent != folder && is_rank.iter().any(|name| path.ends_with(name)) {
                if Trace::open(&parent).is_ok_and(|trace| !trace.is_empty()) {
                    return format!("there is one in {}, so name that", parent.display());
                }
                pending.push(path);
            } else if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                pending.push(path);
            } else if ["pt", "pth", "npz", "npy", "safetensors"].contains(&&*extension) {
                *dumps.entry(format!(".{extension} file")).or_default() += 1;
            }
        }
    }
    if dumps.is_empty() {
        return "name the folder that holds rank0.safetensors or rank0/, or record one with the \
                Python package difftest-capture"
            .to_owned();
    }
    let mut kinds: Vec<_> = dumps.iter().map(|(kind, &n)| count(n, kind)).collect();
    kinds.sort();
    format!(
        "it has {}, but no tensors in a rank<N>.safetensors or rank<N>/. Make a trace of them \
         with `difftest-capture convert DUMPS TRACE`",
        kinds.join(", ")
    )
}
