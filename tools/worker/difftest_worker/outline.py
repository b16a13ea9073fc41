"""Cuts a model's forward pass into nodes, one for each value that a module takes or returns.

A node that is a plain look-up, product, addition or choice of experts is named as such, so that
difftest can shard it and suspect it as it does in the families that it knows.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import experts, layout
from .arithmetic import Arithmetic
from .errors import Refusal
from .layout import Layout
from .loading import Model, Tokens
from .program import Cuts, Program
from .tape import Mark, Operation, Value
from .tracing import trace
from .weights import Deferred, stand_in

# Rows, and positions in each stack. No two sizes or products of them are alike.
PROBES = ((2, (5, 7)), (3, (11, 13)))
# These leave every value where it is in row-major order.
RESHAPES = ("view", "_unsafe_view", "clone", "_to_copy", "alias", "detach", "squeeze", "unsqueeze")
# So do these, if they keep the shape.
WINDOWS = ("slice", "expand")
# Marks that no user knows by name come after those of modules.
PRECEDENCE = {"embedding": 0, "output": 0, "input": 1, "scores": 2, "choice": 2}


@dataclass
class Node:
    # The first is that of its mark on the tape.
    names: list[str]
    layout: Layout
    inputs: list["Node"]
    op: dict[str, Any]
    weights: list[str]
    is_index: bool
    # A router's scores or weights, which engines compute in either format.
    is_routing: bool = False
    # The widths of the parts that the model splits it into.
    parts: list[int] = field(default_factory=list)


class Outline:
    def __init__(self, model: Model) -> None:
        self.called: set[str] = set()
        self._model = model
        self._probes = [_probe(rows, lengths[: 1 + model.has_encoder]) for rows, lengths in PROBES]
        self._tape, other = (trace(model, probe, self.called) for probe in self._probes)
        if any(path not in self._calls() for path in self.called):
            self._tape = trace(model, self._probes[0], self.called)
        self._by_name: dict[str, Node] = {}
        self._programs: dict[str, Program] = {}
        cuts = Cuts()
        marks = [mark for mark in self._tape.marks.values() if mark.name in other.marks]
        for mark in sorted(marks, key=lambda mark: (mark.position, PRECEDENCE[mark.kind])):
            shapes = [mark.value.shape, other.marks[mark.name].value.shape]
            found = layout.infer(shapes, self._probes)
            if found and self._add(mark, found, Program(self._tape, cuts, mark)):
                cuts.add(mark)
        if "logits" not in self._by_name:
            raise Refusal("the model's logits do not follow from its embedded tokens, one by one")

        needed, self.nodes = {self._by_name["logits"].names[0]}, {}
        for name in reversed(self._programs):
            if name in needed:
                self.nodes[name] = node = self._by_name[name]
                needed.update(x.names[0] for x in node.inputs)
        self.nodes = dict(reversed(self.nodes.items()))
        for name, node in self.nodes.items():
            self._refuse_unloaded(self._programs[name])
            self._find_parts(self._programs[name])
            is_weights = any(x.is_index for x in node.inputs) and node.op["kind"] == "module"
            node.is_routing |= is_weights
            if node.op["kind"] == "choice":
                node.inputs[0].is_routing = True

    def _calls(self) -> set[str]:
        return {op.func.path for op in self._tape.operations if op.name == "call"}

    def _add(self, mark: Mark, found: Layout, program: Program) -> bool:
        """Whether the mark makes a node. If it is an earlier one's value, that takes its name."""
        inputs = [self._by_name[x.name] for x in program.inputs]
        work = [op for op in program.operations if not _is_reshape(op)]
        is_aligned = all(
            (x.layout.order, x.layout.sequence) == (found.order, found.sequence) for x in inputs
        )
        is_same_width = all(x.layout.width == found.width for x in inputs)
        if not work and len(inputs) == 1 and is_aligned and is_same_width:
            inputs[0].names += [mark.name] * (mark.kind not in ("scores", "choice"))
            self._by_name[mark.name] = inputs[0]
            return False

        names, is_index = [op.name for op in work], not mark.value.dtype.is_floating_point
        op: dict[str, Any] | None = None
        if names == ["topk"] and len(inputs) == 1 and len(found.features) == 1 and is_aligned:
            op = {"kind": "choice"}
        elif is_index or (mark.kind == "scores" and len(found.features) != 1):
            return False
        elif names == ["embedding"] and mark.kind == "embedding" and not found.order:
            table = work[0].args[0]
            op = {"kind": "embedding", "weight": table.label} if _is_weight(table) else None
        elif names == ["add"] and len(inputs) == 2 and is_aligned and is_same_width:
            op = None if work[0].kwargs else {"kind": "add"}
        elif names == ["call"] and work[0].func.is_experts and is_aligned:
            op, inputs = self._experts(work[0].func.path, inputs)
        elif len(inputs) == 1 and is_aligned:
            op = _linear(work, program, inputs[0].layout.width, found.width)
        node = Node([mark.name], found, inputs, {}, self._weights(program), is_index)
        node.op = op or {
            "kind": "module",
            "mixes": self._mixes(node, program),
            "chooses": program.chooses,
            "attends": any(op.multiplies_activations for op in work),
            "has_softmax": any("softmax" in op.name for op in work),
        }
        self._by_name[mark.name], self._programs[mark.name] = node, program
        return True

    def _experts(self, path: str, inputs: list[Node]) -> tuple[dict[str, Any] | None, list[Node]]:
        given = [self._by_name.get(f"{path}.{suffix}") for suffix in ("input", "ids", "weights")]
        ordered = [x for x in given if x and any(x is y for y in inputs)]
        if not len(ordered) == len(inputs) == 3 or not ordered[1].is_index:
            return None, inputs
        can_cut = experts.can_cut(self._model.module.get_submodule(path))
        return {"kind": "experts", "can_cut": can_cut}, ordered

    def _weights(self, program: Program) -> list[str]:
        return list(dict.fromkeys(x.label for x in self._tensors(program) if _is_weight(x)))

    def _tensors(self, program: Program) -> list[Any]:
        modules = (self._model.module.get_submodule(call.path) for call in program.calls)
        return [*program.constants, *(x for m in modules for x in (*m.parameters(), *m.buffers()))]

    def _refuse_unloaded(self, program: Program) -> None:
        for tensor in self._tensors(program):
            if name := self._model.unloaded.get(id(tensor)):
                raise Refusal(
                    f"the model's files lack {name}, or have it in another shape, so transformers "
                    "leaves it uninitialised: save the whole model with its own config.json, or "
                    "use a version of transformers that knows the names in these files"
                )

    def _mixes(self, node: Node, program: Program) -> bool:
        """Whether a token's result depends on other tokens: a NaN in the first then spreads."""
        probe, given = self._probes[0], {}
        if any(x.layout.sequence != node.layout.sequence for x in node.inputs):
            return True
        for x in node.inputs:
            matrix = torch.rand(probe.ids[x.layout.sequence].numel(), x.layout.width) / 2 + 0.25
            matrix[0] = 0 if x.is_index else torch.nan
            given[x.names[0]] = x.layout.from_matrix(matrix.long() if x.is_index else matrix, probe)
        arithmetic = Arithmetic(stand_in, torch.device("cpu"), is_rehearsal=True)
        try:
            result = program.run(self._model, given, arithmetic)
        except (RuntimeError, ValueError, IndexError):
            # Code that branches on values may refuse a NaN. To mix is the safe guess.
            return True
        length = probe.ids[node.layout.sequence].shape[1]
        return bool(node.layout.to_matrix(result)[1:length].isnan().any())

    def _find_parts(self, program: Program) -> None:
        """A fused projection is split along its features before anything else is done to it."""
        for mark in program.inputs:
            node, whole = self._by_name[mark.name], {mark.value}
            for op in program.operations:
                first = op.args[0] if op.args else None
                if not isinstance(first, Value) or first not in whole:
                    continue
                results = [x for x in op.results if x]
                if _is_reshape(op):
                    whole.update(results)
                elif first.shape[-1] == node.layout.width and op.name.startswith("split"):
                    widths = [x.shape[-1] for x in results]
                    node.parts = widths if sum(widths) == node.layout.width else node.parts

    def describe(self) -> list[dict[str, Any]]:
        numbers = {name: number for number, name in enumerate(self.nodes)}
        return [
            {
                "names": node.names,
                "op": node.op,
                "inputs": [numbers[x.names[0]] for x in node.inputs],
                "sequence": node.layout.sequence,
                "width": node.layout.width,
                "head_width": node.layout.features[-1] if len(node.layout.features) == 2 else None,
                "heads_first": node.layout.axes == (0, 2),
                "parts": node.parts,
                "weights": node.weights,
            }
            for node in self.nodes.values()
        ]


