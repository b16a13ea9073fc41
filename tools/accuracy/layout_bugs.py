"""The bugs of the `layouts` suite: mutations, catalogued ones, and a layout's own."""

from dataclasses import replace
from functools import partial
from random import Random

import torch
from torch import Tensor

from .mistakes import Mistake, require
from .mutations import MUTATIONS, argument, zeroed_head
from .simulator import Call
from .sites import ACTIVATIONS, ALL_REDUCES, ATTENTIONS, NORMS, PARTIALS, RESIDUALS


def unreduced(call: Call, _rng: Random) -> Tensor:
    return call.args[0][call.rank]


def averaged(call: Call, _rng: Random) -> Tensor:
    return call.result() / len(call.args[0])


def gate_for_up(call: Call, _rng: Random) -> Tensor:
    return call.right(*reversed(call.args))


def neighbours_positions(call: Call, _rng: Random) -> Tensor:
    """A rank keeps the wrong part of the reduce-scatter."""
    x = call.result()
    return x.roll(max(1, x.shape[1] // len(call.simulator.ranks)), 1)


def padding_leaks(call: Call, _rng: Random) -> Tensor:
    """The weights' padding lies before the real columns, and the input's after them."""
    x, weight = call.args
    zeros = int((weight == 0).all(0).sum())
    # With no real column left in use, it would be `dropped-rank`.
    require(0 < 2 * zeros < weight.shape[1])
    return call.right(x, weight.roll(zeros, 1))


def unpermuted_rotation(call: Call, _rng: Random) -> Tensor:
    x, positions, frequencies = call.args
    return call.simulator.style.rotate(x, positions, frequencies)


def weight_twice(call: Call, _rng: Random) -> Tensor:
    x, _, epsilon = call.args
    return call.right(x, call.simulator.weight(call.site), epsilon)


def one_of_several_heads(call: Call, rng: Random) -> Tensor:
    """In a thinned trace, the loss of a rank's only head would be `dropped-rank`."""
    simulator = call.simulator
    heads = simulator.layout.heads(simulator.config, len(simulator.ranks), call.rank)
    require(len(heads.units) > 1)
    return zeroed_head(call, rng)


UNCATALOGUED = MUTATIONS | {
    "one head zeroed": replace(MUTATIONS["one head zeroed"], wrong=one_of_several_heads)
}

_reduction = partial(Mistake, sites=ALL_REDUCES, ranks="all", least_ranks=2)
_missing = _reduction(unreduced, cause="missing-all-reduce")

CATALOGUED = {
    "missing-all-reduce": _missing,
    "averaged-all-reduce": _reduction(averaged, cause="averaged-all-reduce"),
    "gate-up-swapped": Mistake(gate_for_up, ACTIVATIONS, gated=True, cause="gate-up-swapped"),
}

_leak = {"padding on the wrong side": Mistake(padding_leaks, PARTIALS, ranks="one")}
OWN = {
    "sequence parallel": {"another rank's positions": _reduction(neighbours_positions)},
    "padded heads": _leak,
    "padded columns": _leak,
    "residual apart": {"update never added": Mistake(argument(1, torch.zeros_like), RESIDUALS)},
    "permuted qk": {
        "rotation not permuted": Mistake(
            unpermuted_rotation, ATTENTIONS, "rotate", cause="qk-permutation"
        )
    },
    "folded norm": {"norm's weight applied twice": Mistake(weight_twice, NORMS)},
    "folded scale": {
        "scale applied twice": Mistake(
            argument(0, lambda q: q * q.shape[-1] ** -0.5), ATTENTIONS, cause="attention-scale"
        )
    },
    "deferred reduction": {"missing-all-reduce": _missing},
}
"""By trait: the bugs that it invites, and that a judge who accepts it might accept too."""
