"""Runs of the benchmark in which another cause reproduces the wrong tensor too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RUNS = {
    "catalogue-1231-98": "one of hundreds of wrong shards fits a slight error by chance",
    "catalogue-1231-179": "a partial norm before cross-attention acts as a scale of its scores",
    "llama-layouts-1231-195": "a deferred reduction looks missing where another bug follows it",
    "llama-catalogue-2727-67": "a fitted part removes a slight error far from its site",
}


@pytest.mark.skipif("DIFFTEST" not in os.environ, reason="needs the binary in DIFFTEST")
def test_none_is_wrongly_named():
    command = [
        sys.executable,
        "-m",
        "accuracy",
        "--difftest",
        os.environ["DIFFTEST"],
        "--no-logits",
    ]
    command += [f"--only={name}" for name in RUNS]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
