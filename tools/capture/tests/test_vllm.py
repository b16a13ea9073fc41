"""Real vLLM, run by a script that does not know of difftest. tools/vllm-check installs it."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif("DIFFTEST_VLLM" not in os.environ, reason="run tools/vllm-check")

needs_avx512 = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="vLLM's FP8 cache needs AVX-512"
)

INSTALLED = Path(os.environ.get("DIFFTEST_VLLM", "")).absolute()
PYTHON = INSTALLED / "venv" / "bin" / "python"
SCRIPTS = Path(__file__).parent / "scripts"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = {"temperature": 0, "max_tokens": 3}
# A small cache, no cores bound, and no socket but on loopback.
MACHINE = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
# The official wheel's newer runner, with Triton's interpreter in place of a GPU.
OFFICIAL = {
    "PYTHONPATH": str(INSTALLED / "official"),
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    kinds = ["llama", "gemma2", "mixtral", "qwen3_moe"]
    subprocess.run([PYTHON, SCRIPTS / "tiny_model.py", folder, *kinds], check=True)
    return folder


@pytest.fixture
def script(command, tmp_path):
    def run(model, sampling=GREEDY, bugs=(), flags=(), variables=None, **engine):
        if model != SMOL:
            engine["skip_tokenizer_init"] = True
        settings = map(json.dumps, (engine, sampling))
        words = [PYTHON, SCRIPTS / "vllm_script.py", model, *settings, *bugs]
        flags = ["--timeout=1800", "--save-trace", tmp_path / "trace", *flags]
        return command(words, *flags, **MACHINE | (variables or {}))

    return run


def assert_wholly_consistent(result, ranks):
    assert result["verdict"] == "consistent", result["findings"][:1] or result["doubts"]
    assert result["run"]["world_size"] == ranks
    assert "cached 128" in result["log"]
    assert len(result["generations"]) == 3
    assert result["unknown_names"] == []
    assert result["coverage"]["limits"] == []
    assert not result["coverage"].get("set_aside")


def names(result):
    return {checkpoint["name"] for checkpoint in result["checkpoints"]}


@pytest.mark.parametrize(("ranks", "stages"), [(1, 1), (3, 1), (1, 2)])
def test_every_default_is_consistent(script, ranks, stages):
    result = script(SMOL, {}, tensor_parallel_size=ranks, pipeline_parallel_size=stages)
    assert_wholly_consistent(result, ranks * stages)
    assert (result["run"]["model"], result["run"]["dtype"]) == (SMOL, "bf16")
    assert ("model.layers.29.mlp.down_proj.partial" in names(result)) == (ranks > 1)
    assert "compilation and CUDA graphs" in str(result["notes"])


def test_planted_bugs_are_located_and_named(script):
    bugs = {
        "no_all_reduce_after_attention": [
            ("3.post_attention_layernorm.input", "missing-all-reduce")
        ],
        "no_all_reduce_after_mlp": [("7", "missing-all-reduce")],
        "second_all_reduce_after_mlp": [("12.mlp.down_proj", "double-all-reduce")],
        "gate_and_up_swapped_on_rank_1": [
            ("20.mlp.gate_proj", "gate-up-swapped"),
            ("20.mlp.up_proj", "gate-up-swapped"),
        ],
        "all_reduce_moved_out_of_the_layer": [],
    }
    result = script(SMOL, bugs=bugs, tensor_parallel_size=3, max_num_batched_tokens=64)
    found = [
        (x["checkpoint"].removeprefix("model.layers."), x["cause"]) for x in result["findings"]
    ]
    assert found == [finding for findings in bugs.values() for finding in findings]
    assert result["findings"][-1]["blamed_ranks"] == [1]


def test_norms_of_sublayers_and_capped_logits_in_stages_of_two_ranks(script, models):
    result = script(models / "gemma2", tensor_parallel_size=2, pipeline_parallel_size=2)
    assert_wholly_consistent(result, 4)


def test_a_mixture_of_experts(script, models):
    # The CPU build's kernel crashes under expert parallelism, with or without difftest.
    result = script(models / "mixtral", tensor_parallel_size=2)
    assert_wholly_consistent(result, 2)
    assert any(name.endswith("experts.partial") for name in names(result))


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_newer_runner_of_the_official_wheel(script, models, kind):
    engine = {"tensor_parallel_size": 2, "max_num_batched_tokens": 64}
    result = script(models / kind, variables=OFFICIAL, **engine)
    assert_wholly_consistent(result, 2)
    assert result["run"]["engine"] == "vLLM 0.36.0"
    assert result["coverage"]["decoding"] == "greedy"


def test_bugs_inside_attention_are_named(script):
    bugs = ["cache_slot_off_by_one", "attention_scale_off_on_rank_1", "default_rope_theta"]
    findings = script(SMOL, bugs=bugs, tensor_parallel_size=3)["findings"]
    found = [(x["checkpoint"].split(".")[2], x["cause"], x["blamed_ranks"]) for x in findings]
    assert found == [
        ("4", "kv-cache", [0, 1, 2]),
        ("9", "attention-scale", [1]),
        ("15", "rope-frequencies", [0, 1, 2]),
    ]
    assert "1 slot later" in findings[0]["explanation"]["mistake"]
    assert "rope_theta of 10000;" in findings[2]["explanation"]["mistake"]


@needs_avx512
def test_an_fp8_cache(script):
    result = script(SMOL, kv_cache_dtype="fp8")
    assert result["verdict"] == "consistent", result["findings"][:1] or result["doubts"]
    assert result["quantisation"]["kv_cache"] == "fp8"
    assert "cuts keys and values toward zero" in str(result["quantisation"])


@pytest.mark.parametrize(
    "cache",
    [
        pytest.param({"bugs": [], "kv_cache_dtype": "fp8"}, marks=needs_avx512, id="kernel"),
        pytest.param({"bugs": ["cache_values_cut_to_fp8"], "flags": ["--kv-cache=fp8"]}, id="cut"),
    ],
)
def test_a_bug_beside_an_fp8_cache_is_located(script, cache):
    result = script(SMOL, **cache | {"bugs": [*cache["bugs"], "attention_scale_off"]})
    found = [(x["checkpoint"], x["cause"]) for x in result["findings"]]
    assert found == [("model.layers.9.self_attn.o_proj.input", "attention-scale")]


@pytest.fixture
def quantised(models, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "quantisation" / "tests")
    from checkpoints import compressed_tensors

    def save(preset):
        compressed_tensors(models / "llama", tmp_path / "model", preset)
        return tmp_path / "model"

    return save


# The CPU build crashes on static FP8 scales, with or without difftest.
def test_fp8_weights_and_activations(script, quantised):
    bugs = ["projection_two_percent_off", "scales_of_rank_0"]
    result = script(quantised("FP8_DYNAMIC"), bugs=bugs, tensor_parallel_size=2, dtype="bfloat16")
    found = [(x["checkpoint"].split(".")[4], x["cause"]) for x in result["findings"]]
    scales = [("gate_proj", "quantisation-scale"), ("up_proj", "quantisation-scale")]
    assert found == [("down_proj", "unexplained"), *scales], result["doubts"]
    assert result["quantisation"]["activations"]


def test_int8_weights_and_activations_raise_no_alarm(script, quantised):
    result = script(quantised("W8A8"), dtype="bfloat16")
    assert result["findings"] == []
    assert result["quantisation"]["activations"] == ["int8-token"]


def test_a_compiled_model_gives_its_logits_alone(script, models):
    result = script(models / "llama", flags=["--keep-compiled"])
    assert result["verdict"] == "consistent", result["findings"][:1] or result["doubts"]
    assert names(result) == {"lm_head"}
    assert "vLLM ran compiled" in str(result["notes"])


def test_a_failing_capture_lets_the_engine_finish(script, models):
    result = script(models / "llama", bugs=["hide_what_the_capture_reads"])
    assert (result["verdict"], result["findings"]) == ("inconclusive", [])
    assert "output_partition_sizes" in result["doubts"][0]
    assert result["log"].count(" chose ") == 3


def test_a_server_is_sent_the_prompts_and_stopped(command):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [PYTHON.with_name("vllm"), "serve", SMOL, "--host=127.0.0.1", f"--port={port}"]
    prompts = ["The longest river is", "Ice"]
    flags = ["--timeout=1800", "--max-new-tokens=4", *(f"--prompt={x}" for x in prompts)]
    result = command([*serve, "--api-key=test"], *flags, **MACHINE)
    assert result["verdict"] == "consistent", result["findings"][:1] or result["doubts"]
    assert sorted(row["prompt"] for row in result["generations"]) == sorted(prompts)
    assert [len(row["engine"]["tokens"]) for row in result["generations"]] == [4, 4]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
