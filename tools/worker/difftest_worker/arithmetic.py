"""Runs PyTorch's operations in f32, exactly or with jitter where an engine might round."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .nested import replaced
from .quantised import Quantisers
from .weights import Deferred, multiply_quickly

NARROW_TYPES = (torch.bfloat16, torch.float16)
# Vectorised exp, tanh and rsqrt are off by several last places.
F32_UNIT = 2.0**-20
# One last place: rotary angles are large, and a few places would hide real errors in them.
TABLE_UNIT = 2.0**-23
# Temporaries of this size stay in cache. Larger ones take fresh pages, which the system must clear.
CACHED_VALUES = 2**18

# These pass values on unchanged, or pick among them.
SELECTIONS = frozenset(
    """_unsafe_view abs amax amin cat clamp clamp_max clamp_min clone constant_pad_nd embedding fill
    flip gather index index_copy index_put index_select masked_fill masked_scatter max maximum min
    minimum nan_to_num neg relu repeat repeat_interleave roll scatter select_scatter slice_scatter
    sort stack topk tril triu where zero""".split()  # noqa: SIM905
)
CASTS = ("_to_copy", "copy")
PRODUCTS = ("mm", "addmm")
VIEWS_OF_A_SHAPE = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


class Rounding(Enum):
    """How an engine may round an operation's result."""

    NONE = auto()
    # In f32, from the positions and the config alone.
    TABLE = auto()
    # The same in the run's format, as a mask or a table of cosines is.
    NARROW_TABLE = auto()
    F32 = auto()
    # In the run's own format.
    RUN = auto()


@cache
def name_of(func: Any) -> str:
    """An operator's name, the same for its form that works in place."""
    return str(func._schema.name).partition("::")[2].removesuffix("_")


@cache
def computes(func: Any) -> bool:
    """Whether its result holds values that its arguments did not."""
    name = name_of(func)
    is_factory = name.endswith("_like") or name.startswith("new_")
    takes_tensor = any("Tensor" in str(x.type) for x in func._schema.arguments)
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return takes_tensor and not (is_view or is_factory or name in SELECTIONS or name in CASTS)


@cache
def _takes_device(func: Any) -> bool:
    return any(x.name == "device" and x.kwarg_only for x in func._schema.arguments)


@dataclass(frozen=True)
class Jitter:
    """As difftest's own: `unit` bounds a relative error, and `floor` an absolute one."""

    unit: float
    floor: float
    # Products may lose their factors' last bits, as in TF32.
    truncates: bool
    # Other results may be cut toward zero.
    shrinks: bool
    seed: int
    # Attention keeps its running sum over the keys in f16.
    sums_in_f16: bool


