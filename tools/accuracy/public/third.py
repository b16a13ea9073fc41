"""The third set: the reports of a later search, in the order in which it met them."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..config import ATTENTION_PROJECTIONS, share
from ..layouts import Shard
from ..models import Model
from ..styles import HIDDEN
from .engine import Engine, Pair, rotation
from .entries import Entries
from .first import PlainT5
from .setups import BLOCKS, Setup

THIRD = Entries()


def _cooler_with_depth(weights: dict[str, Tensor]) -> None:
    for block in range(BLOCKS):
        weights[f"model.layers.{block}.self_attn.q_proj.weight"] /= block + 1


@THIRD.add(
    "TransformerLensOrg/TransformerLens#27", Setup(precision="f32", trained=_cooler_with_depth)
)
class ScoresNotDividedByDepth(Engine):
    """The model divides each block's scores by the block's number, and the engine did not.

    No family here has that setting, so the model holds the divisor in its query weights, and the
    bug takes it out of the scores again.
    """

    def scores(self, q: Tensor, k: Tensor) -> Tensor:
        return super().scores(q, k) * (self.block + 1)


@THIRD.add("TransformerLensOrg/TransformerLens#693", Setup("gemma2", precision="f32"))
class CentredHead(Engine):
    """The loader centred the head over the vocabulary, which shifted all of a token's logits."""

    def weight(self, name: str) -> Tensor:
        weight = super().weight(name)
        return weight - weight.mean(0) if name == "lm_head.weight" else weight


@THIRD.add("vllm-project/vllm#3775", Setup(precision="f16", ranks=2))
class FusedGateCutWhole(Engine):
    """The feed-forward layer's fused matrix was cut among the ranks as one, so each rank took its
    gate and its up projection from the same half."""

    HALVES = ("up_proj", "gate_proj")

    def shard(self, name: str, axis: int = 0) -> Tensor:
        module, _, projection = name.removesuffix(".weight").rpartition(".")
        if projection not in self.HALVES:
            return super().shard(name, axis)
        fused = torch.cat([self.weight(f"{module}.{half}.weight") for half in self.HALVES])
        own = fused[share(len(fused), self.setup.ranks, self.rank)]
        return own.chunk(2)[self.HALVES.index(projection)]


@THIRD.add("ml-explore/mlx-lm#1457", Setup("qwen3", rows=3))
class RotationOfFirstRowOnly(Engine):
    """The rotary kernel for a single token wrote only the batch's first row, and left zeros in the
    other rows' queries and keys."""

    def turn(self, x: Tensor) -> Tensor:
        turned = super().turn(x)
        if self.length == 1:
            turned[1:] = 0
        return turned


@THIRD.add("huggingface/candle#3410", Setup("qwen2", precision="f32"))
class NeighboursAsPairs(Engine):
    """The rotation paired neighbouring channels, where Qwen2 pairs the two halves of a head."""

    def turn(self, x: Tensor) -> Tensor:
        speeds = rotation(self.config, *self.rope())[0]
        return self.style.rotate(x, self.positions(), speeds, interleaved=True)


_FLAN = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}


@THIRD.add("NVIDIA/FasterTransformer#363", Setup("t5", _FLAN, "f32", steps=8), PlainT5)
class UngatedFlan(PlainT5):
    """Flan-T5's feed-forward layer ran as a plain GELU, without the product that gates it.

    The trace still has the second projection, which nothing reads.
    """

    def _activation(self, *halves: Tensor) -> Tensor:
        return torch.nn.functional.gelu(halves[0], approximate="tanh")


@THIRD.add("flagos-ai/vllm-plugin-FL#368", Setup("qwen3", rows=3))
class UnwrittenGraphPadding(Engine):
    """Attention left its output uninitialised in the rows that pad a step to a graph's size.

    The report does not say how that reached real rows. Here the memory holds NaN, which the next
    block writes to the cache's spare slot, and real rows read that slot with a weight of zero.
    """

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        spare = math.nan if self.decoding and self.block else 0.0
        return super().attend(q, k, v) + 0 * spare


