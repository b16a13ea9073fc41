"""The command line. Exits 1 after a false alarm, a wrong name or a run with no result."""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from .binary import Difftest
from .models import Zoo
from .runner import Line, complaints, fails, run
from .suites import SUITES, Draw
from .tables import render

Name = tuple[str, str, int, int]
"""A run's family, suite, seed and index."""
SUITE_NAMES = list(dict.fromkeys(name for suites in SUITES.values() for name in suites))


def _name(text: str) -> Name:
    match = re.fullmatch(r"(?:([a-z]+)-)?([a-z]+)-(\d+)-(\d+)", text)
    if not match or match[2] not in SUITES.get(match[1] or "t5", {}):
        examples = "healthy-1-17 or llama-healthy-1-17"
        raise argparse.ArgumentTypeError(f"{text!r} is no run's name, such as {examples}")
    return match[1] or "t5", match[2], int(match[3]), int(match[4])


def _suite(text: str) -> tuple[str, int | None]:
    match = re.fullmatch(r"([a-z]+)(?:=(\d+))?", text)
    if not match or match[1] not in SUITE_NAMES:
        raise argparse.ArgumentTypeError(f"{text!r}: the suites are {', '.join(SUITE_NAMES)}")
    return match[1], int(match[2]) if match[2] else None


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text!r} is no shard, such as 1/2 or 2/2")
    return int(match[1]) - 1, int(match[2])


def _seed(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 0 up")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m accuracy", description=__doc__)
    add = parser.add_argument
    sizes = "; ".join(
        f"for {family}, " + " ".join(f"{name}={suite.count}" for name, suite in suites.items())
        for family, suites in SUITES.items()
    )
    add("suites", nargs="*", type=_suite, metavar="SUITE[=RUNS]", help=f"default: {sizes}")
    add("--family", choices=list(SUITES), help="default: each; RUNS counts for each family")
    add("--difftest", default="difftest", metavar="PATH", help="the binary to measure")
    add("--seed", type=_seed, default=1, help="decides the seeded models, prompts and faults")
    add("--results", type=Path, metavar="FILE", help="append a JSON line a run; skip those in it")
    add("--shard", type=_shard, default=(0, 1), metavar="I/N", help="do one Nth of the runs")
    add("--seeded-only", action="store_true", help="skip the runs on real weights")
    add("--no-logits", action="store_true", help="do not judge a fault from logits alone as well")
    add("--only", type=_name, action="append", metavar="NAME", help="do just this run")
    add("--keep", type=Path, metavar="DIR", help="keep models, traces and reports here")
    add("--tables", action="store_true", help="run nothing: print the tables of --results")
    return parser


def _selected(args: argparse.Namespace) -> list[Name]:
    if args.only:
        return list(args.only)
    names = [
        (family, name, args.seed, index)
        for family in ([args.family] if args.family else SUITES)
        for name, count in args.suites or dict.fromkeys(SUITE_NAMES).items()
        if (suite := SUITES[family].get(name))
        for index in range(suite.count if count is None else count)
        if not (args.seeded_only and suite.is_real(index))
    ]
    first, stride = args.shard
    return names[first::stride]


def read_lines(path: Path) -> dict[str, Line]:
    """The last line of each run. One that an interruption tore is passed over."""
    lines = {}
    for text in path.read_text().splitlines() if path.exists() else []:
        try:
            line = json.loads(text)
        except json.JSONDecodeError:
            print(f"{path}: skipped a torn line", file=sys.stderr)
            continue
        lines[line["name"]] = {"family": "t5"} | line
    return lines


def append_line(path: Path, line: Line) -> None:
    # One unbuffered write, so that shards can share the file.
    with path.open("a+b", buffering=0) as file:
        file.seek(max(file.tell() - 1, 0))
        torn = file.read(1) not in (b"", b"\n")
        file.write(b"\n" * torn + json.dumps(line).encode() + b"\n")


def _measure(args: argparse.Namespace, difftest: Difftest, folder: Path) -> list[Line]:
    earlier = read_lines(args.results) if args.results and not args.only else {}
    zoo, selected, lines = Zoo(folder / "models"), _selected(args), []
    for family, suite, seed, index in selected:
        draw = Draw(family, suite, seed, index, zoo, difftest, folder)
        line = earlier.get(draw.name)
        if line is None or "error" in line:
            draw.folder.mkdir(parents=True, exist_ok=True)
            line = run(draw, with_logits=not args.no_logits)
            if not args.keep:
                shutil.rmtree(draw.folder)
            if args.results:
                append_line(args.results, line)
            for complaint in complaints(line):
                print(complaint, file=sys.stderr)
        lines.append(line)
        if len(lines) % 50 == 0:
            print(f"{len(lines)} of {len(selected)} runs", file=sys.stderr)
    return lines


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.tables:
        if not args.results:
            parser.error("--tables needs --results")
        lines = list(read_lines(args.results).values())
        lines = [line for line in lines if args.family in (None, line["family"])]
    else:
        binary = shutil.which(args.difftest)
        if not binary:
            parser.error(f"cannot run {args.difftest!r}: give the binary's path as --difftest")
        # The order of a threaded sum varies, and a run must follow from its name.
        torch.set_num_threads(1)
        with tempfile.TemporaryDirectory(prefix="difftest-accuracy-") as scratch:
            lines = _measure(args, Difftest(Path(binary).resolve()), args.keep or Path(scratch))
    if not lines:
        parser.error("there are no runs to score")
    print(render(lines))
    return int(any(map(fails, lines)))


if __name__ == "__main__":
    sys.exit(main())
