//! Text to tokens and back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::normalizers::Precompiled;

use super::config::Config;
use super::files::{TOKENIZER, TOKENIZER_CONFIG, present, read_json};
use super::gguf::Vocabulary;

pub struct Tokenizer {
    kind: Kind,
    /// T5 ends every prompt with this. For other models the file says what to add.
    suffix: Option<u32>,
    /// As [`Vocabulary::unknown_splitter`].
    unknown_splitter: Option<String>,
}

enum Kind {
    File {
        tokenizer: Box<tokenizers::Tokenizer>,
        /// Decoding drops the space before each of [`ATTACHED`].
        tidy: bool,
    },
    /// A token for each byte, folded into a vocabulary of this size.
    Bytes(u32),
}

/// The byte tokenizer's first ordinary token, after padding, end and unknown as in ByT5.
pub(super) const FIRST_BYTE: u32 = 3;

const ATTACHED: [&str; 10] = [".", "?", "!", ",", "' ", "n't", "'m", "'s", "'ve", "'re"];

impl Tokenizer {
    /// Reads the `tokenizer.json` of a folder.
    pub(super) fn open(folder: &Path, config: &Config) -> Result<Self> {
        let path = folder.join(TOKENIZER);
        let tokenizer = build(read_json(&path)?, config)
            .with_context(|| format!("{path:?} is not a valid tokenizer (save it again)"))?;
        let path = folder.join(TOKENIZER_CONFIG);
        let tidy =
            present(&path) && read_json::<Value>(&path)?["clean_up_tokenization_spaces"] == true;
        let kind = Kind::File {
            tokenizer: Box::new(tokenizer),
            tidy,
        };
        Ok(Self::new(kind, config))
    }

    fn new(kind: Kind, config: &Config) -> Self {
        let suffix = config.prompt_suffix;
        Self {
            kind,
            suffix,
            unknown_splitter: None,
        }
    }

    pub(super) fn of_gguf(vocabulary: Vocabulary, config: &Config) -> Result<Self> {
        let tokenizer = Box::new(build(vocabulary.file, config)?);
        Ok(Self {
            unknown_splitter: vocabulary.unknown_splitter,
            ..Self::new(
                Kind::File {
                    tokenizer,
                    tidy: false,
                },
                config,
            )
        })
    }

    /// The tokenizer of a seeded model, whose vocabulary must exceed [`FIRST_BYTE`].
    pub(super) fn bytes(config: &Config) -> Result<Self> {
        Ok(Self::new(
            Kind::Bytes(config.sizes.vocab_size.try_into()?),
            config,
        ))
    }

    /// The tokens of a prompt, with the special tokens that the model expects around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        if let Some(name) = &self.unknown_splitter {
            bail!(
                "the GGUF's tokenizer.ggml.pre is {name:.80?}, which is not known: give --input-ids"
            );
        }
        let mut tokens = match &self.kind {
            Kind::File { tokenizer, .. } => {
                let post_process = self.suffix.is_none();
                // A character map that parses can still send `tokenizers` out of bounds.
                let encoding = catch_unwind(AssertUnwindSafe(|| {
                    tokenizer.encode_fast(text, post_process)
                }))
                .unwrap_or_else(|_| Err("the file is damaged".into()))
                .map_err(|error| {
                    anyhow!("{TOKENIZER} fails on the prompt ({error}): save it again")
                })?;
                encoding.get_ids().to_vec()
            }
            Kind::Bytes(vocab_size) => (text.bytes())
                .map(|byte| FIRST_BYTE + u32::from(byte) % (vocab_size - FIRST_BYTE))
                .collect(),
        };
        tokens.extend(self.suffix);
        ensure!(
            !tokens.is_empty(),
            "a prompt is empty, and this model's tokenizer adds no start token: give it some text"
        );
        Ok(tokens)
    }

    /// The text of tokens, without special tokens. Unknown ids are passed over.
    pub fn decode(&self, tokens: &[u32]) -> String {
        match &self.kind {
            Kind::File { tokenizer, tidy } => match tokenizer.decode(tokens, true) {
                Ok(text) if *tidy => (ATTACHED.iter()).fold(text, |text, tail| {
                    text.replace(&format!(" {tail}"), tail.trim_end())
                }),
                Ok(text) => text,
                Err(_) => format!("{tokens:?}"),
            },
            Kind::Bytes(vocab_size) => {
                let ordinary = tokens
                    .iter()
                    .filter(|t| (FIRST_BYTE..*vocab_size).contains(t));
                let text: String = ordinary.map(|token| spell(token - FIRST_BYTE)).collect();
                text.trim_start().to_owned()
            }
        }
    }
}

fn build(mut file: Value, config: &Config) -> Result<tokenizers::Tokenizer> {
    check_normalizer(&file["normalizer"])?;
    // A file keeps whatever its last user set, and a prompt must arrive whole.
    for setting in ["truncation", "padding"] {
        file.get_mut(setting).map(Value::take);
    }
    // Flan-T5's file makes a token of trailing white space. transformers, like SentencePiece, does
    // not: it splits on white space first.
    if let Some(step) = file.get_mut("pre_tokenizer")
        && step["type"] == "Metaspace"
        && config.prompt_suffix.is_some()
    {
        *step = json!({"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, step]});
    }
    // Through text, whose parser the library has compiled already: `deserialize` is slow to build.
    file.to_string().parse().map_err(anyhow::Error::from_boxed)
}

/// `tokenizers` panics on a damaged character map, unless the map is parsed on its own.
fn check_normalizer(normalizer: &Value) -> Result<()> {
    if normalizer["type"] == "Precompiled" {
        Precompiled::deserialize(normalizer)?;
    }
    let steps = normalizer["normalizers"].as_array();
    steps.into_iter().flatten().try_for_each(check_normalizer)
}

/// A byte of plain prose as itself, and any other token as a made-up word of its own, so that a
/// seeded model's output can be read and compared by eye.
fn spell(mut index: u32) -> String {
    const CONSONANTS: &[u8] = b"bdfgklmnprstvz";
    const VOWELS: &[u8] = b"aeiou";

    match char::from_u32(index) {
        Some(c) if c.is_ascii_alphanumeric() || " .,?!".contains(c) => return c.into(),
        _ => {}
    }
    let mut word = String::from(" ");
    loop {
        for letters in [CONSONANTS, VOWELS] {
            word.push(letters[index as usize % letters.len()].into());
            index /= letters.len() as u32;
        }
        if index == 0 {
            return word;
        }
    }
}
