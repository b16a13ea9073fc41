//! What was judged, and what that is worth.

mod account;
mod layers;
mod model_mismatch;
mod ranks;
mod steps;
mod tally;
mod unreplayed;
mod unseen;
mod untried;

pub use layers::missing_input;
pub use model_mismatch::{ModelMismatch, spoilt_reference};
pub use ranks::of_files as doubts_of_files;
pub use tally::{NOTHING_TO_COMPARE, Tally};
pub use unreplayed::Unreplayed;
pub use unseen::Unseen;
