"""Between a tensor as a model has it, and difftest's matrix `[B·T, features]`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .loading import Tokens


@dataclass(frozen=True)
class Layout:
    # The stack whose tokens it runs over.
    sequence: int
    # Those of the batch and the positions, or the one that has both.
    axes: tuple[int, ...]
    features: tuple[int, ...]

    @property
    def width(self) -> int:
        return math.prod(self.features)

    @property
    def order(self) -> tuple[int, ...]:
        """The same for two layouts that a mere reshape leads between."""
        return () if self.axes in ((0,), (0, 1)) else self.axes

    def to_matrix(self, tensor: Tensor) -> Tensor:
        return tensor.movedim(self.axes, tuple(range(len(self.axes)))).reshape(-1, self.width)

    def from_matrix(self, matrix: Tensor, tokens: Tokens) -> Tensor:
        leading = tokens.ids[self.sequence].shape if len(self.axes) == 2 else (-1,)
        tensor = matrix.reshape(*leading, *self.features)
        return tensor.movedim(tuple(range(len(self.axes))), self.axes)


def infer(shapes: list[torch.Size], probes: list[Tokens]) -> Layout | None:
    """From one tensor's shapes in passes of different sizes. `None` unless it is token by token."""
    if len({len(shape) for shape in shapes}) > 1:
        return None
    sizes = list(zip(*shapes, strict=True))
    varying = [axis for axis, size in enumerate(sizes) if len(set(size)) > 1]
    features = tuple(size[0] for axis, size in enumerate(sizes) if axis not in varying)
    for sequence in range(len(probes[0].ids)):
        rows, positions = zip(*(probe.ids[sequence].shape for probe in probes), strict=True)
        both = tuple(probe.ids[sequence].numel() for probe in probes)
        for wanted in ([rows, positions], [both]):
            if sorted(sizes[axis] for axis in varying) == sorted(wanted) and all(features):
                return Layout(sequence, tuple(map(sizes.index, wanted)), features)
    return None
