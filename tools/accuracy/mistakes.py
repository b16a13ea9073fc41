"""What the simulator's subtle faults and mutations have in common."""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from .config import Config
from .scoring import UNEXPLAINED
from .simulator import Bug, Call
from .sites import operation


class InapplicableError(Exception):
    """What was drawn cannot show what the run is for: draw again."""


def require(condition: object) -> None:
    if not condition:
        raise InapplicableError


@dataclass(frozen=True)
class Mistake:
    """A kind of bug. `wrong` draws its size, and is given the same draws on every rank."""

    wrong: Callable[[Call, random.Random], Tensor]
    sites: str
    """A pattern for the checkpoints where it applies."""
    step: str = "compute"
    ranks: Literal["one", "all", "either"] = "either"
    least_ranks: int = 1
    gated: bool | None = None
    """The feed-forward layer that it needs."""
    level: str = "complete"
    single_token: bool = False
    family: str | None = None
    """The only one that it applies to."""
    cause: str = UNEXPLAINED
    """What difftest should call it."""
    setting: str | None = None
    """A pattern for the setting of the config of which it may be just another value."""
    alike: tuple[str, str] | None = None
    """A cause that can compute exactly the same, and a pattern for its mistake where it does."""

    def draw(self, rng: random.Random, config: Config, world_size: int) -> Bug:
        """A bug at a random site. Each kind of operation is as likely as another."""
        require(self.gated in (None, config.gated))
        sites = [name for name in config.checkpoints() if re.search(self.sites, name)]
        kind = rng.choice(sorted({operation(name) for name in sites}))
        site = rng.choice([name for name in sites if operation(name) == kind])
        one = self.ranks == "one" or (self.ranks == "either" and rng.random() < 0.5)
        ranks = (rng.randrange(world_size),) if one else tuple(range(world_size))
        seed = rng.getrandbits(63)
        return Bug(site, self.step, ranks, lambda call: self.wrong(call, random.Random(seed)))
