//! Decoder-only models. The plain one is Llama, as in section 2.2 of Touvron et al., "LLaMA: Open
//! and Efficient Foundation Language Models", with grouped-query attention.

use anyhow::{Result, bail, ensure};
use serde_json::json;

use super::checks;
use crate::model::architecture::{
    Activation, Attention, Core, HEAD, Head, HeadNorms, Linear, Norm, Projection, Stack, Sublayer,
    Tying, Window,
};
use crate::model::config::{Config, Sizes};
use crate::model::rope::{self, Rope};
use crate::model::settings::Settings;
use crate::support::limits::{BLOCKS, MODEL_SIZE};

/// How a family departs from Llama, which is the default.
#[derive(Default)]
pub struct DecoderSpec {
    pub qkv_bias: bool,
    pub o_bias: bool,
    pub mlp_bias: bool,
    /// One weight holds q, k and v, and one holds gate and up.
    pub fused: bool,
    /// The setting that names the activation, in place of `hidden_act`.
    pub activation: Option<&'static str>,
    /// As [`Norm::offset`].
    pub norm_offset: f32,
    /// Each sublayer's result is normed before it joins the residual.
    pub post_norms: bool,
    /// Queries and keys are normed head by head. The value is [`HeadNorms::heads_first`].
    pub head_norms: Option<bool>,
    /// Embedded tokens are multiplied by `sqrt(d_model)`.
    pub scales_embedding: bool,
    /// Scores are divided by the root of this, in place of that of a head's width.
    pub score_divisor: Option<f64>,
    pub score_cap: Option<f64>,
    pub logit_cap: Option<f64>,
    /// The blocks that obey `sliding_window`, if it is set.
    pub sliding: Sliding,
    /// The rotation of blocks without a window and of those with one, in place of the usual one.
    pub ropes: Option<[Rope; 2]>,
}

#[derive(Default, Clone, Copy)]
pub enum Sliding {
    #[default]
    Never,
    Always,
    /// As `layer_types` says, or else the blocks from this one on.
    From(usize),
    /// As `layer_types` says, or else all but the last of each run of this many.
    ButEvery(usize),
}

/// The sizes. `head_dim` and `num_key_value_heads` follow from the others where they are absent.
pub fn sizes(settings: &Settings) -> Result<Sizes> {
    let (d_model, heads) = (
        settings.size("hidden_size")?,
        settings.size("num_attention_heads")?,
    );
    let sizes = Sizes {
        vocab_size: settings.size("vocab_size")?,
        d_model,
        d_kv: settings.within("head_dim", d_model / heads, [2, MODEL_SIZE])?,
        d_ff: settings.size("intermediate_size")?,
        heads,
        kv_heads: settings.within("num_key_value_heads", heads, [1, heads])?,
    };
    ensure!(
        heads.is_multiple_of(sizes.kv_heads),
        "num_key_value_heads is {}: it must divide num_attention_heads, which is {heads}",
        sizes.kv_heads
    );
    let inner = "num_attention_heads * head_dim * hidden_size";
    checks::weight_sizes(&[
        ("vocab_size * hidden_size", &[sizes.vocab_size, d_model]),
        ("intermediate_size * hidden_size", &[sizes.d_ff, d_model]),
        (inner, &[heads, sizes.d_kv, d_model]),
    ])?;
    Ok(sizes)
}

/// How the settings of a family that turns whole heads are read.
pub fn rope_reader(settings: &Settings) -> Result<rope::Reader<'_>> {
    Ok(rope::Reader {
        settings,
        head_width: sizes(settings)?.d_kv,
        is_phi3: false,
    })
}

