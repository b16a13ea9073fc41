//! One file for each `model_type`. It fills in a `DecoderSpec` or a `T5Spec`, which lays out the
//! layers. docs/families.md says how to add one.

mod checks;
mod decoder;
mod encoder_decoder;
mod gemma2;
mod gemma3;
mod llama;
mod mistral;
mod phi3;
mod qwen2;
mod qwen3;
mod t5;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::config::Config;
use super::settings::Settings;

type Read = fn(&Settings) -> Result<Config>;

/// Each `model_type`, and the class that `architectures` names for it.
const FAMILIES: [(&str, &str, Read); 10] = [
    ("t5", "T5ForConditionalGeneration", t5::t5),
    ("mt5", "MT5ForConditionalGeneration", t5::mt5),
    ("umt5", "UMT5ForConditionalGeneration", t5::umt5),
    ("llama", "LlamaForCausalLM", llama::read),
    ("mistral", "MistralForCausalLM", mistral::read),
    ("qwen2", "Qwen2ForCausalLM", qwen2::read),
    ("qwen3", "Qwen3ForCausalLM", qwen3::read),
    ("gemma2", "Gemma2ForCausalLM", gemma2::read),
    ("gemma3_text", "Gemma3ForCausalLM", gemma3::read),
    ("phi3", "Phi3ForCausalLM", phi3::read),
];

/// A setting that is absent takes transformers' default.
pub fn read(settings: &Settings) -> Result<Config> {
    let supported = FAMILIES.map(|(name, ..)| name).join(", ");
    let (.., read) = match settings.text("model_type")? {
        Some(stated) => (FAMILIES.iter().find(|(name, ..)| *name == stated))
            .with_context(|| format!("model_type is {stated:?}: only {supported} are supported by difftest's own engine and reference. To judge this model, run it in another engine, as in `difftest layer-by-layer -- python my_script.py`, or bring a trace with --trace: transformers is then the reference"))?,
        // Google's UMT5 models name only their class.
        None => {
            let stated = settings.value("architectures");
            (FAMILIES
                .iter()
                .find(|(_, class, _)| stated == Some(&json!([class]))))
            .with_context(|| format!("model_type is missing: add it, as one of {supported}"))?
        }
    };
    read(settings)
}

/// Whether the config is of a family that difftest has no code for.
pub fn is_foreign(settings: &Map<String, Value>) -> bool {
    let stated = settings.get("model_type").and_then(Value::as_str);
    stated.is_some_and(|stated| FAMILIES.iter().all(|(name, ..)| *name != stated))
}
