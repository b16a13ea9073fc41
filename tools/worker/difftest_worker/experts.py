"""Runs the experts of a mixture on a given routing, whole or as one rank's part."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .arithmetic import Arithmetic, Interpreted
from .errors import Refusal
from .tracing import routed


def run(
    module: nn.Module,
    args: Any,
    kwargs: dict[str, Any],
    arithmetic: Arithmetic,
    share: tuple[int, int] | None,
) -> Tensor:
    """An expert is not run for a token that gives it no weight, as one on another rank has.

    `share` is `(rank, ranks)` where tensor parallelism cuts every expert.
    """
    given = routed((args, kwargs))
    assert given is not None, "the tape saw these arguments"
    if arithmetic.is_rehearsal:
        return given[0]
    hidden, ids, weights = (x.flatten(0, -2) for x in given)
    tokens, slots = weights.nonzero(as_tuple=True)
    if len(tokens) == 0:
        return torch.zeros_like(given[0])
    is_all = len(tokens) == weights.numel()
    if not is_all:
        # Each pair of a token and an expert becomes a token of its own.
        pairs = hidden[tokens], ids[tokens, slots, None], weights[tokens, slots, None]
        leading = [1] * (given[0].ndim - 2)
        swap = {id(x): y.view(*leading, *y.shape) for x, y in zip(given, pairs, strict=True)}
        args, kwargs = tree_map_only(Tensor, lambda x: swap[id(x)], (args, kwargs))
    replaced = _cut(module, hidden.shape[1], *share, arithmetic) if share else None
    with Interpreted(arithmetic, replaced):
        result: Tensor = module(*args, **kwargs)
        if not is_all:
            terms = result.reshape(len(tokens), -1)
            result = terms.new_zeros(len(hidden), terms.shape[1])
            # One slot at a time, since an engine rounds the sum after each term.
            for slot in range(weights.shape[1]):
                result.index_add_(0, tokens[slots == slot], terms[slots == slot])
    return result.view(*given[0].shape[:-1], -1)


def can_cut(module: nn.Module) -> bool:
    return any(weight.ndim == 3 for weight in module.parameters())


def _cut(
    module: nn.Module, width: int, rank: int, ranks: int, arithmetic: Arithmetic
) -> dict[int, Tensor]:
    """The last projection `[experts, ·, ·]` with zeros for the other ranks' hidden columns."""
    weights = list(module.parameters())
    if not can_cut(module):
        raise Refusal("these experts have no stacked weights to cut")
    last = max(i for i, weight in enumerate(weights) if weight.ndim == 3)
    down = weights[last]
    is_square = down.shape[1] == down.shape[2]
    is_transposed = getattr(module, "is_transposed", False) if is_square else down.shape[1] != width
    axis = 1 if is_transposed else 2
    kept = torch.zeros(down.shape[axis], device=arithmetic.device)
    kept.tensor_split(ranks)[rank].fill_(1)
    value = arithmetic.operand(down)
    replaced = {id(down): value * kept.to(value.dtype).view(-1, *[1] * (2 - axis))}
    # Its bias is counted once.
    biases = (x for x in weights[last + 1 :] if rank and x.shape[1:] == (width,))
    return replaced | {id(x): torch.zeros(x.shape, device=arithmetic.device) for x in biases}
