//! A model that holds only some of its weights, or some of their rows.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::stored::Archive;
use super::weights::Source;
use super::{Config, Model, Weights, folder, layout};

/// Weights by name, each with the rows that are meant, in rising order; `None` for all.
pub type Selection = BTreeMap<String, Option<Vec<usize>>>;

impl Model {
    /// The selected weights from `file`, where each is a matrix, and the config in `folder`.
    pub fn open_part(
        name: &str,
        folder: &Path,
        file: &Path,
        selection: &Selection,
    ) -> Result<Self> {
        let config = Config::open(folder)?;
        let archive = Archive::open(file)?;
        let mut weights = HashMap::new();
        for slot in layout::slots(&config) {
            let Some(rows) = selection.get(&slot.name) else {
                continue;
            };
            let shape = [rows.as_ref().map_or(slot.shape[0], Vec::len), slot.shape[1]];
            let tensor = archive.tensor(&slot.name, &shape)?;
            let tensor = tensor.with_context(|| format!("{file:?} lacks {}", slot.name))?;
            let source = match rows {
                Some(rows) => Source::Rows(rows.clone(), tensor),
                None => Source::Stored(tensor),
            };
            weights.insert(slot.name, (slot.shape, source));
        }
        Ok(Self {
            name: name.to_owned(),
            revision: None,
            config,
            weights: Weights::new(weights),
            tokenizer: None,
        })
    }

    /// Checks that the model has the selected weights, and forgets the others.
    pub fn keep_only(&mut self, selection: &Selection) -> Result<()> {
        for (name, rows) in selection {
            let [height, _] = self.weights.shape(name)?;
            let rows = rows.as_deref().unwrap_or_default();
            ensure!(
                rows.is_sorted_by(|a, b| a < b) && rows.last().is_none_or(|&last| last < height),
                "the rows listed for {name} must rise, and stay below {height}"
            );
        }
        (self.weights.sources).retain(|name, _| selection.contains_key(name));
        Ok(())
    }
}

impl Config {
    /// Reads the `config.json` of a folder.
    pub fn open(folder: &Path) -> Result<Self> {
        Ok(folder::read_config(folder)?.0)
    }
}
