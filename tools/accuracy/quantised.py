"""Quantised checkpoints of the seeded Llamas, and a simulated engine that runs them."""

import copy
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from .config import Sublayer
from .forward import LlamaSimulator
from .layout_bugs import CATALOGUED
from .layouts import PLAIN
from .mistakes import require
from .models import Model
from .scoring import UNEXPLAINED
from .simulator import Bug, Call

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
WHOLE, GROUP = 1 << 20, 32
# Each format's largest code, and the rows and columns that share a scale.
WEIGHTS = {
    "fp8 tensor": (448, (WHOLE, WHOLE)),
    "fp8 channel": (448, (1, WHOLE)),
    "fp8 block": (448, (GROUP, GROUP)),
    "int8 channel": (127, (1, WHOLE)),
    "int4 group": (7, (1, GROUP)),
}
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
STATIC_SCALE = 0.05


@dataclass(frozen=True)
class Scheme:
    """One correct engine's way to run one checkpoint."""

    weights: str | None
    activations: str | None
    """What shares a scale: `static`, `token` or `group`."""
    manner: str
    cache: str | None
    requantises: bool
    cuts: bool
    quantises_queries: bool


def draw_scheme(rng: random.Random, precision: str) -> Scheme:
    weights = rng.choice([*WEIGHTS, "fp8 block", None])
    spans: dict[str | None, list[str]] = {
        "fp8 tensor": ["static", "token"],
        "fp8 channel": ["token"],
        "fp8 block": ["group"],
        "int8 channel": ["static", "token", "token"],
    }
    activations = rng.choice(spans[weights]) if weights in spans else None
    manners = ["f32", "f32", "reciprocal", "narrow", "skipped"]
    caches = ["fp8", "fp8", "fp8_e5m2", "int8-token"] + ["bf16", "f16"] * (precision == "f32")
    cache = rng.choice(caches) if weights is None or rng.random() < 0.4 else None
    return Scheme(
        weights,
        activations,
        manner=rng.choice(manners + ["power of two"] * 2 * (activations == "group")),
        cache=cache,
        requantises=weights == "fp8 tensor" and rng.random() < 0.5,
        cuts=cache == "fp8" and rng.random() < 0.3,
        quantises_queries=cache == "fp8" and rng.random() < 0.3,
    )


def _on_grid(x: Tensor, largest: int) -> Tensor:
    if largest == 448:
        return x.clamp(-448, 448).to(E4M3).float()
    return x.round().clamp(-largest - 1, largest)


def _largest(x: Tensor, block: tuple[int, int]) -> Tensor:
    """Of each block of a matrix; the last ones may be short."""
    size = [min(side, whole) for side, whole in zip(block, x.shape, strict=True)]
    return torch.nn.functional.max_pool2d(x.abs()[None], size, ceil_mode=True)[0]


