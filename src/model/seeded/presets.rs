//! The shapes that a seeded model starts from, as settings of `config.json`.

use serde_json::{Map, Value, json};

pub const PRESETS: [&str; 16] = [
    "tiny",
    "small",
    "flan-t5-xxl",
    "tiny-mt5",
    "tiny-umt5",
    "tiny-ul2",
    "tiny-llama",
    "small-llama",
    "llama-3-8b",
    "llama-3-70b",
    "tiny-qwen2",
    "tiny-qwen3",
    "tiny-mistral",
    "tiny-gemma2",
    "tiny-gemma3",
    "tiny-phi3",
];

/// `[d_model, heads, kv_heads, d_kv, d_ff, blocks, vocab]`
type Shape = [usize; 7];
const TINY: Shape = [48, 6, 2, 8, 96, 2, 264];
const SMALL: Shape = [128, 8, 4, 16, 256, 4, 512];
const XXL: Shape = [4096, 64, 64, 64, 10_240, 24, 32_128];
const LLAMA_8B: Shape = [4096, 32, 8, 128, 14_336, 32, 128_256];
const LLAMA_70B: Shape = [8192, 64, 8, 128, 28_672, 80, 128_256];

/// Windows and soft caps are so small that a short prompt meets them.
pub fn preset(name: &str) -> Option<Map<String, Value>> {
    let gemma = |own: Value| {
        let shared = json!({
            "sliding_window": 6, "query_pre_attn_scalar": 12, "tie_word_embeddings": true,
        });
        with(with(decoder(TINY), shared), own)
    };
    let tiny = |own: Value| with(decoder(TINY), own);
    Some(match name {
        "tiny" => t5(TINY),
        "small" => t5(SMALL),
        "flan-t5-xxl" => t5(XXL),
        "tiny-mt5" => with(t5(TINY), json!({"model_type": "mt5"})),
        "tiny-umt5" => with(t5(TINY), json!({"model_type": "umt5"})),
        "tiny-ul2" => with(t5(TINY), json!({"feed_forward_proj": "gated-silu"})),
        "tiny-llama" => decoder(TINY),
        "small-llama" => decoder(SMALL),
        "llama-3-8b" => with(decoder(LLAMA_8B), json!({"rope_theta": 5e5})),
        "llama-3-70b" => with(decoder(LLAMA_70B), json!({"rope_theta": 5e5})),
        "tiny-qwen2" => {
            tiny(json!({"model_type": "qwen2", "rope_theta": 1e6, "tie_word_embeddings": true}))
        }
        "tiny-qwen3" => tiny(json!({"model_type": "qwen3", "rope_theta": 1e6})),
        "tiny-mistral" => tiny(json!({"model_type": "mistral", "sliding_window": 6})),
        "tiny-gemma2" => gemma(json!({
            "model_type": "gemma2", "attn_logit_softcapping": 5, "final_logit_softcapping": 10,
        })),
        "tiny-gemma3" => gemma(json!({"model_type": "gemma3_text", "sliding_window_pattern": 2})),
        "tiny-phi3" => tiny(json!({
            "model_type": "phi3", "partial_rotary_factor": 0.75, "sliding_window": null,
        })),
        _ => return None,
    })
}

fn t5([d_model, heads, _, d_kv, d_ff, blocks, vocab]: Shape) -> Map<String, Value> {
    let settings = json!({
        "model_type": "t5", "d_model": d_model, "num_heads": heads, "d_kv": d_kv, "d_ff": d_ff,
        "num_layers": blocks, "num_decoder_layers": blocks, "vocab_size": vocab,
        "feed_forward_proj": "gated-gelu", "tie_word_embeddings": false,
    });
    with(Map::new(), settings)
}

/// Its first training is so short that a short prompt meets every band of a rotary scaling.
fn decoder([d_model, heads, kv_heads, d_kv, d_ff, blocks, vocab]: Shape) -> Map<String, Value> {
    let settings = json!({
        "model_type": "llama", "hidden_size": d_model, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "head_dim": d_kv, "intermediate_size": d_ff,
        "num_hidden_layers": blocks, "vocab_size": vocab, "pad_token_id": 0, "eos_token_id": 1,
        "tie_word_embeddings": false, "original_max_position_embeddings": 128,
    });
    with(Map::new(), settings)
}

/// The table for one kind of rotary scaling, with a factor of 8.
pub fn rope_scaling(kind: &str, settings: &Map<String, Value>) -> Option<Value> {
    let number = |setting: &str| settings.get(setting).and_then(Value::as_f64);
    // A width that cannot be is refused later, by its name.
    let channels = number("head_dim")?.min(4096.0) * number("partial_rotary_factor").unwrap_or(1.0);
    let pairs = (channels as usize).min(4096) / 2;
    let rising = |to: f64| Vec::from_iter((1..=pairs).map(|i| 1.0 + to * i as f64 / pairs as f64));
    Some(match kind {
        "none" => Value::Null,
        "linear" | "yarn" => json!({"rope_type": kind, "factor": 8}),
        "llama3" => {
            json!({"rope_type": kind, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4})
        }
        "longrope" => json!({
            "rope_type": kind, "factor": 8, "short_factor": rising(0.5), "long_factor": rising(7.0),
        }),
        _ => return None,
    })
}

pub fn merge(settings: &mut Map<String, Value>, changes: Value) {
    if let Value::Object(changes) = changes {
        settings.extend(changes);
    }
}

fn with(mut settings: Map<String, Value>, changes: Value) -> Map<String, Value> {
    merge(&mut settings, changes);
    settings
}
