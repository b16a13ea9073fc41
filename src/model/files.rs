//! The files that transformers' `save_pretrained` writes, and how each is opened.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::config::Config;
use super::families;
use super::quantised::Method;
use super::settings::Settings;
use super::wanted::Wanted;
use crate::support::limits;
use crate::support::text::escape;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// How to get safetensors from PyTorch's pickles, which can run code and so are never read.
pub const CONVERT: &str = "convert the model in Python, with \
    `.from_pretrained(MODEL).save_pretrained(FOLDER)` of AutoModelForSeq2SeqLM or \
    AutoModelForCausalLM";

/// All of `config.json`, unless it is quantised in a way that is not read.
pub fn read_settings(folder: &Path) -> Result<Map<String, Value>> {
    let path = folder.join(CONFIG);
    ensure!(
        present(&path),
        "{folder:?} has no {CONFIG}: name the folder that `save_pretrained` wrote"
    );
    let settings: Map<String, Value> = read_json(&path)?;
    Method::of(&settings).with_context(|| format!("cannot use {path:?}"))?;
    Ok(settings)
}

/// The config of a native family.
pub fn read_config(folder: &Path) -> Result<Config> {
    let config = families::read(&Settings::new(read_settings(folder)?))
        .with_context(|| format!("cannot use {:?}", folder.join(CONFIG)))?;
    Ok(with_end_tokens(config, folder))
}

/// The config, with the end tokens of `generation_config.json` if that names any.
pub fn with_end_tokens(mut config: Config, folder: &Path) -> Config {
    let path = folder.join(GENERATION_CONFIG);
    if present(&path) {
        match end_tokens(&path, config.sizes.vocab_size) {
            Ok(tokens) if tokens.is_empty() => {}
            Ok(tokens) => config.eos_tokens = tokens,
            // No verdict depends on the file, and transformers too goes on without it.
            Err(error) => {
                let error = escape(&format!("{error:#}"));
                eprintln!("warning: the end tokens are those of {CONFIG}: {error}");
            }
        }
    }
    config
}

fn end_tokens(path: &Path, vocab_size: usize) -> Result<Vec<u32>> {
    let mut tokens = (Settings::new(read_json(path)?).tokens("eos_token_id"))
        .with_context(|| format!("cannot use {path:?}"))?;
    // One past the vocabulary is never chosen, and so ends nothing.
    tokens.retain(|&token| (token as usize) < vocab_size);
    Ok(tokens)
}

/// The names of the safetensors files with wanted weights. As in transformers, a single file wins over an index.
pub fn weight_files(folder: &Path, wanted: &Wanted) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }

    if present(&folder.join(WEIGHTS)) {
        return Ok([WEIGHTS.to_owned()].into());
    }
    let path = folder.join(INDEX);
    if !present(&path) {
        let pickles = ["pytorch_model.bin", "pytorch_model.bin.index.json"];
        if let Some(pickle) = pickles.iter().find(|file| present(&folder.join(file))) {
            bail!("{folder:?} has {pickle}, but only safetensors are read: {CONVERT}");
        }
        bail!("{folder:?} has neither {WEIGHTS} nor {INDEX}: copy the model's weights there");
    }
    let files: BTreeSet<_> = read_json::<Index>(&path)?
        .weight_map
        .into_iter()
        .filter_map(|(weight, file)| wanted.has(&weight).then_some(file))
        .collect();
    for file in &files {
        let mut parts = Path::new(file).components();
        ensure!(
            matches!(
                (parts.next(), parts.next()),
                (Some(Component::Normal(_)), None)
            ),
            "{path:?} names the shard {file:?}: each must be a file in the same folder"
        );
    }
    Ok(files)
}

/// Counts a broken link too, so that it is reported and not taken for an absent file.
pub fn present(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Opens a regular file. Opening a pipe could wait for ever.
pub fn open_file(path: &Path) -> Result<File> {
    let failed = || format!("cannot open {path:?} (copy or download it again)");
    let regular = fs::metadata(path).with_context(failed)?.is_file();
    ensure!(regular, "{path:?} is not a regular file");
    File::open(path).with_context(failed)
}

pub fn refuse_lfs_pointer(path: &Path, contents: &[u8]) -> Result<()> {
    ensure!(
        !contents.starts_with(b"version https://git-lfs"),
        "{path:?} is a Git LFS pointer, not the file itself: run `git lfs pull` in its folder"
    );
    Ok(())
}

/// Reads a JSON file of bounded size, with or without a byte-order mark.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut file = open_file(path)?;
    let limit = limits::MODEL_JSON_BYTES;
    ensure!(
        file.metadata()?.len() <= limit,
        "{path:?} is larger than the limit of {} MiB",
        limit >> 20
    );
    let mut bytes = Vec::new();
    (file.read_to_end(&mut bytes)).with_context(|| format!("cannot read {path:?}"))?;
    refuse_lfs_pointer(path, &bytes)?;
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    serde_json::from_slice(json)
        .with_context(|| format!("{path:?} is malformed (mend it, in UTF-8, or download it again)"))
}
