"""Draws the runs of each suite. A run follows from its name: `[llama-]SUITE-SEED-INDEX`."""

import contextlib
import math
import random
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from . import hooked, seeded
from .arrangement import arranged, vouched
from .binary import Difftest, RefusedError, Result
from .catalogue import CATALOGUE, TIMED, Fault, Setting
from .families import FAMILIES, LENGTHS, Rounds, Sizes
from .forward import simulate
from .layout_bugs import CATALOGUED, OWN, UNCATALOGUED
from .layouts import PLAIN, RENAMINGS, TRAITS, Layout, draw_layout
from .mistakes import InapplicableError, Mistake, require
from .models import FLAN_SMALL, Model, Zoo, prefix
from .mutations import MUTATIONS
from .noise import times_noise
from .prompts import TEXTURES, Batch, draw_batch
from .quantised import QuantisedModel, QuantisedSimulator, draw_bug, draw_scheme
from .scoring import Truth
from .sites import operation
from .styles import draw_style
from .subtle import SUBTLE
from .traces import Trace, changes, first_change, read_trace, thinned

ATTEMPTS = 200
LEAST_MUTATION = 0.02
"""The relative L2 change that a mutation must make, on each rank that it touches."""

# The source of each of fifty healthy runs, and whether its weights are real.
HEALTHY_MIX = (
    [("transformers", True)] * 6
    + [("simulator", True)] * 7
    + [("engine", True)] * 3
    + [("simulator", False)] * 26
    + [("engine", False)] * 8
)
HEALTHY_LEVELS = {"complete": 8, "hooks": 4, "blocks": 3, "logits": 2, "subset": 3}
PRECISIONS = {"bf16": 12, "f16": 4, "f32": 3, "tf32": 2}
# The odds of each number of traits in a healthy run's layout, from none up.
TRAIT_COUNTS = (8, 6, 3, 2, 0, 0, 1)
ROTARY_TRAITS = ("repeated kv", "permuted qk", "folded scale")
STAGES_ALONE, COMBINED = "pipeline alone", "combined"
THINNED = ("complete", "blocks", "logits")


@dataclass(frozen=True)
class View:
    """The part of a trace that difftest is shown."""

    level: str
    names: list[str]
    truth: Truth | None = None
    result: Result | None = None
    """Where difftest judged it already, as it ran its own engine."""


@dataclass(frozen=True)
class Trial:
    kind: str
    source: str
    model: Model
    trace: Trace
    """As computed: `layout` decides how it is written."""
    views: list[View]
    settings: dict[str, Any]
    layout: Layout = PLAIN


