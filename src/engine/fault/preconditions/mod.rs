//! Why a fault cannot take effect, as far as that is known before the run.

mod attention;
mod loader;

use anyhow::{Result, ensure};

use super::bug::{Bug, Channels, Gap, KvMapping, Mask, Reduce, Scale, Selection};
use super::place::{At, Place};
use super::scope::{Scope, Steps};
use crate::engine::Settings;
use crate::engine::batch::longest;
use crate::model::Config;

/// A run whose sizes have been checked. Each error says what setting would let the fault in.
pub struct Run<'a> {
    pub config: &'a Config,
    pub settings: &'a Settings,
    pub prompts: &'a [Vec<u32>],
    /// Of the fault that is checked.
    pub scope: Scope,
}

impl Run<'_> {
    /// Whether models of this family have what the fault breaks.
    pub fn check_family(&self, bug: Bug) -> Result<()> {
        match bug {
            Bug::PositionBiasOffset(_) | Bug::BucketDirection => ensure!(
                self.config.attentions().any(|own| own.bias.is_some()),
                "only a T5 has a position bias: use one, such as seeded:small, or inject rope-position"
            ),
            Bug::KvHeadMapping(_)
            | Bug::RopePosition(_)
            | Bug::RopeFrequencies(_)
            | Bug::QkPermutation(_)
            | Bug::AttentionMask(Mask::Acausal)
            | Bug::Reduce(Reduce::WithBias { .. }) => {
                ensure!(
                    self.config.start_token.is_none(),
                    "it is a bug of Llama-style models: use one, such as seeded:small-llama,bias=true"
                )
            }
            _ => {}
        }
        Ok(())
    }

    /// Whether there are enough ranks for the fault, and for those that its keys name.
    pub fn check_ranks(&self, bug: Bug) -> Result<()> {
        let tp = self.settings.tp;
        let works_on_one = matches!(
            bug,
            Bug::HeadOrder(_)
                | Bug::GateUpSwapped
                | Bug::QkPermutation(_)
                | Bug::MissingBias(_)
                | Bug::WrongWeight { .. }
                | Bug::UnloadedWeights { .. }
                | Bug::AttentionScale(_)
                | Bug::AttentionMask(_)
                | Bug::KvCache(_)
                | Bug::RopeFrequencies(_)
                | Bug::NormEpsilon(_)
                | Bug::NormOffset
                | Bug::Process(_)
                | Bug::CachePosition
                | Bug::RopePosition(_)
                | Bug::KvHeadMapping(KvMapping::Modulo)
                | Bug::BucketDirection
                | Bug::MaskIgnored
                | Bug::OutputScale(_)
                | Bug::PartialNorm {
                    channels: Channels::Last(_),
                    ..
                }
                | Bug::TokenSelection(Selection::Padding)
        );
        ensure!(
            tp > 2 || bug != Bug::Reduce(Reduce::WithBias { but_first: true }),
            "on two ranks the bias is added once, which is right: use --tp 3 or more"
        );
        ensure!(
            tp > 1 || works_on_one,
            "it changes nothing on one rank: use --tp 2 or more"
        );
        let named = match bug {
            Bug::WrongShard { rank, from, .. } => rank.max(from),
            Bug::Reduce(
                Reduce::Missing { rank } | Reduce::Dropped { rank } | Reduce::StaleTerm { rank },
            )
            | Bug::RanksDisagree { rank, .. } => rank,
            Bug::Process(fault) => fault.rank,
            _ => self.scope.rank,
        };
        if let Some(rank) = named {
            ensure!(
                rank < tp,
                "there is no rank {rank}: name one from 0 to {}, or raise --tp",
                tp - 1
            );
        }
        Ok(())
    }

    /// Whether the fault can change anything at a place that it fits.
    pub fn check(&self, bug: Bug, place: Place) -> Result<()> {
        let (config, tp) = (self.config, self.settings.tp);
        let width = config.sizes.d_model;
        match (bug, place) {
            (_, Place::Weights(at)) => self.check_loader(bug, at)?,
            (_, Place::Attention(at)) => {
                if let Some(attention) = at.of(config).attention() {
                    self.check_attention(bug, at, attention)?
                }
            }
            (
                Bug::Reduce(Reduce::Incomplete(gap) | Reduce::StaleStretch(gap)),
                Place::Reduce(at),
            ) => self.check_gap(gap, at)?,
            (_, Place::Rotary(at)) => {
                if let Some(attention) = at.of(config).attention() {
                    self.check_rotary(bug, at, attention)?
                }
            }
            (Bug::Reduce(Reduce::WithBias { .. }), Place::Reduce(at)) => ensure!(
                at.of(config).output.has_bias,
                "the row-parallel projections that it reaches have no bias: use a model with \
                 attention_bias or mlp_bias, such as seeded:small-llama,bias=true"
            ),
            (Bug::Reduce(Reduce::WithResidual), Place::Reduce(at)) => ensure!(
                at.of(config).post_norm.is_none(),
                "this model norms each sum before it adds the residual, so no engine adds that \
                 before the all-reduce: use a model without such norms, such as seeded:small-llama"
            ),
            (Bug::GateUpSwapped, Place::Gate(at)) => ensure!(
                at.of(config).inputs.len() > 1,
                "this model's feed-forward layers have no gate: use a gated model, such as Flan-T5"
            ),
            (Bug::OutputScale(Some(Scale::Applied)), _) => ensure!(
                config.head.scale == 1.0,
                "this model's head is tied, so the scale is right: use variant=missing or inverted"
            ),
            (Bug::OutputScale(Some(_)), _) => ensure!(
                config.head.scale != 1.0,
                "a head that is not tied, or is an mT5's or a Llama-style model's, has no scale: \
                 use variant=applied"
            ),
            (Bug::PartialNorm { channels, .. }, _) => match channels {
                Channels::Rank | Channels::Shards => ensure!(
                    tp <= width,
                    "a rank would have no channel: use --tp {width} or less"
                ),
                Channels::Last(size) => ensure!(
                    size < width,
                    "the last {size} channels are all of the model's {width}: give a size below {width}"
                ),
            },
            (Bug::NormEpsilon(value), _) => {
                let norm = match place {
                    Place::Norm(at) => Some(&at.of(config).norm),
                    Place::PostNorm(at) => at.of(config).post_norm.as_ref(),
                    Place::FinalNorm(stack) => Some(&config.stacks[stack].final_norm),
                    _ => None,
                };
                ensure!(
                    norm.is_none_or(|norm| norm.epsilon != value),
                    "{value:e} is the model's own epsilon: give another value"
                );
            }
            (Bug::RanksDisagree { step, .. }, _) => ensure!(
                step < self.settings.max_new_tokens,
                "the last step is {}: give a lower step, or raise --max-new-tokens",
                self.settings.max_new_tokens - 1
            ),
            _ => {}
        }
        if self.scope.steps == Steps::Cached {
            ensure!(
                place.is_in_decoder(config),
                "an encoder has no cached steps: leave out steps, or give a @PREFIX in the decoder"
            );
            self.check_reaches(1)?;
        }
        Ok(())
    }

    /// Whether decoding can put `distance` positions between a query and a key.
    fn check_reaches(&self, distance: usize) -> Result<()> {
        ensure!(
            self.scope.steps != Steps::Prefill,
            "the decoder's first pass is right: leave out steps"
        );
        ensure!(
            self.settings.max_new_tokens > distance,
            "the decoder is right until position {distance}: use --max-new-tokens {} or more",
            distance + 1
        );
        Ok(())
    }

    /// The positions of the first pass through a sublayer.
    fn first_positions(&self, at: At) -> usize {
        match at.reads_prompts() {
            true => longest(self.prompts),
            false => 1,
        }
    }

    fn check_gap(&self, gap: Gap, at: At) -> Result<()> {
        let stack = self.config.stacks[at.stack].name;
        let positions = match self.scope.steps {
            Steps::Cached => 1,
            _ => self.first_positions(at),
        };
        let length = (self.prompts.len() * positions).saturating_mul(self.config.sizes.d_model);
        let keys = if gap.above > 0 {
            "start and above"
        } else {
            "start"
        };
        ensure!(
            !gap.elements(length).is_empty(),
            "the {stack}'s all-reduces have {length} elements: keep {keys} below that, \
             or give more prompts"
        );
        Ok(())
    }
}
