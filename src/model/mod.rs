//! A model: its layers, weights and tokenizer.

pub mod architecture;
mod config;
mod decoded;
mod families;
mod files;
#[cfg(test)]
pub mod fixtures;
mod folder;
mod gguf;
mod hub;
mod open;
mod partial;
mod quantised;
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
mod wanted;
mod weights;

pub use config::{Config, Reading, Sizes};
pub use decoded::Quantised;
pub use files::{read_config, read_json, read_settings};
pub use open::{Model, Opening, ReferenceKind};
pub use partial::Selection;
pub use wanted::Wanted;
pub use weights::{Part, Weights};
