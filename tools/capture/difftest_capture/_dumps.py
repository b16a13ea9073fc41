"""Reads the tensors of dump files. Nothing in a file is ever run."""

import pickle
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from ._errors import CaptureError
from ._values import from_numpy

SUFFIXES = (".pt", ".pth", ".npz", ".npy", ".safetensors")
MAX_ENTRIES = 1_000_000
MAX_DEPTH = 16
# A view may repeat its stored values, as a mask expanded over a batch does, but only so often.
MAX_REPEATS = 1024


class Dump(NamedTuple):
    # By key. A file of one bare tensor has the key "".
    tensors: dict[str, Tensor]
    # What SGLang saves beside a value, such as its name, rank and layer_id.
    meta: dict[str, str]


def read(path: Path) -> Dump:
    try:
        content = _load(path)
    except pickle.UnpicklingError as error:
        raise CaptureError(
            "it is damaged, or asks to run code or to build objects other than tensors. Nothing "
            "was run. Save plain tensors, or dicts of them"
        ) from error
    except CaptureError:
        raise
    # These loaders raise all manner of exceptions for a damaged file.
    except Exception as error:
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise CaptureError(f"{cause}. Dump it again, as plain tensors") from error
    meta = {}
    if isinstance(content, dict) and content.keys() == {"value", "meta"}:
        if isinstance(content["meta"], dict):
            meta = {str(k): str(v) for k, v in content["meta"].items() if isinstance(v, int | str)}
        content = content["value"]
    return Dump(dict(_flatten(content)), meta)


def _load(path: Path) -> object:
    if path.suffix == ".safetensors":
        tensors = load_file(path)
        with safe_open(path, "pt") as file:
            if "tables" in (file.metadata() or {}):
                raise CaptureError("it is part of a compacted trace: give its folder to --trace")
        return tensors
    if path.suffix == ".npy":
        return from_numpy(np.load(path, allow_pickle=False))
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as arrays:
            return {name: from_numpy(arrays[name]) for name in arrays.files}
    with warnings.catch_warnings(action="ignore"):
        return torch.load(path, map_location="cpu", weights_only=True)


def _flatten(content: object) -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested dicts, lists and tuples, with their keys joined by dots."""
    pending: list[tuple[tuple[str, ...], object]] = [((), content)]
    entries = 0
    while pending:
        keys, value = pending.pop()
        if isinstance(value, Tensor):
            name = ".".join(keys)
            if value.layout != torch.strided or value.is_quantized or value.is_meta:
                raise CaptureError(f"tensor {name!r} is sparse, quantised or empty: save it dense")
            if value.nbytes > MAX_REPEATS * value.untyped_storage().nbytes():
                raise CaptureError(f"tensor {name!r} is a huge view of few values: leave it out")
            yield name, value
        elif isinstance(value, dict | list | tuple):
            entries += len(value)
            if entries > MAX_ENTRIES or len(keys) >= MAX_DEPTH:
                raise CaptureError(
                    f"it has over {MAX_ENTRIES} entries or {MAX_DEPTH} levels: save a flat dict"
                )
            items = value.items() if isinstance(value, dict) else enumerate(value)
            pending += reversed([((*keys, str(key)), item) for key, item in items])
