"""The first set: the odd ones of the reports, in the order in which a search met them."""

import math
from typing import Any

import torch
from torch import Tensor

from ..config import PAD, Sublayer
from ..forward import T5Simulator, buckets
from ..models import Model
from ..prompts import Batch
from ..styles import Style
from .engine import Engine, Pair
from .entries import Entries
from .setups import WIDTH, Setup, draw_tokens

FIRST = Entries()


@FIRST.add("meta-pytorch/gpt-fast#179", Setup(changes={"rope_theta": 5e5}))
class DefaultBase(Engine):
    """Llama 3 was rotated with the default base of 10,000, not its own 500,000."""

    def rope(self) -> tuple[float, dict[str, Any] | None]:
        return 1e4, None


@FIRST.add("huggingface/transformers#30652", Setup())
class FallbackWithoutMask(Engine):
    """An unpadded batch got no mask, and then fell back to a kernel that is not causal itself."""

    def visible(self) -> Tensor:
        return torch.ones_like(super().visible())


@FIRST.add("ml-explore/mlx-examples#1057", Setup("gemma2", precision="f32"))
class ExactGelu(Engine):
    """Gemma's gate used the exact GELU in place of the tanh form."""

    def activate(self, gate: Tensor, up: Tensor) -> Tensor:
        return torch.nn.functional.gelu(gate) * up


@FIRST.add("meta-pytorch/gpt-fast#233", Setup())
class StepMaskWithoutOffset(Engine):
    """A cached step's causal mask took its query for position 0, so it saw only the first key."""

    def visible(self) -> Tensor:
        visible = super().visible()
        return visible & (torch.arange(visible.shape[-1]) == 0) if self.decoding else visible


