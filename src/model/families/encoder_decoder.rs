//! T5, as in section 2.1 of Raffel et al., "Exploring the Limits of Transfer Learning with a
//! Unified Text-to-Text Transformer".

use anyhow::{Context, Result, ensure};

use super::checks;
use crate::model::architecture::{
    Activation, Attention, Core, HEAD, Head, Linear, Norm, PositionBias, Projection, Stack,
    Sublayer, Tying,
};
use crate::model::config::{Config, Sizes};
use crate::model::settings::Settings;
use crate::support::limits::{BLOCKS, MODEL_SIZE};

/// What the kinds of T5 differ in.
pub struct T5Spec {
    /// The head's input is multiplied by `d_model^-0.5`.
    pub scales_head: bool,
    /// Each block has a position bias of its own, and does not use the first block's.
    pub bias_in_every_block: bool,
}

impl T5Spec {
    pub fn config(self, settings: &Settings) -> Result<Config> {
        let (d_model, heads) = (settings.size("d_model")?, settings.size("num_heads")?);
        let sizes = Sizes {
            vocab_size: settings.size("vocab_size")?,
            d_model,
            d_kv: settings.within("d_kv", 64, [1, MODEL_SIZE])?,
            d_ff: settings.size("d_ff")?,
            heads,
            kv_heads: heads,
        };
        // The bucket formula divides by a quarter of the buckets in the encoder, and by the
        // logarithm of the distance over half of them in the decoder.
        let buckets = settings.within("relative_attention_num_buckets", 32, [4, MODEL_SIZE])?;
        let distances = [buckets / 2 + 1, MODEL_SIZE];
        checks::weight_sizes(&[
            ("vocab_size * d_model", &[sizes.vocab_size, d_model]),
            ("d_ff * d_model", &[sizes.d_ff, d_model]),
            ("num_heads * d_kv * d_model", &[heads, sizes.d_kv, d_model]),
            ("num_heads * buckets", &[heads, buckets]),
        ])?;
        let (activation, is_gated) = feed_forward(settings)?;
        let layers = Layers {
            heads,
            epsilon: settings.epsilon("layer_norm_epsilon")?,
            activation,
            is_gated,
            buckets,
            max_distance: settings.within("relative_attention_max_distance", 128, distances)?,
            bias_in_every_block: self.bias_in_every_block,
        };
        let encoder_blocks = settings.within("num_layers", 0, [1, BLOCKS])?;
        let decoder_blocks = settings.within("num_decoder_layers", encoder_blocks, [1, BLOCKS])?;
        let head = Head {
            weight: HEAD,
            tying: match settings.flag("tie_word_embeddings")? {
                Some(false) => Tying::Untied,
                _ => Tying::IfAbsent,
            },
            scale: match self.scales_head {
                true => (d_model as f32).powf(-0.5),
                false => 1.0,
            },
            soft_cap: None,
        };

        let token = |setting: &str, default: u32| {
            let token = settings.whole(setting)?.unwrap_or(default);
            checks::tokens(setting, &[token], sizes.vocab_size).map(|()| token)
        };
        let (pad_token, eos_tokens) = (token("pad_token_id", 0)?, settings.tokens("eos_token_id")?);
        checks::tokens("eos_token_id", &eos_tokens, sizes.vocab_size)?;
        let suffix =
            (eos_tokens.first()).context("eos_token_id is empty: a prompt ends with it")?;
        Ok(Config {
            sizes,
            tables: &[
                "shared.weight",
                "encoder.embed_tokens.weight",
                "decoder.embed_tokens.weight",
            ],
            stacks: vec![
                layers.stack("encoder", encoder_blocks),
                layers.stack("decoder", decoder_blocks),
            ],
            head,
            start_token: Some(token("decoder_start_token_id", pad_token)?),
            prompt_suffix: Some(*suffix),
            pad_token,
            eos_tokens,
            unread_window: None,
            readings: Vec::new(),
            transformers: None,
            stated: settings.stated(),
        })
    }
}