def _probe(rows: int, lengths: tuple[int, ...]) -> Tokens:
    ids = [torch.arange(rows * length).view(rows, length) % 5 + 4 for length in lengths]
    live = [torch.ones_like(x, dtype=torch.bool) for x in ids]
    # Some models mask their activations only if there is padding, which must be on the tape.
    live[0][-1, :2] = False
    return Tokens(ids, live)


def _is_weight(x: object) -> bool:
    return isinstance(x, Deferred) and bool(x.label)


def _is_reshape(op: Operation) -> bool:
    source = op.args[0] if op.args else None
    if not isinstance(source, Value | Tensor) or not op.results or not op.results[0]:
        return False
    made = op.results[0]
    if op.name in ("mul", "div"):
        return (
            source.dtype == made.dtype and isinstance(op.args[1], int | float) and op.args[1] == 1
        )
    if op.name in WINDOWS:
        return source.shape == made.shape
    return op.name in RESHAPES and source.dtype.is_floating_point == made.dtype.is_floating_point


def _linear(
    work: list[Operation], program: Program, inputs: int, outputs: int
) -> dict[str, Any] | None:
    """If all that `work` does is `x · weightᵀ + bias`."""
    names = [op.name for op in work if op.name not in ("t", "permute")]
    weights = [x for x in program.constants if _is_weight(x)]
    if names not in (["mm"], ["addmm"], ["mm", "add"]) or len(weights) != len(program.constants):
        return None
    turns = [op.args[0] for op in work if op.name in ("t", "permute")]
    matrices, biases = ([x for x in weights if x.ndim == ndim] for ndim in (2, 1))
    is_plain = not any(op.kwargs for op in work) and len(matrices) + len(biases) == len(weights)
    if not is_plain or len(matrices) != 1 or any(x is not matrices[0] for x in turns):
        return None
    shape = matrices[0].shape if turns else matrices[0].shape[::-1]
    if shape != (outputs, inputs) or [x.shape for x in biases] != [(outputs,)] * (names != ["mm"]):
        return None
    # difftest takes a weight as [outputs, inputs], and gpt2 has it the other way.
    weight = matrices[0].label + ("" if turns else ".T")  # type: ignore[attr-defined]
    bias = biases[0].label if biases else None  # type: ignore[attr-defined]
    return {"kind": "linear", "weight": weight, "bias": bias}
