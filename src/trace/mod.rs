//! Reading and writing traces: what an engine computed in one run.

mod arithmetic;
mod compact;
mod destination;
mod folder;
mod inputs;
mod metadata;
mod npy;
mod piece;
mod pools;
mod safetensors;
mod stored;
mod tensors;
#[cfg(test)]
mod tests;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ndarray::Array3;

use folder::Rank;
use piece::check_follows;
use stored::Stored;

pub use compact::compact;
pub use destination::{Destination, LITTER, lock};
pub use inputs::Inputs;
pub use metadata::{Decoding, Metadata};
pub use piece::{Axes, HeadAxis, Piece};
pub use tensors::Tensors;
pub use writer::RankWriter;

/// An index of a trace folder. Values stay on disk until they are read.
#[derive(Debug)]
pub struct Trace {
    pub metadata: Metadata,
    pub inputs: Inputs,
    /// As declared, or else one more than the highest rank present.
    pub world_size: usize,
    /// What the user should know of the files, such as a torn one that was skipped.
    pub notes: Vec<String>,
    ranks: BTreeMap<usize, Rank>,
    /// This run's, in order.
    files: Vec<PathBuf>,
    /// One more than the highest number of a pool.
    pools: u32,
}

impl Trace {
    pub fn open(folder: &Path) -> Result<Self> {
        let folder::Index {
            ranks,
            metadata,
            notes,
            files,
            pools,
        } = folder::index(folder)?;
        let named = ranks.keys().chain(metadata.recorded_ranks.iter().flatten());
        let is_current = |rank: &&usize| ranks.get(rank).is_none_or(|rank| !rank.has_other_run);
        let highest = named.filter(is_current).copied().max().unwrap_or(0);
        let world_size = metadata.world_size.unwrap_or(highest + 1);
        ensure!(
            highest < world_size,
            "{} has a rank {highest}, but its world_size is {world_size} and ranks count from 0: \
             correct the metadata, or remove what an earlier run left there",
            folder.display()
        );
        Ok(Self {
            metadata,
            inputs: Inputs::read(ranks.values())?,
            world_size,
            notes,
            ranks,
            files,
            pools,
        })
    }

    /// Ranks that were meant to write and left nothing.
    pub fn missing_ranks(&self) -> Vec<usize> {
        let recorded = self.metadata.recorded_ranks.as_ref();
        (0..self.world_size)
            .filter(|rank| recorded.is_none_or(|ranks| ranks.contains(rank)))
            .filter(|rank| self.ranks.get(rank).is_none_or(|r| r.tensors.is_empty()))
            .collect()
    }

    /// The inputs that one rank recorded.
    pub fn inputs_of(&self, rank: usize) -> Result<Inputs> {
        Inputs::read(self.ranks.get(&rank).into_iter())
    }

    /// Ranks with files of an earlier run, which were left out.
    pub fn ranks_of_other_runs(&self) -> Vec<usize> {
        let others = self.ranks.iter().filter(|(_, rank)| rank.has_other_run);
        others.map(|(&rank, _)| rank).collect()
    }

    /// Whether no rank left any tensor.
    pub fn is_empty(&self) -> bool {
        self.ranks.values().all(|rank| rank.tensors.is_empty())
    }

    /// Whether a file was skipped because it was torn.
    pub fn is_torn(&self) -> bool {
        self.ranks.values().any(|rank| rank.torn)
    }

    /// Whether a rank left any file of this run, even an empty one.
    pub fn has_rank(&self, rank: usize) -> bool {
        self.ranks
            .get(&rank)
            .is_some_and(|rank| !rank.has_other_run)
    }

    /// Whether a rank left the mark that it finished its work.
    pub fn is_done(&self, rank: usize) -> bool {
        self.ranks.get(&rank).is_some_and(|rank| rank.done)
    }

    /// Every name on any rank but those of [`Inputs`], sorted and without `@P`.
    pub fn names(&self) -> Vec<&str> {
        let all = self.ranks.values().flat_map(|rank| rank.tensors.keys());
        let names: BTreeSet<&str> = all.map(String::as_str).collect();
        let checkpoints = names.into_iter();
        checkpoints
            .filter(|name| !Inputs::NAMES.contains(name))
            .collect()
    }

    /// Every tensor of a name, whatever it holds, with its rank. They come in order of rank.
    pub fn stored<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (usize, &'a Stored)> {
        self.ranks.iter().flat_map(move |(&number, rank)| {
            let pieces = rank.tensors.get(name).into_iter().flatten();
            pieces.map(move |stored| (number, stored))
        })
    }

    /// A rank's pieces of a checkpoint in order of position; none if it has not recorded it.
    /// Fails if they overlap, disagree in batch or width, or are not floating-point activations.
    #[cfg(test)]
    pub fn pieces(&self, rank: usize, name: &str) -> Result<Vec<Piece>> {
        self.pieces_with(rank, name, Axes::default())
    }

    /// The same of a checkpoint that may have other axes.
    pub fn pieces_with(&self, rank: usize, name: &str, axes: Axes) -> Result<Vec<Piece>> {
        let all = self.ranks.get(&rank).and_then(|r| r.tensors.get(name));
        let mut pieces: Vec<Piece> = Vec::new();
        for stored in all.into_iter().flatten() {
            let piece = Piece::of(name, stored, axes).with_context(|| stored.to_string())?;
            if let Some(last) = pieces.last() {
                check_follows(&last.stored, last.shape, stored, piece.shape)?;
            }
            pieces.push(piece);
        }
        Ok(pieces)
    }

    /// The values of a piece, `[batch, position, feature]`.
    pub fn read(&self, piece: &Piece) -> Result<Array3<f32>> {
        piece
            .values()
            .with_context(|| format!("cannot read {}", piece.stored))
    }
}
