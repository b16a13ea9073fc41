"""Shrinks any transformers config, by what its settings are called, to a few narrow blocks."""

import re
from dataclasses import dataclass
from typing import Any

Settings = dict[str, Any]

VOCABULARY = 160
# Tokens below this are left to the config's special ones.
FIRST_ORDINARY_TOKEN = 32
HEADS = 4
LAYER_COUNT = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers|num_blocks|depth"
# Settings that list the numbers of some layers.
LAYER_NUMBERS = r".*(_layers|_layer_ids|_idxs|_indexes|_indices)"
EXPERTS = r"(moe_)?(num|n)_(local_|routed_)?experts"
TOP_K = r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts"
# Settings that stay equal, if they were.
TWINS = (
    ("num_key_value_heads", "num_attention_heads"),
    ("num_kv_heads", "num_attention_heads"),
    ("head_dim", "qk_rope_head_dim"),
)


@dataclass(frozen=True)
class Size:
    hidden: int = 64
    experts: int = 8
    top_k: int = 2


def _rules(size: Size) -> dict[str, int]:
    """The most that each setting may be. The first pattern that matches its name applies."""
    hidden, head = size.hidden, size.hidden // HEADS
    return {
        r".*vocab(_size)?(_per_layer_input|_base)?|vocab_offset": VOCABULARY,
        r"codebook_size": 128,
        r"n_groups?|num_expert_group|o_groups|mamba_n_?groups|zero_expert_num": 2,
        r"topk_group|first_k_dense_replace|num_dense_layers|.*_layer_offset": 1,
        r".*_layer_period|.*_interval|_?sliding_window_pattern|layer_group_size": 2,
        r"max_window_layers|global_attn_every_n_layers|n_.*_layers|num_layers_per_stack": 2,
        r"num_(nextn_predict|mtp|kv_shared)_layers": 0,
        # Shorter than the prompts, so that they matter.
        r"(sliding_|attention_)?window(_size)?|local_attention|attention_chunk_size": 6,
        r"(mamba_)?chunk_size": 8,
        r"(max_|original_max_)(position_embeddings|seq_len|\w+_positions)|n_positions|n_ctx": 256,
        r"mamba_(n|num)_heads": 2 * HEADS,
        r".*(key_value|kv)_heads|linear_num_key_heads|kv_n_heads": HEADS // 2,
        r".*heads|n_head|num_query_groups": HEADS,
        r"qk_rope_head_dim|rotary_dim": head // 2,
        r"qk_head_dim": head + head // 2,
        r".*head_?(dim|size)|d_kv|(mamba_)?d_head|dim_head|kv_channels": head,
        r"query_pre_attn_scalar|.*state_size|mamba_d_state|.*_rank|hc_lowrank": head,
        r"hidden_size_per_layer_input|router_hidden_size": head,
        r"mamba_d_ssm": 2 * hidden,
        r"(moe|expert|shared)_.*(intermediate|hidden)_size": hidden * 3 // 4,
        r".*intermediate_size.*|.*ffn_(dim|hidden_size)|d_?ff|dim_ff|[dn]_inner": hidden * 3 // 2,
        r"feed_forward_size|mlp_dim": hidden * 3 // 2,
        r".*hidden_size.*|d_model|n_embd|.*emb(ed|edding)?(_proj)?_(dim|size)|lru_width": hidden,
        r"(projector|vision|adapter)_(in|out)(put)?_dim|(adapter_)?input_size": hidden,
    }


def shrink(settings: Settings, size: Size) -> Settings:
    """`settings` are a config's `to_dict()`."""
    small, rules = _with_few_layers(settings), _rules(size)
    for key, value in small.items():
        most = next((most for rule, most in rules.items() if re.fullmatch(rule, key)), None)
        if isinstance(value, dict):
            small[key] = shrink(value, size) if all(type(x) is str for x in value) else value
        elif re.fullmatch(r".*_token_(id|index)", key):
            small[key] = _special_token(key, value)
        elif re.fullmatch(TOP_K, key):
            small[key] = size.top_k
        elif re.fullmatch(EXPERTS, key) and value != 0:
            small[key] = size.experts
        elif most is not None:
            small[key] = _at_most(value, most)
    for key, other in TWINS:
        if settings.get(key) and settings[key] == settings.get(other):
            small[key] = small[other]
    if "head_dim" in small and small["head_dim"] is None:
        small["head_dim"] = size.hidden // HEADS
    return small


def _at_most(value: object, most: int) -> object:
    if isinstance(value, list):
        return [_at_most(item, most) for item in value]
    return min(value, most) if type(value) is int else value


def _special_token(key: str, value: object) -> object:
    if isinstance(value, list):
        return [_special_token(key, item) for item in value]
    if type(value) is int and value >= FIRST_ORDINARY_TOKEN:
        return 3 + value % (FIRST_ORDINARY_TOKEN - 3)
    return value


def _with_few_layers(settings: Settings) -> Settings:
    """Keeps the first layer of each kind, where a layer's kind is what the lists say of it."""
    counts = {k: v for k, v in settings.items() if re.fullmatch(LAYER_COUNT, k) and type(v) is int}
    lists = {k: list(v) for k, v in settings.items() if isinstance(v, list | tuple)}
    typed = [len(v) for k, v in lists.items() if re.fullmatch(r"layers?_(block_)?types?", k)]
    count = next(iter([*typed, *counts.values()]), 0)
    numbered = {
        k: v
        for k, v in lists.items()
        if re.fullmatch(LAYER_NUMBERS, k) and len({*v}) == len(v) and all(type(x) is int for x in v)
    }
    each = {k: v for k, v in lists.items() if len(v) >= count > 4 and k not in numbered}
    special = {int(layer): x for layer, x in (settings.get("per_layer_config") or {}).items()}
    firsts: dict[str, int] = {}
    for layer in range(count):
        kind = [v[layer] for v in each.values() if not isinstance(v[layer], float)]
        firsts.setdefault(repr((kind, [layer in v for v in numbered.values()])), layer)
    kept = list(firsts.values())[:4]
    # With no list, a period or a count of dense layers may still give a second kind.
    kept = sorted([*kept, *[x for x in range(count) if x not in kept][: max(0, 3 - len(kept))]])
    overrides = {str(i): special[x] for i, x in enumerate(kept) if x in special}
    return (
        settings
        | ({"per_layer_config": overrides} if settings.get("per_layer_config") else {})
        | {key: min(value, len(kept)) for key, value in counts.items()}
        | {key: [value[layer] for layer in kept] for key, value in each.items()}
        | {key: [i for i, x in enumerate(kept) if x in value] for key, value in numbered.items()}
    )
