"""Settings for the types whose shrunk default config cannot be run, or lacks a kind of layer."""

from .shrink import Settings

_HYBRID = ["mamba", "attention", "mamba"]
_INDEXER = {
    "indexer_n_heads": 4,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 256,
    "indexer_compress_ratio": 4,
}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}

CORRECTIONS: dict[str, Settings] = {
    # The default has one kind of layer, where real checkpoints have two.
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    # The default leaves out a setting that the model needs.
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [4, 2, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 10000.0}},
    "dots1": {"n_shared_experts": 1},
    "nemotron": {"num_key_value_heads": 2},
    "qwen4_exp_text": _INDEXER,
    "xmod": {"default_language": "en_XX"},
    # One setting must be a sum or a product of others.
    "dory": {
        "num_hidden_layers": 6,
        "layer_types": [
            "sliding_attention",
            "mlp",
            "full_attention",
            "mlp",
            "sliding_attention",
            "mlp",
        ],
    },
    "dots3_note_text": {"head_dim": 24, "per_layer_config": {}},
    "falcon_h1": {"mamba_d_head": 16},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 2, "L_cycles": 1},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "index_layers": [1],
        "kv_source_layers": [0, 1, 2, 1],
        "index_num_heads": 2,
    },
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds_dim": [16, 48], "axial_pos_shape": [16, 16], "hash_seed": 0},
    # It takes no other number.
    "zaya": {"num_experts_per_tok": 1},
    # Its hybrid layers share a block, so there must be two.
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
    },
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 32},
}
