"""The rows at the widths of Llama 3. Each runs once, since each takes a minute or more."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from .bench import Bench, Command
from .results import Measured, Results, Target, prompts

SCRIPT = [sys.executable, str(Path(__file__).with_name("wide_script.py"))]
TOKENS = 2048
FAULT = "gate-up-swapped"


def _keep_block_outputs(trace: Path, thinned: Path) -> Path:
    # PyTorch stays out of this process, whose size every child's peak would inherit.
    script = Path(__file__).with_name("block_outputs.py")
    Command([sys.executable, str(script), str(trace), str(thinned)]).run(offline=True)
    return thinned


def wide(bench: Bench) -> Results:
    """The traces are of difftest's engine on two ranks. Only judging them is timed."""
    with TemporaryDirectory() as scratch:
        root, ids = Path(scratch), prompts(1, TOKENS)
        model = str(root / "model")
        Command([*SCRIPT, model, "-"]).run(offline=True)

        def record(name: str, tokens: list[str], *options: str) -> Path:
            saved = ["--save-trace", str(root / name)]
            bench.difftest(model, 2, 1, *tokens, *saved, *options).run(offline=True)
            return root / name

        complete = record("complete", ids)
        faulty = record("faulty", ids, "--inject", f"{FAULT}@model.layers.1")
        tenth = record("tenth", prompts(1, TOKENS // 10))
        work = f"Two blocks of Llama 3 8B's widths, {TOKENS:,} tokens"
        script = bench.time_once(Command([*SCRIPT, model, ids[1], "float32", "bfloat16"]))
        yield Measured(work, "the script", script, None)
        half = bench.time_once(Command([*SCRIPT, model, ids[1], "float32"]))
        yield Measured(work, "its f32 pass alone", half, None)

        blocks = _keep_block_outputs(complete, root / "blocks")
        with_fault = _keep_block_outputs(faulty, root / "faulty-blocks")
        runs = [
            ("complete", complete, [], "consistent", 0.6),
            ("block outputs", blocks, [], "consistent", 2),
            (f"block outputs, {FAULT}", with_fault, [], f"diverged, {FAULT}", 4),
            ("complete, by transformers", complete, ["--reference=transformers"], "consistent", 3),
        ]
        for name, trace, options, expected, limit in runs:
            figures = bench.time_once(bench.judge(trace, *options))
            yield Measured(work, f"difftest, {name}", figures, expected)
            yield Target(name, "time over the script's", figures.seconds / script.seconds, limit)
            yield Target(name, "time over two f32 passes", figures.seconds / half.seconds / 2, None)
            if name == "complete":
                yield Target(name, "memory", figures.peak_bytes / 1e9, 1.5, " GB")
                short = bench.time_once(bench.judge(tenth)).seconds
                yield Target(name, "time over a tenth of the tokens", figures.seconds / short, 10)


def layers(bench: Bench) -> Results:
    options = [*prompts(1, 128), "--ignore-eos"]
    chosen, alone = (
        bench.time_once(bench.difftest(f"seeded:llama-3-70b{blocks}", 8, 1, *options, *more))
        for blocks, more in (("", ["--layers", "0,40,79"]), (",blocks=3", []))
    )
    work = "Llama 3 70B's shape, 8 ranks, 128 tokens"
    yield Measured(work, "difftest, three blocks by --layers", chosen)
    yield Measured(work, "difftest, a model of three blocks", alone)
    yield Target("--layers", "time over three blocks'", chosen.seconds / alone.seconds, 1.2)
    yield Target("--layers", "memory", chosen.peak_bytes / 1e9, 4, " GB")
