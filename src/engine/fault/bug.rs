//! The wrong computations, as data. A key left `None` has a default that depends on the run.

use std::ops::Range;

use sha2::{Digest, Sha256};

use super::place::At;
use super::process::ProcessFault;
use super::scope::Steps;
use crate::model::Config;
use crate::model::architecture::{Linear, Projection, Sublayer};
use crate::model::rope::{self, Scaling};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Bug {
    PositionBiasOffset(BiasOffset),
    WrongSplitAxis {
        variant: Split,
        weights: Weights,
    },
    WrongShard {
        rank: Option<usize>,
        from: Option<usize>,
        weights: Weights,
    },
    FusedSplit,
    UnevenSplit,
    QkPermutation(Weights),
    MissingBias(Weights),
    WrongWeight {
        weights: Weights,
        from: Option<usize>,
    },
    UnloadedWeights {
        weights: Weights,
        /// Of `[out, in]`.
        axis: usize,
        span: Span,
    },
    HeadOrder(HeadOrder),
    AttentionScale(f32),
    AttentionMask(Mask),
    KvCache(KvCache),
    GateUpSwapped,
    Reduce(Reduce),
    VocabMask(StrayRow),
    KvHeadMapping(KvMapping),
    RopePosition(Rope),
    RopeFrequencies(Frequencies),
    CachePosition,
    BucketDirection,
    MaskIgnored,
    OutputScale(Option<Scale>),
    PartialNorm {
        channels: Channels,
        over_part: bool,
    },
    NormEpsilon(f32),
    /// 1 is added to a norm's weight where the model adds none, or the reverse.
    NormOffset,
    TokenSelection(Selection),
    RanksDisagree {
        rank: Option<usize>,
        step: usize,
    },
    Process(ProcessFault),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum BiasOffset {
    Rank,
    Batch,
    BatchOnRank0,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Split {
    Reshape,
    RoundRobin,
    HeadDim,
}

/// The projections of a sublayer that a loader's fault reaches.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Weights {
    First,
    Named(&'static [Projection]),
    /// The up projection, which has one name beside a gate and another alone.
    Up {
        is_gated: bool,
    },
    All,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum HeadOrder {
    Reversed,
    Rotated,
    Interleaved,
    Swapped(usize, usize),
    /// By this seed.
    Shuffled(usize),
}

/// Consecutive indices, whose defaults depend on what they index.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Span {
    pub start: Option<usize>,
    pub count: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mask {
    Window(usize),
    TopLeft,
    Acausal,
    Missing(Span),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KvCache {
    Holds(Held, Span),
    Shifted,
}

/// What the wrong positions of a cache hold.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Held {
    Zeros,
    Nan,
    NextRow,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Frequencies {
    Theta(Option<f64>),
    Linear(f64),
    Unscaled,
    Share(f64),
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KvMapping {
    Modulo,
    Shard,
}

/// A fault in rotary positions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rope {
    Offset(i32),
    Restart,
    Bf16,
    Interleaved,
}

/// A fault in a sublayer's all-reduce.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Reduce {
    Missing {
        rank: Option<usize>,
    },
    Double,
    Averaged,
    Dropped {
        rank: Option<usize>,
    },
    Incomplete(Gap),
    WithResidual,
    /// Every rank, or all but rank 0, adds the bias before the all-reduce.
    WithBias {
        but_first: bool,
    },
    /// A stretch keeps the result of the sublayer before.
    StaleStretch(Gap),
    /// A rank brings its partial sum of the sublayer before.
    StaleTerm {
        rank: Option<usize>,
    },
}

/// The stretch of a buffer that does not get the sum.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Gap {
    pub span: Span,
    /// Buffers of at most this many elements are reduced in full.
    pub above: usize,
}

/// The row that a rank adds for a token that it does not own.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StrayRow {
    First,
    Nearest,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scale {
    Missing,
    Inverted,
    Applied,
}

/// The channels that a norm's sum of squares covers.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Channels {
    Rank,
    Last(usize),
    /// Each rank's share has a sum of its own.
    Shards,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Selection {
    Offset,
    Padding,
}

impl Bug {
    /// Whether a rank can have it alone. Faults between ranks read a `rank` of their own.
    pub fn is_local(self) -> bool {
        !matches!(
            self,
            Self::WrongSplitAxis { .. }
                | Self::WrongShard { .. }
                | Self::FusedSplit
                | Self::UnevenSplit
                | Self::UnloadedWeights { .. }
                | Self::KvHeadMapping(KvMapping::Shard)
                | Self::Reduce(_)
                | Self::PartialNorm {
                    channels: Channels::Shards,
                    ..
                }
                | Self::TokenSelection(_)
                | Self::RanksDisagree { .. }
                | Self::Process(_)
        )
    }

    /// The passes in which it can act, unless it acts just once, as a loader's fault does.
    pub fn steps(self) -> Option<Steps> {
        match self {
            Self::WrongSplitAxis { .. }
            | Self::WrongShard { .. }
            | Self::FusedSplit
            | Self::UnevenSplit
            | Self::QkPermutation(_)
            | Self::MissingBias(_)
            | Self::WrongWeight { .. }
            | Self::UnloadedWeights { .. }
            | Self::KvHeadMapping(KvMapping::Shard)
            | Self::RanksDisagree { .. }
            | Self::Process(_) => None,
            Self::AttentionMask(Mask::Acausal) => Some(Steps::Prefill),
            Self::AttentionMask(Mask::TopLeft | Mask::Missing(_))
            | Self::KvCache(_)
            | Self::RopePosition(Rope::Offset(_) | Rope::Restart)
            | Self::CachePosition
            | Self::BucketDirection => Some(Steps::Cached),
            _ => Some(Steps::All),
        }
    }

    /// What it does to rotary positions.
    pub fn rope(self) -> Option<Rope> {
        match self {
            Self::RopePosition(rope) => Some(rope),
            Self::CachePosition => Some(Rope::Restart),
            _ => None,
        }
    }

    /// The projections of a sublayer that are loaded wrongly, in order.
    pub fn weights(self, sublayer: &Sublayer) -> Vec<&Linear> {
        let inputs = &sublayer.inputs;
        let named = |wanted: &[Projection]| {
            Vec::from_iter(
                sublayer
                    .linears()
                    .filter(|own| wanted.contains(&own.projection)),
            )
        };
        let is_cross = sublayer.attention().is_some_and(|own| own.is_cross);
        let chosen = |weights| match weights {
            Weights::First => sublayer.linears().take(1).collect(),
            Weights::Named(wanted) => named(wanted),
            Weights::Up { is_gated } if is_gated == (inputs.len() > 1) => named(&[Projection::Up]),
            Weights::Up { .. } => Vec::new(),
            Weights::All => sublayer.linears().collect(),
        };
        match self {
            Self::WrongSplitAxis { weights, .. }
            | Self::WrongShard { weights, .. }
            | Self::QkPermutation(weights)
            | Self::WrongWeight { weights, .. }
            | Self::UnloadedWeights { weights, .. } => chosen(weights),
            Self::MissingBias(weights) => {
                Vec::from_iter(chosen(weights).into_iter().filter(|own| own.has_bias))
            }
            Self::FusedSplit if !is_cross && inputs.len() > 1 => inputs.iter().collect(),
            Self::UnevenSplit => chosen(Weights::All),
            Self::KvHeadMapping(KvMapping::Shard) => named(&[Projection::Key, Projection::Value]),
            _ => Vec::new(),
        }
    }
}

/// The `rank` and `from` of `wrong-shard`, with their defaults.
pub fn wrong_shard_ranks(rank: Option<usize>, from: Option<usize>, ranks: usize) -> (usize, usize) {
    let rank = rank.unwrap_or(ranks - 1);
    (rank, from.unwrap_or(usize::from(rank == 0)))
}

/// The sublayer whose weights `wrong-weight` loads at `at`: its like in block `from`, if there is
/// one. That is by default the block before, or block 1 for block 0.
pub fn source_of(at: At, from: Option<usize>, config: &Config) -> Option<&Sublayer> {
    let (sublayers, own) = (&config.stacks[at.stack].sublayers, at.of(config).block);
    let from = from.unwrap_or(own.checked_sub(1).unwrap_or(1));
    let in_block = at.index - sublayers.partition_point(|other| other.block < own);
    (sublayers.iter().filter(|other| other.block == from)).nth(in_block)
}

impl BiasOffset {
    /// The bias head used in batch row `row` by head `j` of a rank that holds `own` of `all` heads.
    pub fn head(self, rank: usize, own: &Range<usize>, all: usize, row: usize, j: usize) -> usize {
        match self {
            Self::Rank => j,
            Self::BatchOnRank0 if rank != 0 => own.start + j,
            Self::Batch | Self::BatchOnRank0 => (row * own.len() + j) % all,
        }
    }
}

impl KvMapping {
    /// A rank's key/value heads given to its query heads in turn, where `right` is the true mapping.
    pub fn modulo(right: &[usize]) -> Vec<usize> {
        let held = right.last().map_or(1, |last| last + 1);
        (0..right.len()).map(|head| head % held).collect()
    }
}

impl HeadOrder {
    /// For each column of `heads` heads of `width`, the column that lands there.
    pub fn sources(self, heads: usize, width: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..heads);
        match self {
            Self::Reversed => order.reverse(),
            Self::Rotated => order.rotate_right(1),
            Self::Swapped(first, second) if first.max(second) < heads => order.swap(first, second),
            Self::Shuffled(seed) => {
                order.sort_by_cached_key(|head| Sha256::digest(format!("{seed} {head}")));
                if order.is_sorted() {
                    order.rotate_right(1);
                }
            }
            Self::Swapped(..) | Self::Interleaved => {}
        }
        let source = |column: usize| match self {
            Self::Interleaved => column % heads * width + column / heads,
            _ => order[column / width] * width + column % width,
        };
        (0..heads * width).map(source).collect()
    }
}

impl Gap {
    /// The wrong elements of a buffer of `length`.
    pub fn elements(self, length: usize) -> Range<usize> {
        if length <= self.above {
            return 0..0;
        }
        self.span.within(length, length / 2, length)
    }
}

impl Span {
    /// Its key positions below `end`. By default that is the last of prompts of `width` positions,
    /// which even a narrow window shows to the first cached step.
    pub fn positions(self, width: usize, end: usize) -> Range<usize> {
        self.within(end, width - 1, 1)
    }

    /// Its indices on a weight's axis of `length`; by default the last quarter.
    pub fn indices(self, length: usize) -> Range<usize> {
        self.within(length, length - length.div_ceil(4), length)
    }

    /// Its indices below `end`, where `start` and `count` are the defaults.
    fn within(self, end: usize, start: usize, count: usize) -> Range<usize> {
        let start = self.start.unwrap_or(start).min(end);
        start..start.saturating_add(self.count.unwrap_or(count)).min(end)
    }
}

impl Frequencies {
    /// The settings that stand in for `right` on heads of `head_width`, and what their frequencies
    /// are then divided by.
    pub fn apply(self, right: &rope::Rope, head_width: usize) -> (rope::Rope, f64) {
        let mut wrong = right.clone();
        match self {
            Self::Theta(theta) => {
                wrong.theta = theta.unwrap_or(if right.theta == 1e4 { 5e5 } else { 1e4 })
            }
            Self::Linear(factor) => return (wrong, factor),
            Self::Unscaled => (wrong.scaling, wrong.magnitude) = (Scaling::None, 1.0),
            Self::Share(share) => wrong.channels = (head_width as f64 * share) as usize / 2 * 2,
        }
        (wrong, 1.0)
    }
}
