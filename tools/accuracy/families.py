"""How large and how many the runs of each family are."""

from collections.abc import Callable
from dataclasses import dataclass

from .models import FLAN_BASE, FLAN_SMALL, SMOLLM, T5_SMALL

LENGTHS = ((1, 1), (2, 8), (9, 40), (41, 160), (161, 511), (512, 512))


@dataclass(frozen=True)
class Sizes:
    """How large the batches are. The dearer the model, the smaller."""

    lengths: tuple[float, ...]
    """The odds of each of `LENGTHS`, in a healthy run."""
    rows: int
    rows_when_long: int
    steps: int
    long_answers: float = 0
    """The chance that a teacher-forced run has up to 200 steps."""
    faulty_length: int = 32


@dataclass(frozen=True)
class Rounds:
    """How often a suite takes each of its kinds in turn, and when it uses real weights."""

    count: int
    real_every: int
    """In one round of so many."""
    real_stride: int = 1
    """For one of so many kinds of that round."""


@dataclass(frozen=True)
class Family:
    real_models: Callable[[bool], dict[str, int]]
    """The odds of each, given whether a large one may be among them."""
    real_sizes: Sizes
    seeded_sizes: Sizes
    most_ranks: int
    catalogue: Rounds
    subtle: Rounds
    mutations: Rounds
    layouts: Rounds
    seeded_only: tuple[str, ...] = ()
    """The kinds of fault that are never drawn on real weights."""


FAMILIES = {
    "t5": Family(
        lambda large: {FLAN_SMALL: 12, T5_SMALL: 10, FLAN_BASE: int(large)},
        Sizes((5, 20, 65, 7, 1.5, 1.5), rows=4, rows_when_long=1, steps=6),
        Sizes((5, 20, 50, 15, 6, 4), rows=4, rows_when_long=2, steps=12, long_answers=0.1),
        most_ranks=8,
        catalogue=Rounds(5, real_every=5),
        subtle=Rounds(50, real_every=4),
        mutations=Rounds(4, real_every=4),
        layouts=Rounds(20, real_every=20),
    ),
    "llama": Family(
        lambda _large: {SMOLLM: 1},
        Sizes((5, 70, 23.5, 1, 0.25, 0.25), rows=2, rows_when_long=1, steps=3, faulty_length=10),
        Sizes((5, 35, 52, 6, 1, 1), rows=3, rows_when_long=1, steps=6, faulty_length=14),
        most_ranks=9,
        catalogue=Rounds(3, real_every=3, real_stride=4),
        subtle=Rounds(30, real_every=30),
        mutations=Rounds(3, real_every=3, real_stride=6),
        layouts=Rounds(20, real_every=20, real_stride=3),
        # SmolLM2 has no biases, no rope_scaling, some logit above zero, and no factor common to
        # its 9 heads and their 64 channels. Diagnosing a long prompt on it is too dear.
        seeded_only=(
            "column bias dropped",
            "row-bias-repeated, n",
            "row-bias-repeated, n-1",
            "token-selection, padding",
            "wrong-split-axis, head-dim",
            "rope-position, bf16",
            "rope-frequencies, unscaled",
            "missing-bias",
        ),
    ),
}
