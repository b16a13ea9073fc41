//! What a trace says of its arithmetic, beyond the precision that it computes in.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::support::dtype::Precision;

const ATTENTION_SUMS: &str = "attention_sums";
const ROUNDING: &str = "rounding";
const WEIGHT_TYPES: &str = "weight_types";
const ACTIVATIONS: &str = "activations";
const KV_CACHE: &str = "kv_cache";

/// The metadata's values, by key.
#[derive(Debug, Clone, PartialEq, Eq, Default)]
pub struct Arithmetic(pub BTreeMap<String, String>);

impl Arithmetic {
    pub fn has_key(key: &str) -> bool {
        [
            ATTENTION_SUMS,
            ROUNDING,
            WEIGHT_TYPES,
            ACTIVATIONS,
            KV_CACHE,
        ]
        .contains(&key)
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
        self.0.insert(key.to_owned(), text.to_owned());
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

    /// The formats of the weights, if any of them is a quantised one.
    pub fn quantised_weights(&self) -> Option<&str> {
        let is_quantised = |format: &str| format.trim().parse::<Precision>().is_err();
        let formats = self.0.get(WEIGHT_TYPES)?;
        formats.split(',').any(is_quantised).then_some(formats)
    }

    pub fn activations(&self) -> Option<&str> {
        self.0.get(ACTIVATIONS).map(String::as_str)
    }

    pub fn kv_cache(&self) -> Option<&str> {
        self.0.get(KV_CACHE).map(String::as_str)
    }
}
