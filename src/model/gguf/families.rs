//! Undoes llama.cpp's converter: its names for settings and tensors, and its changes to values.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use super::Stored;
use crate::model::decoded::Decoded;
use crate::model::settings::Settings;
use crate::model::weights::Source;
use crate::support::limits;

type Names = &'static [(&'static str, &'static str)];

/// Each key, after the architecture's name, with its name in `config.json`.
const SETTINGS: Names = &[
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.sliding_window", "sliding_window"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("attention.scale", "attention_multiplier"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
];
const OUTSIDE_BLOCKS: Names = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
];
const MODULES: Names = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];
const HEAD_NORMS: Names = &[
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
];
const GEMMA: Names = &[
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
];
const FUSED: Names = &[
    ("attn_qkv", "self_attn.qkv_proj"),
    ("ffn_up", "mlp.gate_up_proj"),
];
/// `*` is each expert's number.
const EXPERTS: Names = &[
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.*.gate_proj"),
    ("ffn_up_exps", "mlp.experts.*.up_proj"),
    ("ffn_down_exps", "mlp.experts.*.down_proj"),
];
/// These are settings of the rotation.
const FACTORS: [&str; 3] = [
    "rope_freqs.weight",
    "rope_factors_short.weight",
    "rope_factors_long.weight",
];

pub struct Family {
    architecture: &'static str,
    model_type: &'static str,
    /// Where it differs from `MODULES`.
    modules: &'static [Names],
}

const fn family(
    architecture: &'static str,
    model_type: &'static str,
    modules: &'static [Names],
) -> Family {
    Family {
        architecture,
        model_type,
        modules,
    }
}

static FAMILIES: [Family; 8] = [
    family("llama", "llama", &[]),
    family("granite", "granite", &[]),
    family("qwen2", "qwen2", &[]),
    family("qwen3", "qwen3", &[HEAD_NORMS]),
    family("qwen3moe", "qwen3_moe", &[HEAD_NORMS, EXPERTS]),
    family("gemma2", "gemma2", &[GEMMA]),
    family("gemma3", "gemma3_text", &[GEMMA, HEAD_NORMS]),
    family("phi3", "phi3", &[FUSED]),
];

impl Family {
    pub fn of(metadata: &Settings) -> Result<&'static Self> {
        let name = metadata.text("general.architecture")?.unwrap_or_default();
        let found = FAMILIES.iter().find(|family| family.architecture == name);
        found.with_context(|| {
            let known = Vec::from_iter(FAMILIES.iter().map(|family| family.architecture));
            format!(
                "its architecture is {name:.80?}, and only {} are read from a GGUF: run an f16 or bf16 \
                 one, and give the model that it was converted from as --model",
                known.join(", ")
            )
        })
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    fn head_width(&self, metadata: &Settings) -> Result<usize> {
        let size = |key| metadata.size(&self.key(key));
        let usual = size("embedding_length")? / size("attention.head_count")?;
        metadata.within(
            &self.key("attention.key_length"),
            usual,
            [2, limits::MODEL_SIZE],
        )
    }

    pub(super) fn settings(
        &self,
        metadata: &Settings,
        tensors: &[Stored],
    ) -> Result<Map<String, Value>> {
        let tensor = |name: &str| tensors.iter().find(|tensor| tensor.name == name);
        let table = tensor("token_embd.weight").context("it has no token_embd.weight")?;
        let (head_width, size) = (self.head_width(metadata)?, |key| {
            metadata.size(&self.key(key))
        });
        let token = |name: &str| {
            metadata
                .value(&format!("tokenizer.ggml.{name}_token_id"))
                .cloned()
        };
        let mut settings = Map::from_iter([
            ("model_type".into(), json!(self.model_type)),
            ("vocab_size".into(), json!(table.shape[0])),
            ("head_dim".into(), json!(head_width)),
            (
                "num_key_value_heads".into(),
                json!(size("attention.head_count")?),
            ),
            (
                "tie_word_embeddings".into(),
                json!(tensor("output.weight").is_none()),
            ),
            (
                "attention_bias".into(),
                json!(tensor("blk.0.attn_q.bias").is_some()),
            ),
            (
                "mlp_bias".into(),
                json!(tensor("blk.0.ffn_up.bias").is_some()),
            ),
            ("norm_topk_prob".into(), json!(true)),
            ("pad_token_id".into(), json!(token("padding"))),
            (
                "eos_token_id".into(),
                json!(Vec::from_iter(["eos", "eot"].into_iter().filter_map(token))),
            ),
        ]);
        for (key, setting) in SETTINGS {
            settings.extend(
                metadata
                    .value(&self.key(key))
                    .map(|x| ((*setting).into(), x.clone())),
            );
        }
        if settings.get("sliding_window") == Some(&json!(0)) {
            settings.remove("sliding_window");
        }
        // The file does not say. llama.cpp knows the 27B models, which differ, by their depth.
        let divisor = match (self.architecture, size("block_count")?) {
            ("gemma2", 46) | ("gemma3", 62) => {
                size("embedding_length")? / size("attention.head_count")?
            }
            _ => head_width,
        };
        settings.insert("query_pre_attn_scalar".into(), json!(divisor));
        let turned = metadata.within(
            &self.key("rope.dimension_count"),
            head_width,
            [2, head_width],
        )?;
        if turned < head_width {
            // The half keeps the product from falling just short of a whole number.
            let part = (turned as f64 + 0.5) / head_width as f64;
            settings.insert("partial_rotary_factor".into(), json!(part));
        }
        if let Some(scaling) = self.scaling(metadata, FACTORS.map(tensor))? {
            let original = "original_max_position_embeddings";
            settings.extend(scaling.get(original).map(|x| (original.into(), x.clone())));
            settings.insert("rope_scaling".into(), scaling);
        }
        Ok(settings)
    }

