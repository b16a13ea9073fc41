"""Weights that stay in their files until they are used, and are held a block at a time.

transformers renames, fuses and transposes tensors as it loads them. It is given `Deferred` ones,
which only note what was done to them, so that each parameter ends as a recipe over the files.
"""

from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from .channel import Channel
from .nested import leaves, replaced

# Beyond this, only the weights of the block in use are kept.
CACHE_BYTES = 256 << 20
# A larger weight stays in its narrow format, and is widened a slice at a time.
WIDENED_VALUES = 4 << 20
# Up to this size a rehearsal has a weight's true values, on which a model's code may branch.
REHEARSED_VALUES = 1 << 12

COPIES = ("_to_copy", "alias", "clone", "detach")

Recipe = Callable[[], Tensor]
# What the recipes of decoded tensors give: their `values`, `scales` or `zeros`.
_part = ContextVar("part", default="values")


class Deferred(Tensor):
    """Has a shape and a type, and a recipe in place of values."""

    recipe: Recipe
    # Its name in the model, once that is loaded.
    label: str
    # The tensors that difftest decodes for it, in order, and whether it is just the first.
    sources: tuple[str, ...]
    is_verbatim: bool

    @staticmethod
    def __new__(cls: type["Deferred"], like: Tensor, recipe: Recipe) -> "Deferred":
        made: Deferred = Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=torch.device("cpu")
        )
        made.recipe, made.label, made.sources, made.is_verbatim = recipe, "", (), False
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"Deferred({self.label}, {list(self.shape)}, {self.dtype})"

    def tolist(self) -> Any:
        return self.recipe().tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A later change in place must not reach back into this recipe.
        frozen = replaced(Deferred, lambda x: Deferred(x, x.recipe), (args, kwargs))
        if not any("Tensor" in str(result.type) for result in func._schema.returns):
            return _evaluate(func, frozen)
        if func._schema.is_mutable:
            if not isinstance(args[0], Deferred):
                return _evaluate(func, frozen)
            args[0].recipe = partial(_evaluate, func, frozen)
            return _derived(args[0], func, args)
        shapes, options = replaced(Tensor, _meta, (args, kwargs))
        likes = func(*shapes, **(options | {"device": "meta"} if "device" in options else options))
        if isinstance(likes, Tensor):
            return _derived(Deferred(likes, partial(_evaluate, func, frozen)), func, args)
        parts = (Deferred(x, partial(_evaluate_part, func, frozen, i)) for i, x in enumerate(likes))
        return [_derived(part, func, args) for part in parts]


def _derived(result: Deferred, func: Any, args: Any) -> Deferred:
    operands = [x for x in leaves(args) if isinstance(x, Deferred)]
    is_copy = func._schema.name.removeprefix("aten::") in COPIES
    result.is_verbatim = is_copy and all(x.is_verbatim for x in operands)
    result.sources = tuple(name for x in operands for name in x.sources)
    return result


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _evaluate(func: Any, arguments: Any) -> Any:
    args, kwargs = replaced(Deferred, lambda x: x.recipe(), arguments)
    # Widening changes no value, and can wait.
    is_widening = func is torch.ops.aten._to_copy.default and kwargs.get("dtype") == torch.float32
    if is_widening and args[0].is_floating_point():
        return args[0]
    if torch.Tag.pointwise in func.tags and func is not torch.ops.aten.clone.default:
        args = [
            x.to(y.dtype) if isinstance(x, Tensor) else x
            for x, y in zip(args, arguments[0], strict=True)
        ]
    # A recipe's result has whatever strides its operations left.
    return (torch.reshape if func is torch.ops.aten.view.default else func)(*args, **kwargs)


def _evaluate_part(func: Any, arguments: Any, index: int) -> Tensor:
    part: Tensor = _evaluate(func, arguments)[index]
    return part


def stored(files: list[Path]) -> dict[str, Tensor]:
    """Every tensor of these safetensors files, by name."""
    found: dict[str, Tensor] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                part = file.get_slice(name)
                shape = part.get_shape()
                dtype = (part[:0] if shape else file.get_tensor(name)).dtype
                like = torch.empty(shape, dtype=dtype, device="meta")
                found[name] = Deferred(like, partial(_read, path, name))
    return found


def decoded(name: str, shape: list[int], is_transposed: bool, channel: Channel) -> Tensor:
    """A tensor that difftest dequantises, with the last two axes of `shape` swapped if so told."""

    def recipe() -> Tensor:
        tensor = channel.need({"tensor": [name, _part.get()]}).view(shape)
        return tensor.mT.contiguous() if is_transposed else tensor

    like = torch.empty(shape, dtype=torch.float32, device="meta")
    made = Deferred(like.mT if is_transposed else like, recipe)
    made.sources, made.is_verbatim = (name,), not is_transposed
    return made


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
    # The copy lets go of the file's mapping.
    return tensor.clone()


def block_of(name: str) -> str:
    """The path up to its first number, such as `model.layers.3`; all of it if it has none."""
    segments = name.split(".")
    end = next((i for i, segment in enumerate(segments) if segment.isdigit()), len(segments))
    return ".".join(segments[: end + 1])


class Held:
    """The values of the weights that were used last."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Each entry keeps its weight alive, so that no other takes its id.
        self._values: OrderedDict[object, tuple[Deferred, Tensor]] = OrderedDict()
        self._bytes = 0

    def get(self, weight: Deferred, dtype: torch.dtype, part: str = "values") -> Tensor:
        """Its values, rounded to `dtype`, or else the `scales` or `zeros` of each."""
        key = id(weight), dtype, part
        if key not in self._values:
            self._make_room(block_of(weight.label))
            _part.set(part)
            try:
                value = weight.recipe().to(self.device)
            finally:
                _part.set("values")
            if value.is_floating_point():
                if dtype != torch.float32:
                    value = value.to(dtype)
                if value.numel() <= WIDENED_VALUES:
                    value = value.float()
            self._values[key] = weight, value
            self._bytes += value.nbytes
        self._values.move_to_end(key)
        return self._values[key][1]

    def _make_room(self, block: str) -> None:
        for key, (weight, value) in list(self._values.items()):
            if self._bytes > CACHE_BYTES and block_of(weight.label) != block:
                self._bytes -= value.nbytes
                del self._values[key]


def stand_in(weight: Deferred) -> Tensor:
    """For a rehearsal, in which only shapes matter. A large one takes no memory."""
    if weight.numel() <= REHEARSED_VALUES or not weight.is_floating_point():
        return weight.recipe().to(weight.dtype)
    return torch.full((), 1 / weight.shape[-1], dtype=weight.dtype).expand(weight.shape)


def multiply_quickly(func: Any, args: Any) -> Tensor | None:
    """A product with, or a look-up in, a large stand-in, at no cost. `None` for anything else."""
    name = func._schema.name.removeprefix("aten::")
    if name not in ("mm", "addmm", "embedding"):
        return None
    x, weight = (args[1], args[0]) if name == "embedding" else args[-2:]
    if any(weight.stride()):
        return None
    x = x[..., None].to(weight.dtype).sin() if name == "embedding" else x.mean(1, keepdim=True)
    result: Tensor = x.expand(*x.shape[:-1], weight.shape[1]).contiguous()
    return result
