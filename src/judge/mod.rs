//! Judges a trace by replay.
//!
//! At each checkpoint that the trace holds, the reference recomputes the value from the engine's
//! earlier checkpoints and compares the two against what rounding explains on that stretch. So
//! error cannot accumulate, and one fault does not hide the next. The judge sees the trace, the
//! config and the weights, and never learns which engine ran or what was injected.

mod audit;
mod context;
mod coverage;
mod declared;
mod drift;
mod excerpt;
mod findings;
pub mod inspect;
mod interpretation;
mod options;
mod recording;
mod sharding;
mod statistics;
#[cfg(test)]
mod tests;
mod tokens;
mod variations;
mod verdict;
mod walk;

pub use context::ReplayContext;
pub use excerpt::{Inferred, judge_excerpt};
pub use findings::{Explain, RANKS_DISAGREE, Suspect, UNEXPLAINED, wrong_lines};
pub use options::Options;
pub use statistics::{
    Assessment, Comparator, Comparison, Test, in_order_of, relative_gap, relative_size, rows_of,
    spread,
};
pub use tokens::WrongToken;
pub use variations::uneven_split::alternatives;
pub use verdict::judge;
