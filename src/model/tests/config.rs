use anyhow::Result;
use serde_json::{Value, json};

use crate::model::architecture::{Activation, Core, Tying};
use crate::model::fixtures::{assert_mentions, biases, rope, seeded};
use crate::model::rope::Scaling;
use crate::model::settings::Settings;
use crate::model::{Config, Sizes, families};

pub fn parse(settings: Value) -> Result<Config> {
    let mut settings = settings.as_object().unwrap().clone();
    settings.entry("model_type").or_insert("t5".into());
    families::read(&Settings::new(settings))
}

#[test]
fn absent_and_null_settings_take_the_defaults_of_transformers() {
    let config = parse(json!({"num_layers": 3, "num_decoder_layers": null})).unwrap();
    let sizes = Sizes {
        vocab_size: 32_128,
        d_model: 512,
        d_kv: 64,
        d_ff: 2048,
        heads: 8,
        kv_heads: 8,
    };
    assert_eq!(config.sizes, sizes);
    assert_eq!([0, 1].map(|stack| config.stacks[stack].blocks()), [3, 3]);
    let bias = config.attentions().next().unwrap().bias.as_ref().unwrap();
    assert_eq!((bias.buckets, bias.max_distance), (32, 128));
    let last = config.sublayers().last().unwrap();
    assert_eq!(
        (&last.core, last.inputs.len(), last.norm.epsilon),
        (&Core::Activation(Activation::Relu), 1, 1e-6)
    );
    assert_eq!(config.head.tying, Tying::IfAbsent);
    assert_eq!(
        (config.pad_token, config.start_token, config.eos_tokens),
        (0, Some(0), vec![1])
    );
    assert_eq!(parse(json!({"eos_token_id": [5]})).unwrap().eos_tokens, [5]);
}

#[test]
fn the_head_is_scaled_as_old_and_new_configs_say() {
    for (settings, is_scaled) in [
        (json!({"tie_word_embeddings": true}), true),
        (json!({"tie_word_embeddings": false}), false),
        (
            json!({"tie_word_embeddings": true, "scale_decoder_outputs": true}),
            true,
        ),
        (
            json!({"tie_word_embeddings": true, "scale_decoder_outputs": false}),
            false,
        ),
    ] {
        let scale = parse(settings.clone()).unwrap().head.scale;
        assert_eq!(scale != 1.0, is_scaled, "{settings}");
    }
}

#[test]
fn what_cannot_be_computed_is_refused_by_name() {
    for (setting, value) in [
        ("model_type", json!("longt5")),
        ("model_type", Value::Null),
        ("feed_forward_proj", json!("gated-mish")),
        ("feed_forward_proj", json!("tanh")),
        ("dense_act_fn", json!("quick_gelu")),
        ("is_gated_act", json!(true)),
        ("tie_word_embeddings", json!("no\u{1b}")),
        ("d_model", json!(0)),
        ("d_model", json!(-1)),
        ("d_model", json!(1.5)),
        ("d_model", json!(1 << 20)),
        ("d_kv", json!(u64::MAX)),
        ("num_heads", json!(1 << 20)),
        ("num_layers", json!(1_000_000)),
        ("num_decoder_layers", json!(0)),
        ("relative_attention_num_buckets", json!(3)),
        ("relative_attention_max_distance", json!(16)),
        ("layer_norm_epsilon", json!(0)),
        ("layer_norm_epsilon", json!(1e300)),
        ("pad_token_id", json!(32_128)),
        ("eos_token_id", json!([])),
        ("decoder_start_token_id", json!(1u64 << 32)),
    ] {
        assert_mentions(parse(json!({setting: value})), &[setting]);
    }
}

#[test]
fn a_t5_may_state_the_exact_gelu() {
    let exact_gelu = json!({"feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu"});
    let config = parse(exact_gelu).unwrap();
    let last = config.sublayers().last().unwrap();
    assert_eq!(last.core, Core::Activation(Activation::GeluErf));
}

fn llama(mut settings: Value) -> Result<Config> {
    settings["model_type"] = "llama".into();
    parse(settings)
}

