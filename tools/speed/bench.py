"""Runs difftest and the script, several times each, and checks that they did their work."""

import json
import os
import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .measure import Run, measure

SCRIPT = Path(__file__).with_name("script.py")


class BenchError(Exception):
    """A program gave no result, so its time means nothing."""


@dataclass(frozen=True)
class Figures:
    """The timed runs of one command."""

    runs: list[Run]

    @property
    def seconds(self) -> float:
        return statistics.median(run.seconds for run in self.runs)

    @property
    def peak_bytes(self) -> int:
        return max(run.peak_bytes for run in self.runs)

    @property
    def report(self) -> dict[str, Any]:
        """difftest's result, of the last run."""
        report: dict[str, Any] = json.loads(self.runs[-1].stdout)
        return report

    @property
    def outcome(self) -> str:
        """difftest's verdict and the causes that it gave; all of them, if the runs disagree."""
        outcomes = set()
        for report in (json.loads(run.stdout) for run in self.runs):
            causes = sorted({finding["cause"] for finding in report["findings"]})
            outcomes.add(", ".join([report["verdict"], *causes]))
        return " or ".join(sorted(outcomes))


@dataclass(frozen=True)
class Command:
    words: list[str]
    exit_codes: tuple[int, ...] = (0,)
    """Those that come with a result."""

    def run(self, offline: bool) -> Run:
        environment = os.environ | ({"HF_HUB_OFFLINE": "1"} if offline else {})
        # With no bytecode on disk, Python would compile PyTorch anew in every run.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        run = measure(self.words, environment)
        if run.exit_code not in self.exit_codes or (run.exit_code and not run.stdout):
            name = " ".join(self.words)[:200]
            raise BenchError(f"{name}: exit {run.exit_code}: {run.stderr.strip()[-600:]}")
        return run


def script(model: str, new_tokens: int, prompt: str) -> Command:
    return Command([sys.executable, str(SCRIPT), model, str(new_tokens), prompt])


def script_imports() -> Command:
    """The script up to the end of its imports."""
    return Command([sys.executable, "-c", f"import runpy; runpy.run_path({str(SCRIPT)!r})"])


@dataclass(frozen=True)
class Bench:
    binary: str
    repeats: int

    def difftest(self, model: str, ranks: int, new_tokens: int, *options: str) -> Command:
        words = [self.binary, "layer-by-layer", "--model", model, "--tp", str(ranks)]
        words += ["--max-new-tokens", str(new_tokens), "--device", "cpu", "--format", "json"]
        return Command([*words, *options], exit_codes=(0, 1, 3))

    def judge(self, trace: Path, *options: str) -> Command:
        words = [self.binary, "layer-by-layer", "--trace", str(trace), "--device", "cpu"]
        return Command([*words, "--format", "json", *options], exit_codes=(0, 1, 3))

    def time(self, commands: Sequence[Command]) -> list[Figures]:
        """The commands take turns, so that a slow spell of the machine falls on all alike.

        The warm-up downloads and compiles what is missing. No timed run uses the network.
        """
        for command in commands:
            command.run(offline=False)
        rounds = [[command.run(offline=True) for command in commands] for _ in range(self.repeats)]
        return [Figures(list(runs)) for runs in zip(*rounds, strict=True)]

    def time_once(self, command: Command) -> Figures:
        """For a long run on a seeded model, which has no files to warm up."""
        return Figures([command.run(offline=True)])
