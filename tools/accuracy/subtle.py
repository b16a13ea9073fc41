"""Faults about as small as bf16's own rounding."""

from functools import partial
from random import Random

import torch
from torch import Tensor

from .formats import rounded, through_fp8, truncated_to_bf16
from .mistakes import Mistake, require
from .simulator import Call, merge_heads
from .sites import ACTIVATIONS, ALL_REDUCES, ATTENTIONS, PARTIALS, PRODUCTS, operation

HEALTHY_ADDITIONS = 8
"""Split-K may add this often in the narrow format."""


def one_percent(call: Call, rng: Random) -> Tensor:
    return call.result() * rng.choice([0.99, 1.01])


def one_element(call: Call, rng: Random) -> Tensor:
    """Moves an element that is no larger than its row's RMS by a tenth of that RMS."""
    x = call.result().clone()
    row, position = rng.choice(call.simulator.batch.unpadded(call.site).nonzero().tolist())
    values = x[row, position]
    rms = values.square().mean().sqrt()
    column = rng.choice((values.abs() <= rms).nonzero().flatten().tolist())
    values[column] += rng.choice([-0.1, 0.1]) * rms
    return x


def _narrow_product(x: Tensor, weight: Tensor, terms: int) -> Tensor:
    require(x.shape[-1] > terms * (HEALTHY_ADDITIONS + 1))
    total = torch.zeros(())
    for left, right in zip(
        x.split(terms, -1), weight.mT.contiguous().split(terms, -2), strict=True
    ):
        total = rounded(total + left @ right, "bf16")
    return total


def bf16_accumulator(terms: int, call: Call, _rng: Random) -> Tensor:
    """Rounds the running sum after every `terms` terms: in attention, that of the scores."""
    if operation(call.site) != "attention":
        return _narrow_product(call.args[0], call.args[1], terms)
    q, k, v, bias, visible = call.args
    products, scale = _narrow_product(q, k, terms), call.simulator.score_scale
    return merge_heads(call.simulator.style.weigh(products, v, bias, visible, scale))


def fp8_all_reduce(call: Call, rng: Random) -> Tensor:
    dtype = rng.choice([torch.float8_e4m3fn, torch.float8_e5m2])
    return call.right(torch.stack([through_fp8(part, dtype) for part in call.args[0]]))


def sigmoid_gelu(call: Call, _rng: Random) -> Tensor:
    gate, up = call.args
    return gate * (1.702 * gate).sigmoid() * up


def bf16_frequencies(call: Call, _rng: Random) -> Tensor:
    """As when a model is cast to bf16 with its buffers."""
    x, positions, frequencies = call.args
    return call.right(x, positions, frequencies.bfloat16().double())


def truncation(call: Call, _rng: Random) -> Tensor:
    return truncated_to_bf16(call.args[0])


COMPUTED = r"(?<!embed_tokens)$"
SUBTLE = {
    "partial sum 1% off": Mistake(one_percent, PARTIALS, ranks="one", least_ranks=2),
    "partial sum 1% off, not recorded": Mistake(
        one_percent, PARTIALS, ranks="one", least_ranks=2, level="no partials"
    ),
    "one element": Mistake(one_element, "", ranks="one"),
    "bf16 accumulator, every term": Mistake(
        partial(bf16_accumulator, 1), f"{PRODUCTS}|{ATTENTIONS}"
    ),
    "bf16 accumulator, every 16 terms": Mistake(partial(bf16_accumulator, 16), PRODUCTS),
    "fp8 all-reduce": Mistake(fp8_all_reduce, ALL_REDUCES, ranks="all", least_ranks=2),
    "sigmoid GELU": Mistake(sigmoid_gelu, ACTIVATIONS, gated=True, family="t5"),
    "rotary frequencies in bf16": Mistake(
        bf16_frequencies, ATTENTIONS, "rotate", family="llama", cause="rope-frequencies"
    ),
    "truncation": Mistake(truncation, COMPUTED, step="round"),
    "truncation, single token": Mistake(truncation, COMPUTED, step="round", single_token=True),
}
