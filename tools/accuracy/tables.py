"""Markdown tables of the results."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf
from typing import Any

from .layouts import TRAITS
from .noise import LOUD
from .rules import RULES
from .runner import Line
from .sites import OPERATIONS

Case = dict[str, Any]
"""One judgement: a view's fields, with those of its run."""
Column = Callable[[list[Case]], object]


def count(test: Callable[[Case], object]) -> Column:
    return lambda cases: sum(bool(test(case)) for case in cases)


def flag(key: str) -> Column:
    return count(lambda case: case[key])


def _breaks(rule: str) -> Column:
    return count(lambda case: rule in case["rules"])


def _at(level: str) -> Column:
    return count(lambda case: case["level"] == level)


def _found_at(kind: str) -> Column:
    def share(cases: list[Case]) -> str:
        there = [case for case in cases if case["settings"]["operation"] == kind]
        return f"{flag('found')(there)}/{len(there)}" if there else ""

    return share


RUNS: dict[str, Column] = {"Runs": len}
INCONCLUSIVE = {"Inconclusive": count(lambda case: case["verdict"] == "inconclusive")}
USUAL = {rule: _breaks(rule) for rule in RULES}
FOUND = {"Found": flag("found"), "Located": flag("located")}
WRONG = {"Wrongly named": flag("wrong_names")}
BEYOND = {"After the last checkpoint": count(lambda case: not case["truth"]["checkpoint"])}
NAMED = {"Named": flag("named"), "Ambiguous": flag("ambiguous")} | WRONG


def table(title: str, groups: dict[str, list[Case]], columns: dict[str, Column]) -> str:
    rows: list[Sequence[object]] = [["", *columns], ["---", *["--:"] * len(columns)]]
    for name, cases in groups.items():
        rows.append([name, *(column(cases) for column in columns.values())])
    body = "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)
    return f"### {title}\n\n{body}\n"


