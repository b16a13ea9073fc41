"""What a row of the benchmark gives, and the prompts that it takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from random import Random

from .bench import Figures


@dataclass(frozen=True)
class Measured:
    work: str
    program: str
    figures: Figures
    expected: str | None = "consistent"
    """The outcome that difftest must give; `None` for another program."""

    @property
    def is_right(self) -> bool:
        return self.expected is None or self.figures.outcome == self.expected


@dataclass(frozen=True)
class Target:
    work: str
    quantity: str
    value: float
    limit: float | None
    """`None` for a figure that is only reported."""
    unit: str = ""


Results = Iterator[Measured | Target]


def prompts(rows: int, length: int) -> list[str]:
    rng = Random(0)
    texts = [",".join(str(rng.randrange(3, 256)) for _ in range(length)) for _ in range(rows)]
    return [word for prompt in texts for word in ("--input-ids", prompt)]
