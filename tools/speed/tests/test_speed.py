import json
import os
import sys

import pytest

from speed.bench import Bench, BenchError, Command, Figures
from speed.measure import Run, measure
from speed.results import Measured, Target
from speed.tables import render

HOLD = """
import subprocess, sys, time
held = b"x" * 60_000_000
depth = int(sys.argv[2])
if depth:
    subprocess.run([sys.executable, "-c", sys.argv[1], sys.argv[1], str(depth - 1)])
else:
    time.sleep(0.5)
"""


def test_memory_is_that_of_the_whole_tree(monkeypatch):
    # A child inherits the high-water mark of its parent, which here has loaded PyTorch.
    wait4 = os.wait4
    usage = type("Usage", (), {"ru_maxrss": 0})
    monkeypatch.setattr(os, "wait4", lambda *args: (*wait4(*args)[:2], usage))
    run = measure([sys.executable, "-c", HOLD, HOLD, "2"], os.environ)
    assert 180e6 < run.peak_bytes < 260e6
    assert run.seconds > 0.5


def test_a_program_that_fails_has_no_time():
    with pytest.raises(BenchError, match="exit 1: no model"):
        Bench("", 1).time([Command([sys.executable, "-c", "raise SystemExit('no model')"])])


def test_missed_targets_and_wrong_results_stand_out():
    report = json.dumps({"verdict": "diverged", "findings": [{"cause": "head-order"}]})
    figures = Figures([Run(seconds, 2 * 10**9, 1, report, "") for seconds in (1, 9, 2)])
    targets = [Target("a", "time", 0.3, 0.25), Target("b", "time", 0.2, 0.25)]
    text = render([Measured("a", "difftest", figures), *targets])
    assert "| 2.00 | 1.00 to 9.00 in 3 | 2.00 | **diverged, head-order; expected consistent" in text
    assert "| a | time | 0.30 | 0.25 | **no** |\n| b | time | 0.20 | 0.25 | yes |" in text
