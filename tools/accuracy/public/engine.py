"""A correct tensor-parallel decoder with a key/value cache. A bug overrides some of its methods."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..config import Llama, share
from ..formats import STORAGE
from ..forward import frequencies
from ..models import Model
from ..simulator import merge_heads
from ..styles import HIDDEN, Style
from ..traces import Trace
from .setups import WITH_HEAD_NORMS, Setup

Pair = tuple[Tensor, Tensor]


@dataclass
class PassTrace(Trace):
    """Its inputs come pass by pass, even if the prompt is fed in chunks."""

    passes: list[slice] = field(default_factory=list)

    def _inputs(self) -> dict[str, Tensor]:
        return {
            f"{name}@{span.start}": whole[:, span]
            for name, whole in self.ids.items()
            for span in self.passes
        }


class Engine:
    """One run, whose tokens are forced.

    Values are `[batch, position, feature]`, or `[batch, head, position, channel]` in attention.
    A list holds one for each rank. `block` and `rank` say where the run is.
    """

    def __init__(self, model: Model, setup: Setup) -> None:
        assert isinstance(model.config, Llama)
        assert model.config.kv_heads % setup.ranks == 0
        self.model, self.config, self.setup = model, model.config, setup
        self.settings = setup.settings
        self.style = Style(setup.precision, norm="fused", activation="fused", rotation="fused")
        self.ids, self.mask = setup.tokens()
        self.cache: dict[tuple[int, int], Pair] = {}
        """Turned keys and values, by block and rank."""
        self.live = torch.zeros(setup.rows, 0, dtype=torch.bool)
        """`[batch, slot]`: the slots of the cache that hold no padding, this pass's included."""
        self.start: int | None = None
        """Where this pass begins in the trace, if it is recorded."""
        self.length = self.block = self.rank = 0
        metadata = {"difftest_trace": "1", "engine": "simulator"}
        metadata |= dict.fromkeys(("compute_dtype", "weight_dtype"), setup.precision)
        files = setup.ranks * (self.config.blocks if setup.pipelined else 1)
        self.trace = PassTrace(
            metadata,
            [{} for _ in range(files)],
            {"input_ids": self.ids, "attention_mask": self.mask},
            passes=setup.passes(),
        )

    def run(self) -> Trace:
        for span in self.setup.passes():
            self.forward(self.ids[:, span], self.mask[:, span], span.start)
        return self.trace

    @property
    def decoding(self) -> bool:
        return self.start is not None and self.start >= self.setup.prompt

    @property
    def resuming(self) -> bool:
        """Whether this is a pass of the prompt that finds earlier ones in the cache."""
        return bool(self.start) and not self.decoding

    def cache_of(self, ids: Tensor) -> dict[tuple[int, int], Pair]:
        """What another request would leave in a cache."""
        other = Engine(self.model, replace(self.setup, rows=len(ids)))
        other.forward(ids, torch.ones_like(ids), None)
        return other.cache

    def forward(self, ids: Tensor, mask: Tensor, start: int | None) -> None:
        self.start, self.length, self.block = start, ids.shape[1], 0
        self.live = torch.cat([self.live, mask.bool()], 1)
        scale = self.embedding_scale()
        x = self.keep("model.embed_tokens", self.weight("model.embed_tokens.weight")[ids] * scale)
        for block in range(self.config.blocks):
            self.block = block
            x = self._block(f"model.layers.{block}", self.receive(x))
        x = self._norm("model.norm", x)
        self._on_each_rank(self._project, "lm_head", x)

    def _on_each_rank(
        self, step: Callable[[str, Tensor], Tensor], name: str, x: Tensor
    ) -> list[Tensor]:
        results = []
        for rank in range(self.setup.ranks):
            self.rank = rank
            results.append(step(name, x))
        return results

    def keep(self, name: str, exact: Tensor, own: bool = False) -> Tensor:
        """Rounds and records a checkpoint, which is the rank's `own`, or the same on all."""
        stored = self.store(name, exact)
        if self.start is not None:
            first = self.block * self.setup.ranks * self.setup.pipelined
            for rank in [self.rank] if own else range(self.setup.ranks):
                self.trace.ranks[first + rank].setdefault(name, {})[self.start] = stored
        return stored.float()

    def _block(self, at: str, x: Tensor) -> Tensor:
        gemma = self.setup.gemma
        normed = self._norm(f"{at}.input_layernorm", x)
        partials = self._on_each_rank(self._attention, f"{at}.self_attn", normed)
        update = self.keep(f"{at}.self_attn.o_proj", self.reduce("o_proj", partials))
        if gemma:
            update = self._norm(f"{at}.post_attention_layernorm", update)
        norm = f"{at}.{'pre_feedforward' if gemma else 'post_attention'}_layernorm"
        x = self.keep(f"{norm}.input", x + update)
        normed = self._norm(norm, x)
        partials = self._on_each_rank(self._feed_forward, f"{at}.mlp", normed)
        update = self.keep(f"{at}.mlp.down_proj", self.reduce("down_proj", partials))
        if gemma:
            update = self._norm(f"{at}.post_feedforward_layernorm", update)
        return self.keep(at, x + update)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.keep(name, self.normalise(x, self.gain(name)))

    def _project(self, name: str, x: Tensor) -> Tensor:
        exact = self.product(x, self.shard(f"{name}.weight"))
        if name.endswith(self.config.biased):
            exact = exact + self.shard(f"{name}.bias")
        return self.keep(name, exact, own=True)

    def _partial(self, name: str, hidden: Tensor) -> Tensor:
        hidden = self.keep(f"{name}.input", hidden, own=True)
        exact = self.product(hidden, self.shard(f"{name}.weight", axis=1))
        return self.keep(f"{name}.partial", exact, own=True)

    def _feed_forward(self, at: str, x: Tensor) -> Tensor:
        gate, up = self._project(f"{at}.gate_proj", x), self._project(f"{at}.up_proj", x)
        return self._partial(f"{at}.down_proj", self.activate(gate, up))

    def _attention(self, at: str, x: Tensor) -> Tensor:
        heads = -1, self.config.d_kv
        qkv = {part: self._project(f"{at}.{part}_proj", x) for part in "qkv"}
        for part in "qk" if self.setup.family in WITH_HEAD_NORMS else "":
            name = f"{at}.{part}_norm"
            normed = self.normalise(qkv[part].unflatten(-1, heads), self.gain(name))
            qkv[part] = self.keep(name, normed.flatten(2), own=True)
        q, k, v = (value.unflatten(-1, heads).transpose(1, 2) for value in qkv.values())
        self.write(self.turn(k), v)
        k, v = (held.repeat_interleave(q.shape[1] // held.shape[1], 1) for held in self.read())
        return self._partial(f"{at}.o_proj", merge_heads(self.attend(self.turn(q), k, v)))

    # What follows is for bugs to override.

    def store(self, name: str, exact: Tensor) -> Tensor:
        return exact.to(STORAGE[self.setup.precision])

    def embedding_scale(self) -> float:
        return self.config.d_model**0.5 if self.setup.gemma else 1.0

    def receive(self, x: Tensor) -> Tensor:
        """A block's input, from the output of the one before."""
        return x

    def weight(self, name: str) -> Tensor:
        return self.model.parameter(name, self.setup.precision)

    def shard(self, name: str, axis: int = 0) -> Tensor:
        whole = self.weight(name)
        own = share(whole.shape[axis], self.setup.ranks, self.rank)
        return whole[:, own] if axis else whole[own]

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.mT

    def reduce(self, projection: str, partials: list[Tensor]) -> Tensor:
        return torch.stack(partials).sum(0)

    def gain(self, norm: str) -> Tensor:
        return self.weight(f"{norm}.weight") + self.setup.gemma

    def normalise(self, x: Tensor, gain: Tensor) -> Tensor:
        return self.style.normalise(x, gain, torch.tensor(self.config.epsilon))

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return (self.style.activate if self.setup.gemma else self.style.swiglu)(gate, up)

    @property
    def local(self) -> bool:
        """Whether the model gives this block a window."""
        return self.setup.gemma and self.settings["layer_types"][self.block] == "sliding_attention"

    def window(self) -> int | None:
        return self.settings["sliding_window"] if self.local else None

    def rope(self) -> tuple[float, dict[str, Any] | None]:
        """This block's base and scaling."""
        if self.local and "rope_local_base_freq" in self.settings:
            return self.settings["rope_local_base_freq"], None
        return self.config.rope_theta, self.config.rope_scaling

    def positions(self) -> Tensor:
        return (self.live.cumsum(1) - 1).clamp_min(0)[:, -self.length :]

    def turn(self, x: Tensor) -> Tensor:
        speeds, gain = rotation(self.config, *self.rope())
        return self.style.rotate(x * gain, self.positions(), speeds)

    def write(self, k: Tensor, v: Tensor) -> None:
        if old := self.cache.get((self.block, self.rank)):
            k, v = torch.cat([old[0], k], 2), torch.cat([old[1], v], 2)
        self.cache[self.block, self.rank] = k, v

    def read(self) -> Pair:
        return self.cache[self.block, self.rank]

    def causal(self, keys: int) -> Tensor:
        """`[query, key]`, with the window. The last query lines up with the last key."""
        behind = torch.arange(keys - self.length, keys)[:, None] - torch.arange(keys)
        return (behind >= 0) & (behind < (self.window() or keys))

    def visible(self) -> Tensor:
        """`[batch, 1, query, key]`."""
        return self.causal(self.live.shape[1]) & self.live[:, None, None, :]

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return self.cap(q @ k.mT * self.config.score_scale)

    def cap(self, scores: Tensor) -> Tensor:
        limit: float | None = self.settings.get("attn_logit_softcapping")
        return (scores / limit).tanh() * limit if limit else scores

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return self.scores(q, k).masked_fill(~self.visible(), HIDDEN).softmax(-1) @ v


def rotation(config: Llama, base: float, scaling: dict[str, Any] | None) -> tuple[Tensor, float]:
    """The frequencies, and what queries and keys are multiplied by."""
    if not scaling or scaling["rope_type"] == "llama3":
        return frequencies(replace(config, rope_theta=base, rope_scaling=scaling)), 1.0
    speeds, factor = rotation(config, base, None)[0], scaling["factor"]
    if scaling["rope_type"] == "linear":
        return speeds / factor, 1.0

    def pair_that_turns(times: int) -> float:
        original = scaling["original_max_position_embeddings"]
        return config.d_kv / 2 * math.log(original / (times * math.tau), base)

    # YaRN slows the pairs that turn less than once within the original length, and keeps those
    # that turn 32 times.
    low, high = max(math.floor(pair_that_turns(32)), 0), math.ceil(pair_that_turns(1))
    slowed = ((torch.arange(len(speeds)).double() - low) / (high - low)).clamp(0, 1)
    return torch.lerp(speeds, speeds / factor, slowed), 1 + 0.1 * math.log(factor)