impl DecoderSpec {
    pub fn config(self, settings: &Settings) -> Result<Config> {
        refuse_other_computations(settings)?;
        let sizes = sizes(settings)?;
        let blocks = settings.within("num_hidden_layers", 0, [1, BLOCKS])?;
        let activation = self.activation.unwrap_or("hidden_act");
        let name = settings.text(activation)?;
        let layers = Layers {
            spec: &self,
            sizes,
            epsilon: settings.epsilon("rms_norm_eps")?,
            activation: checks::activation(activation, name.as_deref().unwrap_or("silu"))?,
        };
        let ropes = match &self.ropes {
            Some(ropes) => ropes.clone(),
            None => {
                let rope = rope_reader(settings)?.for_all_layers()?;
                [rope.clone(), rope]
            }
        };
        let window = self.sliding.window(settings)?;
        let slides = self.sliding.blocks(settings, blocks)?;
        let block = |(block, &slides): (usize, &bool)| {
            let rope = ropes[usize::from(slides)].clone();
            let attention = layers.attention(block, rope, window.filter(|_| slides));
            [attention, layers.feed_forward(block)]
        };
        let stack = Stack {
            name: "model",
            embedding_scale: match self.scales_embedding {
                true => (sizes.d_model as f32).sqrt(),
                false => 1.0,
            },
            sublayers: slides.iter().enumerate().flat_map(block).collect(),
            final_norm: layers.norm("model.norm".to_owned()),
        };
        let head = Head {
            weight: HEAD,
            tying: match settings.is_on("tie_word_embeddings")? {
                true => Tying::Tied,
                false => Tying::Untied,
            },
            scale: 1.0,
            soft_cap: self.logit_cap.map(|cap| cap as f32),
        };

        let eos_tokens = settings.tokens("eos_token_id")?;
        checks::tokens("eos_token_id", &eos_tokens, sizes.vocab_size)?;
        // Padding is masked, so any token serves. Published configs hold -1 and ids past the table.
        let pad_token = (settings.get::<i64>("pad_token_id", "one whole number")?)
            .and_then(|token| u32::try_from(token).ok())
            .filter(|&token| (token as usize) < sizes.vocab_size);
        let is_unread = matches!(self.sliding, Sliding::Never)
            && settings.flag("use_sliding_window")? != Some(false);
        Ok(Config {
            sizes,
            tables: &["model.embed_tokens.weight"],
            stacks: vec![stack],
            head,
            start_token: None,
            prompt_suffix: None,
            pad_token: pad_token.or(eos_tokens.first().copied()).unwrap_or(0),
            eos_tokens,
            unread_window: window.filter(|_| is_unread),
            readings: Vec::new(),
            transformers: None,
            stated: settings.stated(),
        })
    }
}

fn refuse_other_computations(settings: &Settings) -> Result<()> {
    for (setting, refused, supported) in [
        ("is_causal", false, "causal attention"),
        ("rope_interleaved", true, "rotation of a head's two halves"),
    ] {
        ensure!(
            settings.flag(setting)? != Some(refused),
            "{setting} is {refused}: only {supported} is supported"
        );
    }
    ensure!(
        (settings.value("per_layer_config")).is_none_or(|layers| *layers == json!({})),
        "per_layer_config is set: only models whose layers are all alike are supported"
    );
    Ok(())
}

impl Sliding {
    /// A window of 0, as some converters write, is none. So is any nonsense that no layer reads.
    fn window(self, settings: &Settings) -> Result<Option<usize>> {
        let size = match (self, settings.whole("sliding_window")) {
            (Self::Never, Err(_)) => None,
            (_, size) => size?,
        };
        Ok(size.filter(|&size| size > 0))
    }

    /// For each block, whether it is one with a window.
    fn blocks(self, settings: &Settings, blocks: usize) -> Result<Vec<bool>> {
        let slides = |block: usize| match self {
            Self::Never => false,
            Self::Always => true,
            Self::From(first) => block >= first,
            Self::ButEvery(period) => !(block + 1).is_multiple_of(period),
        };
        let usual = Vec::from_iter((0..blocks).map(slides));
        let Some(kinds) = settings.get::<Vec<String>>("layer_types", "a list of strings")? else {
            return Ok(usual);
        };
        let read = |kind: &String| match kind.as_str() {
            "full_attention" => Ok(false),
            "sliding_attention" => Ok(true),
            _ => bail!("layer_types has {kind:?}: only full and sliding attention are supported"),
        };
        let stated: Vec<bool> = kinds.iter().map(read).collect::<Result<_>>()?;
        if let Self::Never | Self::Always = self {
            ensure!(
                self.window(settings)?.is_none()
                    || stated.iter().all(|&stated| stated == slides(0)),
                "layer_types is set, and this family does not read it here: engines disagree on \
                 which layers have the window"
            );
            return Ok(usual);
        }
        ensure!(
            stated.len() >= blocks,
            "layer_types has {} entries: it needs one for each of the {blocks} layers",
            stated.len()
        );
        Ok(stated[..blocks].to_vec())
    }
}

