//! Turns what the judge saw into entries of the result record.

mod closeup;
mod entries;
mod extent;
mod notes;
mod quantisation;

pub use closeup::of as closeup;
pub use entries::{
    Explain, RANKS_DISAGREE, Suspect, TOKENS, UNEXPLAINED, blank, checkpoint, disagreement,
    suspect, verdict, wrong_tokens, wrong_values,
};
pub use extent::wrong_lines;
pub use notes::of as notes;
pub use quantisation::of as quantisation;