def _huge_update(weights: dict[str, Tensor]) -> None:
    """As in Flan-T5: a later feed-forward layer gives one channel more than f16 can hold."""
    row = weights["encoder.block.1.layer.1.DenseReluDense.wo.weight"][0]
    row *= 60_000 / row.norm()


class WideWhereNeeded(PlainT5):
    """Correct: it keeps in f32 each checkpoint that does not fit f16."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        self.style = replace(self.style, reduce="f32")

    def _checkpoint(
        self,
        name: str,
        rank: int,
        right: Callable[..., Tensor],
        *args: Tensor,
        bias: Tensor | None = None,
        wide: bool = False,
        shard: Shard | None = None,
    ) -> Tensor:
        wide = wide or bool(self.style.round(right(*args)).isinf().any())
        return super()._checkpoint(name, rank, right, *args, bias=bias, wide=wide, shard=shard)


@THIRD.add(
    "OpenNMT/CTranslate2#1074",
    Setup("t5", _FLAN, "f16", steps=8, trained=_huge_update),
    WideWhereNeeded,
)
class NarrowFeedForwardOutput(PlainT5):
    """Flan-T5's feed-forward output was held in f16, where it overflowed and then gave NaN."""


@THIRD.add("ml-explore/mlx-lm#1623", Setup("gemma3_text"))
class OneAddedTwice(Engine):
    """The loader added one to norm weights to which the converter had already added it.

    Gemma stands in for Qwen3.6, whose norm weights are also stored less one.
    """

    def gain(self, norm: str) -> Tensor:
        return self.style.round(super().gain(norm) + 1)


@THIRD.add("LMCache/LMCache#4467", Setup("qwen3", rows=1, chunks=(16, 8)))
class HalfSlotStride(Engine):
    """A prefix was saved and restored with half the stride of a slot that packs keys and values.

    Here it returns to the same slots of a cleared pool, so the copies cover only its first half.
    """

    def forward(self, ids: Tensor, mask: Tensor, start: int | None) -> None:
        if start == self.setup.chunks[0]:
            self.cache = {at: self._restored(*held) for at, held in self.cache.items()}
        super().forward(ids, mask, start)

    @staticmethod
    def _restored(k: Tensor, v: Tensor) -> Pair:
        pool = torch.cat([k, v], -1).transpose(1, 2).contiguous()
        pool.view(-1)[pool.numel() // 2 :] = 0
        k, v = pool.transpose(1, 2).chunk(2, -1)
        return k, v


@THIRD.add("ggml-org/llama.cpp#4755", Setup(precision="f32", rows=1))
class CoarseActivationBlocks(Engine):
    """Products quantised their inputs to 8 bits in blocks of 256, so a spike took the precision of
    all the channels beside it.

    A block spans a whole input of this model. The weights are not quantised here.
    """

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        step = x.abs().amax(-1, keepdim=True) / 127
        return super().product((x / step).round() * step, weight)


@THIRD.add("Comfy-Org/ComfyUI#15048", Setup("qwen2"))
class TableAsHead(Engine):
    """The logits came from the embedding table, although the model has a head of its own."""

    def weight(self, name: str) -> Tensor:
        return super().weight(name.replace("lm_head", self.config.table))


@THIRD.add("rajveer43/VeloxQuant-MLX#137", Setup(precision="f16", rows=1, chunks=(14,), steps=8))
class NewestKeyEvicted(Engine):
    """A full cache evicted the key with the least attention so far, which was always the new one.

    The report's two rotary bugs, which it found to matter less, are left out.
    """

    BUDGET = 16

    def visible(self) -> Tensor:
        visible = super().visible()
        return visible & (torch.arange(visible.shape[-1]) < self.BUDGET)


@THIRD.add("rajveer43/VeloxQuant-MLX#370", Setup("qwen2", precision="f16", rows=1))
class CausalOverEvictedKeys(Engine):
    """The prefill evicted keys before attention, and then masked the rest as if they were the
    latest positions in a row.

    The cache keeps four sinks and the newest keys here.
    """

    BUDGET, SINKS = 16, 4

    def write(self, k: Tensor, v: Tensor) -> None:
        super().write(k, v)
        k, v = self.read()
        slots = torch.arange(k.shape[2])
        kept = (slots < self.SINKS) | (slots >= len(slots) - self.BUDGET + self.SINKS)
        self.cache[self.block, self.rank] = k[:, :, kept], v[:, :, kept]

    def visible(self) -> Tensor:
        return self.causal(self.read()[0].shape[2])


@THIRD.add("ggml-org/llama.cpp#28000", Setup("qwen3"))
class AttentionWithoutWeightScales(Engine):
    """Attention's projections were not given their NVFP4 weights' scale for the whole tensor.

    The weights are not rounded to four bits here.
    """

    LARGEST = 6 * 448
    """The largest four-bit value times the largest scale of a group."""

    def weight(self, name: str) -> Tensor:
        weight = super().weight(name)
        if not name.removesuffix(".weight").endswith(ATTENTION_PROJECTIONS):
            return weight
        return weight * (self.LARGEST / weight.abs().max())


@THIRD.add("ericcurtin/vllm-vulkan#22", Setup("gemma3_text", precision="f32", rows=1))
class FirstSubgroupOnly(Engine):
    """The product kernel for a single token summed within subgroups but never across them, and so
    gave only the first one's sum.

    The repository's #58 gives this detail. A subgroup covers 16 columns, to suit the model's size.
    """

    SUBGROUP = 16

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        end = self.SUBGROUP if self.length == 1 else None
        return super().product(x[..., :end], weight[:, :end])


_YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 128}


