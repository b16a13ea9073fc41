"""The operations of a tape that lead from some checkpoints to the next."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from . import experts
from .arithmetic import Arithmetic, Interpreted, Rounding, computes
from .loading import Model
from .nested import leaves, replaced
from .tape import Call, Mark, Operation, Tape, Value
from .tracing import CHOICES
from .weights import Deferred


class Cuts:
    """The marks at which programs stop going back."""

    def __init__(self, marks: Iterable[Mark] = ()) -> None:
        self._by_value: dict[Value, list[Mark]] = {}
        for mark in marks:
            self.add(mark)

    def add(self, mark: Mark) -> None:
        self._by_value.setdefault(mark.value, []).append(mark)

    def preferring(self, own: list[Mark]) -> "Cuts":
        """With `own`, and without marks that repeat them, as a masked copy does with no padding."""
        other = Cuts()
        other._by_value = self._by_value.copy()
        for mark in own:
            known = other._by_value.get(mark.value, ())
            other._by_value[mark.value] = [mark, *(x for x in known if x.position != mark.position)]
        return other

    def latest(self, value: Value, position: int, but: Mark) -> Mark | None:
        marks = self._by_value.get(value, ())
        earlier = (x for x in marks if x.position <= position and x is not but)
        return max(earlier, key=lambda mark: mark.position, default=None)


class Program:
    """Computes `target` from the nearest `cuts` before it, which are its `inputs`."""

    def __init__(self, tape: Tape, cuts: Cuts, target: Mark) -> None:
        self.target = target
        needed: set[int] = set()
        inputs: set[Mark] = set()
        # The values that some operation reads.
        self._read = {target.value}

        def origin(value: Value, position: int) -> int:
            """From which operation on the writes to a value's memory are not yet in it."""
            if mark := cuts.latest(value, position, target):
                return mark.position
            return origin(value.base, value.producer) if value.base else value.producer

        pending = [(target.value, target.position)]
        while pending:
            value, position = pending.pop()
            self._read.add(value)
            first = origin(value, position)
            indices = {i for i in tape.writes.get(value.root, ()) if first <= i < position}
            if mark := cuts.latest(value, position, target):
                inputs.add(mark)
            else:
                indices.add(value.producer)
            for index in indices - needed:
                needed.add(index)
                operands = tape.operations[index].operands
                pending += [(x, index) for x in operands if isinstance(x, Value)]

        self.inputs = sorted(inputs, key=lambda mark: (mark.position, mark.name))
        self.operations = [tape.operations[i] for i in sorted(needed)]
        order = [(x.position, 0, x) for x in inputs] + [(i, 1, tape.operations[i]) for i in needed]
        self._steps = [step for *_, step in sorted(order, key=lambda entry: entry[:2])]
        self._writes_in_place = any(None in x.results for x in self.operations)

        # The products on either side of each softmax.
        self._attention: dict[int, str] = {}
        chain = [x for x in self.operations if x.multiplies_activations or "softmax" in x.name]
        for before, middle, after in zip(chain, chain[1:], chain[2:], strict=False):
            if (
                before.multiplies_activations
                and after.multiplies_activations
                and "softmax" in middle.name
            ):
                self._attention |= {id(before): "scores", id(after): "values"}

        # What becomes an index or a mask, as the logarithm in T5's buckets does, is never moved.
        self._exact: set[int] = set()
        self._last_reader: dict[Value, int] = {}
        discrete: set[Value] = set()
        for operation in reversed(self.operations):
            values = [x for x in operation.operands if isinstance(x, Value)]
            self._last_reader |= {x: id(operation) for x in values if x not in self._last_reader}
            results = [x for x in operation.results if x] or values[:1]
            is_discrete = any(x.root in discrete or not x.dtype.is_floating_point for x in results)
            if is_discrete and not any(x.is_activation for x in values):
                self._exact.add(id(operation))
                discrete.update(x.root for x in values)
        self._last_reader.pop(target.value, None)

    @property
    def constants(self) -> list[Tensor]:
        """Weights among them."""
        return [x for op in self.operations for x in op.operands if isinstance(x, Tensor)]

    @property
    def calls(self) -> list[Call]:
        return [op.func for op in self.operations if isinstance(op.func, Call)]

    @property
    def chooses(self) -> bool:
        """Whether it picks among activations, so that rounding can change its course."""
        picks = (x for op in self.operations if op.name in CHOICES for x in op.results)
        return any(call.chooses for call in self.calls) or any(
            x in self._read and x and x.is_activation and not x.dtype.is_floating_point
            for x in picks
        )

    def run(
        self,
        model: Model,
        given: Mapping[str, Tensor],
        arithmetic: Arithmetic,
        rounds_all: bool = False,
        rank: experts.Rank | None = None,
    ) -> Tensor:
        """`given` has each input by name, in its own shape.

        With `rounds_all`, what transformers computes in f32 may be in the run's format too.
        """
        held: dict[Value, Tensor] = {}

        def resolve(x: Value | Tensor) -> Tensor:
            return held[x] if isinstance(x, Value) else arithmetic.operand(x)

        for step in self._steps:
            if isinstance(step, Mark):
                value = given[step.name]
                held[step.value] = value.clone() if self._writes_in_place else value
                continue
            if isinstance(step.func, Call):
                args, kwargs = tree_map_only(Value, held.__getitem__, (step.args, step.kwargs))
                result = _call(model, step.func, args, kwargs, arithmetic, rank)
            else:
                args, kwargs = replaced((Value, Tensor), resolve, (step.args, step.kwargs))
                if arithmetic.quantisers and id(step) in self._attention:
                    args = arithmetic.quantisers.attention(self._attention[id(step)], args)
                rounding = self._rounding(step, rounds_all)
                result = arithmetic.apply(step.func, args, kwargs, rounding)
            made = zip(step.results, leaves(result), strict=True)
            held.update((x, tensor) for x, tensor in made if x and x in self._read)
            for x in (*step.args, *step.kwargs.values()):
                if isinstance(x, Value) and self._last_reader.get(x) == id(step):
                    held.pop(x, None)
        return held[self.target.value]

    def _rounding(self, operation: Operation, rounds_all: bool) -> Rounding:
        if id(operation) in self._exact:
            return Rounding.NONE
        is_widened = rounds_all and operation.rounding is Rounding.F32 and computes(operation.func)
        return Rounding.RUN if is_widened else operation.rounding

    def digest(self, model: Model) -> str:
        """The same for two programs that compute alike."""
        numbers: dict[Value, int] = {}

        def spell(x: Any) -> Any:
            if isinstance(x, Value):
                return numbers.setdefault(x, len(numbers))
            if isinstance(x, Tensor):
                return x.label if isinstance(x, Deferred) else x.double().numpy().tobytes()
            return x

        digest = hashlib.sha256()
        for op in self.operations:
            parts = leaves((op.args, op.kwargs, op.results))
            digest.update(repr((op.func, [spell(x) for x in parts])).encode())
        for call in self.calls:
            for part in model.module.get_submodule(call.path).modules():
                numeric = {k: x for k, x in vars(part).items() if isinstance(x, int | float)}
                digest.update(repr((type(part), numeric)).encode())
        return digest.hexdigest()


def _call(
    model: Model,
    call: Call,
    args: Any,
    kwargs: dict[str, Any],
    arithmetic: Arithmetic,
    rank: experts.Rank | None,
) -> Any:
    module = model.module.get_submodule(call.path)
    if call.is_experts:
        return experts.run(module, args, kwargs, arithmetic, rank or experts.Rank())
    args, kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
    with Interpreted(arithmetic):
        return module(*args, **kwargs)