def _spread(scales: Tensor, block: tuple[int, int], shape: torch.Size) -> Tensor:
    rows, columns = (torch.arange(whole) // side for side, whole in zip(block, shape, strict=True))
    return scales[rows][:, columns]


class QuantisedModel(Model):
    """Saved in compressed-tensors' format. Its weights are as the engine dequantises them."""

    def __init__(self, model: Model, scheme: Scheme, folder: Path) -> None:
        vars(self).update(vars(copy.copy(model)))
        self.source, self._rounded = str(folder), {}
        self._weights = dict(self._weights)
        self.scales: dict[str, Tensor] = {}
        """By module: each value's."""
        stored = {name: x.clone() for name, x in self._weights.items()}
        settings = json.loads((model.folder / "config.json").read_text())
        if scheme.weights:
            for name in [x for x in stored if x.endswith("_proj.weight")]:
                stored |= self._quantise(name.removesuffix(".weight"), stored.pop(name), scheme)
            settings["quantization_config"] = _settings(scheme)
        if scheme.requantises:
            self._requantise()
        folder.mkdir(exist_ok=True)
        save_file(stored, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(settings))

    def _quantise(self, module: str, weight: Tensor, scheme: Scheme) -> dict[str, Tensor]:
        largest, block = WEIGHTS[scheme.weights or ""]
        scales = _largest(weight.float(), block).clamp_min(1e-8) / largest
        self.scales[module] = each = _spread(scales, block, weight.shape)
        codes = _on_grid(weight / each, largest)
        self._weights[f"{module}.weight"] = codes * each
        stored = {"weight_scale": scales}
        if largest == 7:
            nibbles = torch.nn.functional.pad(codes.long() + 8, (0, -weight.shape[1] % 8))
            words = (nibbles.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1)
            stored |= {"weight_packed": words.int(), "weight_shape": torch.tensor(weight.shape)}
        else:
            stored["weight"] = codes.to(E4M3 if largest == 448 else torch.int8)
        if scheme.activations == "static":
            stored["input_scale"] = torch.tensor([STATIC_SCALE])
        return {f"{module}.{leaf}": x.contiguous() for leaf, x in stored.items()}

    def fused_scale(self, module: str) -> Tensor:
        """The largest among the weights that are fused with one."""
        parent, _, leaf = module.rpartition(".")
        parts = next((parts for parts in FUSED if leaf in parts), (leaf,))
        return torch.stack([self.scales[f"{parent}.{x}"].max() for x in parts]).max()

    def _requantise(self) -> None:
        for module in self.scales:
            name, scale = f"{module}.weight", self.fused_scale(module)
            self._weights[name] = _on_grid(self._weights[name].half().float() / scale, 448) * scale


def _settings(scheme: Scheme) -> dict[str, Any]:
    kind, strategy = (scheme.weights or "").split()
    number = {"type": "float" if kind == "fp8" else "int", "num_bits": int(kind[-1])}
    sizes = {"group_size": GROUP, "block_structure": [GROUP, GROUP]}
    span = {"strategy": scheme.activations, "dynamic": scheme.activations != "static"}
    group = {
        "targets": ["Linear"],
        "weights": number | sizes | {"strategy": strategy},
        "input_activations": number | span | {"group_size": GROUP} if scheme.activations else None,
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}


class QuantisedSimulator(LlamaSimulator):
    def __init__(self, scheme: Scheme, *args: Any) -> None:  # noqa: ANN401
        super().__init__(*args)
        self.scheme = scheme
        self.trace.metadata |= {"kv_cache": scheme.cache} if scheme.cache else {}

    def _step(
        self, site: str, step: str, rank: int, right: Callable[..., Tensor], *args: Tensor
    ) -> Tensor:
        is_product = step == "compute" and site.endswith((*FUSED[0], *FUSED[1], ".partial"))
        if is_product and self.scheme.activations and self.scheme.manner != "skipped":
            parts = args[0].split(GROUP if self.scheme.activations == "group" else WHOLE, -1)
            args = (torch.cat([self._input(x) for x in parts], -1), *args[1:])
        return super()._step(site, step, rank, right, *args)

    def _input(self, x: Tensor) -> Tensor:
        manner, largest = self.scheme.manner, WEIGHTS[self.scheme.weights or ""][0]
        narrow = self.style.round if manner == "narrow" else torch.clone
        divisor = 127.5 if (manner, largest) == ("narrow", 127) else largest
        scale = narrow(x.abs().amax(-1, keepdim=True).clamp_min(1e-10) / divisor)
        if self.scheme.activations == "static":
            scale = narrow(torch.tensor(STATIC_SCALE))
        elif manner == "power of two":
            scale = scale.log2().ceil().exp2()
        scaled = x * (1 / scale) if manner == "reciprocal" else narrow(x / scale)
        return narrow(_on_grid(scaled, largest) * scale)

    def _attention(self, sublayer: Sublayer, rank: int, *args: Tensor) -> Tensor:
        q, k, v, *rest = args
        q = self._cached(q) if self.scheme.quantises_queries else q
        return super()._attention(sublayer, rank, q, self._cached(k), self._cached(v), *rest)

    def _cached(self, x: Tensor) -> Tensor:
        cache = self.scheme.cache
        if cache == "int8-token":
            scale = x.abs().amax(-1, keepdim=True).clamp_min(1e-10) / 127
            return self.style.round(_on_grid(x / scale, 127) * scale)
        if self.scheme.cuts:
            step = x.abs().clamp_min(2**-6).frexp().exponent.sub(4).exp2()
            return (x.clamp(-448, 448) / step).trunc() * step
        types = {"fp8_e5m2": E5M2, "bf16": torch.bfloat16, "f16": torch.float16, None: x.dtype}
        return _on_grid(x, 448) if cache == "fp8" else x.to(types[cache]).float()


def draw_bug(
    rng: random.Random, model: QuantisedModel, scheme: Scheme, ranks: int
) -> tuple[str, str, Bug]:
    """Its kind, what difftest should call it, and the bug."""
    kinds = ["2% off", "another shard's scales", "inverted scales", "one scale for fused weights"]
    kind, config = rng.choice([*kinds, *kinds[:2], *CATALOGUED]), model.config
    if kind in CATALOGUED:
        require(ranks >= CATALOGUED[kind].least_ranks)
        return kind, CATALOGUED[kind].cause, CATALOGUED[kind].draw(rng, config, ranks)
    sublayer = rng.choice(config.stacks()[0].sublayers)
    module = rng.choice([*sublayer.inward, sublayer.out])
    axis = int(module == sublayer.out)
    bug = Bug(
        module + ".partial" * axis, "weight", tuple(range(ranks)), lambda x: x.result() * 1.02
    )
    if kind == "2% off":
        return kind, UNEXPLAINED, bug
    require(scheme.weights and not scheme.requantises)
    scales = model.scales[module]
    if kind == "another shard's scales":
        require(ranks > 1 and not module.endswith(("k_proj", "v_proj")))
        bug = replace(bug, ranks=(rng.randrange(1, ranks),))
        lines = torch.arange(scales.shape[axis])
        own, first = (
            PLAIN.shard(config, sublayer, module, ranks, r).of(lines) for r in (*bug.ranks, 0)
        )
        require(len(own) == len(first))
        used = scales.index_copy(axis, own, scales.index_select(axis, first))
    elif kind == "inverted scales":
        used = 1 / scales
    else:
        require(scheme.weights == "fp8 tensor")
        used = model.fused_scale(module).expand_as(scales)
    require(
        not math.isclose(float((used / scales).std() + (used / scales).mean()), 1, abs_tol=0.02)
    )
    return kind, "quantisation-scale", replace(bug, wrong=partial(_rescaled, used / scales))


def _rescaled(ratio: Tensor, call: Call) -> Tensor:
    return call.result() * ratio
