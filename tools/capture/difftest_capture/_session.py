"""`capture` and `record`."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from . import _generate, _launch, _modules
from ._errors import CaptureError
from ._hooks import Hooks
from ._identity import declare_identity
from ._operations import Operations
from ._packed import Requests
from ._padded import Passes
from ._precision import precision
from ._values import from_numpy, is_partial, local
from ._writer import Writer, default_folder

# The first version of transformers that the capture works with, and the first that it may not.
TRANSFORMERS = (4, 57), (6, 0)

_active: list["Capture"] = []


class Capture:
    """A recording in progress on one rank. `capture` makes it."""

    def __init__(
        self, writer: Writer, skip: Sequence[str], blocks_only: bool, packed: bool
    ) -> None:
        self._writer = writer
        self._blocks_only = blocks_only
        self._operations = Operations()
        self._hooks: Hooks | None = None
        self._skip = [skip] if isinstance(skip, str) else list(skip)
        self._requests = Requests() if packed else None
        self._passes: Passes | None = None
        self._is_paused = False
        self._has_recorded = False
        # The positions of each name that `record` was given. Hooks leave these names alone.
        self._written: dict[str, set[int]] = {}
        # Its precision is declared with the first checkpoint, when autocast shows.
        self._undeclared: nn.Module | None = None

    def record(self, name: str, tensor: Any, position: int | None = None) -> None:
        """Records a tensor or array; `position` is its first, in a step of cached decoding."""
        if self._is_paused:
            return
        value = _given(name, tensor)
        if self._requests:
            if self._stack is not None and not self._is_skipped(name):
                self._declare_precision()
                self._requests.add(name, value)
                self._has_recorded = True
            return
        if (position or 0) in self._written.get(name, ()):
            raise CaptureError(
                f"{name} was recorded before at position {position or 0}: give each step its "
                "position, and run warm-up passes before the capture or under paused()"
            )
        self._written.setdefault(name, set()).add(position or 0)
        if value.is_floating_point():
            self._declare_precision()
        self._writer.write(name, value, position)
        self._has_recorded = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Records nothing within it, as for a warm-up pass."""
        before = self._is_paused
        self._pause(True)
        try:
            yield
        finally:
            self._pause(before)

    @contextmanager
    def step(
        self,
        tokens: Tensor | Sequence[int],
        positions: Tensor | Sequence[int],
        lengths: Mapping[Any, int],
        stack: Literal["encoder", "decoder"] | None = None,
    ) -> Iterator[None]:
        """Surrounds one pass of a packed capture.

        `tokens` and `positions` are `[tokens]`. `lengths` gives each request's number of tokens,
        in the order in which they are packed. A decoder-only model needs no `stack`.
        """
        requests = self._packed()
        if not self._is_paused:
            ids, places = (torch.as_tensor(x).flatten().tolist() for x in (tokens, positions))
            requests.begin(stack or "", ids, places, lengths)
        try:
            yield
        finally:
            if self._hooks:
                self._hooks.end_pass(None)
            requests.spans = []

    def chose(self, tokens: Mapping[Any, int]) -> None:
        """Records the token that each request of a packed capture chose after its last step."""
        if not self._is_paused:
            self._packed().chose(tokens)

    def _packed(self) -> Requests:
        if self._requests is None:
            raise CaptureError("step() and chose() need capture(..., packed=True)")
        return self._requests

    def _pause(self, is_paused: bool) -> None:
        self._is_paused = is_paused
        if self._passes:
            self._passes.is_paused = is_paused

    def _attach(self, model: nn.Module, undo: ExitStack) -> None:
        undo.callback(self._operations.stop)
        self._hooks = Hooks(model, self, self._operations, self._writer.world_size > 1, undo)
        if self._requests is None:
            self._passes = Passes(model, self._writer, self._operations, undo)
            if hasattr(model, "_get_logits_processor"):
                _generate.watch(model, self._passes, self._writer, undo)

    @property
    def _stack(self) -> str | None:
        if self._is_paused:
            return None
        if self._requests:
            return self._requests.stack if self._requests.spans else None
        return self._passes.stack if self._passes else None

    def _is_skipped(self, name: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in self._skip)

    def _wants(self, name: str) -> bool:
        is_too_fine = self._blocks_only and not _modules.is_coarse(name)
        return not (is_too_fine or self._is_skipped(name) or name in self._written)

    def _keep(self, name: str, value: Tensor) -> None:
        is_wanted = self._wants(name)
        if is_wanted:
            self._declare_precision()
            self._has_recorded = True
        if self._passes:
            self._passes.add(name, value, is_wanted)
        elif is_wanted:
            self._packed().add(name, value)

    def _note(self, text: str) -> None:
        self._writer.note(text)

    def _declare_precision(self) -> None:
        if self._undeclared is not None:
            self._writer.declare(precision(self._undeclared))
            self._undeclared = None


