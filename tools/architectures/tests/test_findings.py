"""What is said of bugs in routers, experts and settings, where transformers is the reference."""

import json
import os
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from architectures import runs, tiny

MIXTURE = "model.layers.1.mlp"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("qwen3_moe", tmp_path_factory.mktemp("model"), norm_topk_prob=True)


@pytest.fixture
def model(folder):
    return tiny.load(folder)


def rerouted(model, change):
    """Has `change(logits, weights, ids)` give the weights and ids of one router."""
    router = model.get_submodule(f"{MIXTURE}.gate")
    router.register_forward_hook(lambda _module, _args, out: (out[0], *change(*out)))


def first(difftest, trace):
    report = difftest.judge(trace)
    assert report["verdict"] == "diverged", report["doubts"]
    return report["findings"][0]


def test_a_wrong_choice_names_its_token_and_experts(difftest, model, tmp_path):
    swapped = []

    def worst_for_best(logits, weights, ids):
        ids = ids.clone()
        swapped[:] = int(ids[5, 0]), int(logits[5].argmin())
        ids[5, 0] = swapped[1]
        return weights, ids

    rerouted(model, worst_for_best)
    finding = first(difftest, runs.trace(model, tmp_path))
    assert finding["checkpoint"] == f"{MIXTURE}.gate.ids"
    assert (finding["positions"], finding["batch_rows"]) == ([[5, 5]], [0])
    assert finding["experts"] == sorted(swapped)


def test_experts_in_another_order_are_no_bug(difftest, model, tmp_path):
    rerouted(model, lambda _logits, weights, ids: (weights.flip(1), ids.flip(1)))
    assert difftest.judge(runs.trace(model, tmp_path))["verdict"] == "consistent"


@pytest.mark.parametrize(("factor", "verdict"), [(1, "consistent"), (1.03, "diverged")])
def test_a_softmax_by_logarithms_is_rounding(difftest, tmp_path, factor, verdict):
    folder = tiny.build("qwen3_moe", tmp_path / "model", norm_topk_prob=False)
    weights = load_file(folder / "model.safetensors")
    # Its errors grow with the logits.
    weights[f"{MIXTURE}.gate.weight"] *= 4 / weights[f"{MIXTURE}.gate.weight"].norm(dim=1).mean()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    model = tiny.load(folder)

    def by_logarithms(logits, _weights, ids):
        return factor * (logits.gather(1, ids) - logits.logsumexp(1, keepdim=True)).exp(), ids

    rerouted(model, by_logarithms)
    assert (
        difftest.judge(runs.trace(model, tmp_path / "trace", lengths=(60, 50)))["verdict"]
        == verdict
    )


@pytest.mark.parametrize("blocks_only", [False, True])
def test_weights_that_are_not_renormalised(difftest, model, tmp_path, blocks_only):
    rerouted(model, lambda logits, _weights, ids: (logits.softmax(1).gather(1, ids), ids))
    finding = first(difftest, runs.trace(model, tmp_path, blocks_only=blocks_only))
    place = "model.layers.1" if blocks_only else f"{MIXTURE}.gate.weights"
    assert (finding["checkpoint"], finding["cause"]) == (place, "routing-weights")


@pytest.mark.parametrize(("factor", "cause"), [(0, "expert-mapping"), (1.5, "unexplained")])
def test_one_wrong_expert_is_named(difftest, model, tmp_path, factor, cause):
    model.get_submodule(f"{MIXTURE}.experts").down_proj.data[2] *= factor
    finding = first(difftest, runs.trace(model, tmp_path, lengths=(40, 33)))
    assert finding["checkpoint"] == f"{MIXTURE}.experts"
    assert (finding["experts"], finding["cause"]) == ([2], cause)


def test_near_ties_are_counted_where_the_ids_are_not_recorded(difftest, model, tmp_path):
    reports = [
        difftest.judge(runs.trace(model, tmp_path, lengths=(60, 50), blocks_only=blocks_only))
        for blocks_only in (False, True)
    ]
    assert [report["verdict"] for report in reports] == ["consistent"] * 2
    assert reports[0]["coverage"]["near_ties"] == 0 < reports[1]["coverage"]["near_ties"]


@pytest.mark.parametrize(
    ("name", "setting", "used"),
    [
        ("granitemoe", "residual_multiplier", {"stated": 0.25, "used": 1.0}),
        ("gpt2", "scale_attn_weights", {"stated": True, "used": False}),
        ("deepseek_v3", "rope_interleave", {"stated": True, "used": False}),
    ],
)
def test_a_setting_that_the_engine_ignores(difftest, tmp_path, name, setting, used):
    folder = tiny.build(name, tmp_path / "model", **{setting: used["stated"]})
    trace = runs.trace(tiny.load(folder, **{setting: used["used"]}), tmp_path / "trace")
    findings = difftest.judge(trace)["findings"]
    assert {finding["cause"] for finding in findings} == {"config-setting"}
    assert setting in findings[0]["explanation"]["mistake"]


@pytest.fixture(scope="module")
def shard_gpt2(tmp_path_factory):
    """Writes the tensors that `keep` picks as two ranks would, with c_attn cut in `parts`."""
    folder = tiny.build("gpt2", tmp_path_factory.mktemp("model"))
    tensors = runs.read(runs.trace(tiny.load(folder), tmp_path_factory.mktemp("whole")))

    def shard(name, rank, parts):
        if not name.endswith(("c_attn", "c_fc", "c_proj.input")):
            return tensors[name].clone()
        fused = tensors[name].chunk(parts if name.endswith("c_attn") else 1, -1)
        return torch.cat([part.chunk(2, -1)[rank] for part in fused], -1)

    def write(trace, parts, keep):
        for rank in range(2):
            own = {name: shard(name, rank, parts) for name in filter(keep, tensors)}
            save_file(own, trace / f"rank{rank}.safetensors", {"model": str(folder)})
        return trace

    return write


def test_a_fused_projection_is_sharded_part_by_part(difftest, shard_gpt2, tmp_path):
    report = difftest.judge(shard_gpt2(tmp_path, 3, bool))
    assert (report["verdict"], report["coverage"]["set_aside"]) == ("consistent", [])


def test_a_fused_projection_that_is_cut_whole(difftest, shard_gpt2, tmp_path):
    # The later tensors are right, and would show that the engine did not go on from this one.
    kept = ("input_ids", "attention_mask", "transformer.h.0.attn.c_attn")
    assert first(difftest, shard_gpt2(tmp_path, 1, kept.__contains__))["cause"] == "fused-split"


def test_a_report_replays_and_a_snapshot_holds(difftest, model, tmp_path):
    def run(*arguments):
        settings = os.environ | {"DIFFTEST_PYTHON": str(difftest.python)}
        command = [difftest.binary, *arguments]
        return subprocess.run(command, capture_output=True, text=True, env=settings, cwd=tmp_path)

    runs.trace(model, tmp_path / "trace", steps=2)
    (tmp_path / "cases").mkdir()
    (tmp_path / "cases" / "moe.yaml").write_text("trace: ../trace\nreference: transformers\n")
    assert [run("snapshot", *flags).returncode for flags in (["--update"], [])] == [0, 0]

    rerouted(model, lambda logits, _weights, ids: (logits.softmax(1).gather(1, ids), ids))
    runs.trace(model, tmp_path / "trace", steps=2)
    assert run("snapshot").returncode == 1
    replayed = run("replay", "difftest-reports/moe", "--format=json", "--model", model.name_or_path)
    assert replayed.returncode == 1, replayed.stderr
    assert json.loads(replayed.stdout)["findings"][0]["cause"] == "routing-weights"
