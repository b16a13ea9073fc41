//! Random models of any shape, named `seeded:PRESET[,key=value…]`.

mod name;
mod recipe;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};

use super::weights::Source;
use super::{Model, Tokenizer, Weights, layout};
use name::parse;

pub use recipe::Recipe;

pub const PREFIX: &str = "seeded:";

/// Opens the model that `spec`, the part of `name` after the prefix, describes.
pub fn open(name: &str, spec: &str) -> Result<Model> {
    let (config, seed) = parse(spec).with_context(|| format!("cannot make the model {name:?}"))?;
    let weights = layout::slots(&config).into_iter().map(|slot| {
        let recipe = Recipe::new(&config, seed, &slot);
        (slot.name, (slot.shape, Source::Seeded(recipe)))
    });
    Ok(Model {
        name: name.to_owned(),
        revision: None,
        weights: Weights::new(weights.collect()),
        tokenizer: Some(Tokenizer::bytes(&config)?),
        config,
    })
}