@contextmanager
def capture(
    model: nn.Module | None = None,
    folder: str | os.PathLike[str] | None = None,
    *,
    blocks_only: bool = False,
    skip: Sequence[str] = (),
    packed: bool = False,
    overwrite: bool = False,
    model_name: str | None = None,
    revision: str | None = None,
    engine: str | None = None,
    compute_dtype: Literal["bf16", "f16", "tf32", "f32"] | None = None,
    decoding: Literal["greedy", "sampled", "forced"] | None = None,
    rank: int | None = None,
    world_size: int | None = None,
) -> Iterator[Capture]:
    """Records one run of `model`, or without one what `record` is given. Call it on every rank.

    The trace goes to `folder`, else to `DIFFTEST_TRACE_DIR`, else to `difftest-trace`.
    `blocks_only` leaves out what lies inside blocks, and `skip` the names that match its globs.
    With `packed`, tensors are `[tokens, hidden]` and only passes within `Capture.step` count.
    `overwrite` allows an earlier capture in the folder to be replaced. The rest is metadata,
    which is otherwise taken from the model and the launcher.
    """
    if model is not None:
        if any("_orig_mod" in module._modules for module in model.modules()):
            raise CaptureError("torch.compile cannot be traced: capture the uncompiled model")
        model = _modules.unwrap(model)
        _check_model(model, packed)
    if _active:
        raise CaptureError("a capture is in progress already: end it first")
    own_rank, own_size = _launch.place()
    writer = _launch.begin_run(
        default_folder() if folder is None else Path(folder),
        own_rank if rank is None else rank,
        own_size if world_size is None else world_size,
        overwrite,
    )
    declare_identity(writer, model, model_name, revision)
    writer.declare(
        {
            "engine": engine or f"PyTorch {torch.__version__}",
            "compute_dtype": compute_dtype,
            "decoding": decoding,
        }
    )
    run = Capture(writer, skip, blocks_only, packed)
    run._undeclared = None if compute_dtype else model
    with ExitStack() as undo:
        _active.append(run)
        undo.callback(_active.clear)
        if run._requests:
            undo.callback(run._requests.write, writer)
        if model is not None:
            run._attach(model, undo)
        yield run
    if model is not None and not run._has_recorded:
        raise CaptureError(
            "nothing was recorded: run the model inside the capture, in this process and without "
            "CUDA graphs; with packed=True, put each pass inside step()"
        )
    writer.finish()


def record(name: str, tensor: Any, position: int | None = None) -> None:
    """`Capture.record` on the capture in progress. Outside one it does nothing."""
    for run in _active:
        run.record(name, tensor, position)


def _given(name: str, tensor: Any) -> Tensor:
    """This rank's values of what `record` was given."""
    if not isinstance(tensor, Tensor):
        try:
            is_array = isinstance(tensor, np.ndarray | np.generic)
            value = from_numpy(np.asarray(tensor)) if is_array else torch.as_tensor(tensor)
        except (TypeError, ValueError, RuntimeError) as error:
            raise CaptureError(f"{name} is no tensor or array of numbers: {error}") from error
        if value is None:
            raise CaptureError(f"{name} has a type that a trace cannot hold: convert it to float32")
        return value
    if is_partial(tensor) and not name.endswith(".partial"):
        raise CaptureError(f"{name} has not been reduced yet: record it as {name}.partial")
    for placement in getattr(tensor, "placements", ()):
        if placement.is_shard() and placement.dim % tensor.ndim != tensor.ndim - 1:
            raise CaptureError(
                f"{name} is sharded along axis {placement.dim}: if that is of positions, record "
                "its to_local() with the first of them as position="
            )
    return local(tensor)


def _check_model(model: nn.Module, packed: bool) -> None:
    if any(kind.__module__.startswith("transformers.") for kind in type(model).__mro__):
        _check_transformers(sys.modules["transformers"].__version__)
    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.training and module.p > 0:
            raise CaptureError("dropout is on, which cannot be replayed: call model.eval() first")
    if not packed and not any(_modules.stacks(model)):
        raise CaptureError(
            "no submodule of the model embeds tokens: pass the whole transformers model, with "
            "its head, or pass none and call record()"
        )


def _check_transformers(version: str) -> None:
    first, end = TRANSFORMERS
    if not first <= tuple(map(int, re.findall(r"\d+", version)[:2])) < end:
        raise CaptureError(
            f"transformers {version} cannot be captured: pip install "
            f"'transformers>={first[0]}.{first[1]},<{end[0]}', or pass no model and call record()"
        )
