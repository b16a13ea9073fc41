//! The hub's settings, from the variables that `huggingface_hub` reads.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::model::{ReferenceKind, Wanted};

/// Where models come from and where they are kept. Not `Debug`: it holds the user's token.
pub struct Hub {
    pub(super) endpoint: String,
    pub(super) cache: PathBuf,
    pub(super) offline: bool,
    pub(super) token: Option<String>,
    /// The longest silence of the server.
    pub(super) timeout: Duration,
    /// The wait after a first failure. It doubles with each further one.
    pub(super) backoff: Duration,
    /// What must be able to compute a model, for its weights to be worth fetching.
    pub reference: ReferenceKind,
    pub wanted: Wanted,
}

impl Hub {
    /// Takes its settings from `variable`, by the names that `huggingface_hub` reads.
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text =
            |name: &str| Some(variable(name)?.trim().to_owned()).filter(|text| !text.is_empty());
        let path = |name| {
            let typed = text(name)?;
            let path = PathBuf::from(&*shellexpand::env_with_context_no_errors(&typed, &variable));
            match path.strip_prefix("~") {
                Ok(rest) => Some(env::home_dir()?.join(rest)),
                Err(_) => Some(path),
            }
        };
        let flag = |name| {
            text(name).is_some_and(|on| ["1", "on", "yes", "true"].contains(&&*on.to_lowercase()))
        };

        let home = path("HF_HOME").or_else(|| {
            let caches = path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
            Some(caches?.join("huggingface"))
        });
        let cache = (path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")))
            .or_else(|| Some(home.as_ref()?.join("hub")))
            .context("there is no home folder to keep models in: set HF_HOME")?;
        let token = (text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"))).or_else(|| {
            let file = path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?;
            Some(fs::read_to_string(file).ok()?.trim().to_owned())
        });
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(30), |text| {
            (text.parse::<u64>().ok()).with_context(|| {
                format!("HF_HUB_DOWNLOAD_TIMEOUT is {text:?}: it must be a whole number of seconds")
            })
        })?;
        let endpoint = text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        Ok(Self {
            reference: ReferenceKind::Native,
            wanted: Wanted::default(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache,
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            token: token
                .filter(|token| !token.is_empty() && !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN")),
            timeout: Duration::from_secs(seconds.clamp(1, 3600)),
            backoff: Duration::from_secs(1),
        })
    }
}
