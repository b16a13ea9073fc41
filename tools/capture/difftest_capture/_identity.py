"""Tells which model, and which commit of it, a capture is of."""

import json
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from ._values import local
from ._writer import Writer

# Each weight is compared in this many of its first rows and columns, which rank 0 holds.
CORNER = 8


def declare_identity(
    writer: Writer, model: nn.Module | None, name: str | None, revision: str | None
) -> None:
    """Declares `model` and `revision`. Those that the user gave stand."""
    config = None if name else getattr(model, "config", None)
    name = name or getattr(config, "name_or_path", None)
    revision = revision or getattr(config, "_commit_hash", None)
    if name and Path(name).is_dir():
        writer.declare({"model": Path(name).resolve()})
    elif model is None or config is None or revision:
        writer.declare({"model": name or None, "revision": revision})
    elif name and writer.rank == 0:
        # transformers 5 does not keep the commit that it loaded.
        if revision := _cached_commit(model, name):
            writer.declare({"model": name, "revision": revision})
        else:
            doubt = (
                f"The trace names no model, since the hub's cache does not show which commit of "
                f"{name} was loaded: give capture() its revision, or difftest its --model."
            )
            writer.note(doubt)
            warnings.warn(doubt, stacklevel=4)


def _cached_commit(model: nn.Module, name: str) -> str | None:
    """The commit in the hub's cache that is most like the model, in weights and then in config."""
    from huggingface_hub import constants

    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    likeness: dict[Path, tuple[float, float]] = {}
    for config in sorted(snapshots.glob("*/config.json")):
        try:
            share = _share_of_weights(model, config.parent)
            likeness[config.parent] = share, _share_of_settings(model.config, config)
        except (OSError, ValueError, SafetensorError):
            continue
    best = max(likeness.values(), default=(0, 0))
    likest = [snapshot for snapshot in likeness if likeness[snapshot] == best]
    # Commits share the files that they did not change. Other files may differ past the corners.
    files = {frozenset(path.resolve() for path in x.glob("*.safetensors")) for x in likest}
    # Not all need match: the engine may have loaded some wrongly, and that is to be found.
    return likest[0].name if len(files) == 1 and best[0] > 0.5 else None


def _share_of_weights(model: nn.Module, snapshot: Path) -> float:
    weights = {name: local(x) for name, x in model.named_parameters() if not x.is_meta}
    # Some checkpoints, such as gpt2's, hold the model without its head, and so without the prefix.
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    weights |= {name.removeprefix(prefix): x for name, x in weights.items()}
    matches = []
    for path in snapshot.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in weights.keys() & file.keys():
                corner = tuple(slice(min(size, CORNER)) for size in weights[name].shape)
                ours, theirs = weights[name][corner].cpu(), file.get_slice(name)
                if len(theirs.get_shape()) == ours.ndim:
                    matches.append(torch.equal(ours, theirs[corner].to(ours.dtype)))
    return sum(matches) / max(len(matches), 1)


def _share_of_settings(config: Any, path: Path) -> float:
    """Of the model's settings, the share that transformers reads from this file too."""
    ours, theirs = config.to_dict(), type(config).from_dict(json.loads(path.read_bytes())).to_dict()
    return sum(theirs.get(key) == value for key, value in ours.items()) / len(ours)
