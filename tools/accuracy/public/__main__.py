"""Judges a set of bugs from public reports, and their healthy twins. Prints a Markdown table."""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ..binary import Difftest, DifftestError
from ..models import Model
from ..traces import Trace
from .causes import CAUSES
from .entries import Entry, checkpoints
from .first import FIRST
from .scores import NAMED, UNNAMED, WRONGLY_NAMED, causes_given, score
from .second import SECOND
from .third import THIRD

SETS = {"first": FIRST, "second": SECOND, "third": THIRD}
COLUMNS = ("Report", "What the engine did", "Verdict", "At first change", "Cause given", "Score")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m accuracy.public", description=__doc__)
    parser.add_argument("set", choices=SETS)
    parser.add_argument("--difftest", type=Path, required=True, metavar="BIN")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the models and the traces")
    parser.add_argument("--only", metavar="REPORT", help="one report, as owner/repo#N")
    parser.add_argument("--twins-only", action="store_true", help="judge no faulty trace")
    return parser


def _judge(difftest: Difftest, model: Model, trace: Trace, folder: Path) -> dict[str, Any]:
    trace.write(folder, checkpoints(trace))
    try:
        return difftest.judge(model, folder).report
    except DifftestError as error:
        print(f"{folder}: {error}", file=sys.stderr)
        return {"verdict": "no result", "findings": []}


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _measure(entries: list[Entry], difftest: Difftest, root: Path, twins_only: bool) -> int:
    columns = (*COLUMNS[: 1 if twins_only else None], "Twin")
    _row(*columns)
    _row(*["---"] * len(columns))
    totals: Counter[str] = Counter()
    twin_verdicts: Counter[str] = Counter()
    for entry in entries:
        folder = root / re.sub(r"[/#]", "-", entry.report)
        twins = entry.run(folder / "model")
        twin = _judge(difftest, twins.model, twins.healthy, folder / "healthy")["verdict"]
        twin_verdicts[twin] += 1
        if twins_only:
            _row(entry.report, twin)
            continue
        report = _judge(difftest, twins.model, twins.faulty, folder / "faulty")
        verdict, findings = report["verdict"], report["findings"]
        located = bool(findings) and findings[0]["checkpoint"] == next(iter(twins.changed()))
        result = score(findings, CAUSES.get(entry.report, ()))
        totals.update({verdict: 1, result: 1, "located": located})
        place = "yes" if located else "no"
        _row(entry.report, entry.sentence, verdict, place, causes_given(findings), result, twin)
    print()
    if not twins_only:
        scores = ", ".join(f"{totals[name]} {name}" for name in (NAMED, UNNAMED, WRONGLY_NAMED))
        found = f"{totals['diverged']} diverged, {totals['located']} at the first change"
        print(f"Of {len(entries)} bugs: {found}; {scores}.")
    print(f"Twins: {', '.join(f'{count} {name}' for name, count in twin_verdicts.items())}.")
    failed = totals[WRONGLY_NAMED] or twin_verdicts["diverged"] or twin_verdicts["no result"]
    return 1 if failed else 0


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    entries = [entry for entry in SETS[args.set] if args.only in (None, entry.report)]
    if not entries:
        parser.error(f"the {args.set} set has no report {args.only}")
    if not args.difftest.is_file():
        parser.error(f"{args.difftest} is no file")
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        difftest = Difftest(args.difftest.resolve())
        return _measure(entries, difftest, args.keep or Path(scratch), args.twins_only)


if __name__ == "__main__":
    sys.exit(main())
