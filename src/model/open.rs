//! A model, from the name that the user gave.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value};

use super::config::Config;
use super::files::{TOKENIZER, present, read_config, read_settings};
use super::folder::{find_weights, open_weights};
use super::gguf::{self, Gguf};
use super::settings::Settings;
use super::tokenizer::Tokenizer;
use super::wanted::Wanted;
use super::weights::Weights;
use super::{families, hub, seeded, transformers};
use crate::support::layers::Layers;
pub use crate::support::reference_kind::ReferenceKind;

impl ReferenceKind {
    /// Whether that is transformers, for the model in `folder`. Otherwise its config must be native.
    pub(super) fn needs_transformers(self, folder: &Path) -> Result<bool> {
        Ok(self.is_transformers_for(&read_settings(folder)?))
    }

    fn is_transformers_for(self, settings: &Map<String, Value>) -> bool {
        self == Self::Transformers || (self == Self::Auto && families::is_foreign(settings))
    }
}

/// How a model is opened. The default is as difftest's own engine needs it.
#[derive(Debug, Clone, Default)]
pub struct Opening {
    pub reference: ReferenceKind,
    /// Only the command line may set it: a case, a trace or a report can be anyone's.
    pub trust_remote_code: bool,
    /// The interpreter that recorded the trace in this run.
    pub python: Option<PathBuf>,
    /// transformers as the reference needs all weights, whatever this says.
    pub wanted: Wanted,
}

impl Opening {
    pub fn for_engine(layers: Option<Layers>) -> Self {
        Self {
            wanted: Wanted::for_engine(layers),
            ..Self::default()
        }
    }
}

pub struct Model {
    /// The hub id, folder or `seeded:` name that the user gave.
    pub name: String,
    /// The hub commit, where known.
    pub revision: Option<String>,
    pub config: Config,
    pub weights: Weights,
    pub tokenizer: Option<Tokenizer>,
}