@dataclass
class Draw:
    """The random choices of one run, and what it needs to make them."""

    family: str
    suite: str
    seed: int
    index: int
    zoo: Zoo
    difftest: Difftest
    root: Path
    rng: random.Random = field(init=False)

    def __post_init__(self) -> None:
        self.rng = random.Random(self.name)

    @property
    def name(self) -> str:
        return f"{prefix(self.family)}{self.suite}-{self.seed}-{self.index}"

    @property
    def folder(self) -> Path:
        """For the traces and reports of this run."""
        return self.root / self.name

    @property
    def real(self) -> bool:
        return SUITES[self.family][self.suite].is_real(self.index)

    @property
    def sizes(self) -> Sizes:
        family = FAMILIES[self.family]
        return family.real_sizes if self.real else family.seeded_sizes

    def trial(self) -> Trial:
        """Draws until the run shows what it is for: a fault takes effect, or f16 stays finite."""
        reason = ""
        for _ in range(ATTEMPTS):
            try:
                return SUITES[self.family][self.suite].draw(self)
            except InapplicableError as error:
                reason = str(error) or reason
        raise InapplicableError(f"nothing applied in {ATTEMPTS} draws. {reason}")

    def weighted(self, weights: dict[str, int]) -> str:
        return self.rng.choices(list(weights), list(weights.values()))[0]

    def model(self, large: bool = False) -> Model:
        if not self.real:
            return self.zoo.seeded(self.family, self.seed, self.rng.randrange(seeded.COUNT))
        return self.zoo.real(self.weighted(FAMILIES[self.family].real_models(large)))

    def world_size(self, model: Model, least: int = 1) -> int:
        counts = range(least, min(FAMILIES[self.family].most_ranks, model.config.heads) + 1)
        return self.rng.choices(counts, [3 if count in (2, 4) else 1 for count in counts])[0]

    def short_shape(self, least_rows: int = 1, least_length: int = 6) -> tuple[int, int]:
        """The rows and the length of a faulty run."""
        rows = self.rng.randint(least_rows, min(3, self.sizes.rows) if least_length <= 40 else 1)
        return rows, least_length + self.rng.randint(0, self.sizes.faulty_length - 6)

    def short_batch(self, model: Model) -> Batch:
        rng = self.rng
        rows, length = self.short_shape()
        return draw_batch(rng, model, rows, length, rng.randint(3, 8))

    def any_batch(self, model: Model, cached: bool) -> Batch:
        """Lengths from 1 to 512: mostly short, and in fewer rows when long."""
        rng, sizes = self.rng, self.sizes
        length = rng.randint(*rng.choices(LENGTHS, sizes.lengths)[0])
        rows = rng.randint(1, sizes.rows if length <= 40 else sizes.rows_when_long)
        long_answer = not cached and sizes.long_answers and rng.random() < sizes.long_answers
        steps = rng.randint(13, 200) if long_answer else rng.randint(1, sizes.steps)
        return draw_batch(rng, model, rows, length, steps, self.weighted(TEXTURES))

    def run_engine(self, model: Model, ranks: int, options: list[str]) -> tuple[Trace, Result]:
        folder = self.folder / "engine"
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)
        result = self.difftest.run_engine(model, options, folder)
        return read_trace(folder, ranks), result


def _engine_options(batch: Batch, ranks: int, precision: str, ignore_eos: bool) -> list[str]:
    options = ["--tp", str(ranks), "--dtype", precision]
    options += ["--max-new-tokens", str(batch.steps)]
    if batch.decoder_only and not batch.attention_mask[:, -1].all():
        options += ["--padding", "right"]
    for prompt in batch.prompts():
        options += ["--input-ids", ",".join(map(str, prompt))]
    return options + ["--ignore-eos"] * ignore_eos


def _recorded(model: Model, trace: Trace) -> list[str]:
    return [name for name in model.config.checkpoints() if trace.holders(name)]


def _truth(
    cause: str, site: str, names: list[str], model: Model, twins: tuple[Trace, Trace]
) -> Truth:
    """A bug that begins at `site`, as a trace of only `names` shows it."""
    order = model.config.checkpoints()
    seen = next((name for name in order[order.index(site) :] if name in names), None)
    return Truth(cause, seen, sorted(changes(*twins, seen)) if seen else [])


def healthy(draw: Draw) -> Trial:
    rng, source = draw.rng, _healthy_source(draw.index)[0]
    model, precision = draw.model(large=True), draw.weighted(PRECISIONS)
    level, result = draw.weighted(HEALTHY_LEVELS), None
    require(precision != "tf32" or source == "simulator")
    cached = source == "engine" or (source == "transformers" and rng.random() < 0.5)
    batch, ranks = draw.any_batch(model, cached), draw.world_size(model)
    layout = _healthy_layout(draw, source, model, ranks)
    settings: dict[str, Any]
    if source == "simulator":
        style = draw_style(rng, precision, model.config, model.real)
        trace, settings = simulate(model, batch, ranks, style, layout=layout), asdict(style)
    elif source == "transformers":
        attention = rng.choice(["eager", "sdpa"])
        trace = hooked.record(model, batch, precision, attention, cached)
        settings = {"attention": attention, "generates": cached}
        level = level.replace("complete", "hooks") if rng.random() < 0.5 else level
    else:
        options = _engine_options(batch, ranks, precision, rng.random() < 0.5)
        (trace, result), settings = draw.run_engine(model, ranks, options), {"options": options}
    require(precision != "f16" or trace.is_finite())
    # Dense traces hold narrow values, from which difftest must infer the precision.
    dense = level in ("complete", "hooks")
    if dense and source != "engine" and precision != "tf32" and rng.random() < 0.3:
        trace.metadata.pop("compute_dtype")
        trace.metadata.pop("weight_dtype", None)
    settings |= {"precision": precision, "declared": "compute_dtype" in trace.metadata}
    names = _shown(model, trace, layout, level, rng)
    view = View(level, names, result=result if (level, layout) == ("complete", PLAIN) else None)
    return Trial(source, source, model, trace, [view], settings, layout)


