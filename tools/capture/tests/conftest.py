import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from difftest_capture._attach import run as attached_run
from safetensors import safe_open
from safetensors.torch import load_file

torch.set_num_threads(1)

HERE = Path(__file__).parent
TINY = HERE.parents[2] / "golden" / "transformers" / "gated-untied"


@pytest.fixture(scope="session")
def judge():
    """Gives difftest's result for a trace."""
    binary = os.environ.get("DIFFTEST") or pytest.skip("set DIFFTEST to the difftest binary")

    def run(trace, *flags):
        command = [binary, "layer-by-layer", "--trace", trace, "--format", "json", *flags]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        assert ended.returncode in (0, 1, 3), ended.stderr
        return json.loads(ended.stdout)

    return run


@pytest.fixture(scope="session")
def command():
    """Gives difftest's result for a command, and under `log` what that printed."""
    binary = os.environ.get("DIFFTEST") or pytest.skip("set DIFFTEST to the difftest binary")
    alone = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    def run(words, *flags, **variables):
        line = [binary, "layer-by-layer", "--format", "json", *flags, "--", *words]
        environment = os.environ | alone | variables
        ended = subprocess.run(line, capture_output=True, text=True, check=False, env=environment)
        assert ended.returncode in (0, 1, 3), ended.stderr
        return json.loads(ended.stdout) | {"log": ended.stderr}

    return run


@pytest.fixture
def attached(tmp_path, monkeypatch):
    """Makes this process one that difftest started, with these limits. Gives the shared folder."""

    def begin(tokens=1024, mebibytes=2048):
        settings = SimpleNamespace(tokens=tokens, mebibytes=mebibytes, layers=None)
        monkeypatch.setattr(attached_run, "FOLDER", tmp_path)
        monkeypatch.setattr(attached_run, "settings", lambda: settings)
        monkeypatch.setattr(attached_run, "is_recorded_by_script", lambda: False)
        monkeypatch.setenv("DIFFTEST_RUN_ID", "this run")
        return tmp_path

    return begin


@pytest.fixture(scope="session")
def consistent(judge):
    """Asserts that a trace is consistent, and gives the result."""

    def run(trace, *flags):
        result = judge(trace, *flags)
        assert result["verdict"] == "consistent", result["findings"][:1] or result["doubts"]
        return result

    return run


@pytest.fixture(scope="session")
def traces(tmp_path_factory):
    """The folder of the traces of two ranks, which one launch writes."""
    out = tmp_path_factory.mktemp("sharded")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": str(HERE.parent),
    }
    command = [*torchrun, *address, HERE / "sharded_runs.py", out]
    subprocess.run(command, env=os.environ | settings, check=True)
    return out


@pytest.fixture(scope="session")
def headers():
    """Gives the metadata of each file of one rank of a trace."""

    def run(trace, rank):
        for path in sorted((trace / f"rank{rank}").glob("*.safetensors")):
            with safe_open(path, "pt") as file:
                yield file.metadata() or {}

    return run


@pytest.fixture(scope="session")
def metadata(headers):
    """Gives the metadata of one rank of a trace."""
    return lambda trace, rank=0: {k: v for x in headers(trace, rank) for k, v in x.items()}


@pytest.fixture(scope="session")
def notes(headers):
    """Gives the notes of a trace's first rank, as one text."""
    return lambda trace: "\n".join(
        note for x in headers(trace, 0) for note in json.loads(x.get("notes", "[]"))
    )


@pytest.fixture(scope="session")
def read():
    """Gives the tensors of one rank of a trace."""

    def run(trace, rank=0):
        files = sorted((trace / f"rank{rank}").glob("*.safetensors"))
        return {name: value for file in files for name, value in load_file(file).items()}

    return run


@pytest.fixture
def t5():
    return transformers.T5ForConditionalGeneration.from_pretrained(TINY)


@pytest.fixture
def batch():
    ids = torch.tensor([[5, 9, 13, 7, 22, 1], [8, 30, 1, 0, 0, 0]])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@pytest.fixture(scope="session")
def llama():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        eos_token_id=None,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config).eval()
