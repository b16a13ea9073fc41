"""Rehearses a model's forward pass, and marks on its tape what each module takes and returns."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .arithmetic import name_of
from .errors import Refusal
from .loading import Model, Tokens
from .nested import leaves
from .tape import Call, Recorder, Tape

# Operations whose integer results are a choice among values.
CHOICES = ("topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue")
# Tensor's methods that hand values to Python without an operation.
EXPORTS = (Tensor.tolist, Tensor.numpy)


def trace(model: Model, tokens: Tokens, called: set[str]) -> Tape:
    """`called` has the modules that branch on their input's values. More may be added to it."""
    while True:
        tracer = _Tracer(model, tokens, called)
        with tracer.hooked(), _Exports(tracer), tracer:
            tracer.mark("logits", model.logits(tokens), "output")
        if "" in tracer.branching:
            raise Refusal(
                "the model's own forward method branches on its activations, outside any module, "
                "so that it cannot be replayed in parts"
            )
        if not tracer.branching:
            return tracer.tape
        called |= tracer.branching


def routed(arguments: Any) -> tuple[Tensor, Tensor, Tensor] | None:
    """`(hidden, ids, weights)`, if those are all the tensors that a module is given."""
    tensors = [x for x in leaves(arguments) if isinstance(x, Tensor)]
    ids = [x for x in tensors if x.dtype in (torch.int64, torch.int32)]
    if len(tensors) != 3 or len(ids) != 1 or not tensors[0].is_floating_point():
        return None
    weights = tensors[1] if tensors[2] is ids[0] else tensors[2]
    fits = weights.shape == ids[0].shape and weights.shape[:-1] == tensors[0].shape[:-1]
    return (tensors[0], ids[0], weights) if fits and weights.is_floating_point() else None


class _Tracer(Recorder):
    def __init__(self, model: Model, tokens: Tokens, called: set[str]) -> None:
        super().__init__()
        self._model, self._tokens, self._called = model, tokens, called
        # The modules that are running, outermost first.
        self._scope: list[str] = []
        self._choices: defaultdict[str, int] = defaultdict(int)
        self._has_chosen = False
        self.branching: set[str] = set()

    @contextmanager
    def hooked(self) -> Iterator[None]:
        paths: defaultdict[nn.Module, list[str]] = defaultdict(list)
        for path, module in self._model.module.named_modules(remove_duplicate=False):
            paths[module].append(path)
        with ExitStack() as undo:
            for module, own in paths.items():
                undo.callback(delattr, module, "forward")
                module.forward = partial(self._forward, module, own)
            yield

    def _forward(self, module: nn.Module, paths: list[str], /, *args: Any, **kwargs: Any) -> Any:
        forward = partial(type(module).forward, module, *args, **kwargs)
        if self.is_paused:
            return forward()
        # A module that stacks share goes by its name in the one that is running.
        within = (x for outer in self._scope[::-1] for x in paths if x.startswith(f"{outer}."))
        path = next(within, paths[0])
        has_weights = _has_weights(module)
        given = routed((args, kwargs)) if has_weights else None
        given = given if given and self.is_activation(given[0]) else None
        if given:
            for suffix, tensor in zip(("input", "ids", "weights"), given, strict=True):
                self.mark(f"{path}.{suffix}", tensor, "input")
        elif has_weights and args and not any(map(_has_weights, module.children())):
            self.mark(f"{path}.input", args[0], "input")

        self._scope.append(path)
        if given or path in self._called:
            self.is_paused, self._has_chosen = True, False
            output = given[0].clone() if given else forward()
            self.is_paused = False
            # Numbers that it hands to Python would stay on the tape as they were in the rehearsal.
            if any(isinstance(x, int | float) for x in leaves(output)):
                self.branching.add(self._scope[-2])
            self.add(Call(path, bool(given), self._has_chosen), args, kwargs, output)
        else:
            output = forward()
        self._scope.pop()
        if has_weights and path:
            self._mark_output(module, path, args, output)
        return output

    def _mark_output(self, module: nn.Module, path: str, args: Any, output: Any) -> None:
        tensors = [x for x in leaves(output) if isinstance(x, Tensor)]
        floats = [x for x in tensors if x.is_floating_point()]
        ids = next((x for x in tensors if x.dtype in (torch.int64, torch.int32)), None)
        if ids is not None and self.is_activation(ids):
            self.mark(f"{path}.ids", ids, "output")
            if weights := [x for x in floats if x.shape == ids.shape][-1:]:
                self.mark(f"{path}.weights", weights[0], "output")
                floats = [x for x in floats if x is not weights[0]]
        if floats:
            embeds = isinstance(module, nn.Embedding) and bool(args) and self._is_fed(args[0])
            if module is self._model.module.get_output_embeddings():
                self.mark("lm_head", floats[0], "output")
            if path != "lm_head" or self._model.module.get_output_embeddings() is None:
                self.mark(path, floats[0], "embedding" if embeds else "output")

    def _is_fed(self, given: object) -> bool:
        """Whether a look-up is of the tokens, and not of their positions."""
        value = self.value(given)
        while value is not None and not value.is_activation:
            sources = self.tape.operations[value.producer].operands
            if len(sources) != 1 and self.tape.operations[value.producer].name != "where":
                return False
            given = sources[-1]
            value = None if isinstance(given, Tensor) else given
        return any(given is ids for ids in self._tokens.ids)

    def branch(self, arguments: Any) -> None:
        if not self.is_paused and any(map(self.is_activation, leaves(arguments))):
            self.branching.add(self._scope[-1])

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if name in ("index", "index_put"):
            self.branch([x for x in args[1] if x is not None and x.dtype == torch.bool])
        elif {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*func.tags}:
            self.branch((args, kwargs))
        self._has_chosen |= name in CHOICES
        if name == "topk" and not self.is_paused and self.is_activation(args[0]):
            return self._choose(func, args, kwargs)
        return super().run(func, args, kwargs)

    def _choose(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Has the values follow from the ids, so that they can be those of an engine's own ids."""
        scores, scope = args[0], self._scope[-1]
        dim = args[2] if len(args) > 2 else -1
        is_largest = len(args) < 4 or args[3]
        _, ids = super().run(func, args, kwargs)
        if is_largest and dim in (-1, scores.ndim - 1):
            self._choices[scope] += 1
            self.mark(f"{scope}.scores{self._choices[scope]}", scores, "scores")
            self.mark(f"{scope}.choice{self._choices[scope]}", ids, "choice")
        return super().run(torch.ops.aten.gather.default, (scores, dim, ids), {}), ids


class _Exports(TorchFunctionMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in EXPORTS:
            self._tracer.branch(args)
        return func(*args, **kwargs or {})


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