def _traits(family: str) -> list[str]:
    return [trait for trait in TRAITS if family == "llama" or trait not in ROTARY_TRAITS]


def _healthy_layout(draw: Draw, source: str, model: Model, ranks: int) -> Layout:
    # A stream of its own, so that the rest of a run does not depend on the list of traits.
    rng = random.Random(f"{draw.name} layout")
    if source == "simulator":
        (count,) = rng.choices(range(len(TRAIT_COUNTS)), TRAIT_COUNTS)
        traits = rng.sample(_traits(draw.family), count)
    else:
        traits = [trait for trait in RENAMINGS if rng.random() < 0.15]
    return draw_layout(rng, traits, model.config, ranks)


def _shown(model: Model, trace: Trace, layout: Layout, level: str, rng: random.Random) -> list[str]:
    recorded = _recorded(model, trace)
    return vouched(thinned(recorded, level, rng), recorded, model.config, layout)


def _healthy_source(index: int) -> tuple[str, bool]:
    # The stride spreads the sources, so that a short slice has some of each.
    return HEALTHY_MIX[index * 19 % len(HEALTHY_MIX)]


def _simulated(
    draw: Draw, mistakes: dict[str, Mistake], precision: str, least_change: float
) -> Trial:
    kind = list(mistakes)[draw.index % len(mistakes)]
    rng, mistake, model = draw.rng, mistakes[kind], draw.model()
    ranks = draw.world_size(model, mistake.least_ranks)
    bug = mistake.draw(rng, model.config, ranks)
    batch = draw_batch(rng, model, 1, 1, 1) if mistake.single_token else draw.short_batch(model)
    style = draw_style(rng, precision, model.config, model.real)
    trace = simulate(model, batch, ranks, style, bug)
    twin = simulate(model, batch, ranks, style)
    sizes = changes(trace, twin, bug.site).values()
    require(sizes and min(sizes) >= least_change)
    require(precision != "f16" or (twin.is_finite() and trace.is_finite()))
    names = thinned(model.config.checkpoints(), mistake.level, rng)
    truth = _truth(mistake.cause, bug.site, names, model, (trace, twin))
    view = View(mistake.level, names, replace(truth, setting=mistake.setting, alike=mistake.alike))
    where = {"site": bug.site, "operation": operation(bug.site), "change": max(sizes)}
    return Trial(kind, "simulator", model, trace, [view], where | asdict(style))


def subtle(mistakes: dict[str, Mistake], draw: Draw) -> Trial:
    return _simulated(draw, mistakes, "bf16", least_change=0)


def mutations(mistakes: dict[str, Mistake], draw: Draw) -> Trial:
    return _simulated(draw, mistakes, draw.weighted(PRECISIONS), LEAST_MUTATION)


def _layout_truth(
    cause: str, names: list[str], other_forms: set[str], twins: tuple[Trace, Trace]
) -> Truth:
    """The first of `names` that a bug changes, and the next up to one in the model's own form."""
    places = []
    for name in names:
        if ranks := sorted(changes(*twins, name)):
            places.append((name, ranks))
            if name not in other_forms:
                break
    return Truth(cause, *places[0], tuple(places[1:])) if places else Truth(cause, None, [])


def _layout_bug(draw: Draw, layout: Layout) -> tuple[str, Mistake]:
    own = {name: bug for trait in layout.traits() for name, bug in OWN.get(trait, {}).items()}
    (bugs,) = draw.rng.choices([UNCATALOGUED, CATALOGUED, own], [4, 1, 2 * bool(own)])
    fitting = [name for name, bug in bugs.items() if bug.family in (None, draw.family)]
    name = draw.rng.choice(fitting)
    return name, bugs[name]


