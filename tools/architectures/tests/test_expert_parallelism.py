"""Mixtures of experts on two ranks, under torchrun."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from expert_runs import FAULTY, HEALTHY, MODELS, STOCK

from architectures import runs, tiny

HERE = Path(__file__).parent
MIXTURE = "model.layers.1.mlp"
CAUSES = {
    "never-reduced": "missing-all-reduce",
    "reduced-twice": "double-all-reduce",
    "shared-repeated": "shared-expert-repeated",
    "lost-offset": "expert-mapping",
    "raw-weights": "routing-weights",
}


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    out = tmp_path_factory.mktemp("experts")
    for family in MODELS:
        tiny.build(family, out / family)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": f"{HERE.parents[1]}{os.pathsep}{HERE.parents[1] / 'capture'}",
    }
    command = [*torchrun, *address, HERE / "expert_runs.py", out]
    subprocess.run(command, env=os.environ | settings, check=True)
    return out


@pytest.mark.parametrize("name", [*HEALTHY, *STOCK])
def test_healthy_it_is_consistent(traces, difftest, name):
    result = difftest.judge(traces / name, f"--require={MIXTURE}")
    assert result["verdict"] == "consistent", result["findings"][:1] or result["doubts"]


@pytest.mark.parametrize("name", FAULTY)
def test_a_bug_is_located_and_named(traces, difftest, name):
    result = difftest.judge(traces / name)
    assert result["verdict"] == "diverged", result["doubts"]
    first = result["findings"][0]
    assert f"{first['checkpoint']}.".startswith(f"{MIXTURE}.")
    assert first["cause"] == CAUSES[FAULTY[name][1].bug]


@pytest.mark.parametrize("name", ["dealt-apart", "cut-apart", "stock-all-reduce"])
def test_the_experts_terms_add_up_to_their_output(traces, name):
    ranks = [runs.read(traces / name, rank) for rank in (0, 1)]
    total = sum(rank[f"{MIXTURE}.experts.partial"] for rank in ranks)
    assert torch.equal(total.bfloat16(), ranks[1][f"{MIXTURE}.experts"])


def test_terms_that_wait_for_a_joint_all_reduce_are_not_final(traces):
    ranks = [runs.read(traces / "dealt-joint", rank) for rank in (0, 1)]
    names = [f"{MIXTURE}.experts", f"{MIXTURE}.shared_experts.down_proj"]
    assert ranks[0].keys().isdisjoint([*names, f"{MIXTURE}.shared_experts"])
    total = sum(sum(rank[f"{name}.partial"] for name in names) for rank in ranks)
    assert torch.equal(total, ranks[0][MIXTURE])


def test_a_replicated_shared_expert_is_no_term(traces):
    names = runs.read(traces / "replicated-joint")
    assert f"{MIXTURE}.experts.partial" in names
    assert f"{MIXTURE}.shared_experts.down_proj.partial" not in names


@pytest.mark.parametrize("name", ["stock-all-reduce", "stock-all-to-all"])
def test_every_rank_numbers_the_experts_over_the_whole_model(traces, name):
    first, second = (runs.read(traces / name, rank)[f"{MIXTURE}.gate.ids"] for rank in (0, 1))
    assert torch.equal(first, second)
    assert first.min() < 4 < first.max() < 8
