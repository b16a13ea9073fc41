"""Quantised runs of transformers with compressed-tensors, and of an FP8 engine under torchrun."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import checkpoints
import pytest
import torch
import transformers
from fp8_runs import BUGS, ENGINES, LAYER
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from architectures import runs, tiny

HERE = Path(__file__).parent
REFERENCES = ["native", "transformers"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("quantised")
    checkpoints.fp8(checkpoints.plain(out / "plain"), out / "llama")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    checkpoints.fp8(checkpoints.plain(out / "mixture", "qwen3_moe", **experts), out / "qwen3_moe")
    return out


@pytest.fixture(scope="module")
def traces(folder):
    paths = [HERE.parents[1], HERE.parents[1] / "capture"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    settings["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    for ranks in BUGS:
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command = [*torchrun, *address, HERE / "fp8_runs.py", folder]
        subprocess.run(command, env=os.environ | settings, check=True)
    return folder


def consistent(report):
    assert report["verdict"] == "consistent", report["findings"][:1] or report["doubts"]
    return report["quantisation"]


def inconclusive(report, reason):
    assert report["verdict"] == "inconclusive", report["findings"][:1] or report["doubts"]
    assert reason in " ".join(report["doubts"])


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("ranks", "bug"), [(n, bug) for n, bugs in BUGS.items() for bug in bugs])
def test_fp8_weights_and_activations(difftest, traces, engine, ranks, bug):
    report = difftest.judge(traces / f"{engine}-{ranks}-{bug}", reference="auto")
    if bug == "healthy":
        found = consistent(report)
        assert (found["weights"], found["activations"]) == (["fp8"], ["fp8-group32"])
        assert found["cost"] > 0.01
        return
    assert report["verdict"] == "diverged", report["doubts"]
    (finding,) = report["findings"]
    assert finding["checkpoint"].startswith(LAYER)
    assert finding["cause"] == ("quantisation-scale" if bug == "scales" else "unexplained")
    assert bug != "scales" or finding["blamed_ranks"] == [1]


def test_a_reproducer_has_the_scheme(difftest, traces, tmp_path):
    difftest.judge(traces / "dense-2-scales", f"--report={tmp_path}", reference="auto")
    replay = [difftest.binary, "replay", tmp_path, "--model", traces / "llama", "--format=json"]
    report = json.loads(subprocess.run(replay, capture_output=True, check=False).stdout)
    assert report["findings"][0]["cause"] == "quantisation-scale"


def test_what_nothing_declares_is_no_bug(difftest, traces):
    trace = traces / "dense-2-healthy"
    report = difftest.judge(trace, "--activations=none", reference="auto")
    inconclusive(report, "leave out --activations")


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "W8A8", "W4A16_ASYM", "NVFP4A16"])
def test_transformers_with_compressed_tensors(difftest, folder, tmp_path, preset):
    checkpoints.compressed_tensors(folder / "plain", tmp_path, preset, torch.bfloat16)
    model, module = tiny.load(tmp_path), "model.layers.1.self_attn.v_proj"
    healthy = runs.trace(model, tmp_path / "healthy", steps=2)
    with runs.plant(model.get_submodule(module)):
        planted = runs.trace(model, tmp_path / "planted")
    for reference in REFERENCES:
        found = consistent(difftest.judge(healthy, reference=reference))
        assert bool(found["activations"]) == ("A16" not in preset)
        findings = difftest.judge(planted, reference=reference)["findings"]
        assert [finding["checkpoint"] for finding in findings] == [module]
    inconclusive(difftest.judge(healthy, f"--model={folder / 'plain'}"), "as --model")


def test_transformers_with_mxfp4(difftest, tmp_path):
    checkpoints.mxfp4(
        checkpoints.plain(tmp_path / "plain", "gpt_oss", num_local_experts=4), tmp_path
    )
    model = tiny.load(tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True))
    assert consistent(difftest.judge(runs.trace(model, tmp_path / "trace")))["weights"] == ["mxfp4"]


def test_weights_that_are_only_dequantised_or_not_given(difftest, folder, tmp_path):
    trace = runs.trace(tiny.load(folder / "llama"), tmp_path)
    found = consistent(difftest.judge(trace, reference="native"))
    assert "does not quantise activations" in found["variants"][0]
    report = difftest.judge(trace, f"--model={folder / 'plain'}", reference="native")
    inconclusive(report, "as quantised weights would")


@pytest.mark.parametrize("reference", REFERENCES)
@pytest.mark.parametrize(
    ("dtype", "cache", "name"),
    [(torch.bfloat16, torch.float8_e4m3fn, "fp8"), (torch.float32, torch.float16, "f16")],
)
def test_a_narrow_cache(difftest, folder, tmp_path, monkeypatch, reference, dtype, cache, name):
    sdpa, blocks = ALL_ATTENTION_FUNCTIONS["sdpa"], {0, 1}

    def attend(module, q, k, v, *args, **kwargs):
        if module.layer_idx in blocks:
            k, v = (x.to(cache).to(dtype) for x in (k, v))
        return sdpa(module, q, k, v, *args, **kwargs)

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "sdpa", attend)
    model = tiny.load(folder / "plain", dtype)
    trace = runs.trace(model, tmp_path, steps=2)
    report = difftest.judge(trace, f"--kv-cache={name}", reference=reference)
    assert consistent(report)["kv_cache"] == name
    inconclusive(difftest.judge(trace, reference=reference), f"--kv-cache {name}")
    # At one site it is no scheme.
    blocks.remove(0)
    findings = difftest.judge(runs.trace(model, tmp_path), reference=reference)["findings"]
    assert [x["checkpoint"] for x in findings] == ["model.layers.1.self_attn.o_proj.input"]
