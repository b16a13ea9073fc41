//! Finding the files of a trace, and indexing their tensors.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::metadata::{Collector, Metadata};
use super::pools::{self, Pools};
use super::safetensors::Contents;
use super::stored::{Stored, Truncated, number, split_position};
use super::{npy, safetensors};
use crate::support::limits;

/// What one rank left.
#[derive(Debug, Default)]
pub struct Rank {
    /// By name without `@P`, each in order of position.
    pub tensors: BTreeMap<String, Vec<Stored>>,
    pub done: bool,
    pub torn: bool,
    /// Some of its files are of another run, and were left out.
    pub has_other_run: bool,
}

pub struct Index {
    pub ranks: BTreeMap<usize, Rank>,
    pub metadata: Metadata,
    pub notes: Vec<String>,
    pub files: Vec<PathBuf>,
    pub pools: u32,
}

/// The entries of a trace folder that belong to a rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    File,
    Folder,
    Done,
}

impl Entry {
    /// The rank and kind of `rank<N>.safetensors`, `rank<N>` or `rank<N>.done`.
    pub fn of(path: &Path) -> Option<(usize, Self)> {
        let rest = path.file_name()?.to_str()?.strip_prefix("rank")?;
        let (digits, entry) = match rest.split_once('.') {
            None => (rest, Self::Folder),
            Some((digits, "safetensors")) => (digits, Self::File),
            Some((digits, "done")) => (digits, Self::Done),
            Some(_) => return None,
        };
        Some((number(digits)?, entry))
    }
}

/// The paths in a folder, with runs of digits in order of value.
pub fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.map(|entry| Ok(entry?.path()));
    let mut paths = entries.collect::<io::Result<Vec<_>>>()?;
    paths.sort_by_cached_key(|path| {
        let name = path.file_name().unwrap_or_default().as_encoded_bytes();
        let runs = name.chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
        let runs = runs.map(String::from_utf8_lossy);
        let key: Vec<_> = runs.map(|run| (number(&run), run.into_owned())).collect();
        key
    });
    Ok(paths)
}

pub fn index(folder: &Path) -> Result<Index> {
    let paths = list(folder).map_err(|error| {
        anyhow!(
            "cannot open the trace {}: {error}. Name the folder that holds rank0.safetensors or \
             rank0/",
            folder.display()
        )
    })?;
    let mut ranks = BTreeMap::<usize, Rank>::new();
    let mut sources = BTreeMap::new();
    for path in &paths {
        let Some((rank, entry)) = Entry::of(path) else {
            continue;
        };
        ensure!(
            rank < limits::RANKS,
            "{} is past the limit of {} ranks: number the ranks from 0",
            path.display(),
            limits::RANKS
        );
        let state = ranks.entry(rank).or_default();
        if entry == Entry::Done {
            state.done = true;
        } else if let Some((other, _)) = sources.insert(rank, (path, entry)) {
            bail!(
                "both {} and {} hold rank {rank}: remove the one that an earlier run left",
                other.display(),
                path.display()
            );
        }
    }

    let mut reader = Reader::default();
    let json = folder.join("trace.json");
    if json.is_file() {
        for key in reader.collector.add_json(&json)? {
            let note = format!("The key {key:?} of trace.json is unknown and was passed over.");
            reader.notes.push(note);
        }
    }
    if sources.is_empty() {
        reader.notes.push(format!(
            "{} holds no rank<N>.safetensors and no rank<N>/ folder.",
            folder.display()
        ));
    }
    for (rank, (path, entry)) in sources {
        let state = ranks.entry(rank).or_default();
        if entry == Entry::Folder {
            reader.add_folder(rank, state, path)?;
        } else {
            let contents = read(path).map_err(|error| unreadable(path, &error))?;
            reader.files.push((rank, path.clone(), contents));
        }
    }
    let (files, pools) = reader.index_newest_run(&mut ranks)?;
    reader.notes.append(&mut reader.collector.notes);
    Ok(Index {
        ranks,
        metadata: reader.collector.metadata,
        notes: reader.notes,
        files,
        pools,
    })
}

