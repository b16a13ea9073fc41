"""Converts a transformers model to GGUF, since llama.cpp's packages have no converter.

python to_gguf.py MODEL OUT.gguf f16
"""

import json
import string
import sys
from pathlib import Path

import gguf
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "phi3": gguf.MODEL_ARCH.PHI3,
    "granite": gguf.MODEL_ARCH.GRANITE,
    "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE,
}
INTERLEAVED = ("llama", "granite")


def convert(model, out, kind, reorder=True):
    """`kind` is the matrices' type, such as f16 or q8_0. Without `reorder`, a Llama is wrong."""
    is_local = Path(model).is_dir()
    patterns = ["*.json", "*.safetensors"]
    folder = Path(model if is_local else snapshot_download(model, allow_patterns=patterns))
    config = json.loads((folder / "config.json").read_text())
    family, heads = config["model_type"], config["num_attention_heads"]
    head_width = config.get("head_dim") or config["hidden_size"] // heads

    writer = gguf.GGUFWriter(out, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[family]])
    if not is_local:
        writer.add_string("general.source.huggingface.repository", model)
    add_settings(writer, config, head_width)
    add_vocabulary(writer, folder, config)

    names = gguf.get_tensor_name_map(ARCHITECTURES[family], config["num_hidden_layers"])
    for name, weight in stacked(load_file(folder / "model.safetensors")).items():
        weight = weight.to(torch.float32)
        if family in INTERLEAVED and reorder and (".q_proj." in name or ".k_proj." in name):
            halves = weight.unflatten(0, (-1, 2, head_width // 2))
            weight = halves.transpose(1, 2).flatten(0, 2)
        if family.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight + 1
        is_router = name.endswith(".gate.weight")
        stored = gguf.GGMLQuantizationType[
            kind.upper() if weight.ndim > 1 and not is_router else "F32"
        ]
        data = gguf.quantize(weight.contiguous().numpy(), stored)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return out


def stacked(tensors):
    """With the experts of each projection in one tensor."""
    for name in [x for x in tensors if ".experts.0." in x]:
        names = (name.replace(".experts.0.", f".experts.{i}.") for i in range(len(tensors)))
        experts = [tensors.pop(x) for x in names if x in tensors]
        tensors[name.replace(".experts.0.", ".experts.")] = torch.stack(experts)
    return tensors


def add_settings(writer, config, head_width):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_width)
    writer.add_value_length(head_width)
    writer.add_rope_dimension_count(head_width)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    rope = config.get("rope_parameters", config)
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    if "sliding_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
    optional = {
        "sliding_window": writer.add_sliding_window,
        "attn_logit_softcapping": writer.add_attn_logit_softcapping,
        "final_logit_softcapping": writer.add_final_logit_softcapping,
        "attention_multiplier": writer.add_attention_scale,
        "embedding_multiplier": writer.add_embedding_scale,
        "residual_multiplier": writer.add_residual_scale,
        "logits_scaling": writer.add_logit_scale,
        "num_local_experts": writer.add_expert_count,
        "num_experts": writer.add_expert_count,
        "num_experts_per_tok": writer.add_expert_used_count,
        "moe_intermediate_size": writer.add_expert_feed_forward_length,
    }
    for key, add in optional.items():
        if config.get(key):
            add(config[key])


def add_vocabulary(writer, folder, config):
    """SmolLM2's tokenizer, or a token for each letter if the model has none."""
    if (folder / "tokenizer.json").exists():
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        ids, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
        tokens = sorted(ids, key=ids.get)
        special = {token["id"] for token in tokenizer["added_tokens"]}
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_merges([x if isinstance(x, str) else " ".join(x) for x in merges])
    else:
        tokens = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", *string.ascii_letters]
        tokens, special = tokens[: config["vocab_size"]], {0, 1, 2}
        writer.add_tokenizer_model("llama")
    kinds = gguf.TokenType
    writer.add_token_list(tokens)
    writer.add_token_types(
        [kinds.CONTROL if i in special else kinds.NORMAL for i in range(len(tokens))]
    )
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(False)


if __name__ == "__main__":
    convert(*sys.argv[1:])
