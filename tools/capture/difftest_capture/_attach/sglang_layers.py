"""Turns what SGLang's dumper reports into checkpoints, under the names that transformers has.

The dumper hooks every module, and names a value `non_intrusive__<module>.inputs.<n>` or
`.output`, with a number after it if there are several. Left to itself it saves each in a file,
whole and without limit. Here it is given a `Layers` to dump into.
"""

import re
from typing import Any, Protocol

from sglang.srt.debug_utils.dumper import _NonIntrusiveDumper
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers.linear import LinearBase, RowParallelLinear
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from .._values import tensors_in
from .guard import Guard

DUMPED = re.compile(r"non_intrusive__(.+)\.(inputs\.0|output|output\.\d+)")
BLOCK = re.compile(r".+\.layers\.\d+")
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class Pass(Protocol):
    # The number of tokens in the pass that is running, or 0 while nothing is to be recorded.
    tokens: int

    def keep(self, name: str, value: Tensor) -> None: ...


class Layers:
    def __init__(self, model: Any, current: Pass, guard: Guard) -> None:
        self._pass, self._guard = current, guard
        self._modules: dict[str, Any] = dict(model.named_modules())
        self._is_sharded = get_parallel().tp_size > 1
        # What transformers fuses too stays whole.
        self._fused = FUSED | getattr(model, "packed_modules_mapping", {})
        # Gemma's checkpoint is the scaled embedding, which SGLang has no module for.
        self._scales_embedding = "gemma" in type(model).__name__.lower()
        # Names that once lacked a row for each token, as under sequence parallelism.
        self._misshapen: set[str] = set()
        self.begin()
        _NonIntrusiveDumper(dumper=self, model=model, mode="all")
        guard.before(GroupCoordinator, "all_reduce", self._before_reduction)

    def begin(self) -> None:
        # The row-parallel layer that is running, until it reduces.
        self._term: str | None = None
        # The block of the last linear layer that ran. A norm outside it takes its output.
        self._block: str | None = None

    def set_ctx(self, **_context: object) -> None:
        """The dumper's number of the block, which the names have too."""

    def dump(self, name: str, value: object) -> None:
        found = DUMPED.fullmatch(name) if self._pass.tokens else None
        if found and isinstance(value, Tensor) and found[1] in self._modules:
            self._guard.run(self._see, found[1], found[2].removesuffix(".0"), value)

    def _see(self, name: str, part: str, value: Tensor) -> None:
        """`part` is `inputs` or `output` for the first of them, or else `output.<n>`."""
        module = self._modules[name]
        if isinstance(module, LinearBase) and (block := BLOCK.match(name)):
            self._block = block[0]
        if isinstance(module, RowParallelLinear):
            self._see_row(name, module, part, value)
        elif isinstance(module, LinearBase):
            if part == "output" and not _defers_bias(module):
                self._see_column(name, module, value)
        elif "Norm" in type(module).__name__:
            self._see_norm(name, part, value)
        elif part == "output" and name.endswith(".embed_tokens") and not self._scales_embedding:
            self._keep(name, value)

    def _see_column(self, name: str, module: Any, value: Tensor) -> None:
        parent, _, leaf = name.rpartition(".")
        parts, sizes = self._fused.get(leaf, ()), getattr(module, "output_partition_sizes", ())
        if len(parts) == len(sizes) > 1 and sum(sizes) == value.shape[-1]:
            for part, own in zip(parts, value.split(sizes, -1), strict=True):
                self._keep(f"{parent}.{part}", own)
        else:
            self._keep(name, value)

    def _see_row(self, name: str, module: Any, part: str, value: Tensor) -> None:
        if part == "inputs":
            # A layer may be replicated, as a shared expert's can be, and then needs no sum.
            is_split = self._is_sharded and module.input_size_per_partition < module.input_size
            self._term = name if is_split else None
            if module.input_is_parallel:
                self._keep(f"{name}.input", value)
        elif part == "output":
            # Most models leave the sum to the block, or to the next norm.
            if self._term:
                self._keep(f"{name}.partial", value)
            elif not _defers_bias(module):
                self._keep(name, value)
            self._term = None

    def _before_reduction(self, _group: object, *args: object, **kwargs: object) -> None:
        if self._pass.tokens and self._term:
            self._keep(f"{self._term}.partial", next(tensors_in((args, kwargs))))
            self._term = None

    def _see_norm(self, name: str, part: str, value: Tensor) -> None:
        parent, _, leaf = name.rpartition(".")
        if leaf in ("q_norm", "k_norm"):
            # Its rows may be heads.
            if part == "output" and value.numel() % self._pass.tokens == 0:
                self._keep(name, value.reshape(self._pass.tokens, -1))
        elif part == "output":
            self._keep(name, value)
        elif part == "output.1":
            # A fused norm adds the residual itself, and returns the sum too.
            if self._block == parent:
                self._keep(f"{name}.input", value)
            elif self._block and not name.startswith(f"{self._block}."):
                self._keep(self._block, value)

    def _keep(self, name: str, value: Tensor) -> None:
        if value.ndim < 2 or len(value) != self._pass.tokens or not value.is_floating_point():
            self._misshapen.add(name)
        if name not in self._misshapen:
            self._pass.keep(name, value.flatten(1))


def _defers_bias(linear: Any) -> bool:
    return bool(linear.skip_bias_add) and linear.bias is not None
