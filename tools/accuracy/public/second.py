"""The second set: the even ones of the reports, in the order in which a search met them."""

import math
from typing import Any

import torch
from torch import Tensor

from ..config import QKV, share
from ..models import Model
from ..styles import HIDDEN
from ..traces import Trace
from .engine import Engine, Pair
from .entries import Entries
from .setups import Setup, draw_tokens

SECOND = Entries()


@SECOND.add("willccbb/mlx_parallm#18", Setup(chunks=(8, 16), shared=8, padding=range(8, 14)))
class LivePadding(Engine):
    """After a common prefix, the padding of the prompts' remainders was fed as real tokens."""

    def forward(self, ids: Tensor, mask: Tensor, start: int | None) -> None:
        super().forward(ids, torch.ones_like(mask), start)


@SECOND.add("vllm-project/vllm#22003", Setup("qwen2", ranks=2, rows=3, shared=16))
class StridedLogSums(Engine):
    """Cascade attention merged a shared prefix with each row's suffix, and read the suffix's
    transposed log-sums as if they were contiguous."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.decoding:
            return super().attend(q, k, v)
        scores, cut = self.scores(q, k), self.setup.shared
        prefix, suffix = scores[..., :cut], scores[..., cut:]
        rows, heads = q.shape[:2]
        # They lie as [row, head], and the kernel indexes [head, row].
        misread = suffix.logsumexp(-1).reshape(heads, rows).T[..., None, None]
        weight = (misread - prefix.logsumexp(-1, keepdim=True)).sigmoid()
        return torch.lerp(
            prefix.softmax(-1) @ v[:, :, :cut], suffix.softmax(-1) @ v[:, :, cut:], weight
        )


@SECOND.add("vllm-project/vllm-metal#665", Setup("gemma2"))
class UncappedScores(Engine):
    """The attention kernel was always told that there is no soft cap, even for Gemma 2."""

    def cap(self, scores: Tensor) -> Tensor:
        return scores


@SECOND.add("GeeeekExplorer/nano-vllm#213", Setup("qwen3", rows=1, chunks=(10, 10, 4)))
class WholePromptAsKeys(Engine):
    """Each chunk gave the kernel the whole prompt's length as its count of keys, which shifted the
    causal mask and took in unwritten slots."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        unwritten = max(self.setup.prompt - k.shape[2], 0)
        k, v = (torch.nn.functional.pad(held, (0, 0, 0, unwritten)) for held in (k, v))
        return self.scores(q, k).masked_fill(~self.causal(k.shape[2]), HIDDEN).softmax(-1) @ v


@SECOND.add("predibase/lorax#120", Setup("qwen2", {"num_key_value_heads": 4}, ranks=2))
class FusedMatrixCutWhole(Engine):
    """The fused matrix of queries, keys and values was cut among the ranks as one, not by part."""

    def shard(self, name: str, axis: int = 0) -> Tensor:
        module, projection, kind = f".{name}".rsplit(".", 2)
        if projection not in QKV:
            return super().shard(name, axis)
        fused = torch.cat([self.weight(f"{module[1:]}.{part}.{kind}") for part in QKV])
        own = fused[share(len(fused), self.setup.ranks, self.rank)]
        return own.chunk(len(QKV))[QKV.index(projection)]


@SECOND.add("Wenyueh/MinivLLM#98", Setup("qwen3", chunks=(16, 8), shared=24))
class HitWithoutReader(Engine):
    """The second of two equal prompts skipped its cached prefix, but the prefill could not read
    the cache and counted positions from 0 again."""

    def positions(self) -> Tensor:
        positions = super().positions()
        if self.resuming:
            positions[1] = torch.arange(self.length)
        return positions

    def visible(self) -> Tensor:
        visible = super().visible()
        if self.resuming:
            visible[1, ..., : self.start] = False
        return visible


@SECOND.add(
    "nntrainer/nntrainer#4317", Setup("gemma3_text", {"sliding_window": 12}, chunks=(9,), steps=12)
)
class GraphFromBeforeWindow(Engine):
    """A step's graph was captured while the text fitted the window, so its replays had none."""

    def window(self) -> int | None:
        return None if self.decoding else super().window()


@SECOND.add("paiml/aprender#2030", Setup(chunks=(21,), steps=8))
class GraphWithFewChunks(Engine):
    """A step's graph kept the count of key chunks that it was captured with, and so missed the
    newest keys once the text outgrew them."""

    CHUNK = 8

    def visible(self) -> Tensor:
        visible = super().visible()
        covered = math.ceil((self.setup.prompt + 1) / self.CHUNK) * self.CHUNK
        return visible & (torch.arange(visible.shape[-1]) < covered)


@SECOND.add("lablup/mlxcel#405", Setup("gemma3_text", rows=1))
class LastWindowOfKeys(Engine):
    """A prefill longer than the window kept only the last window of keys for all its queries, which
    left the early ones with none."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.decoding or not (window := self.window()):
            return super().attend(q, k, v)
        k, v = k[:, :, -window:], v[:, :, -window:]
        return self.scores(q, k).masked_fill(~self.causal(window), -math.inf).softmax(-1) @ v


@SECOND.add("Tandemn-Labs/tandemn-vllm#15", Setup(precision="f16"))
class DummyHead(Engine):
    """The head was left with the small random weights of the engine's dummy loader."""

    def weight(self, name: str) -> Tensor:
        weight = super().weight(name)
        if name != "lm_head.weight":
            return weight
        source = torch.Generator().manual_seed(0)
        return self.style.round(torch.empty_like(weight).uniform_(-1e-3, 1e-3, generator=source))


