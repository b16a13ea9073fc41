"""A report's bug beside its healthy twin."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from ..models import Model
from ..traces import Trace, changes
from .engine import Engine
from .setups import Setup


class Runnable(Protocol):
    def __init__(self, model: Model, setup: Setup) -> None: ...

    def run(self) -> Trace: ...


Faulty = TypeVar("Faulty", bound=Runnable)


def checkpoints(trace: Trace) -> list[str]:
    """In execution order."""
    return list(dict.fromkeys(name for recorded in trace.ranks for name in recorded))


@dataclass(frozen=True)
class Twins:
    model: Model
    faulty: Trace
    healthy: Trace

    def changed(self) -> dict[str, float]:
        """The checkpoints that differ, in order, each with its largest relative change on a rank.

        Values that are not finite count as an infinite change. A shard of another width is no
        change by itself.
        """
        found = {}
        for name in checkpoints(self.faulty):
            rank = self.faulty.holders(name)[0]
            if self.faulty.value(rank, name).shape != self.healthy.value(rank, name).shape:
                continue
            if sizes := changes(self.faulty, self.healthy, name).values():
                found[name] = max(math.inf if math.isnan(size) else size for size in sizes)
        return found


@dataclass(frozen=True)
class Entry:
    report: str
    """`owner/repo#N` on GitHub."""
    sentence: str
    setup: Setup
    faulty: type[Runnable]
    healthy: type[Runnable]

    def run(self, folder: Path) -> Twins:
        """Saves the model in `folder`."""
        model = self.setup.save_model(folder, self.report)
        faulty, healthy = (kind(model, self.setup).run() for kind in (self.faulty, self.healthy))
        return Twins(model, faulty, healthy)


class Entries(list[Entry]):
    def add(
        self, report: str, setup: Setup, healthy: type[Runnable] = Engine
    ) -> Callable[[type[Faulty]], type[Faulty]]:
        """Decorates a faulty engine, whose docstring's first paragraph says what it does wrong."""

        def register(faulty: type[Faulty]) -> type[Faulty]:
            sentence = " ".join((faulty.__doc__ or "").split("\n\n")[0].split())
            self.append(Entry(report, sentence, setup, faulty, healthy))
            return faulty

        return register