def layouts(kinds: list[str], draw: Draw) -> Trial:
    """A correct layout with a bug in it, judged from the complete trace and from a thinner one."""
    rng, kind, model = draw.rng, kinds[draw.index % len(kinds)], draw.model()
    config, precision = model.config, draw.weighted(PRECISIONS)
    ranks = 1 if kind == STAGES_ALONE else draw.world_size(model, 1 + (kind == "pipeline"))
    traits = ["pipeline" if kind == STAGES_ALONE else kind]
    if kind == COMBINED:
        traits = rng.sample(_traits(draw.family), rng.randint(2, 5))
    layout = draw_layout(rng, traits, config, ranks)
    require(len(layout.traits()) == len(traits))
    name, mistake = _layout_bug(draw, layout)
    require(ranks >= mistake.least_ranks)
    bug, batch = mistake.draw(rng, config, ranks), draw.short_batch(model)
    style = draw_style(rng, precision, config, model.real)
    trace, twin = (simulate(model, batch, ranks, style, one, layout) for one in (bug, None))
    twins = arranged(trace, config, layout), arranged(twin, config, layout)
    site = first_change(*twins, config.checkpoints())
    sizes = changes(*twins, site).values() if site else []
    # One that reaches only padding, or positions that its rank drops, is no bug.
    require(sizes and min(sizes) >= LEAST_MUTATION and changes(*twins, "lm_head"))
    require(precision != "f16" or (twin.is_finite() and trace.is_finite()))
    other_forms, views = layout.other_forms(config) | set(layout.stand_ins(config)), []
    for level in ("complete", rng.choice(["hooks", "hooks", "blocks", "logits"])):
        names = _shown(model, trace, layout, level, rng)
        truth = _layout_truth(mistake.cause, names, other_forms, twins)
        views.append(
            View(level, names, replace(truth, setting=mistake.setting, alike=mistake.alike))
        )
    where = {"bug": name, "site": bug.site, "change": max(sizes)}
    return Trial(kind, "simulator", model, trace, views, where | asdict(style), layout)


def _injected(
    draw: Draw, fault: Fault, model: Model, ranks: int, options: list[str], inject: str
) -> Trial:
    """Runs the engine with a fault and without: where they first differ is the fault's site."""
    try:
        trace, result = draw.run_engine(model, ranks, [*options, "--inject", inject])
    except RefusedError as error:
        raise InapplicableError(f"{inject}: {error}") from error
    twin, _ = draw.run_engine(model, ranks, options)
    require(twin.is_finite())
    recorded = _recorded(model, trace)
    if fault.cause == "token-selection":
        require(trace.ids["output_ids"].tolist() != twin.ids["output_ids"].tolist())
        levels, site = [level for level in THINNED if level != "blocks"], None
    else:
        levels, site = list(THINNED), first_change(trace, twin, recorded)
        require(site)
    views = []
    for level in levels:
        names = thinned(recorded, level, draw.rng)
        truth = (
            _truth(fault.cause, site, names, model, (trace, twin))
            if site
            else Truth(fault.cause, "lm_head", None)
        )
        timed_alone = level != "complete" or draw.suite == "timing"
        views.append(View(level, names, truth, None if timed_alone else result))
    size = times_noise(model, trace, twin, site) if site else math.inf
    settings = {"inject": inject, "site": site, "times_noise": size, "options": options}
    return Trial(fault.kind, "engine", model, trace, views, settings)


def catalogue(faults: list[Fault], draw: Draw) -> Trial:
    rng, fault, model = draw.rng, faults[draw.index % len(faults)], draw.model()
    ranks = draw.world_size(model, fault.least_ranks)
    rows, length = draw.short_shape(fault.least_rows, fault.least_length)
    inject = fault.draw(Setting(rng, model.config, ranks, rows, length))
    batch = draw_batch(rng, model, rows, length, fault.least_steps + rng.randint(0, 3))
    precision = draw.weighted({"bf16": 8, "f32": 1, "f16": int(not model.real)})
    options = _engine_options(batch, ranks, precision, ignore_eos=True)
    return _injected(draw, fault, model, ranks, options, inject)