@THIRD.add("ollama/ollama#15975", Setup(changes={"rope_scaling": _YARN, "rope_theta": 1e6}))
class YarnGainCancelled(Engine):
    """The converted model had `mscale_all_dim` at 1 in place of 0, which cancelled the gain that
    YaRN gives queries and keys."""

    def turn(self, x: Tensor) -> Tensor:
        return self.style.rotate(x, self.positions(), rotation(self.config, *self.rope())[0])


@THIRD.add("huggingface/transformers#29285", Setup(rows=1, chunks=(300,)))
class AnglesInBf16(Engine):
    """Autocast multiplied the positions by the rotary frequencies in bf16."""

    def turn(self, x: Tensor) -> Tensor:
        positions, speeds = self.positions(), rotation(self.config, *self.rope())[0]
        angles = positions.bfloat16()[:, None, :, None] * speeds.bfloat16()
        # At position 1, the frequencies are the angles.
        return self.style.rotate(x, torch.ones_like(positions), angles)


class RoundedEmbeddingScale(Engine):
    """Correct: as in transformers, the scale has the precision of the weights."""

    def embedding_scale(self) -> float:
        return float(self.style.round(torch.tensor(super().embedding_scale())))


@THIRD.add(
    "ggml-org/llama.cpp#21451", Setup("gemma3_text", {"hidden_size": 72}), RoundedEmbeddingScale
)
class WideEmbeddingScale(Engine):
    """Gemma's embeddings were multiplied by the root of the width in f32, where the reference
    rounds that root to bf16.

    The engine is the more exact of the two. The rest of it runs in bf16 here, and not in f32.
    """


@THIRD.add(
    "ml-explore/mlx-lm#1384",
    Setup(
        "gemma3_text",
        {"layer_types": ["sliding_attention"] * BLOCKS},
        chunks=(6,),
        steps=8,
        padding=range(3),
    ),
)
class SharedCacheReadRaw(Engine):
    """Blocks that share an earlier block's keys read a batch's ring cache without regard to its
    left padding or its rotation.

    No family here shares keys, so the last block reads its own in that way: its queries' positions
    count the padding, and it lays a mask in the text's order over slots in the ring's.
    """

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.block < BLOCKS - 1:
            return super().attend(q, k, v)
        padding = (~self.live).sum(1, keepdim=True)
        q = self.style.rotate(q, padding, rotation(self.config, *self.rope())[0])
        visible, window, written = self.visible(), self.settings["sliding_window"], k.shape[2]
        if written > window:
            k, v = (held[:, :, -window:].roll(written % window, 2) for held in (k, v))
            visible = visible[..., -window:]
        return self.scores(q, k).masked_fill(~visible, HIDDEN).softmax(-1) @ v
