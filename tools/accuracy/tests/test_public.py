import re

import pytest
import torch

from accuracy.formats import STORAGE
from accuracy.public.__main__ import SETS
from accuracy.public.causes import CAUSES
from accuracy.public.scores import score

ENTRIES = [entry for entries in SETS.values() for entry in entries]


def test_each_set_has_twenty_reports_of_its_own():
    reports = {entry.report for entry in ENTRIES}
    assert all(len(entries) == 20 for entries in SETS.values())
    assert len(reports) == len(ENTRIES)
    assert all(re.fullmatch(r"[\w.-]+/[\w.-]+#\d+", report) for report in reports)
    assert all(entry.sentence.endswith(".") for entry in ENTRIES)
    assert reports >= CAUSES.keys()


# The report is of one constant that an engine does not round.
ROUNDING_ALONE = {"ggml-org/llama.cpp#21451"}


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.report)
def test_a_bug_changes_its_trace_by_more_than_rounding(entry, tmp_path):
    twins = entry.run(tmp_path)
    rounding = torch.finfo(STORAGE[entry.setup.precision]).eps / 2
    assert twins.healthy.is_finite()
    change = max(twins.changed().values())
    assert change > 0
    assert (change > 10 * rounding) == (entry.report not in ROUNDING_ALONE)


@pytest.mark.parametrize(
    ("findings", "expected"),
    [
        ([], "unnamed"),
        ([{"cause": "right"}, {"cause": "unexplained"}], "named"),
        ([{"cause": "unexplained"}, {"cause": "right"}], "unnamed"),
        ([{"cause": "right"}, {"cause": "other"}], "wrongly named"),
        ([{"cause": "ambiguous", "candidates": ["other", "right"]}], "unnamed"),
        ([{"cause": "ambiguous", "candidates": ["other", "third"]}], "wrongly named"),
    ],
)
def test_scores(findings, expected):
    assert score(findings, ("right",)) == expected
