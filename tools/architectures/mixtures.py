"""Healthy runs of mixtures of experts, each drawn from its number, to count false alarms."""

import random
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import torch

from . import parallel, runs, tiny
from .judging import Difftest, Report, summary
from .shrink import Size
from .survey import MIXTURES, failure

FAMILIES = (*MIXTURES, "qwen2_moe", "olmoe", "granitemoe")
# Our own engine has no gpt-oss, whose experts differ, and no Granite.
OWN_FAMILIES = tuple(name for name in FAMILIES if name not in ("gpt_oss", "granitemoe"))
# The numbers of experts, and how many a token takes.
ROUTINGS = ((4, 1), (8, 2), (16, 4), (32, 4), (64, 6), (64, 8), (128, 8))
ROUTERS = {"f32": torch.float32, "bf16": torch.bfloat16}
RUNS = 500


def try_run(name: str, difftest: Difftest, work: Path) -> Report:
    """`name` is the run's number. Each four in a row have every density with every router."""
    number, draw = int(name), random.Random(int(name))
    blocks_only, router = bool(number % 2), list(ROUTERS)[number // 2 % 2]
    experts = draw.choice(["own", "own", "eager", "grouped_mm", "batched_mm"])
    family = draw.choice(OWN_FAMILIES if experts == "own" else FAMILIES)
    size = Size(draw.choice([64, 64, 128]), *draw.choice(ROUTINGS))
    lengths = tuple(draw.randint(3, 32) for _ in range(draw.randint(1, 3)))
    steps = draw.choice([0, 0, 2, 4])

    folder = tiny.build(family, work / "model", size, number)
    attention = draw.choice(["eager", None])
    if experts == "own":
        model = tiny.load(folder, attn_implementation=attention)
        parallel.convert(model, parallel.Plan(router=ROUTERS[router]))
    else:
        model = tiny.load(folder, attn_implementation=attention, experts_implementation=experts)
        for path, module in model.named_modules():
            if path.endswith((".gate", ".router")):
                module.forward = _ProductsIn(ROUTERS[router], module).forward
    trace = runs.trace(model, work / "trace", steps, lengths, number, blocks_only)
    result = summary(difftest.judge(trace))
    is_consistent = result["verdict"] == "consistent"
    return {
        "name": name,
        "trace": "block outputs" if blocks_only else "complete",
        "router": router,
        "family": family,
        "experts": experts,
        "size": vars(size),
        "lengths": lengths,
        "steps": steps,
        "result": result,
    } | ({"outcome": "passed"} if is_consistent else failure(result, "false alarm"))


class _ProductsIn(torch.overrides.TorchFunctionMode):
    """Has a router of transformers give its logits in `dtype`, whichever it uses by itself."""

    def __init__(self, dtype: torch.dtype, router: torch.nn.Module) -> None:
        super().__init__()
        self._dtype, self._forward = dtype, router.forward

    def forward(self, hidden: torch.Tensor) -> Any:
        with self:
            return self._forward(hidden)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            args = [x if x is None else x.to(self._dtype) for x in args]
        return func(*args, **kwargs or {})


def table(lines: list[Report]) -> str:
    """The counts for each kind of run, and each run that was not consistent, in Markdown."""
    kinds = defaultdict(list)
    for line in lines:
        kinds[line["trace"], line["router"]].append(line)
    rows = ["| Trace | Router | Runs | Consistent | False alarms | Inconclusive | Errors |"]
    rows.append("|---" * 7 + "|")
    for kind, group in sorted(kinds.items()):
        counts = Counter(line["outcome"] for line in group)
        cells = [counts[x] for x in ("passed", "false alarm", "inconclusive", "error")]
        rows.append(f"| {' | '.join(map(str, [*kind, len(group), *cells]))} |")
    rows.append("")
    for line in lines:
        if line["outcome"] != "passed":
            rows.append(f"- {line['name']}, {line['family']}: {line['outcome']}; {line['reason']}")
    return "\n".join(rows)
