"""A forward pass as the list of PyTorch's operations that it consists of."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .arithmetic import CASTS, NARROW_TYPES, PRODUCTS, Rounding, computes, name_of
from .nested import leaves, replaced
from .weights import Deferred, multiply_quickly, stand_in


@dataclass(eq=False)
class Value:
    """A tensor that an operation made."""

    shape: torch.Size
    dtype: torch.dtype
    # The index of that operation.
    producer: int
    # The value that it is a view of.
    base: "Value | None" = None
    _is_activation: bool = False

    @property
    def root(self) -> "Value":
        return self.base.root if self.base else self

    @property
    def is_activation(self) -> bool:
        """Whether it depends on embedded tokens, and not only on positions, masks and weights."""
        return self.root._is_activation


@dataclass(frozen=True)
class Call:
    """A module whose operations depend on its input's values, so that only a call replays it."""

    path: str
    # It takes `(hidden, ids, weights)`.
    is_experts: bool
    # Something in it picks among values, as a router does.
    chooses: bool = False


@dataclass
class Operation:
    func: Any
    # With a `Value` for each tensor that is neither a weight nor a constant.
    args: Any
    kwargs: dict[str, Any]
    # One for each leaf of its result; `None` for those that are not new.
    results: list[Value | None]
    rounding: Rounding

    @property
    def name(self) -> str:
        return "call" if isinstance(self.func, Call) else name_of(self.func)

    @property
    def multiplies_activations(self) -> bool:
        """As attention does."""
        factors = [x for x in self.operands[-2:] if isinstance(x, Value) and x.is_activation]
        return self.name in ("bmm", "baddbmm") and len(factors) == 2

    @property
    def operands(self) -> list[Value | Tensor]:
        return [x for x in leaves((self.args, self.kwargs)) if isinstance(x, Value | Tensor)]


@dataclass(frozen=True)
class Mark:
    """A value that may be a checkpoint, as it is once `position` operations have run."""

    name: str
    value: Value
    position: int
    # "embedding", "choice", "scores", "input", or "output".
    kind: str


@dataclass
class Tape:
    operations: list[Operation] = field(default_factory=list)
    marks: dict[str, Mark] = field(default_factory=dict)
    # For each root, the operations that write to it in place.
    writes: defaultdict[Value, list[int]] = field(default_factory=lambda: defaultdict(list))

    def before_cast(self, mark: Mark) -> Mark | None:
        """The mark on the wider value that its own is a cast of, such as a residual in f32."""
        cast = self.operations[mark.value.producer]
        source = cast.args[0] if cast.name == "_to_copy" else None
        if not isinstance(source, Value) or source.root in self.writes:
            return None
        return replace(mark, value=source, position=source.producer + 1)


class Recorder(TorchDispatchMode):
    """Runs operations on stand-ins for the weights, and adds them to a tape."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape = Tape()
        self.is_paused = False
        self._values = WeakIdKeyDictionary()

    def value(self, tensor: object) -> Value | None:
        found: Value | None = self._values.get(tensor) if isinstance(tensor, Tensor) else None
        return found

    def is_activation(self, tensor: object) -> bool:
        value = self.value(tensor)
        return value is not None and value.is_activation

    def mark(self, name: str, tensor: Tensor, kind: str) -> None:
        """Of two marks with one name, the first stands."""
        value = self.value(tensor)
        if value is None or self.is_paused or name in self.tape.marks:
            return
        value.root._is_activation |= kind == "embedding"
        if value.is_activation:
            position = max([value.producer, *self.tape.writes[value.root]]) + 1
            self.tape.marks[name] = Mark(name, value, position, kind)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return self.run(func, args, kwargs or {})

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func._schema.is_mutable and isinstance(args[0], Deferred):
            # A model that rescales its weights on its first pass, as RWKV does.
            return func(*args, **kwargs)
        given, options = replaced(Deferred, stand_in, (args, kwargs))
        result = multiply_quickly(func, given)
        if result is None:
            result = func(*given, **options)
        if not self.is_paused:
            self.add(func, args, kwargs, result)
        return result

    def add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        operands = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        is_activation = any(map(self.is_activation, operands))
        index, is_call = len(self.tape.operations), isinstance(func, Call)
        written = [] if is_call else _written(func, args, kwargs)
        for tensor in written:
            if self.value(tensor) is None:
                # A constant that is written to: each replay needs a copy of its own.
                self.add(torch.ops.aten.clone.default, (tensor.clone(),), {}, tensor)
                index += 1
        # A module, unlike an operator, may tell a tuple from a list.
        rebuild = tree_map_only if is_call else replaced
        args, kwargs = rebuild(Tensor, lambda x: self.value(x) or x, (args, kwargs))
        for value in filter(None, map(self.value, written)):
            self.tape.writes[value.root].append(index)
            value.root._is_activation |= is_activation

        results: list[Value | None] = []
        for tensor in leaves(result):
            if not isinstance(tensor, Tensor) or any(tensor is x for x in written):
                results.append(None)
                continue
            is_view = not is_call and (func.is_view or name_of(func) == "_unsafe_view")
            base = args[0] if is_view and isinstance(args[0], Value) else None
            made = Value(tensor.shape, tensor.dtype, index, base, is_activation)
            self._values[tensor] = made
            results.append(made)
        rounding = Rounding.NONE if is_call else _rounding(func, operands, result, is_activation)
        self.tape.operations.append(Operation(func, args, kwargs, results, rounding))


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    if not func._schema.is_mutable:
        return []
    parameters = func._schema.arguments
    given = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
    names = (x.name for x in parameters if x.alias_info and x.alias_info.is_write)
    return [x for x in leaves([given.get(name) for name in names]) if isinstance(x, Tensor)]


def _rounding(func: Any, operands: list[Tensor], result: Any, is_activation: bool) -> Rounding:
    first = leaves(result)[0] if leaves(result) else None
    if not isinstance(first, Tensor) or not first.is_floating_point():
        return Rounding.NONE
    is_narrow = first.dtype in NARROW_TYPES
    narrow = Rounding.RUN if is_activation else Rounding.NARROW_TABLE
    if name_of(func) in CASTS:
        narrows = is_narrow and operands[-1].dtype != first.dtype
        return narrow if narrows else Rounding.NONE
    if not computes(func):
        return Rounding.NONE
    # An engine may run any product with a weight in its own format.
    if is_narrow or (is_activation and name_of(func) in PRODUCTS):
        return narrow
    return Rounding.F32 if is_activation else Rounding.TABLE
