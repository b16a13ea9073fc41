"""The benchmark's own parts: tiny models, the warm Python, and what counts as located."""

import subprocess

import pytest
import torch
import transformers

from architectures import parallel, runs, tiny
from architectures.judging import is_located


@pytest.mark.parametrize("name", ["deepseek_v3", "qwen3_next", "jamba", "nemotron_h"])
def test_a_tiny_model_keeps_each_kind_of_module(tmp_path, name):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(name)
        whole = transformers.AutoModelForCausalLM.from_config(config)
    small = tiny.load(tiny.build(name, tmp_path))
    assert set(map(type, small.modules())) == set(map(type, whole.modules()))
    assert small.num_parameters() < 1_000_000


def test_every_expert_is_used_and_every_sublayer_matters(tmp_path):
    model = tiny.load(tiny.build("mixtral", tmp_path / "model"))
    tensors = runs.read(runs.trace(model, tmp_path / "trace", lengths=(64, 64)))
    assert len(tensors["model.layers.1.mlp.gate.ids"].unique()) == 8
    for sublayer in ("self_attn.o_proj", "mlp"):
        assert tensors[f"model.layers.1.{sublayer}"].norm() > tensors["model.layers.1"].norm() / 10


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3", "qwen3_next"])
def test_our_engine_computes_what_transformers_does(tmp_path, name):
    model = tiny.load(tiny.build(name, tmp_path), torch.float32)
    expected = model(**runs.inputs(model)).logits
    logits = parallel.convert(model, parallel.Plan())(**runs.inputs(model)).logits
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


def test_the_warm_python_has_the_clients_streams_and_status(python, tmp_path):
    script = (
        "import os, sys\nprint(input(), os.environ['WORD'], sys.argv[1], 'torch' in sys.modules)"
    )
    (tmp_path / "script.py").write_text(f"{script}\nsys.exit(7)")
    command = [python, "-u", "script.py", "three"]
    done = subprocess.run(
        command, input="one\n", env={"WORD": "two"}, cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.stdout, done.returncode) == ("one two three True\n", 7)


def test_only_the_planted_value_or_the_next_checkpoint_counts_as_located(tmp_path):
    trace = runs.trace(tiny.load(tiny.build("gpt2", tmp_path / "model")), tmp_path / "trace")

    def located(finding, *checkpoints):
        report = {
            "verdict": "diverged",
            "findings": [{"checkpoint": f"transformer.h.1.{finding}"}],
            "checkpoints": [{"name": f"transformer.h.1.{x}"} for x in (finding, *checkpoints)],
        }
        return is_located(report, trace, "transformer.h.1.attn.c_proj")

    assert located("attn", "ln_2")
    assert located("ln_2", "mlp")
    assert not located("ln_2", "attn.c_proj")
    assert not located("mlp", "ln_2")
    assert not located("ln_1", "mlp")
