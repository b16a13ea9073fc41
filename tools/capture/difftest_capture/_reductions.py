"""Tells final values from those that are still to be summed over the ranks.

An engine may reduce a projection's output anywhere before the next norm, or within it. So a value
on the residual stream is held back until that norm has run, and the operations in between are
watched. The value is final if it went into the norm's output, and into no collective on the way.
That is so when the all-reduce is missing, too, which is how that bug stays in the trace.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from ._followed import Followed
from ._operations import Kind, Operation, storage
from ._terms import ExpertsTerm, Keep, ProjectionTerm, Term
from ._values import is_partial, local, tensors_in, unwrapped

UNSURE = (
    "Some outputs were not recorded, since they may still have had to be summed over the ranks. "
    "The checkpoints after them cover their operations."
)


class Reductions:
    """Holds values back until `settle`, and passes on to `keep` those that prove final."""

    def __init__(self, keep: Keep, note: Callable[[str], None], is_distributed: bool) -> None:
        self._keep, self._note, self._is_distributed = keep, note, is_distributed
        # Each checkpoint is the sum of its tensors.
        self._held: list[tuple[str, list[Followed]]] = []
        self._terms: dict[str, Term] = {}
        # Since the last `settle`: the names that were held, and whether a collective ran.
        self._names: set[str] = set()
        self._has_communicated = False
        # Whether any checkpoint of this run was left out.
        self._has_doubted = False
        # Within a block, a value may wait while another branch runs, such as a shared expert.
        self._may_wait = False

    @property
    def is_listening(self) -> bool:
        return bool(self._held or self._terms)

    def begin_projection(self, name: str, given: Tensor, width: int) -> None:
        if self._is_distributed:
            self._terms[name] = ProjectionTerm(name, unwrapped(given), width, self._keep)

    def begin_experts(self, name: str, given: Tensor) -> None:
        if self._is_distributed:
            self._terms[name] = ExpertsTerm(name, unwrapped(given), self._keep)

    def end_term(self, name: str, output: Tensor) -> None:
        if name in self._terms:
            self._terms[name].returned(output)

    def replace(self, name: str) -> None:
        """Another value has been recorded under `name`, so its own is not missed."""
        self._names.discard(name)
        self._held = [entry for entry in self._held if entry[0] != name]

    def is_scaled(self, name: str) -> bool:
        """Whether a module's output has been multiplied, with no reduction before that."""
        return name in self._terms and self._terms[name].is_scaled

    def end_block(self) -> None:
        self._may_wait = False

    def hold(self, name: str, parts: Sequence[Tensor]) -> None:
        if not parts or any(map(is_partial, parts)):
            return
        if self._is_distributed:
            self._names.add(name)
            self._held.append((name, [Followed(part) for part in parts]))
        else:
            self._keep_sum(name, [local(part) for part in parts])

    def settle(self, output: object, ends_pass: bool = False) -> None:
        """Ends the wait. `output` is that of the module that used the values, or of the pass."""
        held, self._held = self._held, []
        may_wait, self._may_wait = self._may_wait and not ends_pass, not ends_pass
        if ends_pass and self._has_doubted and not self._has_communicated:
            # An engine that reduces late may leave this sum to a pipeline's next stage.
            held = []
        outputs = {storage(unwrapped(x)) for x in tensors_in(output if held or self._terms else ())}
        self._terms = {
            name: term
            for name, term in self._terms.items()
            if may_wait and term.product and not term.product.reaches(outputs)
        }
        for name, parts in held:
            if may_wait and not any(part.reaches(outputs) for part in parts):
                self._held.append((name, parts))
                continue
            found = [part.final_value(outputs, ends_pass) for part in parts]
            values = [value.cpu() for value in found if value is not None]
            if len(values) == len(parts):
                self._keep_sum(name, values)
                self._names.discard(name)
        waiting = {name for name, _ in self._held}
        if self._names - waiting:
            self._has_doubted = True
            self._note(UNSURE)
        self._names, self._has_communicated = waiting, False

    def before(self, operation: Operation) -> None:
        self._has_communicated |= operation.kind is Kind.COLLECTIVE
        for term in self._terms.values():
            term.before(operation)
        self._held = [
            (name, parts)
            for name, parts in self._held
            if not any(_casts_doubt(operation, part) for part in parts)
        ]
        for _, parts in self._held:
            for part in parts:
                part.before(operation)

    def after(self, operation: Operation, results: list[Tensor]) -> None:
        for term in self._terms.values():
            term.after(operation, results)
        for _, parts in self._held:
            for part in parts:
                part.after(operation, results)

    def _keep_sum(self, name: str, values: list[Tensor]) -> None:
        if all(value.shape == values[0].shape for value in values):
            self._keep(name, sum(values[1:], values[0]))


def _casts_doubt(operation: Operation, followed: Followed) -> bool:
    if operation.kind in (Kind.COLLECTIVE, Kind.CUSTOM):
        return followed.feeds(operation)
    is_replaced = operation.name == "copy_" and followed.is_mutated_by(operation)
    return is_replaced or operation.kind is Kind.RECEIVE
