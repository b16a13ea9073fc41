"""Has difftest judge a trace, and tells whether it found a planted error where it is."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from . import runs

Report = dict[str, Any]
TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Difftest:
    binary: Path
    python: Path

    def judge(self, trace: Path, *flags: str, reference: str = "transformers") -> Report:
        return self.run("--trace", str(trace), "--reference", reference, *flags)

    def run(self, *arguments: str) -> Report:
        """A run that gives no report has the verdict `error`, with the cause as its doubt."""
        try:
            done = subprocess.run(
                [self.binary, "layer-by-layer", "--format", "json", *arguments],
                capture_output=True,
                text=True,
                timeout=TIMEOUT_SECONDS,
                env=os.environ | {"DIFFTEST_PYTHON": str(self.python)},
            )
            if done.returncode in (0, 1, 3):
                return dict(json.loads(done.stdout))
            cause = f"exit {done.returncode}: {done.stderr.strip()[-400:]}"
        except subprocess.TimeoutExpired:
            cause = f"no result in {TIMEOUT_SECONDS} s"
        return {"verdict": "error", "doubts": [cause], "findings": [], "checkpoints": []}


def summary(report: Report) -> Report:
    """What a line of results keeps of a report."""
    first = report["findings"][0] if report["findings"] else {}
    ranks = [rank for checkpoint in report["checkpoints"] for rank in checkpoint["ranks"]]
    return {
        "verdict": report["verdict"],
        "checkpoint": first.get("checkpoint"),
        "cause": first.get("cause"),
        "doubts": report["doubts"],
        "checkpoints": len(report["checkpoints"]),
        "worst": max((rank.get("error_over_noise") or 0 for rank in ranks), default=0),
    }


def is_located(report: Report, trace: Path, module: str) -> bool:
    """Whether the first finding is at `module`, or where that is no checkpoint at the next one.

    One value may have several names, such as an attention's and its output projection's.
    """
    tensors = runs.read(trace)
    judged = {checkpoint["name"] for checkpoint in report["checkpoints"]}
    planted, is_token = tensors[module], tensors["attention_mask"].bool()
    # Values at padded positions are not judged, and a model may set them to zero on the way.
    at = is_token if planted.shape[:2] == is_token.shape else ...
    alike = (name for name, value in tensors.items() if value.shape == planted.shape)
    names = {name for name in alike if torch.equal(tensors[name][at], planted[at])}
    if names.isdisjoint(judged):
        later = list(tensors)[list(tensors).index(module) :]
        names = {next((name for name in later if name in judged), "")}
    return report["verdict"] == "diverged" and report["findings"][0]["checkpoint"] in names
