//! Weights in safetensors files.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::architecture::{HEAD, STORED_HEAD, Tying};
use super::config::Config;
use super::decoded::Decoded;
use super::files::{CONFIG, read_settings, weight_files};
use super::quantised;
use super::slots::{Role, Slot, slots};
use super::stored::{Archive, Tensor};
use super::wanted::Wanted;
use super::weights::{Rows, Source, Weights};

/// The rows of a stored matrix from `first_row` on.
pub struct Stored {
    pub tensor: Tensor,
    pub first_row: usize,
    pub width: usize,
}

impl Source for Stored {
    fn read(&self, rows: Range<usize>, columns: Range<usize>, out: &mut [f32]) -> Result<()> {
        let start = |row: usize| (self.first_row + row) * self.width + columns.start;
        if columns.len() == self.width {
            return self.tensor.widen(start(rows.start), out);
        }
        let mut rows = rows.zip(out.chunks_exact_mut(columns.len()));
        rows.try_for_each(|(row, out)| self.tensor.widen(start(row), out))
    }
}

pub fn open_weights(folder: &Path, config: &Config, wanted: &Wanted) -> Result<Weights> {
    let archives: Vec<_> = (weight_files(folder, wanted)?.iter())
        .map(|file| Archive::open(&folder.join(file)))
        .collect::<Result<_>>()?;
    let decoded = quantised::open(folder, &read_settings(folder)?, wanted)?;
    find_weights(folder, config, &decoded, &archives, wanted)
}

/// Checks the name and shape of every wanted weight that the config calls for.
pub fn find_weights(
    folder: &Path,
    config: &Config,
    decoded: &Decoded,
    archives: &[Archive],
    wanted: &Wanted,
) -> Result<Weights> {
    let find = |name: &str, slot: &Slot| -> Result<Option<Arc<dyn Source>>> {
        let first_row = slot.part_of.as_ref().map_or(0, |fused| fused.rows.start);
        let shape = slot.stored().1;
        if let Some(tensor) = decoded.tensors.get(name) {
            ensure!(
                tensor.shape == shape,
                "{name} in {folder:?} has shape {:?}, but the model's settings call for {shape:?}",
                tensor.shape
            );
            let source = Arc::clone(&tensor.source);
            return Ok(Some(Arc::new(Rows {
                source,
                first: first_row,
            })));
        }
        let mut found = archives.iter().map(|file| file.tensor(name, &shape));
        let tensor = found.find_map(Result::transpose).transpose()?;
        Ok(tensor.map(|tensor| {
            Arc::new(Stored {
                tensor,
                first_row,
                width: slot.shape[1],
            }) as _
        }))
    };

    let (mut weights, tying, mut head_is_table) = (Weights::default(), config.head.tying, false);
    for slot in slots(config)
        .into_iter()
        .filter(|slot| wanted.has(&slot.name))
    {
        let name = slot.stored().0;
        let source = match slot.role {
            // Of tensors that share memory, safetensors keeps one name, and writers differ in which.
            Role::Embedding => {
                let mut tables = config.tables.iter().map(|table| find(table, &slot));
                let table = tables.find_map(Result::transpose).transpose()?;
                head_is_table = table.is_none() && tying != Tying::Untied;
                if head_is_table {
                    find(HEAD, &slot)?
                } else {
                    table
                }
            }
            Role::Head if tying != Tying::Untied => {
                let table = weights.source(config.embedding())?;
                match (
                    find(HEAD, &slot).map(|own| own.filter(|_| !head_is_table)),
                    tying,
                ) {
                    (own, Tying::IfAbsent) => own?.or(Some(table)),
                    (Ok(Some(own)), _) => {
                        weights.insert(STORED_HEAD, slot.shape, own);
                        Some(table)
                    }
                    // A tied model does without a head that does not fit.
                    _ => Some(table),
                }
            }
            _ => find(name, &slot)?,
        };
        let source = source.with_context(|| {
            let class = match config.start_token {
                Some(_) => "AutoModelForSeq2SeqLM",
                None => "AutoModelForCausalLM",
            };
            format!(
                "the weights in {folder:?} lack {name}, which {CONFIG} calls for: save the whole \
                 {class}, with its own {CONFIG}"
            )
        })?;
        weights.insert(&slot.name, slot.shape, source);
    }
    weights.cache = decoded.cache.clone();
    Ok(weights)
}
