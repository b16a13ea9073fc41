//! What the data shows of a finding, besides its cause.

use std::fmt;

use serde::{Deserialize, Serialize};

/// In JSON it is its sentence.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub enum Evidence {
    /// The wrong values are those of another checkpoint.
    SameValues { checkpoint: String, rank: usize },
    /// A named cause reads this earlier checkpoint.
    Earlier { checkpoint: String },
    /// The engine's tensor follows from the weights of the operation `lender`. `used` and `right`
    /// name the two sets of weights.
    OtherWeights {
        lender: String,
        used: String,
        right: String,
    },
    /// One of several causes that fit.
    Candidate {
        cause: String,
        site: String,
        error_over_noise: f64,
        mistake: String,
    },
    /// The checkpoint that would tell those apart.
    TellsApart { checkpoint: String },
    /// Anything that rests on no other part of the model or the trace.
    Remark(String),
}

impl Evidence {
    /// The other checkpoint that it rests on, with that one's weights.
    pub fn rests_on(&self) -> Option<&str> {
        match self {
            Self::SameValues { checkpoint, .. }
            | Self::Earlier { checkpoint }
            | Self::OtherWeights {
                lender: checkpoint, ..
            } => Some(checkpoint),
            Self::Candidate { .. } | Self::TellsApart { .. } | Self::Remark(_) => None,
        }
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::SameValues { checkpoint, rank } => write!(
                f,
                "The wrong values are those of {checkpoint} on rank {rank}."
            ),
            Self::Earlier { checkpoint } => write!(f, "The stale values come from {checkpoint}."),
            Self::OtherWeights { used, right, .. } => {
                write!(f, "Replay reproduces it with {used} in place of {right}.")
            }
            Self::Candidate {
                cause,
                site,
                error_over_noise,
                mistake,
            } => {
                write!(
                    f,
                    "{cause} at {site} leaves {error_over_noise:.2} of the noise: {mistake}"
                )
            }
            Self::TellsApart { checkpoint } => {
                write!(f, "To tell them apart, record {checkpoint} on every rank.")
            }
            Self::Remark(sentence) => f.write_str(sentence),
        }
    }
}

impl From<String> for Evidence {
    fn from(sentence: String) -> Self {
        Self::Remark(sentence)
    }
}

impl From<&str> for Evidence {
    fn from(sentence: &str) -> Self {
        Self::Remark(sentence.to_owned())
    }
}

impl From<Evidence> for String {
    fn from(evidence: Evidence) -> Self {
        evidence.to_string()
    }
}
