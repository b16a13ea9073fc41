//! The layout of the Hugging Face cache, which Python's tools share.
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG               a file's contents
//! models--OWNER--NAME/snapshots/COMMIT/FILE    a link to a blob
//! models--OWNER--NAME/refs/BRANCH              a commit
//! models--OWNER--NAME/.no_exist/COMMIT/FILE    empty: the commit has no such file
//! .locks/models--OWNER--NAME/ETAG.lock         held while a blob is downloaded
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::names::is_commit;
use crate::model::Wanted;
use crate::model::files::{CONFIG, weight_files};

/// One model's part of the cache.
pub struct Repo {
    folder: PathBuf,
    locks: PathBuf,
}

impl Repo {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self {
            folder: cache.join(&name),
            locks: cache.join(".locks").join(name),
        }
    }

    /// The snapshot that `revision` meant when it was last downloaded.
    pub fn find(&self, revision: &str) -> Option<Snapshot> {
        if is_commit(revision) {
            return Some(self.snapshot(revision));
        }
        let commit = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(commit.trim()).then(|| self.snapshot(commit.trim()))
    }

    pub fn snapshot(&self, commit: &str) -> Snapshot {
        Snapshot {
            commit: commit.to_owned(),
            folder: self.folder.join("snapshots").join(commit),
            absent: self.folder.join(".no_exist").join(commit),
        }
    }

    pub fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        create(&self.folder.join("refs").join(revision), |path| {
            replace(path, |draft| fs::write(draft, commit))
        })
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The bytes of a blob's unfinished downloads. Python puts a random part into their names.
    pub fn downloaded(&self, etag: &str) -> u64 {
        let files = fs::read_dir(self.folder.join("blobs"))
            .into_iter()
            .flatten()
            .flatten();
        let own = files.filter(|file| file.file_name().to_string_lossy().starts_with(etag));
        own.filter_map(|file| Some(file.metadata().ok()?.len()))
            .sum()
    }

    pub fn lock_file(&self, etag: &str) -> Result<File> {
        create(&self.locks.join(format!("{etag}.lock")), append)
    }
}

/// The files of one commit.
#[derive(Debug)]
pub struct Snapshot {
    pub commit: String,
    pub folder: PathBuf,
    absent: PathBuf,
}

impl Snapshot {
    pub fn has(&self, file: &str) -> bool {
        self.folder.join(file).is_file()
    }

    /// Whether the file is here, or known not to exist.
    pub fn knows(&self, file: &str) -> bool {
        self.has(file) || self.absent.join(file).exists()
    }

    /// Whether the config and all of the weights are here.
    pub fn has_weights(&self, wanted: &Wanted) -> bool {
        self.has(CONFIG)
            && weight_files(&self.folder, wanted)
                .is_ok_and(|files| files.iter().all(|file| self.has(file)))
    }

    pub fn note_absent(&self, file: &str) -> Result<()> {
        create(&self.absent.join(file), append).map(drop)
    }

    pub fn link(&self, file: &str, etag: &str) -> Result<()> {
        let blob = Path::new("../../blobs").join(etag);
        #[cfg(unix)]
        let link = |draft: &Path| std::os::unix::fs::symlink(&blob, draft);
        #[cfg(not(unix))]
        let link = |draft: &Path| fs::hard_link(self.folder.join(&blob), draft);
        create(&self.folder.join(file), |path| replace(path, link))
    }
}

/// Makes the folder of `path`, then has `make` make the file.
pub fn create<T>(path: &Path, make: impl FnOnce(&Path) -> io::Result<T>) -> Result<T> {
    (path.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| make(path))
        .with_context(|| unwritable(path))
}

pub fn unwritable(path: &Path) -> String {
    format!("cannot write {path:?} (set HF_HUB_CACHE to a writable folder with enough room)")
}

pub fn append(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

/// Puts what `make` makes at `path` in one step, so that no other process sees half of it.
fn replace(path: &Path, make: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    let draft = tempfile::Builder::new().make_in(path.parent().unwrap_or(path), make)?;
    draft.persist(path).map_err(|failure| failure.error)
}