impl Model {
    #[cfg(test)]
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        Self::open_as(name, revision, &Opening::default())
    }

    /// Opens a folder, a GGUF file, a hub id or a `seeded:` name. Only a hub id has use for `revision`.
    pub fn open_as(name: &str, revision: Option<&str>, opening: &Opening) -> Result<Self> {
        Self::open_with(name, revision, opening, true)
    }

    /// As [`Self::open_as`], without the time that reading a tokenizer takes.
    pub fn open_for_tokens(name: &str, revision: Option<&str>, opening: &Opening) -> Result<Self> {
        Self::open_with(name, revision, opening, false)
    }

    /// Fails where [`Self::open_as`] would on the name or the files, and starts no Python.
    pub fn check(name: &str, revision: Option<&str>, opening: &Opening) -> Result<()> {
        if gguf::is_gguf(Path::new(name)) {
            return Gguf::open(Path::new(name)).map(drop);
        }
        if !name.starts_with(seeded::PREFIX)
            && (opening.reference).needs_transformers(&locate(name, revision, opening)?.1)?
        {
            return Ok(());
        }
        let wanted = opening.wanted.clone();
        Self::open_for_tokens(
            name,
            revision,
            &Opening {
                wanted,
                ..Opening::default()
            },
        )
        .map(drop)
    }

    fn open_with(
        name: &str,
        revision: Option<&str>,
        opening: &Opening,
        with_tokenizer: bool,
    ) -> Result<Self> {
        if let Some(spec) = name.strip_prefix(seeded::PREFIX) {
            ensure!(
                opening.reference != ReferenceKind::Transformers,
                "transformers cannot load {name:?}, which has no files: name a folder or a hub id \
                 with --model, or leave out --reference"
            );
            let (config, weights) =
                seeded::open(spec).with_context(|| format!("cannot make the model {name:?}"))?;
            return Ok(Self {
                name: name.to_owned(),
                revision: None,
                tokenizer: Some(Tokenizer::bytes(&config)?),
                config,
                weights,
            });
        }
        if gguf::is_gguf(Path::new(name)) {
            return Self::in_gguf(name, opening, with_tokenizer);
        }
        let (revision, folder) = locate(name, revision, opening)?;
        Self::in_folder(name, revision, &folder, opening, with_tokenizer)
    }

    fn in_gguf(name: &str, opening: &Opening, with_tokenizer: bool) -> Result<Self> {
        let (path, failed) = (Path::new(name), || format!("cannot use the GGUF {name:?}"));
        let gguf = Gguf::open(path)?;
        let vocabulary = with_tokenizer.then(|| gguf.vocabulary()).transpose();
        let vocabulary = vocabulary.with_context(failed)?.flatten();
        let (config, weights) = if opening.reference.is_transformers_for(&gguf.settings) {
            transformers::open_decoded(gguf.settings, gguf.decoded, opening)?
        } else {
            let config = families::read(&Settings::new(gguf.settings)).with_context(failed)?;
            let weights = find_weights(path, &config, &gguf.decoded, &[], &opening.wanted)?;
            (config, weights)
        };
        let tokenizer = vocabulary.map(|vocabulary| Tokenizer::of_gguf(vocabulary, &config));
        Ok(Self {
            name: name.to_owned(),
            revision: None,
            tokenizer: tokenizer
                .transpose()
                .with_context(|| format!("the tokenizer of {name:?} is not valid"))?,
            config,
            weights,
        })
    }

    pub(super) fn in_folder(
        name: &str,
        revision: Option<String>,
        folder: &Path,
        opening: &Opening,
        with_tokenizer: bool,
    ) -> Result<Self> {
        let (config, weights) = if opening.reference.needs_transformers(folder)? {
            transformers::open(folder, name, revision.as_deref(), opening)?
        } else {
            let config = read_config(folder)?;
            let weights = open_weights(folder, &config, &opening.wanted)?;
            (config, weights)
        };
        let has_tokenizer = with_tokenizer && present(&folder.join(TOKENIZER));
        Ok(Self {
            name: name.to_owned(),
            revision,
            weights,
            tokenizer: (has_tokenizer.then(|| Tokenizer::open(folder, &config))).transpose()?,
            config,
        })
    }

    /// `Native` or `Transformers`.
    pub fn reference(&self) -> ReferenceKind {
        match self.config.transformers {
            Some(_) => ReferenceKind::Transformers,
            None => ReferenceKind::Native,
        }
    }
}

/// The hub commit if it is a hub id, and the folder that holds the model.
fn locate(
    name: &str,
    revision: Option<&str>,
    opening: &Opening,
) -> Result<(Option<String>, PathBuf)> {
    let path = Path::new(name);
    if path.is_dir() {
        return Ok((None, path.to_owned()));
    }
    ensure!(
        !path.exists(),
        "the model {name:?} is a file, and no GGUF: name the folder that holds config.json and the weights"
    );
    ensure!(
        path.extension().is_none_or(|ending| ending != "gguf"),
        "there is no file {name:?}: give the path of a GGUF on this machine"
    );
    ensure!(
        hub::is_id(name),
        "there is no folder {name:?}: name a model's folder, a hub id such as \
             google/flan-t5-small, or seeded:small"
    );
    // A mistyped `models/private-name` is not for the hub to see.
    if let Some(parent) = path.parent().filter(|parent| parent.is_dir()) {
        bail!(
            "there is no folder {name:?} in {parent:?}: check the spelling, or for the hub's \
                 model of that name, run from another folder"
        );
    }
    let mut hub = hub::Hub::new(|variable| env::var(variable).ok())?;
    (hub.reference, hub.wanted) = (opening.reference, opening.wanted.clone());
    let snapshot = hub.fetch(name, revision.unwrap_or("main"))?;
    Ok((Some(snapshot.commit), snapshot.folder))
}
