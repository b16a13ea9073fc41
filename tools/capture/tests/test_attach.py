"""`difftest layer-by-layer -- COMMAND`, on scripts that do not know of difftest."""

import socket
import sys
from pathlib import Path

import pytest
import tiny
from difftest_capture._attach.transformers_call import _group

MODEL = tiny.GOLDEN / "qwen3"
SCRIPT = Path(__file__).parent / "scripts" / "transformers_script.py"


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *address]


@pytest.fixture
def script(command, tmp_path):
    def run(way, *flags, launcher=()):
        words = [sys.executable, *launcher, SCRIPT, MODEL, way, tmp_path / "out"]
        return command(words, *flags)

    return run


def test_the_first_generate_is_judged_and_its_result_is_unchanged(script, tmp_path):
    result = script("generate", "--require=*.q_proj", "--require=lm_head")
    assert result["verdict"] == "consistent", result["doubts"]
    assert result["run"]["engine"].startswith("transformers ")
    assert [len(row["engine"]["tokens"]) for row in result["generations"]] == [6, 6]
    assert any("Only the first generate" in note for note in result["notes"])
    alone = tiny.generate(tiny.load("qwen3", attn_implementation="sdpa"), steps=6)
    assert (tmp_path / "out").read_text() == str(alone.tolist())


def test_a_warm_up_is_no_pass(script):
    result = script("warmed up")
    assert result["verdict"] == "inconclusive"
    assert "warm-up" in result["doubts"][0]


def test_a_forward_pass_is_cut_to_the_limit(script, read, tmp_path):
    result = script("forward", "--capture-tokens=6", "--save-trace", tmp_path / "trace")
    assert result["verdict"] == "consistent", result["doubts"]
    assert any("limit of 6 tokens" in note for note in result["notes"])
    tensors = read(tmp_path / "trace").items()
    assert {value.shape[:2] for name, value in tensors if "pool#" not in name} == {(1, 6)}


@pytest.mark.parametrize(("way", "ranks"), [("sharded", 2), ("copies", 1)])
def test_the_ranks_that_share_the_model_are_found(script, way, ranks):
    result = script(way, *["--require=*.partial"] * (ranks > 1), launcher=torchrun())
    assert result["verdict"] == "consistent", result["findings"][:1] or result["doubts"]
    assert result["run"]["world_size"] == ranks


def test_a_model_that_was_cut_by_hand_is_shared_by_all_ranks():
    model = tiny.load("qwen3")
    assert _group(model, 1, 2) == [1]
    projection = model.model.layers[0].mlp.up_proj
    projection.weight.data = projection.weight.data.chunk(2)[1]
    assert _group(model, 1, 2) == [0, 1]


def test_a_script_that_writes_its_own_trace_is_judged_on_that(script):
    result = script("own trace")
    assert [checkpoint["name"] for checkpoint in result["checkpoints"]] == ["lm_head"]


def test_a_script_that_captures_after_a_warm_up_is_recorded_once(script):
    result = script("captured")
    assert result["verdict"] == "consistent", result["doubts"]
    assert result["run"]["engine"] == "the script's own"
    assert len(result["generations"]) == 2


def test_python_starts_as_it_would_have(command, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    check = (
        "import sys, sitecustomize; assert sitecustomize.OWN; "
        "assert not {'torch', 'numpy', 'difftest_capture'} & set(sys.modules)"
    )
    result = command([sys.executable, "-c", check], PYTHONPATH=str(tmp_path))
    assert result["verdict"] == "inconclusive"
    assert "Python ran, but loaded no model" in result["doubts"][1]


def test_a_python_that_ignores_the_path_is_explained(command):
    result = command([sys.executable, "-I", "-c", "pass"], "--prompt=a")
    assert "PYTHONPATH" in result["doubts"][1] and "-I" in result["doubts"][1]
    assert "prompts were not sent" in result["notes"][0]
