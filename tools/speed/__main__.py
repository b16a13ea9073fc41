"""Times difftest beside the script that it replaces. Exits 1 after a wrong or missing result."""

import argparse
import shutil
import sys
import time

from .bench import Bench, BenchError
from .results import Measured, Target
from .rows import ROWS
from .tables import render


def _row(text: str) -> str:
    if text not in ROWS:
        raise argparse.ArgumentTypeError(f"{text!r}: the rows are {', '.join(ROWS)}")
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 up")
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m speed", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", type=_row, metavar="ROW", help=f"default: {', '.join(ROWS)}")
    add("--difftest", default="difftest", metavar="PATH", help="a release build")
    repeats = "timed runs after the warm-up (default 3); the largest rows run once"
    add("--repeats", type=_count, default=3, metavar="N", help=repeats)
    args = parser.parse_args()
    binary = shutil.which(args.difftest)
    if not binary:
        parser.error(f"cannot run {args.difftest!r}: give the binary's path as --difftest")

    results: list[Measured | Target] = []
    errors = []
    for name in args.rows or ROWS:
        start = time.monotonic()
        try:
            results += ROWS[name](Bench(binary, args.repeats))
        except BenchError as error:
            errors.append(name)
            print(error, file=sys.stderr)
        print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    print(render(results))
    if errors:
        print(f"Rows with no result: {', '.join(errors)}")
    wrong = [row for row in results if isinstance(row, Measured) and not row.is_right]
    return int(bool(errors or wrong))


if __name__ == "__main__":
    sys.exit(main())