/// Lays out the two sublayers of a block.
struct Layers<'a> {
    spec: &'a DecoderSpec,
    sizes: Sizes,
    epsilon: f32,
    activation: Activation,
}

impl Layers<'_> {
    fn attention(&self, block: usize, rope: Rope, window: Option<usize>) -> Sublayer {
        use Projection::{Key, Out, Query, Value};
        let (spec, layer) = (self.spec, format!("model.layers.{block}"));
        let module = format!("{layer}.self_attn");
        let divisor = spec.score_divisor.unwrap_or(self.sizes.d_kv as f64);
        let attention = Attention {
            heads: self.sizes.heads,
            is_cross: false,
            causal: true,
            scale: (divisor as f32).sqrt().recip(),
            soft_cap: spec.score_cap.map(|cap| cap as f32),
            window: window.map(|size| Window {
                size,
                in_prefill: true,
                counts_padding: false,
            }),
            bias: None,
            rope: Some(rope),
            head_norms: spec.head_norms.map(|heads_first| HeadNorms {
                query: self.norm(format!("{module}.q_norm")),
                key: self.norm(format!("{module}.k_norm")),
                heads_first,
            }),
        };
        let inputs = [("q", Query), ("k", Key), ("v", Value)];
        Sublayer {
            name: module.clone(),
            block,
            norm: self.norm(format!("{layer}.input_layernorm")),
            inputs: self.inputs(&module, "qkv_proj", &inputs, spec.qkv_bias),
            core: Core::Attention(Box::new(attention)),
            output: linear(format!("{module}.o_proj"), Out, spec.o_bias),
            post_norm: self.post_norm(format!("{layer}.post_attention_layernorm")),
            // No module returns this sum: the next norm takes it.
            results: vec![format!("{}.input", self.second_norm(&layer))],
            module,
        }
    }

    fn feed_forward(&self, block: usize) -> Sublayer {
        use Projection::{Down, Gate, Up};
        let (has_bias, layer) = (self.spec.mlp_bias, format!("model.layers.{block}"));
        let module = format!("{layer}.mlp");
        Sublayer {
            name: module.clone(),
            block,
            norm: self.norm(self.second_norm(&layer)),
            inputs: self.inputs(
                &module,
                "gate_up_proj",
                &[("gate", Gate), ("up", Up)],
                has_bias,
            ),
            core: Core::Activation(self.activation),
            output: linear(format!("{module}.down_proj"), Down, has_bias),
            post_norm: self.post_norm(format!("{layer}.post_feedforward_layernorm")),
            results: vec![layer],
            module,
        }
    }

    /// The name of the norm before the feed-forward sublayer.
    fn second_norm(&self, layer: &str) -> String {
        match self.spec.post_norms {
            true => format!("{layer}.pre_feedforward_layernorm"),
            false => format!("{layer}.post_attention_layernorm"),
        }
    }

    fn inputs(
        &self,
        module: &str,
        fused: &str,
        parts: &[(&str, Projection)],
        has_bias: bool,
    ) -> Vec<Linear> {
        let input = |&(part, projection): &(&str, Projection)| match self.spec.fused {
            true => Linear {
                fused_in: Some(format!("{module}.{fused}")),
                ..linear(format!("{module}.{fused}.{part}"), projection, has_bias)
            },
            false => linear(format!("{module}.{part}_proj"), projection, has_bias),
        };
        parts.iter().map(input).collect()
    }

    fn norm(&self, name: String) -> Norm {
        Norm {
            name,
            epsilon: self.epsilon,
            offset: self.spec.norm_offset,
        }
    }

    fn post_norm(&self, name: String) -> Option<Norm> {
        self.spec.post_norms.then(|| self.norm(name))
    }
}

fn linear(name: String, projection: Projection, has_bias: bool) -> Linear {
    Linear {
        name,
        projection,
        has_bias,
        fused_in: None,
    }
}
