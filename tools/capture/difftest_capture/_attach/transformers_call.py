"""Records one call of a transformers model, as `capture` would, but within limits and guarded."""

import copy
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _generate, _launch, _session
from .._errors import CaptureError
from .._identity import declare_identity
from .._operations import Operations
from .._writer import Writer
from . import run
from .guard import EngineCall, Guard
from .limits import Limits

REPLICAS = "The ranks hold copies of the model, as in data parallelism. Only rank 0's was recorded."


class Recording:
    def __init__(self, guard: Guard) -> None:
        self._guard, self._undo = guard, ExitStack()
        self.writer: _LimitedWriter | None = None

    def record(self, model: Any, method: str, call: EngineCall) -> Any:
        """Makes the call of `model`'s `generate` or `forward`, whatever becomes of the capture."""
        guard = self._guard
        try:
            guard.run(self._begin, model, method, call)
            if method == "generate" and self.writer:
                result = guard.around(call, partial(model.generate, *call.args, **call.kwargs))
            else:
                result = call.outcome()
        finally:
            try:
                self._undo.close()
            except Exception as error:
                guard.fail(error)
        guard.run(self._finish)
        return result

    def _begin(self, model: Any, method: str, call: EngineCall) -> None:
        if run.is_recorded_by_script():
            return
        own, world_size = _launch.place()
        group = _group(model, own, world_size)
        if 0 not in group or own not in group:
            return
        folder = run.claim("transformers", f"{len(group)}-ranks" if group[1:] else str(os.getpid()))
        rank = group.index(own)
        if folder is None or (folder / f"rank{rank}").exists():
            return
        self.writer = writer = _LimitedWriter(folder, rank, len(group))
        self._guard.on_failure = writer.doubt
        _check(model)
        call.__signature__ = inspect.signature(
            call.function if method == "generate" else model.forward
        )
        writer.limit(
            model, dict(zip(call.__signature__.parameters, call.args, strict=False)) | call.kwargs
        )
        if len(group) < world_size:
            writer.note(REPLICAS)
        declare_identity(writer, model, None, None)
        writer.declare({"engine": f"transformers {sys.modules['transformers'].__version__}"})
        self._hook(model, method, call, writer)

    def _hook(self, model: Any, method: str, call: EngineCall, writer: "_LimitedWriter") -> None:
        guard, undo = self._guard, self._undo
        self._capture = capture = _session.Capture(writer, (), blocks_only=False, packed=False)
        capture._operations, capture._undeclared = _GuardedOperations(guard), model
        if method == "generate":
            # The capture wraps this, and not whatever the script may have wrapped around it.
            _generate._replace(model, "generate", call, undo)

        def pause_when_full(*_: object) -> None:
            if capture._passes and capture._passes.end >= writer.positions:
                capture._pause(True)
                writer.note(writer.limits.note)

        tables = [x for m in model.modules() for x in (m._forward_pre_hooks, m._forward_hooks)]
        theirs = {key for table in tables for key in table}
        try:
            undo.enter_context(model.register_forward_pre_hook(pause_when_full))
            capture._attach(model, undo)
        finally:
            for table in tables:
                for key in table.keys() - theirs:
                    table[key] = partial(_run_hook, guard, table[key])

    def _finish(self) -> None:
        if self.writer:
            if not self._capture._has_recorded:
                raise CaptureError("none of the model's modules ran")
            self.writer.finish()


def _run_hook(guard: Guard, hook: Callable[..., object], *arguments: object) -> None:
    if not torch.compiler.is_compiling():
        guard.run(hook, *arguments)


class _GuardedOperations(Operations):
    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented
        call = EngineCall(func, args, kwargs or {})
        observed = partial(super().__torch_dispatch__, call, types, args, kwargs)
        return self._guard.around(call, observed)


class _LimitedWriter(Writer):
    """Keeps the first rows and positions of each tensor."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        run_id = os.environ.get("DIFFTEST_RUN_ID")
        super().__init__(folder, rank, world_size, run_id=run_id, marks_done=True)
        # The positions so far.
        self.recorded = 0

    def limit(self, model: Any, given: dict[str, Any]) -> None:
        """`given` are the arguments of the call, by name."""
        config = model.config
        self.limits = limits = Limits(
            config.get_text_config(), model.dtype.itemsize, self.world_size
        )
        self.declare(limits.metadata)
        ids = given.get("input_ids") if given.get("inputs") is None else given["inputs"]
        prompt = ids.shape[-1] if isinstance(ids, Tensor) else 1
        self.positions = prompt + limits.new_tokens - 1
        self._rows = max(1, limits.tokens // self.positions)
        if config.is_encoder_decoder:
            if prompt > limits.tokens:
                raise CaptureError(
                    f"an encoder cannot be judged on part of its input, and that has {prompt} "
                    f"tokens, above the limit of {limits.tokens}: raise --capture-tokens and "
                    "--capture-mib"
                )
        elif self.positions > limits.tokens:
            mask = given.get("attention_mask")
            padding = int(mask[0].long().argmax()) if isinstance(mask, Tensor) else 0
            self.positions = min(self.positions, padding + limits.tokens)

    def write(self, name: str, tensor: Tensor, position: int | None = None) -> None:
        kept = tensor[: self._rows, : max(0, self.positions - (position or 0))]
        if kept.shape != tensor.shape:
            self.note(self.limits.note)
        if kept.numel() and self.limits.keeps(name):
            self.limits.spend(kept.nbytes)
            self.recorded = max(self.recorded, (position or 0) + kept.shape[1])
            super().write(name, kept, position)


def _check(model: Any) -> None:
    _session._check_model(model, packed=False)
    for module in model.modules():
        if module._compiled_call_impl or hasattr(module.forward, "_torchdynamo_orig_callable"):
            raise CaptureError("torch.compile cannot be traced: run the model uncompiled")
        if hasattr(module, "active_adapters") and hasattr(module, "base_layer"):
            raise CaptureError(
                "the reference has no adapters: merge them into the model, and save and load that"
            )


def _group(model: nn.Module, rank: int, world_size: int) -> list[int]:
    """The ranks that compute on one batch with this one."""
    if world_size == 1:
        return [rank]
    mesh = getattr(model, "_device_mesh", None)
    if mesh is None:
        if _is_cut_by_hand(model):
            return list(range(world_size))
        meshes = (getattr(weight, "device_mesh", None) for weight in model.parameters())
        mesh = next((mesh for mesh in meshes if mesh is not None), None)
    if mesh is None or (mesh.ndim == 1 and _has_fsdp(model)):
        return [rank]
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    own = zip(names, mesh.get_coordinate(), strict=True)
    shared = tuple(at if "dp" in name or "data" in name else slice(None) for name, at in own)
    return sorted(mesh.mesh[shared].flatten().tolist())


def _has_fsdp(model: nn.Module) -> bool:
    return any(hasattr(module, "_is_fsdp_managed_module") for module in model.modules())


def _is_cut_by_hand(model: Any) -> bool:
    """Whether it holds fewer weights than its config implies. A DTensor counts as whole."""
    if getattr(model, "is_quantized", False) or _has_fsdp(model):
        return False
    with torch.device("meta"), torch.random.fork_rng([]):
        whole = type(model)(copy.deepcopy(model.config))
    return bool(model.num_parameters() < whole.num_parameters())
