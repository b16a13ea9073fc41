//! What every part needs and none owns. Nothing here knows of models, traces or results.

pub mod allocator;
pub mod bf16_dot;
pub mod binary;
pub mod cache;
pub mod dtype;
pub mod layers;
pub mod limits;
pub mod python;
pub mod reference_kind;
pub mod safetensors;
pub mod signals;
pub mod simd;
pub mod text;
pub mod words;
