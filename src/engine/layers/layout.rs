//! The parts of a model, and their names in transformers.

use std::fmt;
use std::ops::Range;

use crate::model::{Config, Family, FeedForward, shard};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stack {
    /// T5's.
    Encoder,
    /// T5's.
    Decoder,
    Llama,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    SelfAttention,
    CrossAttention,
    FeedForward,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Projection {
    Query,
    Key,
    Value,
    Out,
    /// The only way into the hidden columns, where there is no gate.
    Ungated,
    Gate,
    Up,
    Down,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Sublayer {
    pub stack: Stack,
    pub block: usize,
    /// Its place in the block.
    pub index: usize,
    pub kind: Kind,
}

impl Stack {
    /// In the order that they run.
    pub fn all(config: &Config) -> &'static [Self] {
        match config.family {
            Family::T5(_) => &[Self::Encoder, Self::Decoder],
            Family::Llama(_) => &[Self::Llama],
        }
    }

    /// In the order that they run.
    pub fn sublayers(self, config: &Config) -> impl Iterator<Item = Sublayer> + use<> {
        use Kind::{CrossAttention, FeedForward, SelfAttention};
        let (blocks, kinds): (_, &[Kind]) = match (config.family, self) {
            (Family::Llama(llama), _) => (llama.blocks, &[SelfAttention, FeedForward]),
            (Family::T5(t5), Self::Encoder) => (t5.encoder_blocks, &[SelfAttention, FeedForward]),
            (Family::T5(t5), _) => (
                t5.decoder_blocks,
                &[SelfAttention, CrossAttention, FeedForward],
            ),
        };
        (0..blocks).flat_map(move |block| {
            kinds
                .iter()
                .enumerate()
                .map(move |(index, &kind)| Sublayer {
                    stack: self,
                    block,
                    index,
                    kind,
                })
        })
    }

    pub fn final_norm(self) -> String {
        match self {
            Self::Llama => format!("{self}.norm"),
            _ => format!("{self}.final_layer_norm"),
        }
    }
}

impl Sublayer {
    pub fn is_attention(self) -> bool {
        self.kind != Kind::FeedForward
    }

    pub fn norm(self) -> String {
        match (self.stack, self.kind) {
            (Stack::Llama, Kind::FeedForward) => self.in_block("post_attention_layernorm"),
            (Stack::Llama, _) => self.in_block("input_layernorm"),
            _ => format!("{self}.layer_norm"),
        }
    }

    /// The checkpoint of the residual after it.
    pub fn result(self) -> String {
        match (self.stack, self.kind) {
            (Stack::Llama, Kind::FeedForward) => format!("model.layers.{}", self.block),
            (Stack::Llama, _) => self.in_block("post_attention_layernorm.input"),
            _ => self.to_string(),
        }
    }

    fn in_block(self, part: &str) -> String {
        format!("model.layers.{}.{part}", self.block)
    }

    /// The full name of a projection.
    pub fn name(self, projection: Projection) -> String {
        let (t5, llama) = match projection {
            Projection::Query => ("q", "q_proj"),
            Projection::Key => ("k", "k_proj"),
            Projection::Value => ("v", "v_proj"),
            Projection::Out => ("o", "o_proj"),
            Projection::Ungated => ("wi", "up_proj"),
            Projection::Gate => ("wi_0", "gate_proj"),
            Projection::Up => ("wi_1", "up_proj"),
            Projection::Down => ("wo", "down_proj"),
        };
        match (self.stack, self.kind) {
            (Stack::Llama, _) => format!("{self}.{llama}"),
            (_, Kind::SelfAttention) => format!("{self}.SelfAttention.{t5}"),
            (_, Kind::CrossAttention) => format!("{self}.EncDecAttention.{t5}"),
            (_, Kind::FeedForward) => format!("{self}.DenseReluDense.{t5}"),
        }
    }

    /// Its projections in order: the column-parallel ones, and last [`Self::output`].
    pub fn projections(self, config: &Config) -> &'static [Projection] {
        use Projection::*;
        match (self.kind, config.t5().map(|t5| t5.feed_forward)) {
            (Kind::FeedForward, Some(FeedForward::Relu)) => &[Ungated, Down],
            (Kind::FeedForward, _) => &[Gate, Up, Down],
            _ => &[Query, Key, Value, Out],
        }
    }

    /// Its row-parallel projection.
    pub fn output(self) -> Projection {
        if self.is_attention() {
            Projection::Out
        } else {
            Projection::Down
        }
    }
}

impl Projection {
    pub fn is_row_parallel(self) -> bool {
        matches!(self, Self::Out | Self::Down)
    }

    pub fn has_bias(self, config: &Config) -> bool {
        config.llama().is_some_and(|llama| match self {
            Self::Query | Self::Key | Self::Value => llama.qkv_bias,
            Self::Out => llama.o_bias,
            _ => llama.mlp_bias,
        })
    }

    /// The number of its heads or hidden columns, and the width of one.
    pub fn units(self, config: &Config) -> (usize, usize) {
        match self {
            Self::Query | Self::Out => (config.num_heads, config.d_kv),
            Self::Key | Self::Value => (config.kv_heads(), config.d_kv),
            _ => (config.d_ff, 1),
        }
    }

    /// Its length along the axis that is dealt to ranks. The other is d_model long.
    pub fn size(self, config: &Config) -> usize {
        let (units, unit) = self.units(config);
        units * unit
    }

    /// Its units on a rank that holds the query heads or hidden columns `own`.
    pub fn held(self, config: &Config, own: Range<usize>) -> Range<usize> {
        match self {
            Self::Key | Self::Value => shard::kv_heads(&own, config.num_heads / config.kv_heads()),
            _ => own,
        }
    }
}

/// For each of a rank's query heads `own`, which of its key/value heads that one uses.
pub fn kv_mapping(config: &Config, own: &Range<usize>) -> Vec<usize> {
    let group = config.num_heads / config.kv_heads();
    Vec::from_iter(own.clone().map(|head| head / group - own.start / group))
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Encoder => "encoder",
            Self::Decoder => "decoder",
            Self::Llama => "model",
        })
    }
}

impl fmt::Display for Sublayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.stack, self.kind) {
            (Stack::Llama, Kind::FeedForward) => f.write_str(&self.in_block("mlp")),
            (Stack::Llama, _) => f.write_str(&self.in_block("self_attn")),
            (stack, _) => write!(f, "{stack}.block.{}.layer.{}", self.block, self.index),
        }
    }
}
