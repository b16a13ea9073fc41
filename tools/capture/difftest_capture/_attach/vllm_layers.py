"""Turns the modules of a vLLM model into checkpoints, under the names that transformers has.

A model may add up the ranks' terms anywhere between a row-parallel layer and the next norm. So
from an unreduced output until a collective or a norm runs, no whole value is recorded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor, nn
from vllm.distributed.parallel_state import GroupCoordinator
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from .._values import is_same, tensors_in
from .guard import Guard


class Pass(Protocol):
    # The number of tokens in the pass that is running, or 0 while nothing is to be recorded.
    tokens: int

    def keep(self, name: str, value: Tensor) -> None: ...

    def mixture(self, name: str) -> None: ...


@dataclass
class _Projection:
    """What a row-parallel layer returned, or what all-reduces have since made of just that."""

    name: str
    # A copy, since the model may overwrite the tensor.
    value: Tensor
    is_summed: bool
    is_being_reduced: bool = False


class Layers:
    def __init__(self, model: nn.Module, current: Pass, guard: Guard, is_replicated: bool) -> None:
        """With `is_replicated`, experts also see the tokens of other data-parallel ranks."""
        self._pass, self._guard, self._is_replicated = current, guard, is_replicated
        self._fused = getattr(model, "packed_modules_mapping", {})
        # Names that once lacked a row for each token, as under sequence parallelism.
        self._misshapen: set[str] = set()
        self.begin()

        modules = dict(model.named_modules())
        blocks = _blocks(modules)
        for name, module in modules.items():
            parent = name.rpartition(".")[0]
            if isinstance(module, RowParallelLinear):
                self._hook(module, name, self._begin_row, self._end_row)
            elif isinstance(module, LinearBase):
                self._hook(module, name, None, self._end_column)
            elif isinstance(module, VocabParallelEmbedding):
                # Gemma's checkpoint is the scaled embedding, which vLLM has no module for.
                if not hasattr(modules[parent], "normalizer"):
                    self._hook(module, name, None, self._end_embedding)
            elif "Norm" in type(module).__name__ and not any(module.children()):
                is_inside = parent not in blocks and any(name.startswith(f"{x}.") for x in blocks)
                if is_inside:
                    self._hook(module, name, None, self._end_inner_norm)
                else:
                    self._hook(module, name, self._begin_norm, self._end_norm)
            elif hasattr(module, "moe_config") and hasattr(module, "router"):
                self._hook_experts(module, name)
            elif name in blocks:
                self._hook(module, name, self._begin_block, self._end_block)
            elif parent in blocks and any(module.children()):
                self._hook(module, name, None, self._end_sublayer)
        self._hook(model, "", None, lambda *_: self._settle())
        for collective in ("all_reduce", "reduce_scatter"):
            guard.before(GroupCoordinator, collective, self._before_reduction)
        guard.after(GroupCoordinator, "all_reduce", self._after_all_reduce)

    def begin(self) -> None:
        # The row-parallel layer or the experts that are running, until they reduce.
        self._term: str | None = None
        self._is_unreduced = False
        # The last row-parallel layer, until a norm or another layer runs.
        self._last: _Projection | None = None
        # A block whose output the next norm will show, and whether this block has run a norm.
        self._owed: str | None = None
        self._residual: str | None = None
        self._is_past_first_norm = False

    def _hook(
        self,
        module: nn.Module,
        name: str,
        begin: Callable[..., None] | None,
        end: Callable[..., None],
    ) -> None:
        def call(handle: Callable[..., None], module: nn.Module, *values: object) -> None:
            if self._pass.tokens:
                floats = [_floats(value) for value in (values[:2], values[2:])]
                self._guard.run(handle, name, module, *floats)

        if begin:
            module.register_forward_pre_hook(partial(call, begin), with_kwargs=True)
        module.register_forward_hook(partial(call, end), with_kwargs=True)

    def _keep(self, name: str, value: Tensor) -> None:
        """vLLM's transformers backend has a batch axis of 1, and head norms an axis of heads."""
        tokens = self._pass.tokens
        if value.ndim > 2 and value.shape[:2] == (1, tokens):
            value = value[0]
        if value.ndim < 2 or len(value) != tokens:
            self._misshapen.add(name)
        if name not in self._misshapen:
            self._pass.keep(name, value.flatten(1))

    def _end_embedding(self, name: str, module: Any, _: object, output: list[Tensor]) -> None:
        if getattr(module, "reduce_results", True):
            self._keep(name, output[0])

    def _end_column(self, name: str, module: Any, _: object, output: list[Tensor]) -> None:
        self._owed = None
        self._settle()
        if not output or _defers_bias(module):
            return
        parent, _, leaf = name.rpartition(".")
        parts, sizes = self._fused.get(leaf, ()), module.output_partition_sizes
        if len(parts) == len(sizes) > 1 and sum(sizes) == output[0].shape[-1]:
            for part, value in zip(parts, output[0].split(sizes, -1), strict=True):
                self._keep(f"{parent}.{part}", value)
        else:
            self._keep(name, output[0])

    def _begin_row(self, name: str, module: Any, given: list[Tensor], _: object) -> None:
        if given and module.input_is_parallel:
            self._keep(f"{name}.input", given[0])
        self._term = name if module.tp_size > 1 else None

    def _end_row(self, name: str, module: Any, _: object, output: list[Tensor]) -> None:
        self._settle()
        self._is_unreduced, self._term = self._term is not None, None
        # A layer that says that it reduces may have done so by other means than the group's.
        if self._is_unreduced and not module.reduce_results:
            self._keep(f"{name}.partial", output[0])
        if not _defers_bias(module):
            self._last = _Projection(name, output[0].clone(), not self._is_unreduced)

    def _before_reduction(self, _group: object, *args: object, **kwargs: object) -> None:
        if self._pass.tokens:
            given = next(tensors_in((args, kwargs)))
            if self._term:
                self._keep(f"{self._term}.partial", given)
            self._term, self._is_unreduced = None, False
            if self._last:
                self._last.is_being_reduced = self._is_projected(given)

    def _after_all_reduce(self, result: Tensor, *_: object, **__: object) -> None:
        """The checkpoint is the sum that the model goes on with, be it late or taken twice."""
        if self._pass.tokens and self._last and self._last.is_being_reduced:
            self._last = _Projection(self._last.name, result.clone(), is_summed=True)

    def _settle(self) -> None:
        last, self._last = self._last, None
        if last and last.is_summed:
            self._keep(last.name, last.value)

    def _is_projected(self, value: Tensor) -> bool:
        return self._last is not None and is_same(value.flatten(), self._last.value.flatten())

    def _end_sublayer(self, name: str, _: object, _given: object, output: list[Tensor]) -> None:
        if output and not (self._is_unreduced or self._is_projected(output[0])):
            self._keep(name, output[0])

    def _begin_block(self, *_: object) -> None:
        self._is_past_first_norm = False

    def _end_block(self, name: str, _: object, _given: object, output: list[Tensor]) -> None:
        self._is_past_first_norm = False
        # Of a pair, only the next norm shows whether the second is still to be added.
        if len(output) == 1 and not self._is_unreduced:
            self._keep(name, output[0])
        else:
            self._owed = name

    def _begin_norm(self, name: str, _: object, given: list[Tensor], _output: object) -> None:
        inner = f"{name}.input" if self._is_past_first_norm else None
        self._residual, self._owed = self._owed or inner, None
        self._is_past_first_norm = True
        # A norm of a sublayer's result, as Gemma has, takes no residual.
        if self._residual and len(given) == 1 and not self._is_projected(given[0]):
            self._keep(self._residual, given[0])
        self._settle()

    def _end_norm(self, name: str, _: object, _given: object, output: list[Tensor]) -> None:
        self._is_unreduced = False
        # A fused norm adds the residual itself, and returns the sum too.
        if self._residual and len(output) == 2:
            self._keep(self._residual, output[1])
        if output:
            self._keep(name, output[0])

    def _end_inner_norm(self, name: str, _: object, given: list[Tensor], out: list[Tensor]) -> None:
        if given and out:
            # transformers may have turned `[1, T, H, D]` into a view of `[1, H, T, D]`.
            is_turned = given[0].ndim == 4 and given[0].stride(1) < given[0].stride(2)
            self._keep(name, out[0].transpose(1, 2) if is_turned else out[0])

    def _hook_experts(self, experts: Any, name: str) -> None:
        self._pass.mixture(name)
        self._hook(experts, name, self._begin_experts, self._end_experts)
        if not (self._is_replicated or experts.moe_config.moe_parallel_config.enable_eplb):
            self._guard.after(experts.router, "select_experts", partial(self._chose, name, experts))

    def _chose(self, name: str, experts: Any, chosen: Any, *_: object, **__: object) -> None:
        weights, ids = chosen
        # Shared experts may be fused in, as further columns.
        if self._pass.tokens and ids.shape[-1] == experts.moe_config.experts_per_token:
            self._keep(f"{name}.ids", ids)
            # Otherwise vLLM scales the experts' sum, where transformers scales the weights.
            if experts.routed_scaling_factor == 1:
                self._keep(f"{name}.weights", weights)

    def _is_routed_alone(self, experts: Any) -> bool:
        """Whether what the module returns, and reduces, is the routed experts' sum."""
        others = experts._shared_experts, experts.routed_output_transform
        return others == (None, None) and not self._is_replicated

    def _begin_experts(self, name: str, experts: Any, *_: object) -> None:
        self._term = name if self._is_routed_alone(experts) else None

    def _end_experts(self, name: str, experts: Any, _: object, output: list[Tensor]) -> None:
        self._settle()
        self._term = None
        self._is_unreduced = getattr(experts.moe_config, "skip_final_all_reduce", False)
        if output and self._is_routed_alone(experts):
            self._keep(f"{name}.partial" if self._is_unreduced else name, output[0])


def _blocks(modules: dict[str, nn.Module]) -> set[str]:
    """The members of the outermost lists of modules."""
    lists = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    outermost = {name for name in lists if not any(name.startswith(f"{x}.") for x in lists)}
    return {name for name in modules if name.rpartition(".")[0] in outermost}


def _floats(values: object) -> list[Tensor]:
    return [x for x in tensors_in(values) if x.is_floating_point() and x.ndim > 1]


def _defers_bias(linear: Any) -> bool:
    return bool(linear.skip_bias_add) and linear.bias is not None
