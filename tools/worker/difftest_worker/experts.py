"""Runs the experts of a mixture on a given routing, whole or as one rank's part."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from .arithmetic import Arithmetic, Interpreted
from .errors import Refusal
from .tracing import routed


class Rank(NamedTuple):
    # `(rank, ranks)`, where tensor parallelism cuts every expert.
    share: tuple[int, int] | None = None
    # A suspected bug: other values for some weights, given the module and their axes that are cut.
    wrong: Callable[[nn.Module, dict[int, int] | None], dict[int, Tensor]] | None = None


def run(
    module: nn.Module,
    args: Any,
    kwargs: dict[str, Any],
    arithmetic: Arithmetic,
    rank: Rank,
) -> Tensor:
    """An expert is not run for a token that gives it no weight, as one on another rank has."""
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
    replaced = _own_weights(module, hidden.shape[1], rank, arithmetic)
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


def _own_weights(
    module: nn.Module, width: int, rank: Rank, arithmetic: Arithmetic
) -> dict[int, Tensor]:
    """By their ids, the values of the weights that a rank has otherwise than the model.

    Where experts are cut, the last projection has zeros for the other ranks' hidden columns.
    """
    weights: list[Any] = list(module.parameters())
    axes = _hidden_axes(module, width) if rank.share else None
    replaced = rank.wrong(module, axes) if rank.wrong else {}
    columns = {}
    if rank.share and axes:
        last = max(i for i, weight in enumerate(weights) if weight.ndim == 3)
        down, (own, ranks) = weights[last], rank.share
        axis = axes[id(down)]
        kept = torch.zeros(down.shape[axis], device=arithmetic.device)
        kept.tensor_split(ranks)[own].fill_(1)
        value = replaced[id(down)] if id(down) in replaced else arithmetic.operand(down)
        replaced[id(down)] = value * kept.to(value.dtype).view(-1, *[1] * (2 - axis))
        columns[id(down)] = kept.bool()
        # Its bias is counted once.
        for bias in (x for x in weights[last + 1 :] if own and x.shape[1:] == (width,)):
            replaced[id(bias)] = torch.zeros(bias.shape, device=arithmetic.device)
    for weight in weights:
        if arithmetic.quantisers and id(weight) in replaced:
            arithmetic.quantisers.notice(weight, replaced[id(weight)], columns.get(id(weight)))
    return replaced


def _hidden_axes(module: nn.Module, width: int) -> dict[int, int]:
    """Of each stacked weight `[experts, ·, ·]`, by its id."""
    if not can_cut(module):
        raise Refusal("these experts have no stacked weights to cut")
    *inward, down = (weight for weight in module.parameters() if weight.ndim == 3)
    is_square = down.shape[1] == down.shape[2]
    is_transposed = getattr(module, "is_transposed", False) if is_square else down.shape[1] != width
    axis = 1 if is_transposed else 2
    return {id(weight): 3 - axis for weight in inward} | {id(down): axis}
