"""Random models with the traits that make trained ones hard to judge."""

import json
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from .config import ATTENTION_PROJECTIONS, MLP_PROJECTIONS, QKV, T5, Config, Llama, Sublayer

# d_model, heads, kv_heads (of a Llama), d_kv, d_ff: square and oblong attention, widths that
# few rank counts divide, one residual wider than 512, and groups of one to all of the heads.
SHAPES = (
    (64, 4, 4, 16, 160),
    (96, 6, 2, 32, 250),
    (128, 8, 1, 16, 512),
    (192, 12, 3, 16, 384),
    (256, 8, 4, 32, 700),
    (640, 8, 2, 32, 320),
)
COUNT = 4 * len(SHAPES)
"""The models of one family and seed."""


def _draw_config(family: str, number: int, rng: Random) -> Config:
    """Each shape four times: T5 gated or not and tied or not; Llama with each set of biases."""
    d_model, heads, kv_heads, d_kv, d_ff = SHAPES[number // 4]
    sizes: dict[str, Any] = {"d_model": d_model, "heads": heads, "d_kv": d_kv, "d_ff": d_ff}
    sizes |= {"vocab": rng.randint(200, 1000), "blocks": rng.randint(2, 3)}
    if family == T5.family:
        return T5(kv_heads=heads, gated=bool(number & 1), tied=bool(number & 2), **sizes)
    # A short original length, so that the scaling shows in short prompts.
    scaling = {
        "rope_type": "llama3",
        "factor": rng.choice([8.0, 32.0]),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": rng.choice([64, 256]),
    }
    return Llama(
        kv_heads=kv_heads,
        tied=rng.random() < 0.5,
        epsilon=rng.choice([1e-5, 1e-6]),
        biased=((), (), QKV, ATTENTION_PROJECTIONS + MLP_PROJECTIONS)[number % 4],
        rope_theta=rng.choice([1e4, 5e5, 1e6]),
        rope_scaling=scaling if number % 4 == 1 else None,
        **sizes,
    )


class Weights:
    """Draws weights with a few huge channels in the residual, and peaked attention."""

    def __init__(self, config: Config, rng: Random) -> None:
        self.config, self.rng = config, rng
        self.source = torch.Generator().manual_seed(rng.getrandbits(63))
        # The huge channels keep their sign from token to token.
        self.centre = torch.zeros(config.d_model)
        for channel in rng.sample(range(config.d_model), rng.randint(2, 4)):
            self.centre[channel] = rng.choice([-1, 1]) * rng.uniform(30, 300)
        self.spread = (0.07 * self.centre.abs()).clamp_min(1)
        self.unit = rng.uniform(0.5, 8)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.source)

    def norm(self, damping: float = 0.65) -> Tensor:
        # Trained norms turn the huge channels down again, but not all the way.
        size = self.centre.hypot(self.spread)
        weight = (0.3 * self.normal(len(size))).exp() / size.pow(damping)
        return weight * float(size.norm() / (weight * size).norm())

    def matrices(self, sublayer: Sublayer) -> dict[str, Tensor]:
        config, width = self.config, self.config.d_model
        weights = {sublayer.norm: self.norm()}
        for name in sublayer.inward:
            weights[name] = self.normal(config.outputs(sublayer, name), width)
            weights[name] /= width**0.5
        if sublayer.attends:
            # Scores have a deviation of about 2 to 5.
            gain = self.rng.uniform(2, 5) / config.d_kv**0.5 / config.score_scale
            weights[sublayer.inward[0]] *= gain
        hidden = len(weights[sublayer.inward[0]])
        scale = self.unit * self.rng.uniform(0.2, 0.9) / hidden**0.5
        weights[sublayer.out] = self.normal(width, hidden) * self.spread[:, None] * scale
        return weights

    def bias(self, name: str, width: int) -> Tensor:
        bias = 0.5 * self.normal(width)
        if name.endswith("k_proj"):
            # As in Qwen2, keys are far from zero in the channel that turns slowest.
            bias[self.config.d_kv - 1 :: self.config.d_kv] *= self.rng.uniform(1, 60)
        return bias * self.unit if name.endswith(("o_proj", "down_proj")) else bias

    def draw(self) -> dict[str, Tensor]:
        config, width, stacks = self.config, self.config.d_model, self.config.stacks()
        table = self.centre + self.spread * self.normal(config.vocab, width)
        weights = {config.table: table * self.unit}
        if not config.tied:
            # Like Flan-T5's, these logits are mostly negative.
            shift = self.centre.sign() * 3 / self.centre.count_nonzero()
            weights["lm_head"] = 3 * self.normal(config.vocab, width) / width**0.5 - shift
        for stack in stacks:
            if isinstance(config, T5):
                weights[config.bias_table(stack)] = 3 * self.normal(config.buckets, config.heads)
            if config.tied and stack is stacks[-1]:
                # A tied head multiplies by the huge channels once more, which would swamp the
                # logits. Only T5 scales them down by itself.
                scale = 1 if isinstance(config, T5) else width**-0.5
                weights[stack.final_norm] = self.norm(1.6) * scale
            else:
                weights[stack.final_norm] = self.norm()
            for sublayer in stack.sublayers:
                weights |= self.matrices(sublayer)
        biased = [name for name in weights if name.endswith(config.biased)]
        biases = {f"{name}.bias": self.bias(name, len(weights[name])) for name in biased}
        return {f"{name}.weight": value for name, value in weights.items()} | biases


def save_seeded(folder: Path, family: str, number: int, rng: Random) -> None:
    config = _draw_config(family, number, rng)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config.settings(), indent=2))
    save_file(Weights(config, rng).draw(), folder / "model.safetensors", {"format": "pt"})
