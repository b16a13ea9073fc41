"""Has difftest judge one run, and makes a line of results of it."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from .arrangement import arranged
from .binary import DifftestError
from .mistakes import InapplicableError
from .rules import broken_rules
from .scoring import UNEXPLAINED, score
from .suites import Draw, Trial

Line = dict[str, Any]


def run(draw: Draw, with_logits: bool = True) -> Line:
    line: Line = {"name": draw.name, "family": draw.family, "suite": draw.suite, "real": draw.real}
    start = sum(os.times()[:4])
    try:
        trial = draw.trial()
        views = [view for view in trial.views if with_logits or view.level != "logits"]
        line |= _judged(draw, replace(trial, views=views or trial.views))
    except (DifftestError, InapplicableError) as error:
        line["error"] = str(error)
    return line | {"cpu_seconds": round(sum(os.times()[:4]) - start, 2)}


def _judged(draw: Draw, trial: Trial) -> Line:
    model, layout = trial.model, trial.layout
    trace = arranged(trial.trace, model.config, layout)
    shown = list({name for view in trial.views for name in view.names})
    broken = broken_rules(model, trial.trace, layout, shown)
    views = []
    for view in trial.views:
        folder = draw.folder / view.level.replace(" ", "-")
        trace.metadata["model"] = model.source
        trace.write(folder, view.names)
        result = view.result or draw.difftest.judge(model, folder)
        (draw.folder / f"{folder.name}.json").write_text(json.dumps(result.report))
        views.append(
            {
                "level": view.level,
                "truth": view.truth and asdict(view.truth),
                "rules": sorted({rule for name in view.names for rule in broken[name]}),
                **asdict(score(result.report, result.seconds, view.truth)),
            }
        )
    batch = trace.batch()
    tokens = {name: ids.tolist() for name, ids in trace.ids.items()}
    identity = [model.name, len(trace.ranks), tokens, trial.settings, repr(layout), sorted(shown)]
    return {
        "kind": trial.kind,
        "source": trial.source,
        "model": model.name,
        "world_size": len(trial.trace.ranks),
        "traits": layout.traits(),
        "layout": {key: value for key, value in asdict(layout).items() if value},
        "rows": len(batch.input_ids),
        "length": batch.input_ids.shape[1],
        "steps": batch.steps,
        "settings": trial.settings,
        "digest": hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16],
        "views": views,
    }


def fails(line: Line) -> bool:
    """Whether a run had a false alarm, a wrong name or no result."""
    return "error" in line or any(
        view["wrong_names"] or (view["found"] and not view["truth"]) for view in line["views"]
    )


def _trouble(view: dict[str, Any]) -> str | None:
    truth = view["truth"]
    if not truth:
        troubles = {"consistent": None, "diverged": "FALSE ALARM"}
        return troubles.get(view["verdict"], view["verdict"])
    if view["wrong_names"]:
        return f"WRONG NAME ({view['wrong_names'][0]})"
    if not view["found"]:
        return f"missed ({view['verdict']})"
    if not view["located"]:
        return "mislocated"
    return None if view["named"] or truth["cause"] == UNEXPLAINED else "not named"


def complaints(line: Line) -> Iterator[str]:
    """A message, with its figures, for each judgement that was not the right one."""
    if "error" in line:
        yield f"{line['name']}: ERROR {line['error']!r}"
    for view in line.get("views", []):
        if trouble := _trouble(view):
            shape = f"{line['rows']}x{line['length']}+{line['steps']}"
            settings = {k: v for k, v in line["settings"].items() if v and k != "options"}
            keys = ("truth", "first", "worst", "doubts", "set_aside")
            details = {key: view[key] for key in keys if view[key]}
            yield (
                f"{line['name']}: {trouble}: {line['kind']}, {view['level']}, {line['model']}, "
                f"tp {line['world_size']}, {shape}\n    {details}\n    {settings | line['layout']}"
            )
