"""Bugs that are written apart from difftest's. One with no `cause` must be located but not named.

Some are kept from sites where they would be the same computation as a catalogued fault.
"""

import re
from collections.abc import Callable
from functools import partial
from random import Random

import torch
from torch import Tensor
from torch.nn import functional

from .mistakes import Mistake, require
from .simulator import Call, merge_heads
from .sites import (
    ACTIVATIONS,
    ALL_REDUCES,
    ATTENTIONS,
    EMBEDDINGS,
    NORMS,
    PRODUCTS,
    PROJECTIONS,
    RESIDUALS,
)
from .styles import HIDDEN

SELF_ATTENTIONS = r"(SelfAttention\.o|o_proj)\.input$"
# In the decoder, a bias that is absent or transposed is the same as `cache-position`.
ENCODER_ATTENTIONS = r"^encoder.*\.o\.input$"
LATER_BLOCKS = r"(block|layers)\.[1-9].*"
STALE = r"\.(q|k|v|o|wo|(q|k|v|o|down)_proj|input|partial)$"
SQUARE = r"\.([qkv](_proj)?|o(_proj)?\.partial)$"

Wrong = Callable[[Call, Random], Tensor]


def argument(index: int, change: Callable[[Tensor], Tensor]) -> Wrong:
    """The right operation, on one changed argument."""

    def wrong(call: Call, _rng: Random) -> Tensor:
        args = list(call.args)
        args[index] = change(args[index])
        return call.right(*args)

    return wrong


def softmax_as(weigh: Callable[[Tensor], Tensor]) -> Wrong:
    def wrong(call: Call, _rng: Random) -> Tensor:
        q, k, v, bias, visible = call.args
        scores = q @ k.mT * call.simulator.score_scale + bias
        return merge_heads(weigh(scores.masked_fill(~visible, HIDDEN)) @ v)

    return wrong


def gate_as(activation: Callable[[Tensor], Tensor]) -> Wrong:
    return lambda call, _rng: activation(call.args[0]) * call.args[1]


def keys_for_values(call: Call, _rng: Random) -> Tensor:
    q, k, v, bias, visible = call.args
    return call.right(q, v, k, bias, visible)


def sliding_window(call: Call, rng: Random) -> Tensor:
    q, k, v, bias, visible = call.args
    positions = torch.arange(q.shape[2])
    near = (positions[:, None] - positions).abs() <= rng.randint(1, 4)
    return call.right(q, k, v, bias, visible & near)


def zeroed_head(call: Call, rng: Random) -> Tensor:
    config = call.simulator.config
    # A head of the remainder, lost, would be `uneven-split`.
    require(config.heads % len(call.simulator.ranks) == 0)
    x: Tensor = call.result().unflatten(-1, (-1, config.d_kv)).clone()
    x[:, :, rng.randrange(x.shape[2])] = 0
    return x.flatten(2)


def wrong_epsilon(call: Call, rng: Random) -> Tensor:
    """An epsilon near enough to the mean square to matter."""
    x, weight, _ = call.args
    return call.right(x, weight, x.square().mean(-1).median() * 10 ** rng.uniform(-1, 0))


def absolute_norm(call: Call, _rng: Random) -> Tensor:
    x, weight, epsilon = call.args
    return x / (x.abs().mean(-1, keepdim=True) + epsilon) * weight


def normed_residual(call: Call, _rng: Random) -> Tensor:
    norm = next(sub.norm for sub in call.simulator.config.sublayers if sub.residual == call.site)
    return call.simulator.trace.value(call.rank, norm) + call.args[1]


def _in_earlier_block(name: str, rng: Random) -> str:
    return re.sub(r"\d+", lambda block: str(rng.randrange(int(block[0]))), name, count=1)


def stale_buffer(call: Call, rng: Random) -> Tensor:
    return call.simulator.trace.value(call.rank, _in_earlier_block(call.site, rng))


def other_weights(call: Call, rng: Random) -> Tensor:
    module = _in_earlier_block(call.site.removesuffix(".partial"), rng)
    return call.simulator.weight(module, operand=True)


def transposed_weight(call: Call, _rng: Random) -> Tensor:
    weight = call.result()
    require(weight.shape[0] == weight.shape[1])
    return weight.T


def int8_weights(call: Call, _rng: Random) -> Tensor:
    weight = call.result()
    step = weight.abs().max() / 127
    return (weight / step).round() * step


def counted_twice(call: Call, rng: Random) -> Tensor:
    partials = call.args[0]
    # If the other ranks hold only padding, it would be `double-all-reduce`.
    require(sum(bool(term.any()) for term in partials) > 1)
    return call.result() + partials[rng.randrange(len(partials))]


def clamped(call: Call, rng: Random) -> Tensor:
    x = call.result()
    limit = x[call.simulator.batch.unpadded(call.site)].abs().max() * rng.uniform(0.1, 0.6)
    return x.clamp(-limit, limit)


def zeroed_stretch(call: Call, rng: Random) -> Tensor:
    x = call.result().contiguous().clone()
    count = max(1, round(x.numel() * rng.uniform(0.01, 0.3)))
    start = rng.randrange(x.numel() - count + 1)
    x.view(-1)[start : start + count] = 0
    return x


