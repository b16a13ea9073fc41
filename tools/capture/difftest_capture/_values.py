"""From what an engine hands over to the plain tensor that this rank holds."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from ._structure import is_stock


def tensors_in(value: object) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def activations(module: torch.nn.Module, output: object) -> list[Tensor]:
    """The tensors whose sum is a module's result: one, or two if its residual is added later."""
    first, *rest = output if isinstance(output, tuple | list) and output else [output]
    if not isinstance(first, Tensor) or not first.is_floating_point():
        return []
    if len(rest) == 1 and isinstance(second := rest[0], Tensor):
        # A fused norm, which has no submodules, returns (normalised, residual): not a sum.
        is_block = next(module.children(), None) is not None and not is_stock(module)
        if second.shape == first.shape and is_block:
            return [first, second]
        # A bias that is left for the caller to add, as in Megatron.
        if second.shape == first.shape[-1:] and second.is_floating_point():
            return []
    return [first]


def heads_side_by_side(normed: Tensor, given: Tensor, projected: Tensor) -> Tensor | None:
    """The output of a norm over each head, shaped like the projection that the heads came from.

    `normed` and its input `given` are `[B, T, H, D]`, `[B, H, T, D]` or `[tokens, H, D]`.
    """
    leading = projected.shape[:-1]
    orders = [(normed, given)]
    if normed.ndim == given.ndim == 4 and normed.shape[1:3] != (1, 1):
        orders.append((normed.transpose(1, 2), given.transpose(1, 2)))
    orders = [order for order in orders if order[0].shape[: len(leading)] == leading]
    if len(orders) > 1:
        # There are as many heads as positions, so only the values can tell.
        orders = [order for order in orders if is_same(order[1].flatten(2), projected)]
    return orders[0][0].flatten(len(leading)) if len(orders) == 1 else None


def is_same(a: Tensor, b: Tensor) -> bool:
    """Whether the values are equal, with NaN equal to NaN."""
    return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def is_partial(tensor: Tensor) -> bool:
    """Whether it is a DTensor that still awaits its all-reduce."""
    return any(placement.is_partial() for placement in getattr(tensor, "placements", ()))


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that holds this rank's values, which a collective may still be writing."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    return tensor.elem if isinstance(tensor, AsyncCollectiveTensor) else tensor


def local(tensor: Tensor) -> Tensor:
    """This rank's values. It starts no collective, so it cannot hang a run."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    if isinstance(tensor, AsyncCollectiveTensor):
        tensor = tensor.wait()
    return tensor.detach()


def from_numpy(array: Any) -> Tensor | None:
    """A copy of an array, or nothing if it does not hold real numbers."""
    # NumPy has no bfloat16. To it, that of ml_dtypes is two opaque bytes.
    if array.dtype.str[1:] == "V2" and not array.dtype.names:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        return None
    try:
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except TypeError:
        # The other types of ml_dtypes.
        return None
