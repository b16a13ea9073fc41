"""Tries one architecture: is it consistent when healthy, and is a planted error located?"""

import random
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from . import runs, tiny
from .judging import Difftest, Report, is_located, summary

# These are tried with `generate` too.
MIXTURES = ("mixtral", "qwen3_moe", "deepseek_v3", "glm4_moe", "gpt_oss", "qwen3_next")
# The ways to run a model, and their steps of decoding.
WAYS = {"forward": 0, "generate": 3}


def try_type(name: str, difftest: Difftest, work: Path, generates: bool = False) -> Report:
    """A line of results. Its `outcome` is `passed`, `not built`, or the way in which it failed."""
    try:
        model = _runnable(tiny.build(name, work / "model"))
    except Exception as error:
        return {"name": name, "outcome": "not built", "reason": describe(error)}
    ways = WAYS if generates or name in MIXTURES else ["forward"]
    return {"name": name} | try_model(model, difftest, work, ways, name)


def try_model(
    model: Any, difftest: Difftest, work: Path, ways: Iterable[str], seed: str, module: str = ""
) -> Report:
    """Plants the error on `module`, or on one within the blocks that `seed` draws."""
    line: Report = {}
    for label in ways:
        steps = WAYS[label]
        try:
            healthy = runs.trace(model, work / f"{label}-healthy", steps)
            line[f"{label}-healthy"] = result = summary(difftest.judge(healthy))
            if result["verdict"] != "consistent":
                return line | failure(result, "false alarm")
            planted = module or _draw_module(model, healthy, f"{seed} {label}")
            with runs.plant(model.get_submodule(planted)):
                trace = runs.trace(model, work / f"{label}-planted", steps)
            report = difftest.judge(trace)
        except Exception as error:
            return line | {"outcome": "error", "reason": describe(error)}
        line[f"{label}-planted"] = result = summary(report) | {"module": planted}
        if result["verdict"] == "consistent":
            return line | {"outcome": "missed", "reason": f"planted at {planted}"}
        if not is_located(report, trace, planted):
            return line | failure(result, "misplaced")
    return line | {"outcome": "passed"}


def failure(result: Report, if_diverged: str) -> Report:
    if result["verdict"] != "diverged":
        return {"outcome": result["verdict"], "reason": " ".join(map(str, result["doubts"]))}
    planted = f", planted at {result['module']}" if "module" in result else ""
    return {"outcome": if_diverged, "reason": f"first finding at {result['checkpoint']}{planted}"}


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def table(lines: list[Report]) -> str:
    """The counts, and each type that did not pass, in Markdown."""
    counts = Counter(line["outcome"] for line in lines)
    rows = [f"{counts['passed']} of the {len(lines) - counts['not built']} types built pass.", ""]
    rows += ["| Type | Outcome | Reason |", "|---|---|---|"]
    for line in sorted(lines, key=lambda line: (line["outcome"], line["name"])):
        if line["outcome"] != "passed":
            reason = " ".join(line["reason"].split()).replace("|", "\\|")
            rows.append(f"| `{line['name']}` | {line['outcome']} | {reason} |")
    return "\n".join(rows)


@torch.no_grad()
def _runnable(folder: Path) -> Any:
    """The model in bf16, once transformers has shown that it can run that on text."""
    model = tiny.load(folder)
    if not model(**runs.inputs(model), use_cache=False).logits.isfinite().all():
        raise ValueError("its logits are not finite")
    return model


def _draw_module(model: Any, trace: Path, seed: str) -> str:
    modules = dict(model.named_modules())
    names = [name for name, value in runs.read(trace).items() if name in modules and value.any()]
    in_blocks = [x for x in names if any(map(str.isdigit, x.split(".")))]
    if not in_blocks:
        raise ValueError("the capture recorded nothing within its blocks")
    return random.Random(seed).choice(in_blocks)
