//! What a trace says of its arithmetic, beyond the precision that it computes in.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::support::dtype::Precision;

const ATTENTION_SUMS: &str = "attention_sums";
const ROUNDING: &str = "rounding";
/// The keys that list formats, each with what is held in them.
const FORMATS: [(&str, &str); 3] = [
    ("weight_types", "weights"),
    ("activations", "activations"),
    ("kv_cache", "key/value cache"),
];

/// The metadata's values, by key.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub struct Arithmetic(pub BTreeMap<String, String>);

impl Arithmetic {
    pub fn has_key(key: &str) -> bool {
        [ATTENTION_SUMS, ROUNDING, "gguf"].contains(&key)
            || FORMATS.iter().any(|(known, _)| *known == key)
    }

    pub fn set(&mut self, key: &str, text: &str) -> Result<()> {
        ensure!(
            key != ATTENTION_SUMS || ["f16", "f32"].contains(&text),
            "{text:?} is unknown: use f16 or f32"
        );
        ensure!(
            key != ROUNDING || ["nearest", "toward_zero"].contains(&text),
            "{text:?} is unknown: use nearest or toward_zero"
        );
        // Reproducers copy these, and must not carry a path of the user's machine.
        if key != "gguf" {
            self.0.insert(key.to_owned(), text.to_owned());
        }
        Ok(())
    }

    /// Whether attention's running sum over the keys is kept in f16.
    pub fn sums_attention_in_f16(&self) -> bool {
        self.0.get(ATTENTION_SUMS).is_some_and(|sums| sums == "f16")
    }

    /// Whether kernels may cut their results toward zero, in place of rounding them.
    pub fn cuts_toward_zero(&self) -> bool {
        self.0.get(ROUNDING).is_some_and(|way| way == "toward_zero")
    }

    /// Why the run cannot be judged, if it uses a format that replay does not have.
    pub fn quantisation_doubt(&self) -> Option<String> {
        let is_quantised = |format: &str| format.trim().parse::<Precision>().is_err();
        let quantised = Vec::from_iter(FORMATS.iter().filter_map(|(key, what)| {
            let formats = self.0.get(*key)?;
            (formats.split(',').any(is_quantised)).then(|| format!("{what}: {formats}"))
        }));
        (!quantised.is_empty()).then(|| {
            format!(
                "The run is quantised ({}), and difftest cannot tell that error from a bug's. \
                 Run with weights and a cache in f16, bf16 or f32.",
                quantised.join("; ")
            )
        })
    }
}
