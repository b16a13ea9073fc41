"""Reads the arguments of a transformers model's pass, and refuses what a trace cannot hold."""

import inspect
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ._errors import CaptureError

CACHES = ("cache", "past_key_values", "cache_params", "state")


def by_name(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs


def cached_positions(given: dict[str, Any], block: int, recorded: int) -> int:
    """The positions before this pass. For recurrent state, the number `recorded` so far."""
    cache = next((given[key] for key in CACHES if given.get(key) is not None), None)
    if cache is None:
        return 0
    lengths = []
    # A hybrid's first layers may be recurrent, or have no cache at all.
    for layer in (block, *range(len(getattr(cache, "layers", ())))):
        with suppress(AttributeError, NotImplementedError, ValueError):
            lengths.append(int(cache.get_seq_length(layer)))
            if lengths[-1]:
                return lengths[-1]
    with suppress(AttributeError, TypeError, ValueError):
        if not cache.has_previous_state():
            return 0
        if not recorded:
            raise CaptureError("recurrent state from outside the capture cannot be traced")
        return recorded
    return 0 if lengths else recorded


def check_text_only(given: dict[str, Any]) -> None:
    """A trace holds tokens and masks, so nothing else may bear on the result."""
    for name, value in given.items():
        if isinstance(value, Tensor) and not ("mask" in name or name.endswith("inputs_embeds")):
            is_signal = value.is_floating_point() and value.ndim > 1
            if is_signal or (name == "token_type_ids" and value.any()):
                raise CaptureError(f"{name} cannot be traced: give the model text alone")


def check_positions(positions: Tensor | None, mask: Tensor | None) -> None:
    if positions is not None and positions.ndim == 2 and mask is not None:
        is_token = mask.bool()
        if ((positions.diff() != 1) & is_token[:, 1:] & is_token[:, :-1]).any():
            raise CaptureError(
                "position_ids that do not count up by one cannot be traced: give each text a row"
            )
