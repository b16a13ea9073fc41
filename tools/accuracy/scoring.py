"""Compares a result of difftest with what is known to be true."""

import re
from dataclasses import dataclass, field
from typing import Any

UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Truth:
    """A bug, as one trace shows it."""

    cause: str
    checkpoint: str | None
    """The first recorded checkpoint at or after it; `None` if it lies after them all."""
    ranks: list[int] | None
    """The ranks whose values it changes there; `None` for a bug that changes only tokens."""
    later: tuple[tuple[str, list[int]], ...] = ()
    """Where that checkpoint is in another form: the next that it changes, which count as well."""
    setting: str | None = None
    """A pattern for the one setting that `config-setting` may rightly be given for."""
    alike: tuple[str, str] | None = None
    """A cause that computes exactly the same, if its mistake matches this pattern."""


@dataclass
class Score:
    verdict: str
    seconds: float
    found: bool
    """The verdict is `diverged`: in a healthy run, a false alarm."""
    located: bool = False
    named: bool = False
    """The first finding has the true cause."""
    ambiguous: bool = False
    """The first finding is `ambiguous`, and the true cause is a candidate."""
    wrong_names: list[str] = field(default_factory=list)
    first: dict[str, Any] | None = None
    """The first finding, in brief."""
    worst: tuple[float, str] | None = None
    """The largest `error_over_noise` of any checkpoint, and where."""
    doubts: list[str] = field(default_factory=list)
    limits: list[str] = field(default_factory=list)
    """Why a pass would be of only a part of the model, or weak."""
    set_aside: list[str] = field(default_factory=list)
    """The checkpoints that difftest took to be in another form."""


def _wrong_name(finding: dict[str, Any], truth: Truth) -> str | None:
    cause, given, candidates = truth.cause, finding["cause"], finding.get("candidates", [])
    for other, pattern in [("config-setting", truth.setting), truth.alike or (None, None)]:
        if given == other and pattern and re.search(pattern, finding["explanation"]["mistake"]):
            return None
    if given in (cause, UNEXPLAINED) or (given == "ambiguous" and cause in candidates):
        return None
    return f"{' or '.join(candidates) or given} at {finding['checkpoint']}"


def score(report: dict[str, Any], seconds: float, truth: Truth | None) -> Score:
    """`truth` is `None` for a healthy run."""
    findings = report["findings"]
    result = Score(report["verdict"], seconds, report["verdict"] == "diverged")
    result.doubts = report["doubts"]
    result.limits = report["coverage"].get("limits", [])
    result.set_aside = report["coverage"].get("set_aside", [])
    figures = [
        (rank["error_over_noise"], checkpoint["name"])
        for checkpoint in report["checkpoints"]
        for rank in checkpoint["ranks"]
        if rank["error_over_noise"] is not None
    ]
    result.worst = max(figures, default=None)
    if findings:
        keys = ("checkpoint", "ranks", "error_over_noise", "cause", "candidates", "symptom")
        result.first = {key: findings[0][key] for key in keys if key in findings[0]}
    if truth is None:
        return result
    if findings:
        first = findings[0]
        if truth.ranks is None:
            result.located = first["checkpoint"] in (truth.checkpoint, "output_ids")
        else:
            place = first["checkpoint"], sorted(first["ranks"])
            result.located = place in ((truth.checkpoint, truth.ranks), *truth.later)
        result.named = first["cause"] == truth.cause
        result.ambiguous = first["cause"] == "ambiguous" and not _wrong_name(first, truth)
        result.wrong_names = [name for f in findings if (name := _wrong_name(f, truth))]
    return result