def _rolled(axis: int) -> Wrong:
    def wrong(call: Call, rng: Random) -> Tensor:
        x = call.result()
        require(x.shape[axis] > 1)
        return x.roll(rng.choice([-1, 1]), axis)

    return wrong


_t5 = partial(Mistake, family="t5")
_llama = partial(Mistake, family="llama")
_activation = partial(Mistake, sites=ACTIVATIONS, setting=r"_act|feed_forward_proj")
_rotation = partial(_llama, sites=ATTENTIONS, step="rotate")

_scale = partial(Mistake, sites=ATTENTIONS, cause="attention-scale")
_frequencies = partial(_rotation, cause="rope-frequencies")

MUTATIONS = {
    "scores scaled by d_kv^-0.5": _scale(
        argument(0, lambda q: q * q.shape[-1] ** -0.5), family="t5"
    ),
    "scores not scaled": _scale(argument(0, lambda q: q * q.shape[-1] ** 0.5), family="llama"),
    "k and v swapped": Mistake(
        keys_for_values,
        ATTENTIONS,
        alike=("wrong-weight", r"\.[kv](_proj)?\.weight, and the reverse"),
    ),
    "no causal mask": Mistake(
        argument(4, torch.ones_like),
        rf"^(decoder|model).*{SELF_ATTENTIONS}",
        cause="attention-mask",
    ),
    "sliding window": Mistake(sliding_window, SELF_ATTENTIONS, cause="attention-mask"),
    "one head zeroed": Mistake(zeroed_head, ATTENTIONS, ranks="one"),
    "position bias missing": _t5(argument(3, torch.zeros_like), ENCODER_ATTENTIONS),
    "position bias negated": _t5(argument(3, torch.neg), SELF_ATTENTIONS),
    "position bias transposed": _t5(argument(3, lambda bias: bias.mT), ENCODER_ATTENTIONS),
    "no rotation": _frequencies(argument(2, torch.zeros_like)),
    "rotation reversed": _frequencies(argument(2, torch.neg)),
    "wrong rotary base": _frequencies(argument(2, lambda frequencies: frequencies**0.75)),
    "rotary positions halved": _frequencies(argument(2, lambda frequencies: frequencies / 2)),
    "column bias dropped": _llama(
        argument(1, torch.zeros_like), r"\.[qkv]_proj$", step="bias", cause="missing-bias"
    ),
    "softmax over queries": Mistake(softmax_as(lambda s: s.softmax(-2)), ATTENTIONS),
    "softmax not normalised": Mistake(
        softmax_as(lambda s: (s - s.amax(-1, keepdim=True)).exp()), ATTENTIONS
    ),
    "softmax in base 2": _scale(softmax_as(lambda s: (s * 0.6931472).softmax(-1))),
    "wrong epsilon": Mistake(wrong_epsilon, NORMS, cause="norm-epsilon"),
    "norm subtracts the mean": Mistake(argument(0, lambda x: x - x.mean(-1, keepdim=True)), NORMS),
    "norm weight skipped": Mistake(argument(1, torch.ones_like), NORMS, cause="unloaded-weights"),
    "norm weight plus one": Mistake(
        argument(1, lambda weight: weight + 1), NORMS, cause="norm-offset"
    ),
    "norm by mean magnitude": Mistake(absolute_norm, NORMS),
    "residual dropped": Mistake(argument(0, torch.zeros_like), RESIDUALS),
    "residual taken after the norm": Mistake(normed_residual, RESIDUALS),
    "ReLU for GELU": _activation(gate_as(torch.relu), family="t5", gated=True),
    "SiLU for GELU": _activation(gate_as(functional.silu), family="t5", gated=True),
    "GELU for ReLU": _activation(
        lambda call, _rng: functional.gelu(call.args[0]), family="t5", gated=False
    ),
    "GELU for SiLU": _activation(gate_as(functional.gelu), family="llama"),
    "sigmoid for SiLU": _llama(gate_as(torch.sigmoid), ACTIVATIONS),
    "max for sum": Mistake(
        lambda call, _rng: call.args[0].amax(0), ALL_REDUCES, ranks="all", least_ranks=2
    ),
    "one rank counted twice": Mistake(counted_twice, ALL_REDUCES, ranks="all", least_ranks=2),
    "stale buffer": Mistake(stale_buffer, LATER_BLOCKS + STALE, cause="stale-buffer"),
    "another layer's weights": Mistake(
        other_weights, f"{LATER_BLOCKS}({PRODUCTS})", step="weight", cause="wrong-weight"
    ),
    "square weight transposed": Mistake(transposed_weight, SQUARE, step="weight"),
    "int8 weights": Mistake(int8_weights, PRODUCTS, step="weight"),
    "clamping": Mistake(clamped, f"{PROJECTIONS}|{ALL_REDUCES}|{RESIDUALS}|{ACTIVATIONS}"),
    "zeroed stretch": Mistake(zeroed_stretch, f"{PROJECTIONS}|{NORMS}|{RESIDUALS}", ranks="one"),
    "batch rows swapped": Mistake(
        _rolled(0), "", alike=("kv-cache", "in place of the values at .* another request")
    ),
    "positions shifted": Mistake(
        _rolled(1), "", alike=("stale-buffer", "(next|previous) pass's values")
    ),
    "embedding scaled by d_model^0.5": Mistake(
        lambda call, _rng: call.result() * call.args[1].shape[1] ** 0.5, EMBEDDINGS
    ),
}
