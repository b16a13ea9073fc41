"""Picks a mixture's routing out of what a router returns, or of what its experts are given."""

from typing import NamedTuple

from torch import Tensor

from ._values import tensors_in


class Routing(NamedTuple):
    """`ids` and `weights` are `[..., k]`. `others` are the floats that came with them."""

    ids: Tensor
    weights: Tensor
    others: list[Tensor]


def routing_in(values: object) -> Routing | None:
    """The one tensor of integers among `values`, and the floats of its shape."""
    tensors = [x for x in tensors_in(values) if x.ndim > 1]
    integers = [x for x in tensors if not x.is_floating_point() and x.element_size() > 1]
    if len(integers) != 1:
        return None
    ids = integers[0]
    floats = [x for x in tensors if x.is_floating_point()]
    # Where every expert is chosen, the logits have this shape too, and come first.
    weights = next((x for x in reversed(floats) if x.shape == ids.shape), None)
    if weights is None:
        return None
    return Routing(ids, weights, [x for x in floats if x is not weights])


def is_rank_local(ids: Tensor, weights: Tensor) -> bool:
    """Whether the routes to other ranks are masked, so that the ids may be this rank's own."""
    return bool((ids < 0).any() or (weights == 0).any())
