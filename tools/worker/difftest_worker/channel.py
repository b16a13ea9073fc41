"""The pipes to difftest. Each message is a line of JSON, followed by the f32 matrices it lists."""

import json
from typing import Any, BinaryIO

import torch
from torch import Tensor

from .errors import Refusal


class Channel:
    def __init__(self, incoming: BinaryIO, outgoing: BinaryIO) -> None:
        self._incoming, self._outgoing = incoming, outgoing

    def line(self) -> Any:
        """`None` at the end."""
        return json.loads(self._incoming.readline() or "null")

    def matrix(self, shape: list[int]) -> Tensor:
        matrix = torch.empty(shape, dtype=torch.float32, device="cpu")
        self._incoming.readinto(matrix.numpy().data)  # type: ignore[attr-defined]
        return matrix

    def send(self, header: dict[str, Any], matrix: Tensor | None = None) -> None:
        values = None if matrix is None else matrix.to("cpu", torch.float32).contiguous().numpy()
        self._outgoing.write(json.dumps(header).encode() + b"\n")
        if values is not None:
            self._outgoing.write(values.data)
        self._outgoing.flush()

    def need(self, what: dict[str, Any], matrix: Tensor | None = None) -> Tensor:
        """Asks difftest in the midst of its own request. It has all the code for quantisation."""
        # These tensors are none of the model's, and must stay off its tape.
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            self.send({"need": [what, (0, 0) if matrix is None else matrix.shape]}, matrix)
            if (shape := self.line()) is None:
                raise Refusal("difftest could not give what the model needs")
            return self.matrix(shape)