def quantised(draw: Draw) -> Trial:
    """Five of six runs are healthy."""
    rng, precision = draw.rng, draw.weighted({"bf16": 12, "f16": 4, "f32": 2})
    scheme = draw_scheme(rng, precision)
    model = QuantisedModel(draw.model(), scheme, draw.folder / "model")
    ranks, batch = min(draw.world_size(model), 4), draw.short_batch(model)
    style = draw_style(rng, precision, model.config, model.real)
    settings = asdict(scheme) | asdict(style)
    twin = QuantisedSimulator(scheme, model, batch, ranks, style).run()
    require(twin.is_finite())
    if draw.index % 6 < 5:
        level = draw.weighted({"complete": 12, "hooks": 3, "blocks": 3, "logits": 2})
        view = View(level, _shown(model, twin, PLAIN, level, rng))
        return Trial("healthy", "simulator", model, twin, [view], settings)
    kind, cause, bug = draw_bug(rng, model, scheme, ranks)
    trace = QuantisedSimulator(scheme, model, batch, ranks, style, bug).run()
    require(trace.is_finite() and min(changes(trace, twin, bug.site).values(), default=0) > 0.01)
    names = model.config.checkpoints()
    view = View("complete", names, _truth(cause, bug.site, names, model, (trace, twin)))
    return Trial(kind, "simulator", model, trace, [view], settings | {"site": bug.site})


def overflow(draw: Draw) -> Trial:
    """flan-t5-small in f16, which leaves that range with nothing injected."""
    model = draw.zoo.real(FLAN_SMALL)
    ranks = draw.world_size(model)
    options = _engine_options(draw.short_batch(model), ranks, "f16", ignore_eos=True)
    trace, result = draw.run_engine(model, ranks, options)
    require(not trace.is_finite())
    views = []
    for level in THINNED:
        names = thinned(_recorded(model, trace), level, draw.rng)
        seen = next(filter(trace.not_finite, names), None)
        truth = Truth("overflow", seen, trace.not_finite(seen) if seen else [])
        views.append(View(level, names, truth, result if level == "complete" else None))
    return Trial("overflow", "engine", model, trace, views, {"options": options})


def timing(draw: Draw) -> Trial:
    """flan-t5-small on two ranks, with a fault in every block."""
    cause, model = TIMED[draw.index % len(TIMED)], draw.zoo.real(FLAN_SMALL)
    options = _engine_options(draw_batch(draw.rng, model, 1, 24, 8), 2, "bf16", ignore_eos=True)
    return _injected(draw, Fault(cause), model, 2, options, cause)


@dataclass(frozen=True)
class Suite:
    draw: Callable[[Draw], Trial]
    count: int
    """The number of runs, unless another is asked for."""
    is_real: Callable[[int], bool]
    """Whether the run of this index uses real weights."""


def _suites(family: str) -> dict[str, Suite]:
    plan = FAMILIES[family]

    def suite(draw: Callable[[Draw], Trial], kinds: list[str], rounds: Rounds) -> Suite:
        def is_real(index: int) -> bool:
            turn, kind = divmod(index, len(kinds))
            due = turn % rounds.real_every == 1 and kind % rounds.real_stride == 0
            return due and kinds[kind] not in plan.seeded_only

        return Suite(draw, len(kinds) * rounds.count, is_real)

    faults = [fault for fault in CATALOGUE if fault.family in (None, family)]
    small, large = (
        {kind: mistake for kind, mistake in mistakes.items() if mistake.family in (None, family)}
        for mistakes in (SUBTLE, MUTATIONS)
    )
    kinds = [STAGES_ALONE, *_traits(family), COMBINED]
    return {
        "healthy": Suite(healthy, 1000, lambda index: _healthy_source(index)[1]),
        "catalogue": suite(partial(catalogue, faults), [f.kind for f in faults], plan.catalogue),
        "subtle": suite(partial(subtle, small), list(small), plan.subtle),
        "mutations": suite(partial(mutations, large), list(large), plan.mutations),
        "layouts": suite(partial(layouts, kinds), kinds, plan.layouts),
    }


SUITES = {
    "t5": _suites("t5")
    | {
        "overflow": Suite(overflow, 3, lambda _index: True),
        "timing": Suite(timing, len(TIMED), lambda _index: True),
    },
    "llama": _suites("llama") | {"quantised": Suite(quantised, 600, lambda _index: False)},
}
"""By family, then by name."""