#[derive(Default)]
struct Reader {
    collector: Collector,
    notes: Vec<String>,
    /// Each with its rank.
    files: Vec<(usize, PathBuf, Contents)>,
}

impl Reader {
    fn add_folder(&mut self, rank: usize, state: &mut Rank, folder: &Path) -> Result<()> {
        let mut files =
            list(folder).with_context(|| format!("cannot list {}", folder.display()))?;

        files.retain(|path| is_tensor_file(path));
        for path in &files {
            match read(path) {
                Ok(contents) => self.files.push((rank, path.clone(), contents)),
                Err(error) => {
                    let writing = !state.done && !state.torn && is_last(path, &files);
                    if !(writing && error.is::<Truncated>()) {
                        return Err(unreadable(path, &error));
                    }
                    state.torn = true;
                    self.notes.push(format!(
                        "Rank {rank} stopped while writing {}, which was skipped: {error}.",
                        path.display()
                    ));
                }
            }
        }
        Ok(())
    }

    /// A file that names no run is taken for part of it. Gives its files, and a number above all
    /// of its pools'.
    fn index_newest_run(
        &mut self,
        ranks: &mut BTreeMap<usize, Rank>,
    ) -> Result<(Vec<PathBuf>, u32)> {
        let run = |file: &Contents| file.metadata.get("run_id").cloned();
        let named = self.files.iter().filter(|(.., file)| run(file).is_some());
        let newest = named
            .max_by_key(|(_, path, _)| modified(path))
            .and_then(|(.., file)| run(file));
        let (mut files, mut found, pools) = (Vec::new(), HashMap::new(), Pools::default());
        for (rank, path, mut file) in self.files.drain(..) {
            let state = ranks.entry(rank).or_default();
            if run(&file).is_some() && run(&file) != newest {
                (state.has_other_run, state.done) = (true, false);
                continue;
            }
            self.collector.add(&path, Some(rank), &file.metadata)?;
            pools::take(&mut file, &mut found, &pools)
                .map_err(|error| unreadable(&path, &error))?;
            files.push(path);
            for stored in file.tensors {
                let name = split_position(&stored.name).0.to_owned();
                state.tensors.entry(name).or_default().push(stored);
            }
        }
        for pieces in ranks
            .values_mut()
            .flat_map(|rank| rank.tensors.values_mut())
        {
            pieces.sort_by_key(|piece| piece.start);
        }
        let highest = pools.get_or_init(|| found).keys().max();
        Ok((files, highest.map_or(0, |number| number + 1)))
    }
}

fn modified(path: &Path) -> Option<SystemTime> {
    fs::metadata(path).and_then(|file| file.modified()).ok()
}

/// Hidden files are passed over: macOS leaves a `._name` beside each file that it copies.
fn is_tensor_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    !name.starts_with('.') && (name.ends_with(".safetensors") || name.ends_with(".npy"))
}

/// Whether a file can be the last that was written. Names tell if the files are numbered, and
/// times tell if they have not been copied since.
fn is_last(path: &Path, files: &[PathBuf]) -> bool {
    let time = modified(path);
    files.last().is_some_and(|last| last == path) || files.iter().all(|f| modified(f) <= time)
}

fn read(path: &Path) -> Result<Contents> {
    // Opening a pipe would wait for ever.
    ensure!(fs::metadata(path)?.is_file(), "it is not a regular file");
    if path.extension().is_some_and(|extension| extension == "npy") {
        return Ok(Contents {
            tensors: vec![npy::read(path)?],
            ..Contents::default()
        });
    }
    safetensors::read(path)
}

fn unreadable(path: &Path, error: &anyhow::Error) -> anyhow::Error {
    anyhow!(
        "cannot read {}: {error:#}. Copy or record the trace again",
        path.display()
    )
}
