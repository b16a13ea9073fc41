"""Follows a tensor through the operations that an engine runs on it."""

from torch import Tensor

from ._operations import Kind, Operation, storage
from ._values import is_same, local, unwrapped
from ._writer import copy


class Followed:
    """A tensor, the value that the engine first read from it, and all that was computed from it.

    The copy waits for that first read, since an asynchronous all-reduce may be running until then.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.plain = unwrapped(tensor).detach()
        self.storage = storage(self.plain)
        self.value: Tensor | None = None
        self._is_overwritten = self._is_sent = False
        # By storage. Holding the tensors keeps their storages' numbers from being used again.
        self._derived = {self.storage: self.plain}
        # What each of the others held when an operation last wrote to it.
        self._written: dict[int, Tensor] = {}

    def feeds(self, operation: Operation) -> bool:
        return not operation.storages.isdisjoint(self._derived)

    def reaches(self, outputs: set[int]) -> bool:
        return not outputs.isdisjoint(self._derived)

    def is_mutated_by(self, operation: Operation) -> bool:
        return self.storage in map(storage, operation.mutated)

    def read(self) -> Tensor:
        if self.value is None:
            self.value = copy(self.plain)
        return self.value

    def before(self, operation: Operation) -> None:
        self._is_sent |= operation.kind is Kind.SEND and self.feeds(operation)
        if self.is_mutated_by(operation):
            self.read()
            self._is_overwritten = True

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        if results and self.feeds(operation):
            if self.storage in operation.storages:
                self.read()
            for result in results:
                self._derived[storage(result)] = result
                self._written[storage(result)] = result.detach().clone()

    def final_value(self, outputs: set[int], ends_pass: bool) -> Tensor | None:
        """Its value, if that went into the storages `outputs`, or to a pipeline's next stage."""
        if not (self.reaches(outputs) or (ends_pass and self._is_sent)):
            return None
        if self.value is None:
            return local(self.tensor) if ends_pass else None
        # What changed with no operation to show for it was reduced late, or outside PyTorch.
        is_intact = self._is_overwritten or is_same(self.value, copy(self.plain))
        is_intact &= all(is_same(then, self._derived[key]) for key, then in self._written.items())
        return self.value if is_intact else None