@SECOND.add("vllm-project/vllm#676", Setup(changes={"num_key_value_heads": 1}, rows=1))
class PagesForEveryHead(Engine):
    """A multi-query model's cache pages were sized for all heads, so cached steps read them at
    another stride than they were written with."""

    PAGE = 4

    def read(self) -> Pair:
        k, v = super().read()
        if not self.decoding:
            return k, v
        slots = torch.arange(k.shape[2])
        source = slots // self.PAGE * self.PAGE * self.config.heads + slots % self.PAGE
        written = (source < len(slots))[:, None]
        source = source.clamp_max(len(slots) - 1)
        return k[:, :, source] * written, v[:, :, source] * written


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


@SECOND.add(
    "QwenLM/Qwen3#1424", Setup("qwen3", {"rope_scaling": _YARN, "max_position_embeddings": 80})
)
class FactorFromLengths(Engine):
    """YaRN's factor was taken from the ratio of two lengths in the config, not the stated 4."""

    def rope(self) -> tuple[float, dict[str, Any] | None]:
        ratio = self.settings["max_position_embeddings"] / _YARN["original_max_position_embeddings"]
        return self.config.rope_theta, _YARN | {"factor": ratio}


@SECOND.add("ggml-org/llama.cpp#5810", Setup("gemma2", precision="f32"))
class OneAddedInBf16(Engine):
    """The converter added one to Gemma's norm weights in bf16, before it widened them."""

    def gain(self, norm: str) -> Tensor:
        return super().gain(norm).bfloat16().float()


@SECOND.add(
    "ModelEngine-Group/unified-cache-management#716", Setup("qwen2", ranks=2, chunks=(16, 8))
)
class PrefixLoadedOnRankZero(Engine):
    """Only rank 0 loaded a stored prefix's keys and values, and the others read empty pages."""

    def forward(self, ids: Tensor, mask: Tensor, start: int | None) -> None:
        if start == self.setup.chunks[0]:
            for (block, rank), (k, v) in self.cache.items():
                if rank:
                    self.cache[block, rank] = torch.zeros_like(k), torch.zeros_like(v)
        super().forward(ids, mask, start)


@SECOND.add("vllm-project/vllm#2622", Setup(changes={"head_dim": 32}, rows=1))
class CacheSpillsIntoWeights(Engine):
    """The cache was sized for heads of `hidden_size / heads`, which is too small, and its writes
    ran on into a weight.

    Which weight is up to the allocator. Here it is the one that follows the first block's values.
    """

    SLOTS, NEIGHBOUR = 48, "model.layers.1.mlp.up_proj.weight"

    def weight(self, name: str) -> Tensor:
        weight, config = super().weight(name), self.config
        if name != self.NEIGHBOUR:
            return weight
        allocated = self.SLOTS * config.kv_heads * (config.d_model // config.heads)
        spilled = self.cache[0, 0][1].transpose(1, 2).flatten()[allocated:]
        return torch.cat([spilled, weight.flatten()[len(spilled) :]]).view_as(weight)


@SECOND.add("ROCm/vllm#28", Setup(precision="f16", ranks=2, rows=1))
class PartialWarpLost(Engine):
    """The product kernel for a single token ran a count of threads that was no multiple of a warp,
    which broke its reduction.

    The incomplete warp's sum is lost here. A warp covers 32 columns, to suit the model's size.
    """

    WARP = 32

    def product(self, x: Tensor, weight: Tensor) -> Tensor:
        end = x.shape[-1] // self.WARP * self.WARP if self.length == 1 else None
        return super().product(x[..., :end], weight[:, :end])


@SECOND.add("unslothai/unsloth#1066", Setup(padding=range(9)))
class StepsForgetPadding(Engine):
    """The mask was dropped after the prefill, so cached steps attended to the left padding."""

    def visible(self) -> Tensor:
        return self.causal(self.live.shape[1]) if self.decoding else super().visible()


@SECOND.add("mudler/LocalAI#6747", Setup(rows=1))
class CacheOutlivesRequest(Engine):
    """The cache was not cleared between requests, so a prompt continued the one before it."""

    def run(self) -> Trace:
        earlier = draw_tokens(1, 12, seed=1)
        self.forward(earlier, torch.ones_like(earlier), None)
        return super().run()


def _late_outliers(weights: dict[str, Tensor]) -> None:
    """The residual's squares fit f16 until the first block gives one channel hundreds."""
    table = weights["model.embed_tokens.weight"]
    scale = 100 / table.abs().max()
    table *= scale
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= scale
    row = weights["model.layers.0.mlp.down_proj.weight"][0]
    row *= 300 / row.norm()


@SECOND.add("microsoft/onnxruntime#31626", Setup(precision="f16", trained=_late_outliers))
class NarrowSquares(Engine):
    """A norm made of f16 primitives squared an outlier to infinity, and so gave zeros for it."""

    def normalise(self, x: Tensor, gain: Tensor) -> Tensor:
        # Only the overflow, so that the twin is the same up to there.
        overflows = self.style.round(x * x).isinf().any(-1, keepdim=True)
        return super().normalise(x, gain).masked_fill(overflows, 0)


@SECOND.add("ml-explore/mlx-lm#1109", Setup(rows=1, steps=6))
class DraftsNotRewound(Engine):
    """Rewinding the cache did nothing, so the rejected drafts of each step stayed in it."""

    def __init__(self, model: Model, setup: Setup) -> None:
        super().__init__(model, setup)
        self.drafts = iter(draw_tokens(setup.steps, 2, seed=1).split(1))

    def forward(self, ids: Tensor, mask: Tensor, start: int | None) -> None:
        super().forward(ids, mask, start)
        if self.decoding:
            rejected = next(self.drafts)
            super().forward(rejected, torch.ones_like(rejected), None)
