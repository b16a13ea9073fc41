"""The model, the tokens and the passes of a run."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..config import EOS, PAD, T5, Config, read_config
from ..models import Model
from ..seeded import Weights

VOCABULARY, WIDTH, BLOCKS = 256, 64, 2

_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "head_dim": 16,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": BLOCKS,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "pad_token_id": PAD,
    "eos_token_id": EOS,
}
_GEMMA = _DECODER | {
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 16,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": _DECODER,
    "qwen2": _DECODER | {"rope_theta": 1e6},
    "qwen3": _DECODER | {"rope_theta": 1e6},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 10.0},
    "gemma3_text": _GEMMA | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    "t5": T5(
        vocab=VOCABULARY,
        d_model=WIDTH,
        d_kv=16,
        d_ff=160,
        heads=4,
        kv_heads=4,
        blocks=BLOCKS,
        gated=False,
        tied=True,
    ).settings(),
}
WITH_HEAD_NORMS = ("qwen3", "gemma3_text")


@dataclass(frozen=True)
class Setup:
    family: str = "llama"
    changes: dict[str, Any] = field(default_factory=dict)
    """To the family's config.json."""
    precision: str = "bf16"
    ranks: int = 1
    """Of each pipeline stage."""
    pipelined: bool = False
    """Each block is a stage."""
    rows: int = 2
    chunks: tuple[int, ...] = (24,)
    """The lengths of the prompt's passes."""
    steps: int = 4
    shared: int = 0
    """How many tokens all rows begin with."""
    padding: range = range(0)
    """The padded positions of the last row."""
    trained: Callable[[dict[str, Tensor]], None] | None = None
    """Gives the weights a trait of the report's model."""

    @property
    def settings(self) -> dict[str, Any]:
        return FAMILIES[self.family] | {"model_type": self.family} | self.changes

    @property
    def gemma(self) -> bool:
        return self.family.startswith("gemma")

    @property
    def prompt(self) -> int:
        return sum(self.chunks)

    def passes(self) -> list[slice]:
        ends = accumulate((0, *self.chunks, *[1] * self.steps))
        return [slice(start, end) for start, end in pairwise(ends)]

    def tokens(self) -> tuple[Tensor, Tensor]:
        """The ids and the mask of the prompt and the steps."""
        ids = draw_tokens(self.rows, self.prompt + self.steps, seed=0)
        ids[1:, : self.shared] = ids[0, : self.shared]
        mask = torch.ones_like(ids)
        ids[-1, list(self.padding)], mask[-1, list(self.padding)] = PAD, 0
        return ids, mask

    def save_model(self, folder: Path, seed: str) -> Model:
        """A seeded model, stored in bf16."""
        config = read_config(self.settings)
        source = Weights(config, Random(seed))
        weights = source.draw()
        if self.family in WITH_HEAD_NORMS:
            _add_head_norms(weights, config, source)
        if self.gemma:
            _make_gemma(weights, config, source)
        if self.trained:
            self.trained(weights)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.settings, indent=2))
        stored = {name: weight.bfloat16() for name, weight in weights.items()}
        save_file(stored, folder / "model.safetensors", {"format": "pt"})
        return Model(seed, str(folder.resolve()))


def draw_tokens(rows: int, length: int, seed: int) -> Tensor:
    source = torch.Generator().manual_seed(seed)
    return torch.randint(2, VOCABULARY, (rows, length), generator=source)


def _add_head_norms(weights: dict[str, Tensor], config: Config, source: Weights) -> None:
    for block in range(config.blocks):
        for norm in ("q_norm", "k_norm"):
            weight = 1.6 * (0.2 * source.normal(config.d_kv)).exp()
            weights[f"model.layers.{block}.self_attn.{norm}.weight"] = weight


def _make_gemma(weights: dict[str, Tensor], config: Config, source: Weights) -> None:
    """Adds the norms after the sublayers, and takes out what Gemma's forward pass puts back."""
    weights[f"{config.table}.weight"] /= config.d_model**0.5
    for block in range(config.blocks):
        at = f"model.layers.{block}"
        weights[f"{at}.pre_feedforward_layernorm.weight"] = source.norm()
        for norm in ("post_attention_layernorm", "post_feedforward_layernorm"):
            weight = 2 * source.unit * (0.3 * source.normal(config.d_model)).exp()
            weights[f"{at}.{norm}.weight"] = weight
    for name, weight in weights.items():
        if name.endswith("norm.weight"):
            weight -= 1