/// The activation, and whether it gates a second projection.
fn feed_forward(settings: &Settings) -> Result<(Activation, bool)> {
    let projection = settings.text("feed_forward_proj")?.unwrap_or_default();
    let gated = projection.strip_prefix("gated-");
    let implied = match gated {
        // T5 1.1 was released with this name for the tanh form.
        Some("gelu") => Activation::GeluTanh,
        _ => checks::activation("feed_forward_proj", gated.unwrap_or(&projection))?,
    };
    // In transformers these two override what `feed_forward_proj` implies.
    let stated = settings.text("dense_act_fn")?;
    let stated = stated.map(|name| checks::activation("dense_act_fn", &name));
    let is_gated = settings.flag("is_gated_act")?.unwrap_or(gated.is_some());
    ensure!(
        is_gated == gated.is_some(),
        "is_gated_act is {is_gated}: that contradicts feed_forward_proj {projection:?}"
    );
    Ok((stated.transpose()?.unwrap_or(implied), is_gated))
}

/// Lays out a stack.
struct Layers {
    heads: usize,
    epsilon: f32,
    activation: Activation,
    is_gated: bool,
    buckets: usize,
    max_distance: usize,
    bias_in_every_block: bool,
}

impl Layers {
    fn stack(&self, name: &'static str, blocks: usize) -> Stack {
        Stack {
            name,
            embedding_scale: 1.0,
            sublayers: (0..blocks).flat_map(|i| self.block(name, i)).collect(),
            final_norm: self.norm(format!("{name}.final_layer_norm")),
        }
    }

    /// Self-attention; in the decoder, attention to the encoder's output; and feed-forward.
    fn block(&self, stack: &str, block: usize) -> Vec<Sublayer> {
        use Projection::{Down, Gate, Key, Out, Query, Up, Value};
        let is_decoder = stack == "decoder";
        let owner = if self.bias_in_every_block { block } else { 0 };
        let cross = Attention {
            heads: self.heads,
            is_cross: true,
            causal: false,
            scale: 1.0,
            soft_cap: None,
            window: None,
            bias: None,
            rope: None,
            head_norms: None,
        };
        let own = Attention {
            is_cross: false,
            causal: is_decoder,
            bias: Some(PositionBias {
                table: format!(
                    "{stack}.block.{owner}.layer.0.SelfAttention.relative_attention_bias.weight"
                ),
                buckets: self.buckets,
                max_distance: self.max_distance,
                two_sided: !is_decoder,
            }),
            ..cross.clone()
        };

        let (qkv, o) = (&[("q", Query), ("k", Key), ("v", Value)][..], ("o", Out));
        let wi: &[_] = match self.is_gated {
            true => &[("wi_0", Gate), ("wi_1", Up)],
            false => &[("wi", Up)],
        };
        let mut parts = vec![("SelfAttention", qkv, Core::Attention(own.into()), o)];
        if is_decoder {
            parts.push(("EncDecAttention", qkv, Core::Attention(cross.into()), o));
        }
        let dense = Core::Activation(self.activation);
        parts.push(("DenseReluDense", wi, dense, ("wo", Down)));

        let (mut sublayers, last) = (Vec::new(), parts.len() - 1);
        for (index, (module, inputs, core, output)) in parts.into_iter().enumerate() {
            let name = format!("{stack}.block.{block}.layer.{index}");
            let linear = |(leaf, projection): (&str, Projection)| Linear {
                name: format!("{name}.{module}.{leaf}"),
                projection,
                has_bias: false,
                fused_in: None,
            };
            let of_block = (index == last).then(|| format!("{stack}.block.{block}"));
            sublayers.push(Sublayer {
                block,
                norm: self.norm(format!("{name}.layer_norm")),
                inputs: inputs.iter().copied().map(linear).collect(),
                core,
                output: linear(output),
                module: format!("{name}.{module}"),
                post_norm: None,
                results: [name.clone()].into_iter().chain(of_block).collect(),
                name,
            });
        }
        sublayers
    }

    fn norm(&self, name: String) -> Norm {
        Norm {
            name,
            epsilon: self.epsilon,
            offset: 0.0,
        }
    }
}
