import contextlib
import re
from pathlib import Path
from random import Random

import pytest
import torch

from accuracy import hooked
from accuracy.binary import Difftest
from accuracy.catalogue import CATALOGUE, Setting
from accuracy.config import GROUPED
from accuracy.forward import simulate
from accuracy.layouts import PLAIN
from accuracy.mistakes import InapplicableError
from accuracy.mutations import MUTATIONS
from accuracy.prompts import draw_batch
from accuracy.styles import Style, draw_style
from accuracy.subtle import SUBTLE
from accuracy.suites import FAMILIES, Draw
from accuracy.traces import changes, first_change, read_trace, thinned


def distance(config, trace, other, name):
    """Relative L2 distance of a trace, its shards joined, from a one-rank trace."""
    counted, right = other.counted(name), other.value(0, name)
    values = [trace.value(rank, name) for rank in trace.holders(name)]
    if name.endswith(GROUPED):
        shards = [PLAIN.kv_heads(config, len(values), r)[0] for r in trace.holders(name)]
        right = torch.cat([shard.of(right, 2) for shard in shards], -1)
    value = values[0] if values[0].shape == right.shape else torch.cat(values, dim=-1)
    return float((value - right)[counted].norm() / right[counted].norm())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("number", [4, 5, 6, 7])
@pytest.mark.parametrize("generates", [False, True])
def test_the_simulator_on_uneven_shards_matches_transformers(zoo, family, number, generates):
    model = zoo.seeded(family, 0, number)
    batch = draw_batch(Random(number), model, rows=3, length=150, steps=20)
    theirs = hooked.record(model, batch, "f32", "eager", generates)
    ours = simulate(model, theirs.batch(), 4, Style("f32"))
    names = thinned(model.config.checkpoints(), "no partials", Random(0))
    assert set(theirs.ranks[0]) == set(names)
    assert max(distance(model.config, ours, theirs, name) for name in names) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_every_style_computes_the_same_function(zoo, family):
    model, rng = zoo.seeded(family, 0, 7 if family == "llama" else 5), Random(0)
    batch = draw_batch(rng, model, rows=2, length=70, steps=5)
    exact = simulate(model, batch, 1, Style("f32"))
    for _ in range(40):
        style = draw_style(rng, "f32", model.config, real=False)
        trace = simulate(model, batch, 5, style)
        assert distance(model.config, trace, exact, "lm_head") < 1e-3, style


@pytest.mark.parametrize(
    "choice",
    [
        {"norm": "fused"},
        {"norm": "rounded rsqrt"},
        {"norm": "primitive"},
        {"attention": "fused"},
        {"attention": "flash"},
        {"attention": "primitive"},
        {"activation": "fused"},
        {"activation": "primitive"},
        {"reduce": "f32"},
        {"reduce": "f32 partials"},
        {"order": "shuffled"},
        {"order": "tree"},
        {"order": "ring"},
        {"order": "own on each rank"},
        {"split_k": 8, "narrow_split_k": True},
        {"f32_weights": ("wo",)},
        {"f32_residual": True},
        {"f32_wo": True},
        {"continues_from_f32": True},
    ],
    ids=str,
)
def test_each_style_rounds_differently_and_only_a_little(zoo, choice):
    assert 0 < first_difference(zoo.seeded("t5", 0, 5), choice) < 0.05


@pytest.mark.parametrize(
    "choice",
    [
        {"rotation": "in attention"},
        {"rotation": "fused"},
        {"rotation": "narrow table"},
        {"scales_queries": True},
        {"activation": "fused"},
        {"activation": "primitive"},
        {"fused_bias": False},
        {"f32_weights": ("down_proj",)},
    ],
    ids=str,
)
def test_so_does_each_style_of_a_llama(zoo, choice):
    assert 0 < first_difference(zoo.seeded("llama", 0, 7), choice) < 0.05


def first_difference(model, choice):
    batch = draw_batch(Random(0), model, rows=2, length=40, steps=3)
    usual = simulate(model, batch, 4, Style("bf16"))
    other = simulate(model, batch, 4, Style("bf16", **choice))
    site = first_change(other, usual, model.config.checkpoints())
    return max(changes(other, usual, site).values())


@pytest.mark.parametrize(
    ("family", "suite", "index"),
    [
        (family, suite, index)
        for family in FAMILIES
        for suite, mistakes in (("subtle", SUBTLE), ("mutations", MUTATIONS))
        for index in range(sum(one.family in (None, family) for one in mistakes.values()))
    ],
)
def test_a_bug_first_shows_where_its_truth_says(zoo, tmp_path, family, suite, index):
    trial = Draw(family, suite, 0, index, zoo, Difftest(Path()), tmp_path).trial()
    style = Style(**{key: trial.settings[key] for key in Style.__dataclass_fields__})
    twin = simulate(trial.model, trial.trace.batch(), len(trial.trace.ranks), style)
    (view,) = trial.views
    assert first_change(trial.trace, twin, view.names) == view.truth.checkpoint
    assert view.truth.ranks


@pytest.mark.parametrize("family", FAMILIES)
def test_every_catalogued_fault_is_drawn_in_the_words_of_the_manual(zoo, family):
    manual = (Path(__file__).parents[3] / "docs/faults.md").read_text()
    configs = [zoo.seeded(family, 0, number).config for number in range(8)]
    for fault in (fault for fault in CATALOGUE if fault.family in (None, family)):
        rng, drawn = Random(0), []
        for config in configs * 25:
            with contextlib.suppress(InapplicableError):
                drawn.append(fault.draw(Setting(rng, config, ranks=2, rows=2, length=8)))
        assert drawn, fault.kind
        assert f"| `{fault.cause}` |" in manual
        for key in {key for text in drawn for key in re.findall(r"(\w+)=", text)}:
            assert re.search(f"`{key}[`=]", manual), key
        assert any("steps=" in text for text in drawn) == fault.any_steps
        assert not fault.local or {"rank=" in text for text in drawn} == {False, True}


def test_a_run_follows_from_its_name_and_survives_the_disk(zoo, tmp_path):
    first, again, other = (
        Draw("t5", "subtle", seed, 2, zoo, Difftest(Path()), tmp_path).trial() for seed in (0, 0, 1)
    )
    names = first.model.config.checkpoints()
    first.trace.write(tmp_path, names)
    read = read_trace(tmp_path, len(first.trace.ranks))
    assert set(read.ranks[-1]) == set(names)
    assert first_change(read, again.trace, names) is None
    assert read.ids["input_ids"].tolist() == again.trace.ids["input_ids"].tolist()
    assert read.ids["input_ids"].tolist() != other.trace.ids["input_ids"].tolist()


def test_a_cached_decoder_only_trace_keeps_its_passes_on_the_disk(zoo, tmp_path):
    model = zoo.seeded("llama", 0, 4)
    batch = draw_batch(Random(0), model, rows=1, length=5, steps=3)
    hooked.record(model, batch, "bf16", "sdpa", generates=True).write(tmp_path, ["lm_head"])
    read = read_trace(tmp_path, 1)
    assert (read.batch().prompts(), read.batch().steps) == (batch.prompts(), 3)
    assert read.counted("lm_head").tolist() == [[False] * 4 + [True] * 3]
    assert read.value(0, "lm_head")[0, 4:].argmax(-1).equal(read.ids["output_ids"][0, 4:])
