"""Follows the passes of a transformers model, whose tensors are `[batch, position, feature]`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import _modules
from ._calls import by_name, cached_positions, check_positions, check_text_only
from ._errors import CaptureError
from ._operations import Operations
from ._slices import UNPLACED, Slices
from ._values import local
from ._writer import LOGITS, Writer, input_names, is_memory


class Passes:
    """Records each pass's tokens, and gives its checkpoints their positions."""

    def __init__(
        self, model: nn.Module, writer: Writer, operations: Operations, undo: ExitStack
    ) -> None:
        self.is_paused = False
        # The length of the last stack's first pass.
        self.prompt = 0
        self._writer, self._operations = writer, operations
        self._stack = ""
        self._rows = self._start = self._length = 0
        self._ends: dict[str, int] = {}
        self._is_generating = self._has_stopped = False
        # The whole model's arguments. A pipeline's later stages have the tokens only there.
        self._call: dict[str, Any] = {}
        self._has_begun = False
        # The names of this pass, those in a layout that is not understood, and cross-attention's.
        self._seen: set[str] = set()
        self._left_out: set[str] = set()
        self._memory: set[str] = set()
        self._slices = Slices(self._write_slice, writer.note)
        operations.listeners.append(self._slices)
        undo.callback(self._slices.end)
        undo.enter_context(model.register_forward_pre_hook(self._begin_model, with_kwargs=True))
        undo.enter_context(model.register_forward_hook(self._end_model, always_call=True))
        stacks = _modules.roles(model)
        is_alone = _modules.is_pretrained(model) and not _modules.is_encoder_decoder(model)
        self._only_stack = next(iter(stacks.items()), None) if is_alone else None
        for name, stack in stacks.items():
            hook = partial(self._begin_stack, name)
            undo.enter_context(stack.register_forward_pre_hook(hook, with_kwargs=True))

    @property
    def stack(self) -> str | None:
        """The stack that is running, or `None` once the rest of the run cannot be traced."""
        return None if self._has_stopped else self._stack

    @property
    def end(self) -> int:
        """The number of positions that were recorded of the last stack."""
        return self._start + self._length

    @contextmanager
    def generating(self) -> Iterator[None]:
        self._is_generating = True
        try:
            yield
        finally:
            self._is_generating = self._has_stopped = False

    def add(self, name: str, value: Tensor, is_wanted: bool) -> None:
        """A tensor that is not wanted may still show where this rank's positions lie."""
        self._slices.sought = None
        value = self._with_rows(value)
        has_rows = value.ndim == 3 and len(value) == self._rows
        length = value.shape[1] if has_rows else -1
        is_first_call = name not in self._seen
        self._seen.add(name)
        if self._is_memory(name, length):
            if self._start == 0 and is_wanted and is_first_call:
                self._writer.write(name, value)
            return
        is_short = 0 <= length < self._length and self._writer.world_size > 1
        if name not in LOGITS and has_rows and (is_short or name in self._slices.names):
            return self._slices.add(name, value, is_wanted)
        if not (is_wanted and is_first_call) or name in self._left_out:
            return
        if name in LOGITS and self._slices.names and length != self._logits_asked_for():
            return self._writer.note(UNPLACED)
        if self._start > 0 and length == self.end and name not in LOGITS:
            # It was computed again for all that is cached, as latent attention's keys are.
            value, length = value[:, self._start :], self._length
        # Decoder-only models compute logits for their last positions alone.
        if 0 < length <= self._length if name in LOGITS else length == self._length:
            self._writer.write(name, value, None if self._stack == "encoder" else self.end - length)
        else:
            # In a later step of one token, it might only look as if it fitted.
            self._left_out.add(name)

    def _with_rows(self, value: Tensor) -> Tensor:
        """`[B, T, F]` for `[B * T, F]`, and for `[B, T, H, D]` or `[B, H, T, D]` if it is clear."""
        if value.ndim == 2 and len(value) == self._rows * self._length:
            return value.reshape(self._rows, self._length, value.shape[1])
        if value.ndim == 4:
            axes = [axis for axis in (1, 2) if value.shape[axis] == self._length]
            if len(axes) == 1 or (axes and self._length == 1):
                return value.movedim(axes[0], 1).flatten(2)
        return value

    def _is_memory(self, name: str, length: int) -> bool:
        """Whether it runs over the encoder's positions, as the keys of cross-attention do."""
        is_first = self._stack == "decoder" and self._start == 0 and name not in LOGITS
        if is_first and length == self._ends["encoder"] != self._length:
            self._memory.add(name)
        return is_memory(name) or name in self._memory

    def _logits_asked_for(self) -> int:
        return min(self._call.get("logits_to_keep") or self._length, self._length)

    def _write_slice(self, name: str, value: Tensor, first: int) -> None:
        self._writer.write(name, value, self._start + first)

    def _begin_model(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        self._call = by_name(model, args, kwargs)
        if self.is_paused:
            return
        if isinstance(self._call.get("logits_to_keep"), Tensor):
            raise CaptureError("logits_to_keep as a tensor cannot be traced: give a number")
        if _modules.is_pretrained(model):
            check_text_only(self._call)
        # A multimodal model embeds the tokens itself, and hands its stack only the embeddings.
        if self._only_stack and getattr(self._call.get("input_ids"), "ndim", 0) == 2:
            self._begin(*self._only_stack, self._call)
            self._has_begun = True

    def _begin_stack(self, stack: str, module: nn.Module, args: Any, kw: dict[str, Any]) -> None:
        if not self._has_begun:
            self._begin(stack, module, by_name(module, args, kw))

    def _end_model(self, *_: object) -> None:
        with self._operations.suspended():
            self._call, self._has_begun = {}, False
            self._slices.end()

    def _begin(self, stack: str, module: nn.Module, given: dict[str, Any]) -> None:
        if self.is_paused or self._has_stopped:
            return
        ids, mask = given.get("input_ids"), given.get("attention_mask")
        shape: tuple[int, ...] = getattr(ids, "shape", ())
        block = _modules.first_block(module)
        if ids is None and (block > 0 or not _modules.has_weights(_modules.embedding(module))):
            # A pipeline's later stage is fed hidden states.
            ids = self._call.get(input_names(stack)[0])
            shape = getattr(given.get("inputs_embeds") if ids is None else ids, "shape", ())[:2]
        if len(shape) != 2:
            raise CaptureError(
                f"{stack} got no input_ids of [batch, position]. inputs_embeds cannot be traced: "
                "pass token ids, and for [tokens] use packed=True"
            )
        if mask is not None and getattr(mask, "ndim", 0) != 2:
            raise CaptureError(
                "a custom attention mask, such as a static cache makes, cannot be traced: pass one "
                "of [batch, position], and use the dynamic cache"
            )
        start = cached_positions(given, block, self._ends.get(stack, 0))
        rows, length = shape
        if self._is_generating and start == 0 and length > self._ends.get(stack, length):
            return self._stop()
        self._check_continues(stack, rows, start)
        if mask is not None:
            mask = mask[:, -length:]
        elif ids is not None:
            mask = torch.ones_like(ids)
        check_positions(given.get("position_ids"), mask)

        self._slices.begin(length)
        self._seen.clear()
        self._stack, self._rows, self._start, self._length = stack, rows, start, length
        self._ends[stack] = self.end
        if start == 0:
            self.prompt = length
        for name, value in zip(input_names(stack), (ids, mask), strict=True):
            if value is not None:
                self._writer.write(name, local(value), start)

    def _stop(self) -> None:
        self._has_stopped = True
        self._writer.note(
            f"Only the first {self.end} positions were recorded. Then generate threw its cache "
            "away and began again, as Phi-3 does on passing original_max_position_embeddings. To "
            "judge later positions, give a prompt that is longer than that."
        )

    def _check_continues(self, stack: str, rows: int, start: int) -> None:
        if stack == "decoder" and "encoder" not in self._ends:
            raise CaptureError("encoder_outputs were made outside the capture: make them inside it")
        if start == 0 and stack in self._ends:
            raise CaptureError(
                f"{stack} ran from position 0 a second time, and a trace holds one run: generate "
                "with use_cache=True, and run warm-up passes before the capture or under paused()"
            )
        if start != self._ends.get(stack, 0):
            raise CaptureError(
                f"the cache of {stack} holds {start} positions, but {self._ends.get(stack, 0)} "
                "were recorded: a cache that was filled earlier, or cropped, cannot be traced"
            )
        if self._rows not in (0, rows):
            raise CaptureError(
                f"the batch went from {self._rows} rows to {rows}, as in beam search or with "
                "num_return_sequences: decode one sequence for each prompt, or use packed=True"
            )