def grouped(cases: list[Case], key: Callable[[Case], str]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return dict(sorted(groups.items()))


def _by_kind(cases: list[Case]) -> dict[str, list[Case]]:
    return grouped(cases, lambda case: case["kind"]) | {"**All**": cases}


def _weights(case: Case) -> str:
    return "real weights" if case["real"] else "seeded weights"


def _by_trait(cases: list[Case]) -> dict[str, list[Case]]:
    """A run counts under each of its layout's traits."""
    groups = {"plain": [case for case in cases if not case["traits"]]}
    groups["pipeline alone"] = [
        c for c in cases if "pipeline" in c["traits"] and c["world_size"] == 1
    ]
    groups |= {trait: [case for case in cases if trait in case["traits"]] for trait in TRAITS}
    groups["two or more"] = [case for case in cases if len(case["traits"]) > 1]
    return {name: some for name, some in groups.items() if some}


def reason(doubt: str) -> str:
    """A doubt's first clause, without the names and numbers that differ from run to run."""
    clause = re.split(r"[.:;](?: |$)", doubt)[0]
    one = r'(?:"[^"]*"|\b[\w*]+(?:\.[\w*]+)+|\blm_head|\b\d+%?)'
    general = re.sub(rf"{one}(?:(?:, | and | to |-){one})*", "…", clause)
    return re.sub(r"\b([Rr]ank|position) …", r"\1s …", general).replace("|", "\\|")


def _healthy(cases: list[Case]) -> Iterator[str]:
    groups = grouped(cases, lambda case: f"{case['source']}, {_weights(case)}")
    groups |= grouped(cases, lambda case: case["settings"]["precision"])
    groups |= grouped(cases, lambda case: f"trace: {case['level']}")
    groups |= grouped(cases, lambda case: f"ranks: {case['world_size']}")
    spans = {"1": (1, 1), "2 to 40": (2, 40), "41 to 511": (41, 511), "512 or more": (512, inf)}
    for span, (low, high) in spans.items():
        groups[f"tokens: {span}"] = [case for case in cases if low <= case["length"] <= high]
    distinct: dict[str, Column] = {"Distinct runs": lambda some: len({c["digest"] for c in some})}
    columns = distinct | {"difftest": flag("found")} | USUAL | INCONCLUSIVE
    yield table("False alarms in healthy runs", groups | {"**All**": cases}, columns)
    columns = RUNS | {"False alarms": flag("found")} | INCONCLUSIVE
    columns["Limited pass"] = count(lambda case: case["verdict"] == "consistent" and case["limits"])
    columns["Set aside"] = flag("set_aside")
    yield table("Healthy runs by layout", _by_trait(cases), columns)
    doubted = [case for case in cases if case["verdict"] == "inconclusive"]
    reasons = sorted({reason(doubt) for case in doubted for doubt in case["doubts"]})
    groups = {one: [c for c in doubted if one in map(reason, c["doubts"])] for one in reasons}
    levels = {level: _at(level) for level in sorted({case["level"] for case in cases})}
    yield table("Inconclusive healthy runs by reason", groups | {"**All**": doubted}, RUNS | levels)


def _catalogue(cases: list[Case]) -> Iterator[str]:
    loud = {case["name"] for case in cases if case["settings"]["times_noise"] > LOUD}

    def group(case: Case) -> str:
        return f"{'above' if case['name'] in loud else 'below'} 10x noise, {case['level']}"

    columns = RUNS | FOUND | NAMED | INCONCLUSIVE | BEYOND | USUAL
    yield table("Catalogue faults", grouped(cases, group), columns)
    above = {"Above 10x noise": count(lambda case: case["name"] in loud)}
    for level, some in grouped(cases, lambda case: case["level"]).items():
        columns = RUNS | above | FOUND | NAMED | INCONCLUSIVE | USUAL
        yield table(f"Catalogue faults by kind, trace: {level}", _by_kind(some), columns)


def _subtle(cases: list[Case]) -> Iterator[str]:
    groups = _by_kind(cases) | grouped(cases, _weights)
    yield table("Subtle faults", groups, RUNS | FOUND | WRONG | INCONCLUSIVE | USUAL)
    sites = {kind: _found_at(kind) for kind in OPERATIONS}
    yield table("Subtle faults found, by site", _by_kind(cases), sites)


def _mutations(cases: list[Case]) -> Iterator[str]:
    yield table("Mutations", _by_kind(cases), RUNS | FOUND | WRONG | INCONCLUSIVE | USUAL)


def _layouts(cases: list[Case]) -> Iterator[str]:
    columns = RUNS | FOUND | WRONG | INCONCLUSIVE
    complete = [case for case in cases if case["level"] == "complete"]
    yield table("Bugs in each layout, trace: complete", _by_kind(complete), columns)
    thinner = [case for case in cases if case["level"] != "complete"]
    groups = grouped(thinner, lambda case: f"trace: {case['level']}") | _by_kind(thinner)
    yield table("Bugs in each layout, thinner traces", groups, columns | BEYOND)


def _quantised(cases: list[Case]) -> Iterator[str]:
    healthy = [case for case in cases if not case["truth"]]
    groups = grouped(healthy, lambda case: f"trace: {case['level']}")
    for key in ("weights", "activations", "cache"):
        groups |= grouped(healthy, partial(_setting, key))
    columns = RUNS | {"False alarms": flag("found")} | INCONCLUSIVE
    yield table("Healthy quantised runs", groups | {"**All**": healthy}, columns)
    faulty = _by_kind([case for case in cases if case["truth"]])
    yield table("Bugs in quantised runs", faulty, RUNS | FOUND | NAMED | INCONCLUSIVE)


def _setting(key: str, case: Case) -> str:
    return f"{key}: {case['settings'][key] or 'not quantised'}"


def _overflow(cases: list[Case]) -> Iterator[str]:
    groups = grouped(cases, lambda case: f"trace: {case['level']}")
    yield table("Overflow of flan-t5-small in f16", groups, RUNS | FOUND | NAMED | INCONCLUSIVE)


def _timing(cases: list[Case]) -> Iterator[str]:
    slowest: dict[str, Column] = {"Seconds": lambda some: f"{max(c['seconds'] for c in some):.1f}"}
    groups = grouped(cases, lambda case: f"{case['kind']}, {case['level']}")
    title = "Diagnosing flan-t5-small with a fault in every block"
    yield table(title, groups, RUNS | {"Named": flag("named")} | slowest)


FAMILIES = {"t5": "T5", "llama": "Llama and Qwen2"}
RENDERERS = {
    "healthy": _healthy,
    "catalogue": _catalogue,
    "subtle": _subtle,
    "mutations": _mutations,
    "layouts": _layouts,
    "quantised": _quantised,
    "overflow": _overflow,
    "timing": _timing,
}


def render(lines: list[Line]) -> str:
    cases = [line | view for line in lines for view in line.get("views", [])]
    parts = []
    for family, title in FAMILIES.items():
        suites = grouped([c for c in cases if c["family"] == family], lambda case: case["suite"])
        parts += [f"## {title}\n"] * bool(suites)
        for suite, tables in RENDERERS.items():
            parts += tables(suites[suite]) if suite in suites else []
    if errors := [line["name"] for line in lines if "error" in line]:
        parts.append(f"Runs with no result: {', '.join(errors)}\n")
    return "\n".join(parts)
