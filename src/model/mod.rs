//! A model: its layers, weights and tokenizer.

pub mod architecture;
mod config;
mod families;
mod files;
#[cfg(test)]
pub mod fixtures;
mod folder;
mod hub;
mod open;
mod partial;
mod readings;
pub mod rope;
mod seeded;
mod settings;
pub mod shard;
mod slots;
mod stored;
#[cfg(test)]
mod tests;
mod tokenizer;
pub mod transformers;
mod weights;

pub use config::{Config, Reading, Sizes};
pub use files::{read_config, read_json, read_settings};
pub use open::{Model, Opening, ReferenceKind};
pub use partial::Selection;

pub use weights::Weights;