#[test]
fn llama_and_qwen2_take_their_own_defaults() {
    let sizes = Sizes {
        vocab_size: 32_000,
        d_model: 4096,
        d_kv: 64,
        d_ff: 11_008,
        heads: 64,
        kv_heads: 64,
    };
    let plain = llama(json!({"num_attention_heads": 64})).unwrap();
    assert_eq!((plain.sizes, biases(&plain)), (sizes, [false; 3]));
    assert_eq!((plain.pad_token, &plain.eos_tokens[..]), (2, &[2][..]));

    let qwen2 = json!({"model_type": "qwen2", "num_attention_heads": 64, "mlp_bias": true,
                       "sliding_window": 4096, "use_sliding_window": false});
    let qwen2 = parse(qwen2).unwrap();
    let sizes = Sizes {
        vocab_size: 151_936,
        d_ff: 22_016,
        kv_heads: 32,
        ..sizes
    };
    assert_eq!((qwen2.sizes, biases(&qwen2)), (sizes, [true, false, false]));
    assert_eq!((qwen2.pad_token, qwen2.eos_tokens.len()), (0, 0));

    for config in [plain, qwen2] {
        let (stack, rope) = (&config.stacks[0], rope(&config));
        assert_eq!((stack.blocks(), stack.final_norm.epsilon), (32, 1e-6));
        assert_eq!((rope.theta, rope.scaling), (1e4, Scaling::None));
        assert_eq!(config.head.tying, Tying::Untied);
        assert!(config.attentions().all(|x| x.window.is_none()));
    }
}

#[test]
fn a_llama_has_any_number_of_end_tokens_and_needs_no_pad_token() {
    for (eos, pad, expected) in [
        (json!([7, 9]), Value::Null, (vec![7, 9], 7)),
        (json!(7), json!(3), (vec![7], 3)),
        (json!(7), json!(-1), (vec![7], 7)),
        (Value::Null, json!(32_000), (vec![], 0)),
    ] {
        let config = llama(json!({"eos_token_id": eos, "pad_token_id": pad})).unwrap();
        assert_eq!((config.eos_tokens, config.pad_token), expected);
    }
}

#[test]
fn both_spellings_of_the_rotation_read_alike() {
    let mut table = json!({"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1,
                           "high_freq_factor": 4, "original_max_position_embeddings": 8192});
    let old = llama(json!({"rope_theta": 5e5, "rope_scaling": table})).unwrap();
    table["rope_theta"] = 500_000.into();
    let new = llama(json!({"rope_parameters": table})).unwrap();
    assert!(new.computes_like(&old));
    let scaling = Scaling::Llama3 {
        factor: 32.0,
        low: 1.0,
        high: 4.0,
        original: 8192,
    };
    let read = rope(&old);
    assert_eq!((read.theta, read.scaling), (5e5, scaling));
}

#[test]
fn a_config_reads_back_as_it_was_written() {
    for spec in [
        "tiny,ff=relu,tied=true",
        "tiny-qwen2,d_kv=12",
        "tiny-llama,bias=attention,rope_scaling=llama3",
        "small-llama,bias=mlp,rope_theta=123.5",
        "tiny-mt5,tied=true",
        "tiny-umt5",
        "tiny-ul2",
        "tiny-qwen3,rope_scaling=yarn",
        "tiny-mistral",
        "tiny-gemma2",
        "tiny-gemma3,rope_scaling=linear",
        "tiny-phi3,rope_scaling=longrope",
    ] {
        let config = seeded(spec).config;
        let mut read = parse(config.to_json()).unwrap();
        assert_eq!(read.to_json(), config.to_json(), "{spec}");
        read.stated.clone_from(&config.stated);
        assert_eq!(read, config, "{spec}");
    }
}

#[test]
fn what_a_llama_cannot_compute_is_refused_by_name() {
    let flat =
        json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 1});
    assert_mentions(llama(json!({"rope_scaling": flat})), &["high_freq_factor"]);
    let odd = llama(json!({"head_dim": 7, "rope_parameters": {"rope_theta": 5}}));
    assert!(assert_mentions(odd, &["even"]).starts_with("head_dim"));
    for (setting, value) in [
        ("hidden_act", json!("mish")),
        ("layer_types", json!(["full_attention", "linear_attention"])),
        ("is_causal", json!(false)),
        ("per_layer_config", json!({"1": {"intermediate_size": 8}})),
        ("rope_interleaved", json!(true)),
        ("partial_rotary_factor", json!(0.5)),
        ("rope_parameters", json!({"partial_rotary_factor": 0.5})),
        ("rope_parameters", json!({"rope_type": "dynamic"})),
        (
            "rope_parameters",
            json!({"full_attention": {"rope_theta": 5}}),
        ),
        ("rope_scaling", json!({"type": "linear"})),
        ("rope_scaling", json!({"rope_type": "llama3"})),
        ("rope_scaling", json!("llama3")),
        ("rope_theta", json!(0)),
        ("num_key_value_heads", json!(5)),
        ("num_key_value_heads", json!(0)),
        ("num_attention_heads", json!(0)),
        ("head_dim", json!(7)),
        ("hidden_size", json!(1 << 20)),
        ("rms_norm_eps", json!(0)),
        ("eos_token_id", json!([2, 32_000])),
    ] {
        assert_mentions(llama(json!({setting: value})), &[setting]);
    }
}
