"""Tries the transformers reference. Exits 1 after a false alarm, or if under 90% pass."""

import argparse
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

from . import mixtures, survey, tiny, warm
from .judging import Difftest, Report

REAL = ("openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct")
SUITES = {
    "causal": tiny.CAUSAL,
    "seq2seq": tiny.SEQ2SEQ,
    "mixtures": [str(number) for number in range(mixtures.RUNS)],
    "real": REAL,
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m architectures", description=__doc__)
    add = parser.add_argument
    add("suite", nargs="?", choices=list(SUITES), default="causal")
    add("names", nargs="*", help="model types, numbers of runs or hub ids; default: all")
    add("--difftest", type=Path, default=Path(__file__).parents[2] / "target/release/difftest")
    add("--generate", action="store_true", help="try every type with generate too")
    add("--results", type=Path, help="a file of JSON lines to add to; what is in it is not rerun")
    add("--retry", action="store_true", help="rerun what --results holds as not passed")
    add("--keep", type=Path, help="a folder for the models and traces of what does not pass")
    return parser


def _try(options: argparse.Namespace, name: str, difftest: Difftest, work: Path) -> Report:
    if options.suite == "mixtures":
        return mixtures.try_run(name, difftest, work)
    if options.suite == "real":
        return {"name": name} | survey.try_model(tiny.load(name), difftest, work, survey.WAYS, name)
    return survey.try_type(name, difftest, work, options.generate)


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    names = options.names or SUITES[options.suite]
    if options.suite != "real" and (unknown := set(names) - set(SUITES[options.suite])):
        parser.error(f"the suite {options.suite} has no {', '.join(sorted(unknown))}")
    if not options.difftest.is_file():
        parser.error(f"{options.difftest} is no file: build it, or give --difftest")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    lines: dict[str, Report] = {}
    if options.results and options.results.exists():
        lines = {x["name"]: x for x in map(json.loads, options.results.read_text().splitlines())}
    with warm.python() as python, tempfile.TemporaryDirectory() as scratch:
        difftest = Difftest(options.difftest.absolute(), python)
        for name in names:
            if name in lines and (lines[name]["outcome"] == "passed" or not options.retry):
                continue
            # A trace names its model's folder, so what is kept must stay where it was made.
            work = Path(options.keep or scratch, f"{options.suite}-{name.replace('/', '--')}")
            shutil.rmtree(work, ignore_errors=True)
            line = lines[name] = _try(options, name, difftest, work)
            print(name, line["outcome"], line.get("reason", ""), file=sys.stderr)
            if options.results:
                with options.results.open("a") as file:
                    print(json.dumps(line), file=file)
            if line["outcome"] == "passed" or not options.keep:
                shutil.rmtree(work, ignore_errors=True)

    chosen = [lines[name] for name in names]
    print((mixtures if options.suite == "mixtures" else survey).table(chosen))
    outcomes = [line["outcome"] for line in chosen if line["outcome"] != "not built"]
    return int("false alarm" in outcomes or outcomes.count("passed") < max(1, 0.9 * len(outcomes)))


if __name__ == "__main__":
    sys.exit(main())
