//! A GGUF's tokens, as the `tokenizer.json` that gives the same ids.

use std::collections::HashMap;

use anyhow::Result;
use serde_json::{Value, json};

use crate::model::settings::Settings;

const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const SPACE: &str = "\u{2581}";
/// No trained token is longer, and each of its splits is looked up.
const LONGEST_MERGE: usize = 256;

pub struct Vocabulary {
    pub file: Value,
    /// The name of its way to split text into words, if that is not known. Then it only decodes.
    pub unknown_splitter: Option<String>,
}

impl Vocabulary {
    pub(super) fn of(metadata: &Settings) -> Result<Option<Self>> {
        let key = |name: &str| format!("tokenizer.ggml.{name}");
        let tokens: Vec<String> = metadata
            .get(&key("tokens"), "a list of strings")?
            .unwrap_or_default();
        let kinds: Vec<i64> = metadata
            .get(&key("token_type"), "a list of numbers")?
            .unwrap_or_default();
        let ids = HashMap::from_iter(
            tokens
                .iter()
                .enumerate()
                .rev()
                .map(|(id, token)| (&**token, id)),
        );
        let splitter = metadata.text(&key("pre"))?.unwrap_or_default();
        let (mut unknown_splitter, mut adds_start) = (None, true);
        let mut file = match metadata.text(&key("model"))?.as_deref() {
            Some("llama") => {
                let scores: Vec<Option<f32>> = metadata
                    .get(&key("scores"), "a list of numbers")?
                    .unwrap_or_default();
                let adds_space = metadata.flag(&key("add_space_prefix"))?.unwrap_or(true);
                sentencepiece(&ids, &scores, adds_space)
            }
            Some("gpt2") => {
                let merges: Vec<String> = metadata
                    .get(&key("merges"), "a list of strings")?
                    .unwrap_or_default();
                let words = words(&splitter);
                adds_start = splitter == "llama-bpe";
                unknown_splitter = words.is_none().then(|| splitter.clone());
                let pairs = merges.iter().filter_map(|merge| merge.split_once(' '));
                let is_known = |(a, b): &(&str, &str)| {
                    [*a, *b, &[*a, *b].concat()]
                        .iter()
                        .all(|token| ids.contains_key(token))
                };
                json!({
                    "model": {"merges": Vec::from_iter(pairs.filter(is_known)), "ignore_merges": adds_start},
                    "pre_tokenizer": words,
                    "decoder": byte_level(true),
                })
            }
            _ => return Ok(None),
        };

        let added = (tokens.iter().zip(&kinds).enumerate())
            .filter(|(id, (token, kind))| {
                (UNKNOWN..=USER_DEFINED).contains(*kind) && ids[token.as_str()] == *id
            })
            .map(|(id, (token, &kind))| {
                json!({"id": id, "content": token, "special": kind <= CONTROL, "normalized": false,
                       "single_word": false, "lstrip": false, "rstrip": false})
            });
        file["added_tokens"] = added.collect();
        (file["model"]["type"], file["model"]["vocab"]) = (json!("BPE"), json!(ids));
        let start: Option<usize> = metadata.whole(&key("bos_token_id"))?;
        if let Some(start) = start.filter(|&start| start < tokens.len())
            && metadata.flag(&key("add_bos_token"))?.unwrap_or(adds_start)
        {
            let text = json!({"Sequence": {"id": "A", "type_id": 0}});
            file["post_processor"] = json!({
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "start", "type_id": 0}}, text],
                "pair": [text, {"Sequence": {"id": "B", "type_id": 0}}],
                "special_tokens": {"start": {"id": "start", "ids": [start], "tokens": [tokens[start]]}},
            });
        }
        Ok(Some(Self {
            file,
            unknown_splitter,
        }))
    }
}

/// SentencePiece merges the pair that makes the token with the best score.
fn sentencepiece(ids: &HashMap<&str, usize>, scores: &[Option<f32>], adds_space: bool) -> Value {
    let mut merges = Vec::new();
    for (token, &id) in ids.iter().filter(|(token, _)| token.len() <= LONGEST_MERGE) {
        let pairs = token
            .char_indices()
            .skip(1)
            .map(|(at, _)| token.split_at(at));
        let pairs = pairs.filter(|(a, b)| ids.contains_key(a) && ids.contains_key(b));
        let score = scores.get(id).copied().flatten().unwrap_or(0.0);
        merges.extend(pairs.map(|pair| (score, id, pair)));
    }
    merges.sort_by(|a, b| b.0.total_cmp(&a.0).then((a.1, a.2).cmp(&(b.1, b.2))));
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let prepend = adds_space.then(|| json!({"type": "Prepend", "prepend": SPACE}));
    json!({
        "model": {"merges": Vec::from_iter(merges.iter().map(|merge| merge.2)), "byte_fallback": true},
        "normalizer": {
            "type": "Sequence",
            "normalizers": Vec::from_iter(prepend.into_iter().chain([replace(" ", SPACE)])),
        },
        "decoder": {"type": "Sequence", "decoders": [replace(SPACE, " "), {"type": "ByteFallback"}]},
    })
}

fn byte_level(splits: bool) -> Value {
    json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splits})
}

/// The pre-tokenizer that `tokenizer.ggml.pre` names.
fn words(splitter: &str) -> Option<Value> {
    let with_digits = |digits: &str| {
        let pattern = format!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        );
        let split = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        json!([split, byte_level(false)])
    };
    let steps = match splitter {
        "gpt-2" => json!([byte_level(true)]),
        "smollm" | "refact" => {
            json!([{"type": "Digits", "individual_digits": true}, byte_level(true)])
        }
        "llama-bpe" => with_digits("{1,3}"),
        "qwen2" => with_digits(""),
        _ => return None,
    };
    Some(json!({"type": "Sequence", "pretokenizers": steps}))
}
