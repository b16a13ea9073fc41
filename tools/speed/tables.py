"""Markdown tables of the figures and the targets."""

import os
import platform
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from .results import Measured, Target


def _table(head: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [head, ["---"] * len(head), *rows])


def _measured(row: Measured) -> list[str]:
    figures = row.figures
    times = [run.seconds for run in figures.runs]
    spread = f"{min(times):.2f} to {max(times):.2f} in {len(times)}" if times[1:] else "one run"
    outcome = figures.outcome if row.expected else ""
    if not row.is_right:
        outcome = f"**{outcome}; expected {row.expected}**"
    seconds, memory = f"{figures.seconds:.2f}", f"{figures.peak_bytes / 1e9:.2f}"
    return [row.work, row.program, seconds, spread, memory, outcome]


def _target(target: Target) -> list[str]:
    cells = [target.work, target.quantity, f"{target.value:.2f}{target.unit}"]
    if target.limit is None:
        return [*cells, "", ""]
    met = "yes" if target.value <= target.limit else "**no**"
    return [*cells, f"{target.limit:g}{target.unit}", met]


def machine() -> str:
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    facts = [name[1] if name else platform.machine(), f"{len(os.sched_getaffinity(0))} cores"]
    facts.append(f"Python {platform.python_version()}")
    for package in ("torch", "transformers"):
        facts += [f"{package} {found.version}" for found in metadata.distributions(name=package)]
    # These would hold one side to fewer cores than the other.
    facts += [f"{key}={value}" for key, value in os.environ.items() if key.endswith("_NUM_THREADS")]
    return ", ".join(facts)


def render(results: Sequence[Measured | Target]) -> str:
    figures = _table(
        ["Work", "Program", "Seconds, median", "Range", "Peak GB", "Result"],
        [_measured(row) for row in results if isinstance(row, Measured)],
    )
    targets = _table(
        ["Work", "Quantity", "Measured", "At most", "Met"],
        [_target(row) for row in results if isinstance(row, Target)],
    )
    return f"{machine()}\n\n{figures}\n{targets}"
