//! The places in the forward pass where a fault can sit.

use super::bug::{Bug, KvMapping, Reduce, Split};
use crate::model::Config;
use crate::model::architecture::Sublayer;

/// A sublayer, by the index of its stack and its own index in that stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct At {
    pub stack: usize,
    pub index: usize,
}

impl At {
    pub fn of(self, config: &Config) -> &Sublayer {
        &config.stacks[self.stack].sublayers[self.index]
    }

    /// Whether its stack is the one that the prompts go to.
    pub fn reads_prompts(self) -> bool {
        self.stack == 0
    }
}

/// A number is the index of a stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Place {
    Embedding(usize),
    Norm(At),
    Weights(At),
    Rotary(At),
    Attention(At),
    Gate(At),
    Reduce(At),
    PostNorm(At),
    FinalNorm(usize),
    Head,
    Selection,
}

impl Place {
    /// In the order that they run.
    pub fn all(config: &Config) -> Vec<Self> {
        let mut places = Vec::new();
        for (stack, description) in config.stacks.iter().enumerate() {
            places.push(Self::Embedding(stack));
            for (index, sublayer) in description.sublayers.iter().enumerate() {
                let at = At { stack, index };
                places.extend([Self::Norm(at), Self::Weights(at)]);
                match sublayer.attention() {
                    Some(attention) => {
                        places.extend(attention.rope.as_ref().map(|_| Self::Rotary(at)));
                        places.push(Self::Attention(at));
                    }
                    None => places.push(Self::Gate(at)),
                }
                places.push(Self::Reduce(at));
                places.extend(sublayer.post_norm.as_ref().map(|_| Self::PostNorm(at)));
            }
            places.push(Self::FinalNorm(stack));
        }
        places.extend([Self::Head, Self::Selection]);
        places
    }

    /// Whether cached steps pass through it, as they do not through an encoder.
    pub fn is_in_decoder(self, config: &Config) -> bool {
        let stack = match self {
            Self::Embedding(stack) | Self::FinalNorm(stack) => stack,
            Self::Norm(at)
            | Self::Weights(at)
            | Self::Rotary(at)
            | Self::Attention(at)
            | Self::Gate(at)
            | Self::Reduce(at)
            | Self::PostNorm(at) => at.stack,
            Self::Head | Self::Selection => return true,
        };
        stack + 1 == config.stacks.len()
    }

    /// The checkpoint that it produces. [`Place::Weights`] has the name of its sublayer.
    pub fn name(self, config: &Config) -> String {
        match self {
            Self::Embedding(stack) => config.stacks[stack].embedding(),
            Self::Norm(at) => at.of(config).norm.name.clone(),
            Self::Weights(at) => at.of(config).name.clone(),
            Self::Rotary(at) | Self::Attention(at) | Self::Gate(at) => {
                format!("{}.input", at.of(config).output.name)
            }
            Self::Reduce(at) => at.of(config).output.name.clone(),
            Self::PostNorm(at) => {
                let sublayer = at.of(config);
                (sublayer.post_norm.as_ref())
                    .map_or(&sublayer.name, |norm| &norm.name)
                    .clone()
            }
            Self::FinalNorm(stack) => config.stacks[stack].final_norm.name.clone(),
            Self::Head => "lm_head".into(),
            Self::Selection => "output_ids".into(),
        }
    }

    /// The checkpoint where `bug` first shows, if this is a place for it.
    pub fn shows(self, bug: Bug, config: &Config) -> Option<String> {
        let fits = match (self, bug) {
            (_, Bug::Process(_)) => !matches!(self, Self::Weights(_) | Self::Selection),
            (
                Self::Weights(at),
                Bug::WrongSplitAxis {
                    variant: Split::HeadDim,
                    ..
                },
            ) if at.of(config).attention().is_none() => false,
            (Self::Weights(at), _) => {
                let sublayer = at.of(config);
                let first = *bug.weights(sublayer).first()?;
                // A row-parallel bias is added after the all-reduce.
                let suffix = if *first == sublayer.output && !matches!(bug, Bug::MissingBias(_)) {
                    ".partial"
                } else {
                    ""
                };
                return Some(format!("{}{suffix}", first.name));
            }
            (Self::Rotary(_), _) => bug.rope().is_some() || matches!(bug, Bug::RopeFrequencies(_)),
            (Self::Attention(at), _) => {
                let attention = at.of(config).attention()?;
                let has_bias = attention.bias.is_some();
                match bug {
                    Bug::PositionBiasOffset(_) => has_bias,
                    Bug::CachePosition | Bug::BucketDirection => has_bias && attention.causal,
                    // Only prompts are padded.
                    Bug::MaskIgnored => attention.is_cross || at.reads_prompts(),
                    Bug::KvHeadMapping(variant) => variant == KvMapping::Modulo,
                    Bug::AttentionMask(_) | Bug::KvCache(_) => attention.causal,
                    _ => matches!(bug, Bug::HeadOrder(_) | Bug::AttentionScale(_)),
                }
            }
            (Self::Reduce(at), Bug::Reduce(Reduce::StaleStretch(_) | Reduce::StaleTerm { .. })) => {
                at.index > 0
            }
            (Self::Embedding(_), Bug::VocabMask(_))
            | (
                Self::Norm(_) | Self::PostNorm(_) | Self::FinalNorm(_),
                Bug::PartialNorm { .. } | Bug::NormEpsilon(_) | Bug::NormOffset,
            )
            | (Self::Gate(_), Bug::GateUpSwapped)
            | (Self::Reduce(_), Bug::Reduce(_))
            | (Self::Head, Bug::OutputScale(_))
            | (Self::Selection, Bug::TokenSelection(_) | Bug::RanksDisagree { .. }) => true,
            _ => false,
        };
        fits.then(|| self.name(config))
    }
}
