"""Hands difftest the values that an engine would quantise, and takes back what it makes of them."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .channel import Channel
from .weights import Deferred, Held


@dataclass
class Quantisers:
    """Of one replay of one node."""

    channel: Channel
    of_inputs: bool
    of_cache: bool
    # By the memory of a weight's values: the weight, and the columns of its input that this rank
    # has. The values are kept, so that no others take their place.
    _weights: dict[int, tuple[Deferred, Tensor | None, Tensor]] = field(default_factory=dict)

    def notice(self, weight: Deferred, value: Tensor, columns: Tensor | None = None) -> None:
        if self.of_inputs and weight.ndim > 1:
            self._weights.setdefault(value.untyped_storage().data_ptr(), (weight, columns, value))

    def product(self, args: Any) -> Any:
        """The arguments of `x · weight`, of which `weight` may be a view."""
        *rest, x, value = args
        found = self._weights.get(value.untyped_storage().data_ptr())
        if found is None:
            return args
        weight, columns, _ = found
        expert = value.storage_offset() // math.prod(weight.shape[1:]) if weight.ndim == 3 else 0
        sources = weight.sources or (None,)
        own = slice(None) if columns is None else columns
        x = x.float().clone()
        x[..., own] = self._through({"input": sources[expert % len(sources)]}, x[..., own])
        return (*rest, x, value)

    def attention(self, product: str, args: Any) -> Any:
        """The arguments of the product that gives the `scores`, or of that with the `values`."""
        *rest, left, right = args
        if not self.of_cache:
            return args
        if product == "values":
            return (*rest, left, self._through({"cache": "values"}, right))
        keys = self._through({"cache": "keys"}, right.mT).mT
        return (*rest, self._through({"cache": "queries"}, left), keys)

    def _through(self, what: dict[str, Any], x: Tensor) -> Tensor:
        return self.channel.need(what, x.flatten(0, -2)).view(x.shape).to(x.device)


def with_wrong_scales(
    held: Held, change: dict[str, Any], module: nn.Module, axes: dict[int, int] | None
) -> dict[int, Tensor]:
    """Stacked experts' weights, by their ids, under a `ScaleChange` of difftest's.

    `axes` has the hidden axis of each, where that is cut. Otherwise experts are dealt.
    """
    weights: list[Any] = [x for x in module.parameters() if x.ndim == 3]
    chosen = {"inward": weights[:-1], "outward": weights[-1:]}.get(
        change.get("weights", ""), weights
    )
    changed = {}
    for weight in (x for x in chosen if x.sources):
        value, scales, zeros = (
            held.get(weight, torch.float32, part).float() for part in ("values", "scales", "zeros")
        )
        codes = (value / scales).nan_to_num() + zeros
        if change["kind"] == "inverted":
            scales = 1 / scales
        else:
            axis, parts = 0, 1
            if axes:
                # Gate and up may lie one after the other, and are then cut apart.
                axis, hidden = axes[id(weight)], weights[-1].shape[axes[id(weights[-1])]]
                is_stacked = getattr(module, "is_concatenated", True)
                parts = weight.shape[axis] // hidden if is_stacked else 1
            shift = change["by"] * weight.shape[axis] // parts // change["of"]
            scales, zeros = (
                x.unflatten(axis, (parts, -1)).roll(shift, axis + 1).flatten(axis, axis + 1)
                for x in (scales, zeros)
            )
        changed[id(weight)] = (codes - zeros) * scales
    return changed
