//! The Python packages that the binary carries, so that users need not install them.

use std::fs;

use anyhow::{Context, Result};

use super::signals::Scratch;

/// Each file's path, which begins with its package, and its text.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/python.rs"));

/// A temporary folder that holds the package, to be put on Python's path.
pub fn unpack(package: &str) -> Result<Scratch> {
    let scratch = Scratch::new()?;
    for (name, text) in FILES.iter().filter(|(name, _)| name.starts_with(package)) {
        let path = scratch.path().join(name);
        fs::create_dir_all(path.parent().unwrap_or(scratch.path()))
            .and_then(|()| fs::write(&path, text))
            .with_context(|| format!("cannot write {path:?} (set TMPDIR to a folder with room)"))?;
    }
    Ok(scratch)
}
