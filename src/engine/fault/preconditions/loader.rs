//! Why a loader's fault cannot take effect.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::Run;
use crate::engine::fault::bug::{Bug, Split, Weights, source_of, wrong_shard_ranks};
use crate::engine::fault::place::At;
use crate::model::architecture::{Projection, Sublayer};
use crate::model::shard::{cut, share};

impl Run<'_> {
    pub(super) fn check_loader(&self, bug: Bug, place: At) -> Result<()> {
        let (config, tp) = (self.config, self.settings.tp);
        let at = place.of(config);
        let (units, what) = self.units(at.output.projection);
        let reached = Vec::from_iter(bug.weights(at).iter().map(|linear| linear.projection));
        let divides = |count: usize, what: &str| {
            ensure!(
                count.is_multiple_of(tp),
                "{tp} ranks do not divide the {count} {what}: use a --tp that does"
            );
            Ok(())
        };
        match bug {
            Bug::WrongSplitAxis { variant, weights } => {
                divides(units, what)?;
                for &projection in &reached {
                    let (units, what) = self.units(projection);
                    divides(units, what)?;
                }
                match variant {
                    Split::Reshape => divides(config.sizes.d_model, "channels of d_model")?,
                    Split::HeadDim => divides(config.sizes.d_kv, "channels of a head")?,
                    Split::RoundRobin => {
                        ensure!(
                            at.attention().is_some() || weights != Weights::All,
                            "splitting all of a feed-forward layer's weights alike is correct: \
                             name one, such as weight=wo"
                        );
                        ensure!(
                            at.attention().is_some() || units > tp,
                            "one column a rank is split the same either way: lower --tp"
                        );
                    }
                }
            }
            Bug::WrongShard { rank, from, .. } => {
                let (rank, from) = wrong_shard_ranks(rank, from, tp);
                ensure!(
                    rank != from,
                    "rank {rank} would hold its own slice: give another from"
                );
                let mut moves = false;
                for &projection in &reached {
                    let (units, what) = self.units(projection);
                    let [own, other] = [rank, from].map(|rank| self.held(at, projection, rank));
                    ensure!(
                        other.start + own.len() <= units,
                        "rank {rank}'s slice would run past the last of the {units} {what}: \
                         give a lower from"
                    );
                    moves |= own.start != other.start;
                }
                ensure!(
                    moves,
                    "ranks {rank} and {from} begin with copies of one key/value head: give another from"
                );
            }
            Bug::KvHeadMapping(_) => {
                let (kv_heads, held) = (config.sizes.kv_heads, |rank| {
                    self.held(at, Projection::Key, rank)
                });
                ensure!(
                    (0..tp).all(|rank| held(rank).len() == 1)
                        && (0..tp).any(|rank| held(rank).start != rank % kv_heads),
                    "each rank must hold just one key/value head, and some rank another than its \
                     number modulo their count: with {units} heads and {kv_heads} key/value heads, \
                     try --tp {units}, or use variant=modulo on fewer ranks"
                );
            }
            Bug::UnevenSplit => ensure!(
                !units.is_multiple_of(tp),
                "{tp} ranks divide the {units} {what} evenly: use a --tp that does not"
            ),
            Bug::QkPermutation(_) => ensure!(
                config.sizes.d_kv > 2,
                "a head of two channels has one order either way: use a model with wider heads"
            ),
            Bug::MissingBias(_) => ensure!(
                self.scope.rank.is_none() || !reached.contains(&at.output.projection),
                "a row-parallel bias is added once, not rank by rank: leave out rank, or name a \
                 column-parallel weight"
            ),
            Bug::WrongWeight { from, .. } => {
                let blocks = config.stacks[place.stack].blocks();
                ensure!(
                    blocks > 1,
                    "there is no other block: use a model with two or more"
                );
                let source = source_of(place, from, config).with_context(|| {
                    format!("there is no such block: give a from below {blocks}")
                })?;
                ensure!(
                    source.block != at.block,
                    "block {} would hold its own weight: give another from",
                    at.block
                );
            }
            Bug::UnloadedWeights { axis, span, .. } => {
                let length = |&projection: &Projection| {
                    let cut = cut(projection, &config.sizes);
                    match usize::from(cut.is_row_parallel) == axis {
                        true => cut.width(),
                        false => config.sizes.d_model,
                    }
                };
                let length = reached.iter().map(length).max().unwrap_or(0);
                ensure!(
                    !span.indices(length).is_empty(),
                    "the weight has {length} {}: keep start below that",
                    ["rows", "columns"][axis]
                );
            }
            _ => {}
        }
        Ok(())
    }

    /// The number of a projection's units, and what they are called.
    fn units(&self, projection: Projection) -> (usize, &'static str) {
        let what = match projection {
            Projection::Query | Projection::Out => "heads",
            Projection::Key | Projection::Value => "key/value heads",
            _ => "feed-forward columns",
        };
        (cut(projection, &self.config.sizes).units, what)
    }

    /// The units of a projection that `rank` rightly holds.
    fn held(&self, at: &Sublayer, projection: Projection, rank: usize) -> Range<usize> {
        let (units, _) = self.units(at.output.projection);
        cut(projection, &self.config.sizes).held(share(units, self.settings.tp, rank))
    }
}
