"""Finds a rank's term of a sum over the ranks: the value as it goes into a reduction."""

import math
from collections.abc import Callable

from torch import Tensor

from ._followed import Followed
from ._operations import Kind, Operation, storage
from ._values import is_partial, local, unwrapped
from ._writer import copy

Keep = Callable[[str, Tensor], None]

# Besides products and pointwise operations, these leave rows in their order.
CONVERSIONS = ("to", "_to_copy", "clone", "contiguous", "constant_pad_nd", "pad")
COMMUNICATION = (Kind.COLLECTIVE, Kind.SEND, Kind.RECEIVE)


class Term:
    """A module's output, on its way to a reduction after the module has returned.

    What the reduction is handed may be a flat view of it, a chunk, or a copy in another order.
    """

    def __init__(self, name: str, shape: tuple[int, ...], keep: Keep) -> None:
        self._name, self._shape, self._keep = f"{name}.partial", shape, keep
        self.product: Followed | None = None
        self.is_inside, self.is_scaled, self._has_communicated = True, False, False

    def returned(self, output: Tensor) -> None:
        self.is_inside, self.product = False, None
        if not self._has_communicated and unwrapped(output).shape == self._shape:
            if is_partial(output):
                self._keep(self._name, local(output))
            else:
                self.product = Followed(output)

    def before(self, operation: Operation) -> None:
        product = self.product
        self._has_communicated |= operation.kind in COMMUNICATION
        if product is None:
            return
        if operation.kind in COMMUNICATION:
            if product.feeds(operation):
                # A small reduction is of a statistic, such as a quantisation's scale.
                size = sum(operand.numel() for operand in operation.operands)
                is_of_product = product.storage in operation.storages
                if "reduce" in operation.name and (is_of_product or size >= product.plain.numel()):
                    self._keep(self._name, product.read().reshape(self._shape))
                self._end()
        elif not self.is_inside and operation.is_scaling and product.feeds(operation):
            # It may be no term at all, but a replicated layer's output that each rank divides.
            self.is_scaled = True
            self._end()
        else:
            product.before(operation)

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        if self.product:
            self.product.after(operation, results)

    def _end(self) -> None:
        self.product = None


class ProjectionTerm(Term):
    """The product of an output projection, which the projection itself may reduce."""

    def __init__(self, name: str, given: Tensor, width: int, keep: Keep) -> None:
        super().__init__(name, (*given.shape[:-1], width), keep)
        # The tensors, by storage, whose rows are those of the projection's input, in order.
        self._in_order = {storage(given): given} if self._has_the_rows(given) else {}

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        super().after(operation, results)
        sources = [x for x in operation.operands if storage(x) in self._in_order]
        if not (self.is_inside and sources and all(map(self._has_the_rows, sources))):
            return
        if operation.is_product or operation.is_pointwise or operation.name in CONVERSIONS:
            is_product = operation.is_product or (self.product and self.product.feeds(operation))
            for result in filter(self._has_the_rows, results):
                self._in_order[storage(result)] = result
                if is_product and result.is_floating_point():
                    is_whole = result.shape[-1] == self._shape[-1]
                    self.product = Followed(result) if is_whole else None

    def _has_the_rows(self, tensor: Tensor) -> bool:
        strides = [step for step, n in zip(tensor.stride(), tensor.shape, strict=True) if n > 1]
        rows = math.prod(self._shape[:-1])
        is_in_order = strides == sorted(strides, reverse=True)
        return tensor.ndim > 1 and math.prod(tensor.shape[:-1]) == rows and is_in_order

    def _end(self) -> None:
        self.product, self._in_order = None, {}


class ExpertsTerm(Term):
    """The weighted sum of a rank's experts, which the experts' module itself may reduce.

    Experts reorder their tokens. So what they reduce counts only if they return it as it comes.
    """

    def __init__(self, name: str, given: Tensor, keep: Keep) -> None:
        super().__init__(name, tuple(given.shape), keep)
        self._reduced: Tensor | None = None

    def returned(self, output: Tensor) -> None:
        if self._reduced is not None and unwrapped(output).shape == self._shape:
            self._keep(self._name, self._reduced)
        super().returned(output)

    def before(self, operation: Operation) -> None:
        is_first = self.is_inside and not self._has_communicated
        if is_first and operation.kind is Kind.COLLECTIVE and "reduce" in operation.name:
            size = math.prod(self._shape)
            terms = [x for x in operation.operands if x.is_floating_point() and x.numel() == size]
            if len(terms) == 1 and terms[0].shape[-1] in (self._shape[-1], size):
                self._reduced = copy(terms[0]).reshape(self._shape)
        super().before(operation)

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        super().after(operation, results)
        if results and operation.kind is Kind.LOCAL and operation.name not in CONVERSIONS:
            self._reduced = None
