"""A file that is only appended to, so that a process which is killed leaves all that it wrote.

Each entry is a line of JSON, followed by the bytes of its tensor if it has one.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ._writer import copy


class Spool:
    def __init__(self, path: Path) -> None:
        self._file = path.open("xb")

    def add(self, kind: str, *arguments: Any, tensor: Tensor | None = None) -> None:
        """`arguments` must be plain enough for JSON."""
        layout = None if tensor is None else (str(tensor.dtype).rpartition(".")[2], tensor.shape)
        values = b"" if tensor is None else copy(tensor).flatten().view(torch.uint8).numpy().data
        self._file.write(json.dumps([kind, arguments, layout]).encode() + b"\n")
        self._file.write(values)
        self._file.flush()


def read(path: Path, with_tensors: bool = True) -> Iterator[tuple[str, list[Any]]]:
    """Each entry's kind and arguments, of which its tensor is the last. A torn one is left out."""
    size = path.stat().st_size
    with path.open("rb") as file:
        while (line := file.readline()).endswith(b"\n"):
            kind, arguments, layout = json.loads(line)
            if layout:
                dtype, shape = getattr(torch, layout[0]), layout[1]
                length = math.prod(shape) * dtype.itemsize
                if file.tell() + length > size:
                    return
                if with_tensors:
                    values = torch.frombuffer(bytearray(file.read(length)), dtype=dtype)
                    arguments.append(values.view(shape))
                else:
                    file.seek(length, 1)
            yield kind, arguments