@FIRST.add(
    "NVIDIA/TensorRT-LLM#4815",
    Setup("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, "f32"),
)
class UnscaledGlobalBlocks(Engine):
    """Code written for Gemma 3 1B left out the larger models' rope scaling in global blocks."""

    def rope(self) -> tuple[float, dict[str, Any] | None]:
        return super().rope()[0], None


@FIRST.add("tanishqkumar/ssd#22", Setup("qwen3", chunks=(16, 8)))
class PagesWithoutTable(Engine):
    """A prefill with a prefix hit got the paged pool without its table, and read it in order."""

    def read(self) -> Pair:
        k, v = super().read()
        return (self._in_pool_order(k), self._in_pool_order(v)) if self.resuming else (k, v)

    def _in_pool_order(self, held: Tensor) -> Tensor:
        # Pages were handed out to every row's prefix, and later to the rest of every row.
        tokens = held.transpose(1, 2)
        pool = torch.cat([part.flatten(0, 1) for part in tokens.split(self.setup.chunks, 1)])
        return pool.view(tokens.shape).transpose(1, 2)


@FIRST.add("kvcache-ai/Mooncake#4153", Setup(rows=1, chunks=(16, 8)))
class PartialHitReusesBlock(Engine):
    """A hit on the start of a cache block reused all of it, with another request's later tokens.

    The trace has the block's positions as the request itself would have computed them.
    """

    MATCHED = 10

    def forward(self, ids: Tensor, mask: Tensor, start: int | None) -> None:
        if start == self.setup.chunks[0]:
            other = draw_tokens(1, start, seed=1)
            other[:, : self.MATCHED] = self.ids[:, : self.MATCHED]
            self.cache = self.cache_of(other)
        super().forward(ids, mask, start)


@FIRST.add("m0at/rvllm#32", Setup(rows=3, chunks=(4,), steps=8))
class GraphPaddingInSlotZero(Engine):
    """The rows that pad a step's batch to a graph's size wrote to cache slot 0, which was live."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        self.filler = self.cache_of(torch.tensor([[PAD]]))

    def write(self, k: Tensor, v: Tensor) -> None:
        super().write(k, v)
        if self.decoding:
            for held, filler in zip(self.read(), self.filler[self.block, self.rank], strict=True):
                held[0, :, 0] = filler[0, :, 0]


@FIRST.add("sgl-project/sglang#4823", Setup("gemma3_text"))
class BackendWithoutWindow(Engine):
    """Gemma 3 never told the attention backend its window, so local blocks saw every key."""

    def window(self) -> int | None:
        return None


@FIRST.add("vllm-project/vllm#54962", Setup(pipelined=True, rows=1, chunks=(16, 6)))
class SendBufferReused(Engine):
    """A stage began the next chunk before its send was done, and overwrote what it was sending."""

    def receive(self, x: Tensor) -> Tensor:
        if self.block != 1 or self.start != 0:
            return x
        sent = Engine(self.model, self.setup).run().ranks[0]["model.layers.0"]
        following = sent[self.length].float()
        return torch.cat([following, x[:, following.shape[1] :]], 1)


@FIRST.add("kekzl/imp#81", Setup("gemma3_text"))
class NormsWithoutOne(Engine):
    """The blocks' norm weights are stored less one, and the loader did not add it back."""

    def gain(self, norm: str) -> Tensor:
        return super().gain(norm) if norm == "model.norm" else self.weight(f"{norm}.weight")


def _large_biases(weights: dict[str, Tensor]) -> None:
    """As in Qwen2-7B's first block: queries and keys are far from zero in a slow channel."""
    for projection, size in (("q_proj", 288.0), ("k_proj", 256.0)):
        name = f"model.layers.0.self_attn.{projection}"
        weights[f"{name}.weight"][15::16], weights[f"{name}.bias"][15::16] = 0, size


@FIRST.add("huggingface/transformers#33317", Setup("qwen2", precision="f16", trained=_large_biases))
class NarrowScores(Engine):
    """Eager attention held the products of queries and keys in f16, where they overflowed."""

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return self.style.round(self.style.round(q @ k.mT) * self.config.score_scale)


_LLAMA_3_2 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


@FIRST.add("tenstorrent/tt-metal#15737", Setup(changes={"rope_scaling": _LLAMA_3_2}, chunks=(96,)))
class FixedScalingFactor(Engine):
    """Llama 3.1's rope scaling factor of 8 was hard-coded, where Llama 3.2 has 32."""

    def rope(self) -> tuple[float, dict[str, Any] | None]:
        return self.config.rope_theta, _LLAMA_3_2 | {"factor": 8.0}


@FIRST.add("lightseekorg/tokenspeed#80", Setup("qwen3", ranks=2))
class UnshardedFeedForward(Engine):
    """Every rank held the whole feed-forward layer, and their results were still all-reduced."""

    def shard(self, name: str, axis: int = 0) -> Tensor:
        return self.weight(name) if ".mlp." in name else super().shard(name, axis)


@FIRST.add("vllm-project/vllm#58061", Setup(ranks=2, rows=1))
class ReductionOverOtherTokens(Engine):
    """An early block's sharded feed-forward layer ran on each rank's own tokens, so its all-reduce
    added the partial sums of different tokens.

    The trace has each rank's columns at every position, of which the rank uses its own.
    """

    def reduce(self, projection: str, partials: list[Tensor]) -> Tensor:
        if (self.block, projection) != (0, "down_proj"):
            return super().reduce(projection, partials)
        count = len(partials)
        # Rows of zeros make the shares equal, so a lone token meets zeros.
        padded = [torch.nn.functional.pad(x, (0, 0, 0, -self.length % count)) for x in partials]
        own = [x.chunk(count, 1)[rank] for rank, x in enumerate(padded)]
        return super().reduce(projection, own).repeat(1, count, 1)[:, : self.length]


@FIRST.add("flashinfer-ai/flashinfer#4312", Setup(changes={"head_dim": 72}, precision="f16"))
class WholeTilesOnly(Engine):
    """The prefill kernel counted tiles of 16 channels by integer division, and so lost the last 8
    of a head of 72."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.decoding:
            return super().attend(q, k, v)
        tiled = torch.arange(self.config.d_kv) < self.config.d_kv // 16 * 16
        return super().attend(q * tiled, k, v * tiled)


class PlainT5(T5Simulator):
    def __init__(self, model: Model, setup: Setup) -> None:
        ids, mask = setup.tokens()
        end = setup.prompt
        ids[:, end] = PAD
        batch = Batch(ids[:, :end], mask[:, :end], ids[:, end:], mask[:, end:])
        super().__init__(model, batch, setup.ranks, Style(setup.precision))


@FIRST.add("huggingface/transformers#8518", Setup("t5", steps=8), PlainT5)
class BiasedCrossAttention(PlainT5):
    """T5's cross-attention added a two-sided position bias, from a table that T5 never uses."""

    def _attention(self, sublayer: Sublayer, rank: int, *args: Tensor) -> Tensor:
        q, k, v, bias, visible = args
        if sublayer.module.endswith("EncDecAttention"):
            config, queries, keys = self.config, q.shape[2], k.shape[2]
            source = torch.Generator().manual_seed(0)
            table = 0.5 * torch.randn(config.buckets, config.heads, generator=source)
            rows = buckets(config, max(queries, keys), two_sided=True)[:queries, :keys]
            bias = self.style.round(table)[rows].permute(2, 0, 1)
        return super()._attention(sublayer, rank, q, k, v, bias, visible)


@FIRST.add("huggingface/transformers#25284", Setup(precision="f16", padding=range(7)))
class PaddingSeesNothing(Engine):
    """Left padding had every key masked, so its softmax gave NaN, which real tokens then read."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = torch.where(self.visible(), 0.0, -math.inf)
        return (self.scores(q, k) + mask).softmax(-1) @ v


def _growing_residual(weights: dict[str, Tensor]) -> None:
    """As in Gemma 3: the residual starts within the range of f16, and the blocks push it out."""
    table = weights["model.embed_tokens.weight"]
    scale = 45_000 / (WIDTH**0.5 * table.abs().max())
    largest = table.abs().mean(0).argmax()
    table *= scale
    for name, weight in weights.items():
        if name.endswith(("post_attention_layernorm.weight", "post_feedforward_layernorm.weight")):
            weight.copy_((weight + 1) * scale)
            weight[largest] = 4000 if ".1." in name else 1000


class ScaledResidual(Engine):
    """Correct: it holds a sixteenth of the residual, and records the whole in f32."""

    def store(self, name: str, exact: Tensor) -> Tensor:
        if name.endswith(("layernorm.input", f"layers.{self.block}")):
            return super().store(name, exact / 16).float() * 16
        return super().store(name, exact)


@FIRST.add(
    "microsoft/onnxruntime#32600",
    Setup("gemma3_text", precision="f16", trained=_growing_residual),
    ScaledResidual,
)
class NarrowResidual(Engine):
    """Gemma's residual was held in f16, and a late addition took it past 65,504."""


@FIRST.add("NVIDIA/TensorRT-Model-Connect#1304", Setup("gemma3_text"))
class GlobalBaseInSteps(Engine):
    """Gemma 3's local blocks had their own rotary base in the prefill, but not in cached steps."""

    def rope(self) -> tuple[float, dict[str, Any] | None]:
        return (self.config.rope_theta, None) if self.decoding else super().rope()
