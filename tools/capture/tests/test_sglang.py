"""A live SGLang on the CPU, with SmolLM2, under commands that do not mention difftest."""

import json
import os
import socket
import subprocess
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parent / "scripts"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = {"device": "cpu", "attention_backend": "torch_native", "max_total_tokens": 2048}
RANKS = {"tp_size": 3, "disable_custom_all_reduce": True}
ENVIRONMENT = {
    "PYTHONPATH": str(SCRIPTS / "sglang_cpu"),
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0",
    # It would use the NCCL that comes with PyTorch, although there is no GPU.
    "SGLANG_NCCL_SO_PATH": "none",
    "OMP_NUM_THREADS": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
PYTHON = f"{os.environ.get('DIFFTEST_SGLANG')}/venv/bin/python"

pytestmark = pytest.mark.skipif(
    not (os.environ.get("DIFFTEST_SGLANG") and os.environ.get("DIFFTEST")),
    reason="run tools/sglang-check, which installs SGLang",
)


def judge(flags, command, **variables):
    """The result, with all that the command printed."""
    words = [os.environ["DIFFTEST"], "layer-by-layer", "--format=json", "--timeout=1800", *flags]
    environment = os.environ | ENVIRONMENT | variables
    ended = subprocess.run(
        [*words, "--", *command], env=environment, capture_output=True, text=True
    )
    assert ended.returncode in (0, 1, 3), ended.stderr[-4000:]
    return json.loads(ended.stdout) | {"printed": ended.stderr}


def script(model=SMOLLM2, **arguments):
    if model != SMOLLM2:
        arguments |= {"skip_tokenizer_init": True, "context_length": 512}
    return [PYTHON, SCRIPTS / "sglang_script.py", model, json.dumps(CPU | arguments)]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    subprocess.run([PYTHON, SCRIPTS / "tiny_model.py", folder, "llama"], check=True)
    return folder / "llama"


def assert_consistent(result):
    why = result["findings"][:1], result["doubts"], result["printed"][-3000:]
    assert result["verdict"] == "consistent", why
    assert not result["unknown_names"] and not result["coverage"]["limits"]
    assert "set aside" not in str(result["notes"])


@pytest.mark.parametrize("arguments", [{"chunked_prefill_size": 8}, RANKS], ids=str)
def test_a_script_is_consistent(arguments):
    result = judge([], script(**arguments))
    assert_consistent(result)
    assert result["run"]["model"] == SMOLLM2
    assert result["run"]["world_size"] == arguments.get("tp_size", 1)
    assert "cached 12" in result["printed"] and len(result["generations"]) == 3
    assert "model.layers.29.self_attn.k_proj" in {x["name"] for x in result["checkpoints"]}


def test_pipeline_stages(tiny):
    # SGLang itself fails on a model whose head is tied, as SmolLM2's is.
    result = judge([], script(tiny, pp_size=2))
    assert_consistent(result)
    assert result["run"]["world_size"] == 2


def test_bugs_are_located_and_named():
    result = judge([], script(**RANKS), PLANT_BUGS="1")
    assert result["verdict"] == "diverged", result["printed"][-3000:]
    causes = {(x["checkpoint"].split(".")[2], x["cause"]) for x in result["findings"]}
    assert causes == {("3", "missing-all-reduce"), ("20", "gate-up-swapped")}


def test_keeping_the_graphs_records_only_logits(tiny):
    result = judge(["--keep-compiled"], script(tiny))
    assert result["verdict"] == "consistent"
    assert [x["name"] for x in result["checkpoints"]] == ["lm_head"]


def test_what_cannot_be_judged_runs_on():
    result = judge([], script(json_model_override_args='{"rms_norm_eps": 0.1}'))
    assert result["verdict"] == "inconclusive"
    assert "overrides the model's settings" in str(result["doubts"])
    assert "cached 12" in result["printed"]


def server():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = CPU | {"model_path": SMOLLM2, "host": "127.0.0.1", "port": port}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    return f"http://127.0.0.1:{port}", [PYTHON, "-m", "sglang.launch_server", *flags]


def test_a_server_is_sent_the_prompts_and_stopped():
    result = judge(["--prompt=Ice is", "--max-new-tokens=3"], server()[1])
    assert_consistent(result)
    assert "Ice is" in str(result["generations"])


def test_a_running_server_is_judged_from_its_logprobs():
    url, command = server()
    options = {"env": os.environ | ENVIRONMENT, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            assert any("ready to roll" in line for line in process.stderr)
            capture = [os.environ["DIFFTEST"], "capture", "server", url, "--max-new-tokens=6"]
            result = judge([], capture)
        finally:
            os.killpg(process.pid, 9)
    assert result["verdict"] == "consistent", result
    assert result["run"]["model"] == SMOLLM2
