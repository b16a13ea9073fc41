"""The work that is measured, and the target that each piece of it has."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from .bench import Bench, Command, Figures, script, script_imports
from .results import Measured, Results, Target, prompts
from .wide import layers, wide

FLAN_BASE = "google/flan-t5-base"
SHORT_PROMPT = "Who is president of united states?"
LONG_PROMPT = " ".join(Path(__file__).with_name("prompt.txt").read_text().split())
BASE_WIDTHS = "seeded:small,d_model=768,heads=12,d_kv=64,d_ff=2048,vocab=32128"
FAULT = "position-bias-offset"
ABOUT = 1.1
"""The slack in "about ten times" and "no more", for the scatter between runs."""


def _ratios(
    work: str, of: str, ours: Figures, base: Figures, time: float, memory: float | None
) -> Results:
    yield Target(work, f"time over {of}", ours.seconds / base.seconds, time)
    yield Target(work, f"memory over {of}", ours.peak_bytes / base.peak_bytes, memory)


def against_script(prompt: str, time: float, memory: float | None, bench: Bench) -> Results:
    ours, theirs, imports = bench.time(
        [
            bench.difftest(FLAN_BASE, 2, 8, "--prompt", prompt),
            script(FLAN_BASE, 8, prompt),
            script_imports(),
        ]
    )
    (generation,) = ours.report["generations"]
    fed, chosen = len(generation["prompt_tokens"]), len(generation["engine"]["tokens"])
    work = f"flan-t5-base, {fed} tokens in, {chosen} out"
    yield Measured(work, "difftest, 2 ranks", ours)
    yield Measured(work, "the script", theirs, None)
    yield Measured(work, "its imports alone", imports, None)
    yield from _ratios(work, "the script's", ours, theirs, time, memory)
    if (rest := theirs.seconds - imports.seconds) > 0:
        yield Target(work, "time over the script's without imports", ours.seconds / rest, None)


def xxl(ranks: int, faulty: bool, bench: Bench) -> Results:
    options = [*prompts(1, 8), "--ignore-eos", *["--inject", FAULT] * faulty]
    figures = bench.time_once(bench.difftest("seeded:flan-t5-xxl", ranks, 2, *options))
    work = f"XXL's shape, {ranks} ranks, {FAULT if faulty else 'healthy'}"
    yield Measured(work, "difftest", figures, f"diverged, {FAULT}" if faulty else "consistent")
    yield Target(work, "time", figures.seconds, 600, " s")
    yield Target(work, "memory", figures.peak_bytes / 1e9, 4, " GB")


def blocks(bench: Bench) -> Results:
    """At a size where weights would dominate memory, if they were all held."""
    counts, options = (6, 60), [*prompts(1, 8), "--ignore-eos"]
    few, many = bench.time(
        [bench.difftest(f"{BASE_WIDTHS},blocks={count}", 2, 2, *options) for count in counts]
    )
    for count, figures in zip(counts, (few, many), strict=True):
        yield Measured(f"flan-t5-base's widths, {count} blocks a stack", "difftest", figures)
    yield from _ratios("60 blocks", "that of 6", many, few, 10 * ABOUT, ABOUT)


def batch(bench: Bench) -> Results:
    """At a size where the rows dominate time, and not the making of weights."""
    counts, model = (8, 80), "seeded:small,d_model=256,d_kv=32,d_ff=1024"
    few, many = bench.time(
        [bench.difftest(model, 2, 4, *prompts(count, 64), "--ignore-eos") for count in counts]
    )
    for count, figures in zip(counts, (few, many), strict=True):
        yield Measured(f"{count} rows of 64 tokens", "difftest", figures)
    yield from _ratios("80 rows", "that of 8", many, few, 10 * ABOUT, None)


def attention(bench: Bench) -> Results:
    tokens, heads = 5000, 16
    model = f"seeded:tiny,heads={heads},d_kv=4,blocks=1"
    figures = bench.time_once(bench.difftest(model, 2, 1, *prompts(1, tokens)))
    work, scores = f"{tokens:,} tokens, {heads} narrow heads", 4 * heads * tokens**2
    yield Measured(work, "difftest", figures)
    quantity = f"memory over all heads' f32 scores ({scores / 1e9:.1f} GB)"
    yield Target(work, quantity, figures.peak_bytes / scores, 1)


def products(bench: Bench) -> Results:
    """A rank's half of flan-t5-base's `wi_0`, for a long prompt, a short one and a cached step."""
    for rows in (512, 8, 1):
        command = Command([bench.binary, "rate", str(rows), "768", "1024"])
        peak, rate = map(float, command.run(offline=True).stdout.split())
        work = f"The engine's [{rows}, 768] by [768, 1024], on one core"
        yield Target(work, "rate", rate / 1e9, None, " GFLOP/s")
        yield Target(work, f"share of the peak of {peak / 1e9:.0f} GFLOP/s", rate / peak, None)


ROWS: dict[str, Callable[[Bench], Results]] = {
    "short": partial(against_script, SHORT_PROMPT, 0.25, None),
    "long": partial(against_script, LONG_PROMPT, 0.35, 0.5),
    "wide": wide,
    "layers": layers,
    "blocks": blocks,
    "batch": batch,
    "attention": attention,
    "products": products,
    "xxl-2": partial(xxl, 2, False),
    "xxl-2-fault": partial(xxl, 2, True),
    "xxl-8": partial(xxl, 8, False),
    "xxl-8-fault": partial(xxl, 8, True),
}
