"""Shows the operations that PyTorch dispatches, collectives among them, to listeners.

Every way of asking PyTorch for a collective ends in the dispatcher: `torch.distributed`, a process
group's methods, the functional collectives, DTensor, and an engine's custom operations.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum, auto
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ._values import tensors_in

MATRIX_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "einsum", "_scaled_mm")
SCALINGS = ("mul", "div", "true_divide", "addcmul", "addcdiv")
COLLECTIVE = re.compile("c10d|symm_mem|reduce|gather|scatter|all_?(to_?|2)all|broadcast")


class Kind(Enum):
    # Computed on this rank alone.
    LOCAL = auto()
    # Looks at no value: `empty_like`, or the wait for a collective.
    INERT = auto()
    SEND = auto()
    RECEIVE = auto()
    COLLECTIVE = auto()
    # An engine's own operation, which may communicate for all that its name says.
    CUSTOM = auto()


def storage(tensor: Tensor) -> int:
    """A number that a tensor shares with its views, for as long as one of them lives."""
    return int(tensor.untyped_storage()._cdata) if tensor.layout == torch.strided else 0


class Operation:
    """One call of an operator, on plain tensors."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        schema = operator._schema
        namespace, _, self.name = schema.name.partition("::")
        self.kind = _kind(namespace, self.name)
        self.is_pointwise = torch.Tag.pointwise in operator.tags
        self.is_scaling = self.name.rstrip("_") in SCALINGS or kwargs.get("alpha", 1) != 1
        self.operands = list(tensors_in((args, kwargs)))
        self.storages = {storage(operand) for operand in self.operands}
        given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
        mutated = [x.name for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        self.mutated = list(tensors_in([given.get(name) for name in mutated]))

    @property
    def is_product(self) -> bool:
        """Whether it may multiply matrices, as a custom kernel for quantised weights does."""
        return self.name in MATRIX_PRODUCTS or self.kind is Kind.CUSTOM


def _kind(namespace: str, name: str) -> Kind:
    if namespace in ("aten", "prim", "prims"):
        return Kind.INERT if name.endswith("_like") or name.startswith("new_") else Kind.LOCAL
    if "c10d" in namespace:
        if re.search("wait|wrap|barrier", name):
            return Kind.INERT
        if "send" in name or "recv" in name:
            return Kind.SEND if "send" in name else Kind.RECEIVE
    if COLLECTIVE.search(f"{namespace} {name}"):
        return Kind.COLLECTIVE
    return Kind.LOCAL if "norm" in name else Kind.CUSTOM


def _is_faking() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


class Listener(Protocol):
    @property
    def is_listening(self) -> bool: ...

    def before(self, operation: Operation) -> None: ...

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        """`results` are the tensors that were made or written to, and no mere views."""


class Operations(TorchDispatchMode):
    """Is in force only while somebody listens, so that attention's kernels run undisturbed."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.listeners: list[Listener] = []
        self._in_force = ExitStack()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Hides the capture's own operations. Listeners start to listen only within it."""
        self.stop()
        yield
        if any(listener.is_listening for listener in self.listeners):
            self._in_force.enter_context(self)

    def stop(self) -> None:
        self._in_force.close()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # A wrapper such as DTensor comes back here with its plain tensors and its collectives.
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        kwargs = kwargs or {}
        if not hasattr(func, "_schema"):
            return func(*args, **kwargs)
        operation = Operation(func, args, kwargs)
        # DTensor rehearses each operation on fake tensors, which have no values.
        is_fake = any(operand.is_meta for operand in operation.operands) or _is_faking()
        if operation.kind is Kind.INERT or is_fake:
            return func(*args, **kwargs)
        listeners = [listener for listener in self.listeners if listener.is_listening]
        for listener in listeners:
            listener.before(operation)
        returned = func(*args, **kwargs)
        made = [x for x in tensors_in(returned) if storage(x) not in operation.storages]
        for listener in listeners:
            listener.after(operation, operation.mutated + made)
        return returned