    /// `rope_scaling`. `factors` are the tensors of `FACTORS`.
    fn scaling(&self, metadata: &Settings, factors: [Option<&Stored>; 3]) -> Result<Option<Value>> {
        let value = |key: &str| metadata.value(&self.key(&format!("rope.scaling.{key}")));
        let original =
            value("original_context_length").or(metadata.value(&self.key("context_length")));
        let values = |tensor: &Stored| -> Result<Vec<f32>> {
            let mut values = vec![0.0; tensor.width()];
            tensor.read(0..1, 0..tensor.width(), &mut values)?;
            Ok(values)
        };
        // Llama 3's scaling is stored as a factor for each pair of channels, which is LongRoPE's form.
        if let [Some(short), ..] | [_, Some(short), _] = factors {
            return Ok(Some(json!({
                "rope_type": "longrope",
                "short_factor": values(short)?,
                "long_factor": values(factors[2].unwrap_or(short))?,
                "attention_factor": value("attn_factor").unwrap_or(&json!(1.0)),
                "original_max_position_embeddings": original,
            })));
        }
        Ok(
            match (value("type").and_then(Value::as_str), value("factor")) {
                (Some("none"), _) | (_, None) => None,
                (None | Some("linear"), factor) => {
                    Some(json!({"rope_type": "linear", "factor": factor}))
                }
                (kind, factor) => Some(json!({
                    "rope_type": kind,
                    "factor": factor,
                    "original_max_position_embeddings": original,
                })),
            },
        )
    }

    /// Every tensor must be one that the family has, or the reference would compute another model.
    pub(super) fn decoded(&self, metadata: &Settings, tensors: Vec<Stored>) -> Result<Decoded> {
        let (mut decoded, head_width) = (Decoded::default(), self.head_width(metadata)?);
        for mut tensor in tensors.into_iter().filter(|x| !FACTORS.contains(&&*x.name)) {
            let Some(name) = self.name(&tensor.name) else {
                bail!(
                    "its tensor {:.80?} is not one that is read in a {}",
                    tensor.name,
                    self.architecture
                );
            };
            let is_turned = name.contains(".q_proj.") || name.contains(".k_proj.");
            if is_turned && ["llama", "granite"].contains(&self.architecture) {
                ensure!(
                    head_width % 2 == 0
                        && tensor.shape.len() <= 2
                        && tensor.shape[0] % head_width == 0,
                    "its tensor {:?} does not divide into heads of {head_width}",
                    tensor.name
                );
                tensor.interleaved = Some(head_width);
            }
            if self.architecture.starts_with("gemma") && name.ends_with("norm.weight") {
                tensor.offset = 1.0;
            }
            match tensor.shape[..] {
                [experts @ ..=limits::EXPERTS, _, _] if name.contains('*') => {
                    let each = |i: usize| {
                        (
                            name.replace('*', &i.to_string()),
                            tensor.expert(i).into_tensor(),
                        )
                    };
                    decoded.tensors.extend((0..experts).map(each));
                }
                _ => decoded.tensors.extend([(name, tensor.into_tensor())]),
            }
        }
        Ok(decoded)
    }

    fn name(&self, stored: &str) -> Option<String> {
        let find =
            |names: Names, part: &str| names.iter().find(|(own, _)| *own == part).map(|(_, x)| *x);
        match stored.split('.').collect::<Vec<_>>()[..] {
            [part, "weight"] => Some(format!("{}.weight", find(OUTSIDE_BLOCKS, part)?)),
            ["blk", block, part, kind @ ("weight" | "bias")] => {
                let mut tables = self.modules.iter().chain([&MODULES]);
                let module = tables.find_map(|names| find(names, part))?;
                Some(format!(
                    "model.layers.{}.{module}.{kind}",
                    block.parse::<usize>().ok()?
                ))
            }
            _ => None,
        }
    }
}
