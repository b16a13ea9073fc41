"""The faults that difftest's own engine can inject, as docs/faults.md lists them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from .config import Config, Llama
from .mistakes import require

UNCONFINED = r"^$"
CACHED_STEPS = 6
"""The fewest new tokens of a run whose fault is drawn among the cache's positions."""
CONFINED = 1 / 3
"""How often a fault that takes `steps`, or `rank`, is given it."""


@dataclass(frozen=True)
class Setting:
    """What a fault's keys are drawn for."""

    rng: Random
    config: Config
    ranks: int
    rows: int
    length: int
    """Of the longest prompt."""

    def rank(self) -> int:
        return self.rng.randrange(self.ranks)

    def rank_or_all(self) -> dict[str, object]:
        return {"rank": self.rank()} if self.rng.random() < 0.5 else {}

    def weight(self, feed_forward: bool = True) -> dict[str, object]:
        names = ["q", "k", "v", "o", "qkv", "all"]
        if feed_forward:
            last = self.config.sublayers[-1]
            names += [name.rpartition(".")[2] for name in (*last.inward, last.out)]
        return {"weight": self.rng.choice(names)}

    def shards(self) -> dict[str, object]:
        holder, owner = self.rng.sample(range(self.ranks), 2)
        return {"rank": holder, "from": owner} | self.weight()

    def gap(self) -> dict[str, object]:
        """A stretch that begins inside even the decoder's buffer, and never covers all of it."""
        width = self.config.d_model
        count = round(8 * (width / 2) ** self.rng.random())
        return {"start": self.rng.randrange(1, self.rows * width - 8), "count": count}

    def offset(self) -> dict[str, object]:
        return {"by": self.rng.choice([1, 1, -1, 2, 5])}

    def divisor(self) -> dict[str, object]:
        return {"over": self.rng.choice(["all", "part"])}

    def last_channels(self) -> dict[str, object]:
        width = self.config.d_model
        return {"size": 512 if width > 512 else width // self.rng.choice([2, 4])} | self.divisor()

    def log_uniform(self, low: float, high: float) -> float:
        return float(f"{low * (high / low) ** self.rng.random():.4g}")

    def ratio(self, least: float, most: float) -> float:
        """A factor that is between `least` and `most` times off, either way."""
        return float(f"{self.log_uniform(least, most) ** self.rng.choice([1, -1]):.4g}")

    def factor(self) -> dict[str, object]:
        return {"factor": self.ratio(1.12, 12)}

    def theta(self) -> dict[str, object]:
        assert isinstance(self.config, Llama)
        return {"theta": round(self.config.rope_theta * self.ratio(3, 100))}

    def share(self) -> dict[str, object]:
        pairs = self.config.d_kv // 2
        require(pairs > 1)
        # Half a pair more, so that no rounding takes one away.
        return {"share": round((self.rng.randrange(1, pairs) + 0.5) / pairs, 4)}

    def epsilon(self) -> dict[str, object]:
        return {"value": self.log_uniform(0.05, 50)}

    def cached_positions(self) -> int:
        """As many as the cache holds at the last step of the shortest run."""
        return (self.length if self.config.decoder_only else 1) + CACHED_STEPS - 1

    def window(self) -> dict[str, object]:
        return {"size": self.rng.randrange(1, self.cached_positions() - 1)}

    def span(self, length: int) -> dict[str, object]:
        count = round(self.log_uniform(1, math.ceil(length / 2)))
        return {"start": self.rng.randint(0, length - count), "count": count}

    def positions(self) -> dict[str, object]:
        return self.span(self.cached_positions())

    def two_heads(self) -> dict[str, object]:
        heads = self.config.heads // self.ranks
        require(heads > 1)
        first, second = self.rng.sample(range(heads), 2)
        return {"first": first, "second": second}

    def seed(self) -> dict[str, object]:
        return {"seed": self.rng.randrange(1000)}

    def rotated_weight(self) -> dict[str, object]:
        return {"weight": self.rng.choice(["qk", "qk", "q", "k"])}

    def biased_weight(self) -> dict[str, object]:
        name = self.rng.choice([*self.config.biased, "qkv", "all"])
        is_column_parallel = name not in ("o_proj", "down_proj", "all")
        return {"weight": name} | (self.rank_or_all() if is_column_parallel else {})

    def other_block(self) -> dict[str, object]:
        return self.weight() | {"from": self.rng.randrange(self.config.blocks)}

    def unloaded(self) -> dict[str, object]:
        config, sublayer = self.config, self.rng.choice(self.config.sublayers)
        name = self.rng.choice([*sublayer.inward, sublayer.out])
        shape = [config.outputs(sublayer, name), config.d_model]
        rows, columns = shape[::-1] if name == sublayer.out else shape
        axis, length = self.rng.choice([("rows", rows), ("columns", columns)])
        return {"weight": name.rpartition(".")[2], "axis": axis} | self.span(length)


@dataclass(frozen=True)
class Fault:
    cause: str
    variant: str = ""
    sites: str = UNCONFINED
    """A pattern for the modules and norms that it can be confined to."""
    keys: Callable[[Setting], dict[str, object]] = lambda _setting: {}
    least_ranks: int = 2
    least_rows: int = 1
    least_length: int = 6
    least_steps: int = 3
    needs: Callable[[Config], bool] = lambda _config: True
    family: str | None = None
    """The only one that it applies to."""
    label: str = ""
    """What sets it apart, where no variant does."""
    local: bool = False
    """Whether `rank` can confine it, where `keys` does not see to that."""
    any_steps: bool = False
    """Whether it acts in the prefill and in cached steps, so that `steps` can confine it."""

    @property
    def kind(self) -> str:
        return ", ".join(filter(None, [self.cause, self.variant, self.label]))

    def draw(self, setting: Setting) -> str:
        """A value for `--inject`: at one site, in one stack or everywhere."""
        rng, config = setting.rng, setting.config
        require(self.needs(config))
        keys = ({"variant": self.variant} if self.variant else {}) | self.keys(setting)
        if self.local and setting.ranks > 1 and rng.random() < CONFINED:
            keys["rank"] = setting.rank()
        if self.any_steps and rng.random() < CONFINED:
            keys["steps"] = rng.choice(["prefill", "cached"])
        text = ",".join(f"{key}={value}" for key, value in keys.items())
        text = f"{self.cause}:{text}" if text else self.cause
        modules = [sublayer.module for sublayer in config.sublayers]
        others = [name for name in config.checkpoints() if name.endswith(("norm", "tokens"))]
        sites = [name for name in modules + others if re.search(self.sites, name)]
        if not sites:
            return text
        site = rng.choice(sites)
        return text + rng.choice([f"@{site}", f"@{site}", f"@{site.partition('.')[0]}", ""])


MODULES = r"(Attention|Dense|self_attn|mlp)$"
ATTENTIONS = r"(Attention|self_attn)$"
FEED_FORWARDS = r"(Dense|mlp)$"
SELF_ATTENTIONS = r"SelfAttention$"
CACHED = r"^decoder.*SelfAttention$"
DECODER_ATTENTIONS = rf"{CACHED}|self_attn$"

# By what a fault may be confined.
_by_steps = partial(Fault, any_steps=True)
_by_rank = partial(Fault, local=True, least_ranks=1)
_by_both = partial(_by_rank, any_steps=True)
_cached = partial(_by_rank, sites=DECODER_ATTENTIONS, least_steps=CACHED_STEPS)
_bias = partial(_by_steps, "position-bias-offset", sites=SELF_ATTENTIONS, family="t5")
_head_order = partial(_by_steps, "head-order", sites=ATTENTIONS, least_ranks=1)
_frequencies = partial(_by_both, "rope-frequencies", sites=ATTENTIONS, family="llama")


def _is_scaled(config: Config) -> bool:
    return isinstance(config, Llama) and config.rope_scaling is not None


CATALOGUE = (
    _bias("rank", local=True),
    _bias("batch", local=True, least_rows=2),
    _bias("batch-rank0", least_rows=2),
    Fault("wrong-split-axis", "reshape", MODULES, Setting.weight),
    Fault("wrong-split-axis", "round-robin", MODULES, Setting.weight),
    Fault("wrong-split-axis", "head-dim", ATTENTIONS, lambda s: s.weight(feed_forward=False)),
    Fault("wrong-shard", "", MODULES, Setting.shards),
    Fault("fused-split", "", r"(SelfAttention|Dense|self_attn|mlp)$"),
    Fault("uneven-split", "", MODULES),
    _head_order("reversed", keys=Setting.rank_or_all),
    _head_order("rotated", keys=Setting.rank_or_all),
    _head_order("interleaved", keys=Setting.rank_or_all),
    _by_steps(
        "gate-up-swapped", "", FEED_FORWARDS, Setting.rank_or_all, 1, needs=lambda c: c.gated
    ),
    _by_steps("missing-all-reduce", "", MODULES, Setting.rank_or_all),
    _by_steps("double-all-reduce", "", MODULES),
    _by_steps("averaged-all-reduce", "", MODULES),
    _by_steps("dropped-rank", "", MODULES, lambda s: {"rank": s.rank()}),
    _by_steps("incomplete-all-reduce", "", MODULES, Setting.gap),
    Fault(
        "incomplete-all-reduce",
        sites=f"^(encoder|model).*{MODULES}",
        keys=lambda s: {"above": s.rows * s.config.d_model},
        label="above a size",
    ),
    _by_steps("residual-before-reduce", "", MODULES),
    _by_both("vocab-mask", "first-row", "embed_tokens", least_ranks=2),
    _by_both("vocab-mask", "clamp", "embed_tokens", least_ranks=2),
    _by_rank("cache-position", "", CACHED, family="t5"),
    _by_rank("bucket-direction", "", CACHED, family="t5", least_steps=14),
    _by_both("mask-ignored", "", r"^encoder.*Attention$|EncDec|self_attn$", least_rows=2),
    _by_both("output-scale", "missing", family="t5", needs=lambda c: c.tied),
    _by_both("output-scale", "inverted", family="t5", needs=lambda c: c.tied),
    _by_both("output-scale", "applied", family="t5", needs=lambda c: not c.tied),
    _by_both("output-scale", "applied", family="llama"),
    _by_both("partial-norm", "rank", "norm$", Setting.divisor, least_ranks=2),
    _by_both("partial-norm", "last", "norm$", Setting.last_channels),
    _by_steps("token-selection", "offset"),
    _by_steps("token-selection", "padding", least_ranks=1),
    _by_both("kv-head-mapping", "modulo", ATTENTIONS, family="llama"),
    Fault("kv-head-mapping", "shard", ATTENTIONS, family="llama"),
    _by_rank("rope-position", "offset", ATTENTIONS, Setting.offset, family="llama"),
    _by_rank("rope-position", "restart", ATTENTIONS, family="llama"),
    # bf16 holds every whole number up to 256.
    _by_both("rope-position", "bf16", ATTENTIONS, family="llama", least_length=260),
    _by_both("rope-position", "interleaved", ATTENTIONS, family="llama"),
    _by_steps("row-bias-repeated", "n", MODULES, family="llama"),
    _by_steps("row-bias-repeated", "n-1", MODULES, family="llama", least_ranks=3),
    _by_both("attention-scale", "", ATTENTIONS, Setting.factor),
    _cached("attention-mask", "window", keys=Setting.window, any_steps=True),
    _cached("attention-mask", "top-left"),
    _by_rank("attention-mask", "acausal", ATTENTIONS, family="llama"),
    _cached("attention-mask", "missing", keys=Setting.positions),
    _cached("kv-cache", "zeros", keys=Setting.positions),
    _cached("kv-cache", "nan", keys=Setting.positions),
    _cached("kv-cache", "row", keys=Setting.positions, least_rows=2),
    _cached("kv-cache", "shifted"),
    _frequencies("theta", keys=Setting.theta),
    _frequencies("linear", keys=Setting.factor),
    _frequencies("unscaled", needs=_is_scaled),
    _frequencies("share", keys=Setting.share),
    _by_rank("qk-permutation", "", ATTENTIONS, Setting.rotated_weight, family="llama"),
    Fault(
        "missing-bias",
        "",
        MODULES,
        Setting.biased_weight,
        1,
        needs=lambda c: bool(c.biased),
        family="llama",
    ),
    _by_both("norm-epsilon", "", "norm$", Setting.epsilon),
    _by_both("norm-offset", "", "norm$"),
    _by_rank("wrong-weight", "", MODULES, Setting.other_block, needs=lambda c: c.blocks > 1),
    Fault("unloaded-weights", "", MODULES, Setting.unloaded, least_ranks=1),
    _by_steps("stale-buffer", "held", MODULES, Setting.gap),
    _by_steps("stale-buffer", "term", MODULES, lambda s: {"rank": s.rank()}),
    _head_order("swapped", keys=Setting.two_heads, local=True),
    _head_order("shuffled", keys=Setting.seed, local=True),
    _by_steps("partial-norm", "shards", "norm$"),
)
TIMED = ("position-bias-offset", "head-order", "missing-all-reduce")
