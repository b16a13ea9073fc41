"""Forward hooks that turn a model's modules into checkpoints, for any family of model."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Protocol

from torch import Tensor, nn

from . import _modules, _structure
from ._operations import Operations, storage
from ._reductions import Reductions
from ._routing import Routing, is_rank_local, routing_in
from ._structure import leaf, parent
from ._values import activations, heads_side_by_side, is_partial, is_same, local, tensors_in


class Recorder(Protocol):
    """What hooks need of a capture."""

    @property
    def _stack(self) -> str | None:
        """The stack that is running, or `None` while nothing is to be recorded."""

    def _wants(self, name: str) -> bool: ...

    def _keep(self, name: str, value: Tensor) -> None: ...

    def _note(self, text: str) -> None: ...


class Hooks:
    """Hooks the model until `undo` closes."""

    def __init__(
        self,
        model: nn.Module,
        recorder: Recorder,
        operations: Operations,
        is_distributed: bool,
        undo: ExitStack,
    ) -> None:
        self._recorder, self._operations, self._undo = recorder, operations, undo
        self._is_distributed = is_distributed
        self._reductions = Reductions(self._keep, recorder._note, is_distributed)
        operations.listeners.append(self._reductions)
        self._embeddings = _modules.embeddings(model)
        self._hidden = _modules.hidden_width(model)
        # The input's width, and the layers' outputs, in the sublayer that is running.
        self._width = 0
        self._projected: list[Tensor] = []
        # For each sublayer that usually returns its projection's output: the projection's name.
        self._sublayers: dict[str, str] = {}
        # What was recorded of those projections, until their sublayers have been compared with it.
        self._results: dict[str, Tensor | None] = {}
        # The mixtures whose routers return ids, and the modules whose ids are a rank's own.
        self._routed: set[str] = set()
        self._rank_local: set[str] = set()
        # The head's output in this pass, and whether the model returns other logits than that.
        self._head: Tensor | None = None
        self._has_logits = _structure.changes_logits(getattr(model, "config", None))

        found = _modules.checkpoints(model)
        self._mixtures = self._hook_experts(found)
        for name in _structure.residual_norms(found):
            self._before(found[name], self._begin_norm, name)
        for name in _structure.output_projections(found, self._hidden):
            if name in found and parent(name) in found:
                self._hook_projection(name, found)
        aliases = defaultdict(list)
        for name, module in found.items():
            aliases[module].append(name)
        for module, names in aliases.items():
            self._after(module, self._end_module, names)
        # What a pipeline's earlier stages return is not theirs.
        if "lm_head" in found or not is_distributed:
            self._after(model, self._end_model, "logits")
        for module in {model, *_modules.stacks(model).values()}:
            hook = module.register_forward_hook(lambda *x: self.end_pass(x[2]), always_call=True)
            undo.enter_context(hook)

    def end_pass(self, output: object) -> None:
        with self._operations.suspended():
            self._reductions.settle(output, ends_pass=True)
            self._projected.clear()
            self._results.clear()

    def _hook_experts(self, found: dict[str, nn.Module]) -> set[str]:
        """Takes the experts out of `found`, and gives the names of the modules around them."""
        names = [name for name, module in found.items() if _structure.is_experts(name, module)]
        for name in names:
            if name in found:
                self._before(found[name], self._begin_experts, name)
                self._after(found[name], self._end_experts, name)
                _remove(found, name)
        return {parent(name) for name in names}

    def _hook_projection(self, name: str, found: dict[str, nn.Module]) -> None:
        around = parent(name)
        self._before(found[name], self._begin_projection, name)
        self._after(found[name], self._end_projection, name)
        _remove(found, name)
        if leaf(name) in _structure.OUTPUT_PROJECTIONS and not _structure.is_block(around):
            self._sublayers[around] = name
            self._before(found[around], self._begin_sublayer, around)
            self._after(found.pop(around), self._end_sublayer, around)

    def _before(self, module: nn.Module, handle: Callable[..., None], name: object) -> None:
        def hook(module: nn.Module, args: Any, kwargs: Any) -> None:
            self._run(handle, name, module, (args, kwargs))

        self._undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

    def _after(self, module: nn.Module, handle: Callable[..., None], name: object) -> None:
        def hook(module: nn.Module, args: Any, kwargs: Any, output: object) -> None:
            self._run(handle, name, module, (args, kwargs), output)

        self._undo.enter_context(module.register_forward_hook(hook, with_kwargs=True))

    def _run(self, handle: Callable[..., None], *arguments: object) -> None:
        if self._recorder._stack is not None:
            with self._operations.suspended():
                handle(*arguments)

    def _begin_sublayer(self, _name: str, _module: nn.Module, arguments: object) -> None:
        given = _floats(arguments)
        self._width = given[0].shape[-1] if given else 0
        self._projected.clear()

    def _begin_projection(self, name: str, _module: nn.Module, arguments: object) -> None:
        given = _floats(arguments)
        self._reductions.settle(given)
        self._projected.clear()
        if parent(name) in self._sublayers:
            self._results[name] = None
        if given:
            self._keep(f"{name}.input", local(given[0]))
            if self._recorder._wants(f"{name}.partial"):
                width = self._width if parent(name) in self._sublayers else self._hidden
                self._reductions.begin_projection(name, given[0], width)

    def _end_projection(self, name: str, module: nn.Module, _given: object, output: object) -> None:
        parts = activations(module, output)[:1]
        if parts:
            self._reductions.end_term(name, parts[0])
        self._hold(name, parts)

    def _end_sublayer(self, name: str, module: nn.Module, _given: object, output: object) -> None:
        projection = self._sublayers[name]
        if self._reductions.is_scaled(projection):
            self._results.pop(projection, None)
        if self._recorder._wants(projection):
            # Of (result, residual), only the result is the projection's.
            self._hold(name, activations(module, output)[:1])

    def _begin_norm(self, name: str, module: nn.Module, arguments: object) -> None:
        # A fused norm takes the sublayer's result and the residual, and adds them itself.
        given = _floats(arguments)
        if len(given) <= 2:
            self._hold(f"{name}.input", given[:1] if _structure.is_stock(module) else given)

    def _begin_experts(self, name: str, _module: nn.Module, arguments: object) -> None:
        given = _floats(arguments)
        self._reductions.settle(given[:1])
        if routing := _routing_of_experts(arguments):
            if parent(name) not in self._routed:
                self._keep_routing(name, routing)
            if self._recorder._wants(f"{name}.partial"):
                self._reductions.begin_experts(name, given[0])

    def _end_experts(self, name: str, module: nn.Module, arguments: object, output: object) -> None:
        # Experts that are given no routing have been given their tokens in another order.
        if _routing_of_experts(arguments) and (parts := activations(module, output)[:1]):
            self._reductions.end_term(name, parts[0])
            self._hold(name, parts)

    def _end_module(
        self, names: list[str], module: nn.Module, arguments: object, output: object
    ) -> None:
        # The stacks may share one embedding module.
        name = next((x for x in names if self._recorder._stack in x.split(".")), names[0])
        if parent(name) in self._mixtures and (routing := routing_in(output)):
            return self._end_router(name, routing, output)
        parts = activations(module, output)
        if module in self._embeddings or _structure.is_composite(module):
            self._hold(name, parts)
            if _structure.is_block(name):
                self._reductions.end_block()
                self._projected.clear()
            return
        self._reductions.settle(output)
        if len(parts) != 1 or is_partial(parts[0]):
            return
        value, given = local(parts[0]), _floats(arguments)
        if name == "lm_head":
            self._head = value.clone()
        elif self._projected and given and value.ndim == self._projected[-1].ndim + 1:
            return self._keep_heads(name, value, local(given[0]))
        else:
            self._projected.append(value)
        self._keep(name, value)

    def _end_router(self, name: str, routing: Routing, output: object) -> None:
        self._reductions.settle(output)
        self._routed.add(parent(name))
        if routing.others and not is_partial(routing.others[0]):
            self._keep(name, local(routing.others[0]))
        self._keep_routing(name, routing)

    def _end_model(self, name: str, _model: nn.Module, _given: object, output: object) -> None:
        head, self._head, logits = self._head, None, getattr(output, "logits", None)
        if isinstance(logits, Tensor) and not is_partial(logits):
            logits = local(logits)
            # A model may compute with its head's weights, and never call the head.
            self._has_logits |= head is None or (
                head.shape == logits.shape and not is_same(head, logits.to(head.device))
            )
            if self._has_logits:
                self._keep(name, logits)

    def _keep_routing(self, name: str, routing: Routing) -> None:
        ids, weights = local(routing.ids), local(routing.weights)
        if self._is_distributed and is_rank_local(ids, weights):
            self._rank_local.add(name)
        if name not in self._rank_local:
            self._keep(f"{name}.ids", ids)
            self._keep(f"{name}.weights", weights)

    def _keep_heads(self, name: str, value: Tensor, given: Tensor) -> None:
        """For a value with one more axis than the layers before it gave, as a head's norm has."""
        sources = [x for x in self._projected if storage(x) == storage(given)]
        heads = heads_side_by_side(value, given, (sources or self._projected)[-1])
        if heads is not None and value.ndim == 4:
            self._keep(name, heads)
        elif value.ndim == 3:
            self._keep(name, value if heads is None else heads)

    def _hold(self, name: str, parts: list[Tensor]) -> None:
        if self._recorder._wants(name):
            self._reductions.hold(name, parts)

    def _keep(self, name: str, value: Tensor) -> None:
        if name in self._results:
            self._results[name] = value.clone()
        elif projection := self._sublayers.get(name):
            has_run, result = projection in self._results, self._results.pop(projection, None)
            if result is not None and is_same(result.flatten(), value.flatten().to(result.device)):
                return
            if has_run and result is None:
                # The sublayer has summed the projection's terms.
                name = projection
                self._reductions.replace(name)
        self._recorder._keep(name, value)


def _remove(found: dict[str, nn.Module], name: str) -> None:
    """Removes a module, and all within it."""
    for inner in [x for x in found if f"{x}.".startswith(f"{name}.")]:
        del found[inner]


def _routing_of_experts(arguments: object) -> Routing | None:
    routing = routing_in(arguments)
    return routing if routing and routing.others else None


def _floats(arguments: object) -> list[Tensor]:
    return [x for x in tensors_in(arguments) if x.is_floating_point() and x.ndim > 1]
