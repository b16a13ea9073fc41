//! The folder that a run writes its trace into.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::folder::{Entry, list};
use super::metadata::SIGNATURE;
use super::safetensors;
use super::stored::number;
use super::writer::UNFINISHED;
use crate::support::signals::Scratch;

/// What file managers leave in a folder that someone has looked at.
pub const LITTER: [&str; 3] = [".DS_Store", "Thumbs.db", "desktop.ini"];

/// What the Python capture package leaves in each rank's folder.
const CAPTURE_MARK: &str = ".difftest-capture";

/// An empty folder that belongs to one run for as long as this value lives.
pub struct Destination {
    path: PathBuf,
    _scratch: Option<Scratch>,
    _lock: Option<File>,
}

impl Destination {
    /// A temporary folder, removed on drop.
    pub fn scratch() -> Result<Self> {
        let scratch = Scratch::new()?;
        Ok(Self {
            path: scratch.path().to_owned(),
            _scratch: Some(scratch),
            _lock: None,
        })
    }

    /// The user's folder, which stays. An earlier trace that difftest wrote there is removed, so
    /// call this only once the new run is known to be valid. Anything else in it is an error, and
    /// then nothing is removed.
    pub fn keep(path: &Path) -> Result<Self> {
        let claim = || -> Result<Option<File>> {
            ensure!(path.is_dir() || !path.exists(), "it is not a folder");
            fs::create_dir_all(path)?;
            // Where folders cannot be locked, `RankWriter::create` still refuses a second run.
            let lock = lock(path)?;
            for old in earlier_trace(path)? {
                if old.is_dir() {
                    fs::remove_dir(old)?;
                } else {
                    fs::remove_file(old)?;
                }
            }
            Ok(lock)
        };
        match claim() {
            Ok(lock) => Ok(Self {
                path: path.to_owned(),
                _scratch: None,
                _lock: lock,
            }),
            Err(error) => bail!(
                "cannot save the trace in {}: {error:#}. Give --save-trace a new or empty folder",
                path.display()
            ),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// Keeps other runs out of a folder until the result is dropped.
pub fn lock(folder: &Path) -> Result<Option<File>> {
    let lock = File::open(folder).ok();
    if let Some(Err(TryLockError::WouldBlock)) = lock.as_ref().map(File::try_lock) {
        bail!("another run is using it");
    }
    Ok(lock)
}

/// Everything in `folder`, in an order to remove it in, provided that difftest wrote it all.
fn earlier_trace(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut ours = Vec::new();
    for path in list(folder)? {
        let entry = fs::symlink_metadata(&path)?;
        match Entry::of(&path) {
            Some((_, Entry::Folder)) if entry.is_dir() => {
                for file in list(&path)? {
                    ensure!(is_ours(&file), foreign(&file));
                    ours.push(file);
                }
            }
            Some((_, Entry::Done))
                if entry.is_file() && entry.len() == 0 && path.with_extension("").is_dir() => {}
            _ if LITTER.iter().any(|name| path.ends_with(name)) => continue,
            _ => bail!(foreign(&path)),
        }
        ours.push(path);
    }
    // The marks go first, so that a removal that is cut short leaves nothing that looks complete.
    ours.sort_by_key(|path| !matches!(Entry::of(path), Some((_, Entry::Done))));
    Ok(ours)
}

fn is_ours(file: &Path) -> bool {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let numbered = name.strip_suffix(".safetensors").and_then(number).is_some();
    let is_captured = file.with_file_name(CAPTURE_MARK).exists();
    let signed = || {
        let (key, value) = SIGNATURE;
        safetensors::read(file).is_ok_and(|file| file.metadata.get(key).is_some_and(|v| v == value))
    };
    fs::symlink_metadata(file).is_ok_and(|entry| entry.is_file())
        && (name == UNFINISHED || name == CAPTURE_MARK || numbered && (is_captured || signed()))
}

fn foreign(path: &Path) -> String {
    format!("it holds {}, which difftest did not write", path.display())
}
