"""Runs of the benchmark in which another cause reproduces the wrong tensor too."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

RUNS = {
    "catalogue-1231-98": "one of hundreds of wrong shards fits a slight error by chance",
    "catalogue-1231-179": "a partial norm before cross-attention acts as a scale of its scores",
    "catalogue-1234-182": "a mask that leaves a rank's query no key acts as a dropped rank",
    "catalogue-1234-231": "so it does at two positions",
    "healthy-1235-480": "a thin trace proves one folded norm, and not the next",
    "llama-layouts-1235-90": "an epsilon acts as a partial norm",
    "llama-layouts-1235-163": "in f32, rounding ranks a head of zeros below zeros in a weight",
    "layouts-1232-65": "a residual that is kept apart looks like a stale buffer",
    "llama-catalogue-1232-37": "another request's key that gets no weight acts as a hidden one",
    "llama-catalogue-1236-94": "a hidden key acts as one that is overwritten in the cache",
    "llama-healthy-1236-88": "padded copies of values are as wide as all of their heads",
    "llama-layouts-1231-195": "a deferred reduction looks missing where another bug follows it",
    "llama-layouts-1232-12": "so does one that is small beside the residual",
    "llama-layouts-1232-147": "an update that is never added acts as a cache of zeros",
    "llama-quantised-1232-137": "weights that are never rounded act as another scale",
    "llama-quantised-1232-252": "they are a healthy run's too",
    "llama-quantised-1232-457": "digits that are not recorded act as another rounding of keys",
    "llama-catalogue-2727-67": "a fitted part removes a slight error far from its site",
}


@pytest.mark.skipif("DIFFTEST" not in os.environ, reason="needs the binary in DIFFTEST")
def test_none_is_a_false_alarm_or_wrongly_named():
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
