//! Why a fault in attention, or in its rotation, cannot take effect.

use anyhow::{Context, Result, ensure};

use super::Run;
use crate::engine::Padding;
use crate::engine::batch::longest;
use crate::engine::fault::bug::{
    BiasOffset, Bug, Frequencies, HeadOrder, Held, KvCache, KvMapping, Mask, Rope, Span,
};
use crate::engine::fault::place::At;
use crate::engine::layers::buckets::bucket;
use crate::engine::layers::kv_mapping;
use crate::model::architecture::Attention;
use crate::model::rope::{self, Scaling};
use crate::model::shard::share;
use crate::support::limits;

impl Run<'_> {
    pub(super) fn check_attention(&self, bug: Bug, at: At, attention: &Attention) -> Result<()> {
        let (config, tp) = (self.config, self.settings.tp);
        let longest = longest(self.prompts);
        match bug {
            Bug::PositionBiasOffset(variant) => {
                ensure!(
                    variant != BiasOffset::BatchOnRank0 || self.prompts.len() > 1,
                    "rank 0 is right for a batch of one: give two or more prompts"
                );
                let is_right = match variant {
                    BiasOffset::Rank => self.scope.rank == Some(0),
                    BiasOffset::Batch => false,
                    BiasOffset::BatchOnRank0 => !self.scope.has_rank(0),
                };
                ensure!(
                    !is_right,
                    "this variant is right on that rank: give another rank"
                );
                match attention.causal {
                    false => ensure!(
                        longest > 1,
                        "one token has no use for a bias: give a longer prompt"
                    ),
                    true => self.check_reaches(1)?,
                }
            }
            Bug::CachePosition => self.check_reaches(1)?,
            Bug::BucketDirection => {
                let bias = attention.bias.as_ref().context("only a T5 has buckets")?;
                let differs = |&distance: &usize| {
                    let offset = -(distance as i64);
                    bucket(bias, true, offset) != bucket(bias, false, offset)
                };
                let distance = (1..limits::POSITIONS).find(differs);
                self.check_reaches(
                    distance
                        .context("both kinds of bucket agree: use a model with more buckets")?,
                )?;
            }
            Bug::MaskIgnored => {
                ensure!(
                    self.prompts.iter().any(|prompt| prompt.len() < longest),
                    "there is no padding: give two or more prompts of different lengths"
                );
                check_window(attention)?;
                // The causal mask hides padding on the right from the prompt.
                if attention.causal && self.settings.padding == Some(Padding::Right) {
                    self.check_reaches(1)?;
                }
            }
            Bug::KvHeadMapping(_) => {
                ensure!(
                    (2..config.sizes.heads).contains(&config.sizes.kv_heads),
                    "it needs two or more key/value heads that are shared: use a model with grouped heads"
                );
                let mut mappings = (0..tp)
                    .filter(|&r| self.scope.has_rank(r))
                    .map(|r| kv_mapping(&config.sizes, &share(config.sizes.heads, tp, r)));
                ensure!(
                    mappings.any(|right| KvMapping::modulo(&right) != right),
                    "every query head would still meet its own key/value head: a rank must hold \
                     two or more that are shared, so lower --tp, as far as 1; on many ranks, use \
                     variant=shard"
                );
            }
            Bug::HeadOrder(variant) => {
                // No rank has more heads than the first.
                let rank = self.scope.rank.unwrap_or(0);
                let heads = share(config.sizes.heads, tp, rank).len();
                ensure!(
                    heads > 1,
                    "rank {rank} has one head, which has no order: lower --tp"
                );
                ensure!(
                    variant != HeadOrder::Interleaved || config.sizes.d_kv > 1,
                    "heads of one channel interleave as they are: use another variant"
                );
                ensure!(
                    !matches!(variant, HeadOrder::Swapped(a, b) if a.max(b) >= heads),
                    "rank {rank} has {heads} heads: keep first and second below that, or lower --tp"
                );
            }
            Bug::AttentionScale(_) => self.check_two_keys(at, attention)?,
            Bug::AttentionMask(Mask::Window(size)) => {
                let keys = self.most_keys(at, attention);
                let right = attention.window.map_or(keys, |own| own.size.min(keys));
                ensure!(
                    size.min(keys) != right,
                    "a query rightly sees at most {right} keys in this run: give a smaller size, a \
                     longer prompt, or more tokens with --max-new-tokens"
                );
            }
            Bug::AttentionMask(Mask::Acausal) => ensure!(
                longest > 1,
                "one token has no later one to see: give a longer prompt"
            ),
            Bug::AttentionMask(Mask::Missing(span)) => self.check_positions(span, at, attention)?,
            Bug::KvCache(KvCache::Holds(held, span)) => {
                ensure!(
                    held != Held::NextRow || self.prompts.len() > 1,
                    "there is no other row: give two or more prompts"
                );
                self.check_positions(span, at, attention)?
            }
            _ => {}
        }
        Ok(())
    }

    /// The key positions that the last of the fault's passes has.
    fn most_keys(&self, at: At, attention: &Attention) -> usize {
        if !attention.causal {
            return longest(self.prompts);
        }
        let cached = usize::from(self.scope.steps.include(true));
        self.first_positions(at) + cached * (self.settings.max_new_tokens - 1)
    }

    /// Whether scores matter, as that of a lone key does not.
    fn check_two_keys(&self, at: At, attention: &Attention) -> Result<()> {
        check_window(attention)?;
        ensure!(
            self.most_keys(at, attention) > 1,
            "every query sees one key, whatever its score: give a longer prompt, or let the fault \
             reach cached steps"
        );
        Ok(())
    }

    fn check_positions(&self, span: Span, at: At, attention: &Attention) -> Result<()> {
        let keys = self.most_keys(at, attention);
        ensure!(
            !span.positions(self.first_positions(at), keys).is_empty(),
            "the cache ends with {keys} positions: keep start below that, or raise --max-new-tokens"
        );
        Ok(())
    }

    pub(super) fn check_rotary(&self, bug: Bug, at: At, attention: &Attention) -> Result<()> {
        match (bug, bug.rope(), &attention.rope) {
            (_, Some(rope), _) => self.check_rope(rope, at, attention),
            (Bug::RopeFrequencies(variant), _, Some(right)) => {
                self.check_two_keys(at, attention)?;
                self.check_frequencies(variant, right)
            }
            _ => Ok(()),
        }
    }

    fn check_frequencies(&self, variant: Frequencies, right: &rope::Rope) -> Result<()> {
        let (wrong, _) = variant.apply(right, self.config.sizes.d_kv);
        match variant {
            Frequencies::Theta(_) => {
                ensure!(
                    wrong != *right,
                    "{} is the model's own theta: give another",
                    right.theta
                );
                ensure!(
                    right.channels > 2,
                    "a head's only pair turns alike for any theta: use variant=linear"
                );
            }
            Frequencies::Linear(_) => {}
            Frequencies::Unscaled => ensure!(
                wrong != *right,
                "there is no rope_scaling to ignore: use a model with one, such as \
                 seeded:small-llama,rope_scaling=llama3"
            ),
            Frequencies::Share(_) => {
                ensure!(
                    wrong.channels > 0,
                    "no pair would turn: give a larger share"
                );
                ensure!(
                    wrong != *right,
                    "{} channels turn in the model too: give another share",
                    right.channels
                );
                ensure!(
                    wrong.channels < right.channels
                        || !matches!(right.scaling, Scaling::LongRope { .. }),
                    "longrope has factors for {} channels only: give a smaller share",
                    right.channels
                );
            }
        }
        Ok(())
    }

    fn check_rope(&self, rope: Rope, at: At, attention: &Attention) -> Result<()> {
        /// The first whole number that bf16 rounds.
        const INEXACT: usize = 257;
        check_window(attention)?;
        let channels = attention.rope.as_ref().map_or(0, |own| own.channels);
        let last = self.most_keys(at, attention) - 1;
        match rope {
            Rope::Offset(_) | Rope::Restart => self.check_reaches(1)?,
            Rope::Bf16 => ensure!(
                last >= INEXACT,
                "bf16 first rounds position {INEXACT}, and this run ends at {last}: give a longer \
                 prompt, or raise --max-new-tokens"
            ),
            Rope::Interleaved => {
                ensure!(last > 0, "position 0 is not rotated: give a longer prompt");
                ensure!(
                    channels > 2,
                    "a head that turns two channels has one pair either way: use another variant"
                );
            }
        }
        Ok(())
    }
}

/// Whether a query can see another key than its own, without which masks and positions are moot.
fn check_window(attention: &Attention) -> Result<()> {
    ensure!(
        attention.window.is_none_or(|window| window.size > 1),
        "in a sliding window of 1 a token sees only itself: use a model with a wider one"
    );
    Ok(())
}