class Arithmetic:
    """One replay of one node. `weight` gives the values of a deferred one."""

    def __init__(
        self,
        weight: Callable[[Deferred], Tensor],
        device: torch.device,
        jitter: Jitter | None = None,
        is_rehearsal: bool = False,
    ) -> None:
        self._weight, self.device, self._jitter = weight, device, jitter
        self.is_rehearsal = is_rehearsal
        self.quantisers: Quantisers | None = None
        self.is_routing = False
        self._random = random.Random(jitter.seed if jitter else 0)

    def operand(self, tensor: Tensor) -> Tensor:
        """The values of a weight or a constant."""
        value = self._weight(tensor) if isinstance(tensor, Deferred) else tensor.to(self.device)
        if self.quantisers and isinstance(tensor, Deferred):
            self.quantisers.notice(tensor, value)
        if self._jitter and tensor.dtype in NARROW_TYPES and tensor.ndim < 2:
            # Another engine may hold it in f32. A matrix's rounding is covered by its products'.
            return self._moved_table(value.float(), self._jitter.unit)
        return value

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any], rounding: Rounding) -> Any:
        if self.is_rehearsal and (quick := multiply_quickly(func, args)) is not None:
            return quick.float()
        if self.quantisers and name_of(func) in (*PRODUCTS, "bmm"):
            args = self.quantisers.product(args)
        if not (func.is_view or name_of(func) == "embedding"):
            args = replaced((Tensor, torch.dtype), _widened, args)
        kwargs = replaced((Tensor, torch.dtype), _widened, kwargs)
        # Whole numbers go to the host when a model asks, as `tolist` does.
        if _takes_device(func) and (name_of(func) not in CASTS or args[0].is_floating_point()):
            kwargs["device"] = self.device
        # Values that come from difftest do not have the strides that they had on the tape.
        result = (torch.reshape if func in VIEWS_OF_A_SHAPE else func)(*args, **kwargs)
        if self._jitter and rounding is not Rounding.NONE:
            first = result[0] if isinstance(result, tuple | list) else result
            if isinstance(first, Tensor) and first.is_floating_point():
                self._round(first, name_of(func), args, rounding, self._jitter)
        return result

    def _round(self, x: Tensor, name: str, args: Any, rounding: Rounding, jitter: Jitter) -> None:
        if rounding in (Rounding.TABLE, Rounding.NARROW_TABLE):
            x.copy_(self._moved_table(x, TABLE_UNIT if rounding is Rounding.TABLE else jitter.unit))
        elif rounding is Rounding.F32:
            # Beside a 16-bit format's errors this one does not show.
            if jitter.unit <= F32_UNIT:
                x.copy_(self._moved(x, F32_UNIT, 0.0))
        elif name in PRODUCTS:
            self._update(x, lambda rows: self._moved_sums(rows, jitter))
        elif name == "bmm" and jitter.sums_in_f16 and not (args[0] < 0).any():
            x.copy_(self._moved(self._summed_in_f16(*args), jitter.unit, jitter.floor))
        elif name == "_softmax" and self.is_routing:
            x.copy_(
                self._moved(self._softmax_by_logarithms(args[0], args[1], jitter), jitter.unit, 0.0)
            )
        elif name == "index_add":
            dim, index = args[1:3]
            x.index_copy_(dim, index, self._moved(x.index_select(dim, index), jitter.unit, 0.0))
        else:
            self._update(x, lambda rows: self._moved(rows, jitter.unit, jitter.floor))

    def _update(self, x: Tensor, moved: Callable[[Tensor], Tensor]) -> None:
        """In place, and on a CPU some rows at a time, each with the same random numbers."""
        if x.numel() <= CACHED_VALUES or not (x.is_cpu and x.is_contiguous()):
            x.copy_(moved(x))
            return
        state, width = self._random.getstate(), x.shape[-1]
        for rows in x.view(-1, width).split(max(1, CACHED_VALUES // width)):
            self._random.setstate(state)
            rows.copy_(moved(rows))

    def _phase(self, x: Tensor) -> Tensor:
        """Where each value falls between two points of a grid, from -1 to 1.

        Like real rounding it is a function of the value, so equal rows get equal errors.
        """
        stretched = x.float() * (1 + self._random.random())
        return stretched.view(torch.int32).to(torch.int16).float().mul_(2.0**-15)

    def _moved(self, x: Tensor, unit: float, floor: float) -> Tensor:
        phase = self._phase(x)
        # As a factor, so that a mask's infinities stay infinite.
        shrinks = self._jitter is not None and self._jitter.shrinks and unit == self._jitter.unit
        moved = x * phase.mul(unit).add_(1 - 1.44 * unit * self._random.random() if shrinks else 1)
        return moved.add_(phase, alpha=floor) if floor else moved

    def _moved_table(self, x: Tensor, unit: float) -> Tensor:
        """The ones of a mask are exact in every format, and `1e4 · (1 - mask)` relies on that."""
        return torch.where(x.abs() == 1, x, self._moved(x, unit, 0.0))

    def _softmax_by_logarithms(self, logits: Tensor, dim: int, jitter: Jitter) -> Tensor:
        """`exp(x - logsumexp(x))`, whose errors grow with the logits.

        A router needs only its chosen experts' weights, and may compute them so.
        """
        total = self._moved(logits.logsumexp(dim, keepdim=True), jitter.unit, 0.0)
        return self._moved(logits - total, jitter.unit, 0.0).exp()

    def _summed_in_f16(self, weights: Tensor, values: Tensor) -> Tensor:
        """`[heads, queries, keys]` times `[heads, keys, D]`, key by key on a stretched grid."""
        stretch = 1 + self._random.random()
        sums = weights.new_zeros(*weights.shape[:2], values.shape[2], dtype=torch.float16)
        for weight, value in zip(weights.unbind(2), values.unbind(1), strict=True):
            sums = (sums + stretch * weight[:, :, None] * value[:, None]).half()
        return sums.float() / stretch

    def _moved_sums(self, sums: Tensor, jitter: Jitter) -> Tensor:
        """Of dot products `[rows, outputs]` that are cut in 8, and added in the narrow format.

        The constants are those of difftest's own replay. A row's mean square stands for the sum of
        the squares of a product's terms.
        """
        squares = sums.square()
        spread = squares.mul(3.3).add_(squares.mean(1, keepdim=True), alpha=2.2).sqrt_()
        shrink = 2 * jitter.unit * self._random.random() * jitter.truncates
        return sums * (1 - shrink) + self._phase(sums) * (spread * jitter.unit + 4 * jitter.floor)


def _widened(x: Tensor | torch.dtype) -> Tensor | torch.dtype:
    if isinstance(x, Tensor):
        return x.float() if x.dtype in NARROW_TYPES else x
    return torch.float32 if x in NARROW_TYPES else x


class Interpreted(TorchDispatchMode):
    """Has a module's own code run in an `Arithmetic`, where every result may be rounded."""

    def __init__(
        self, arithmetic: Arithmetic, substitutes: dict[int, Tensor] | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._arithmetic = arithmetic
        # Values to use for some weights, by their ids.
        self._substitutes = substitutes or {}

    def _operand(self, x: Tensor) -> Tensor:
        own = self._substitutes.get(id(x))
        return self._arithmetic.operand(x) if own is None else own

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = replaced(Tensor, self._operand, (args, kwargs or {}))
        rounding = Rounding.RUN if computes(func) else Rounding.NONE
        return self._arithmetic.apply(func, args, kwargs, rounding)
