//! All that the forward pass depends on, but for the weights.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::architecture::{Attention, Head, Stack, Sublayer};
use super::families;
use super::settings::Settings;
use super::transformers::Transformers;

#[derive(Debug, Clone, PartialEq)]
pub struct Config {
    pub sizes: Sizes,
    /// The token embedding table `[vocab, d_model]`: its name, then others that files have for it.
    pub tables: &'static [&'static str],
    /// In the order that they run. The last one makes the tokens.
    pub stacks: Vec<Stack>,
    pub head: Head,
    /// What the last stack begins with, if the prompt goes to another.
    pub start_token: Option<u32>,
    /// What ends every prompt. Otherwise the tokenizer's file says what to add.
    pub prompt_suffix: Option<u32>,
    pub pad_token: u32,
    /// Each of these ends a text.
    pub eos_tokens: Vec<u32>,
    /// A `sliding_window` that the family's layers do not read, and that some engines obey.
    pub unread_window: Option<usize>,
    /// Those that were applied to it.
    pub readings: Vec<Reading>,
    /// Set if transformers computes the model. Then of all the above only the tokens mean anything.
    pub transformers: Option<Arc<Transformers>>,
    /// The settings of `config.json` that were read. The others may hold paths.
    pub(super) stated: Map<String, Value>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sizes {
    pub vocab_size: usize,
    pub d_model: usize,
    /// Width of one head.
    pub d_kv: usize,
    pub d_ff: usize,
    /// Query heads.
    pub heads: usize,
    /// Divides `heads`. Query head h uses key/value head `h / (heads / kv_heads)`.
    pub kv_heads: usize,
}

/// A way to take a model's files, other than the one that [`Config`] has at first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reading {
    LongFactors,
    WindowInCache,
    Window,
    WindowCountsPadding,
    StoredHead,
    OwnPositions,
}

impl Config {
    /// The name of the token embedding table.
    pub fn embedding(&self) -> &'static str {
        self.tables[0]
    }

    pub fn is_end(&self, token: u32) -> bool {
        self.eos_tokens.contains(&token)
    }

    pub fn sublayers(&self) -> impl Iterator<Item = &Sublayer> {
        self.stacks.iter().flat_map(|stack| &stack.sublayers)
    }

    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.sublayers().filter_map(Sublayer::attention)
    }

    /// Whether the two have the same layers, whatever their tokens and however they are stated.
    pub fn computes_like(&self, other: &Self) -> bool {
        let heads = [self, other].map(|config| (config.head.scale, config.head.soft_cap));
        (self.sizes, &self.stacks, heads[0]) == (other.sizes, &other.stacks, heads[1])
    }

    /// The settings that the model reads, and the defaults of those whose absence is no null.
    pub fn settings(&self) -> Result<[Map<String, Value>; 2]> {
        match &self.transformers {
            Some(model) => model.settings(),
            None => Ok([self.stated.clone(), Map::new()]),
        }
    }

    /// The config of a native family with some settings replaced, if they make one.
    pub fn with(&self, settings: Map<String, Value>) -> Option<Self> {
        let mut stated = self.stated.clone();
        stated.extend(settings);
        families::read(&Settings::new(stated)).ok()
    }

    /// A `config.json` that reads as this config.
    pub fn to_json(&self) -> Value {
        let mut json = self.stated.clone();
        json.insert("pad_token_id".into(), self.pad_token.into());
        json.insert("eos_token_id".into(), self.eos_tokens.clone().into());
        json.into()
    }
}
