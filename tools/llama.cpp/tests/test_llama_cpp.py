"""Real llama.cpp, on SmolLM2 and on a tiny model of each architecture that the recorder knows."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub.constants import HF_HOME
from to_gguf import convert

RECORD = Path(__file__).parents[1] / "record"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The longest river in the world is"
# The tiny models have a token for each letter.
LETTERS = "a cat sat on the mat"
TINY = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {"query_pre_attn_scalar": 32, "sliding_window": 8},
    "gemma3_text": {"query_pre_attn_scalar": 32, "sliding_window": 8},
    "phi3": {},
    # The recorder does not know its modules.
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
}

pytestmark = pytest.mark.skipif(
    not (os.environ.get("LLAMA_CPP_BIN") and os.environ.get("DIFFTEST")),
    reason="run tools/llama.cpp/check, which sets LLAMA_CPP_BIN and DIFFTEST",
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("llama.cpp")


@pytest.fixture(autouse=True)
def environment(monkeypatch, folder):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{os.environ['LLAMA_CPP_BIN']}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    # The hub's cache would move with that.
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "1024")


@pytest.fixture(scope="module")
def smollm2(folder):
    """Gives its GGUF."""
    return cache(
        lambda kind, reorder=True: convert(SMOLLM2, folder / f"{kind}{reorder}.gguf", kind, reorder)
    )


@pytest.fixture(scope="module")
def tiny(folder):
    """Gives the flags that name a tiny model to difftest, and to llama.cpp."""

    @cache
    def make(family="llama", kind="f32"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=57,
            hidden_size=128,
            intermediate_size=96,
            # The sixth block of a Gemma 3 is the first without a window.
            num_hidden_layers=6,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            **TINY.get(family, {}),
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        # Norms start as ones and biases as zeros, which would hide a mix-up.
        for weight in model.parameters():
            weight.data += torch.randn_like(weight) * 0.08
        model.save_pretrained(path := folder / f"{family}-{kind}")
        file = convert(path, path / "model.gguf", kind)
        return ["--model", path], ["-m", file, "-p", LETTERS, "-n", "3"]

    return make


def judge(flags, *command):
    words = [os.environ["DIFFTEST"], "layer-by-layer", "--format", "json", *flags, "--", *command]
    ended = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    assert ended.returncode in (0, 1, 3), ended.stderr.decode(errors="replace")
    return json.loads(ended.stdout)


def consistent(flags, *command):
    result = judge(flags, *command)
    assert result["verdict"] == "consistent", result["findings"][:1] or result["doubts"]
    assert not result["unknown_names"]
    assert "set aside" not in str(result["notes"])
    return result


def inconclusive(reason, flags, *command):
    result = judge(flags, *command)
    assert result["verdict"] == "inconclusive", result["findings"][:1]
    assert reason in " ".join(result["doubts"])


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_smollm2_is_consistent_with_no_flag(smollm2, kind):
    result = consistent([], RECORD, "-m", smollm2(kind), "-p", PROMPT, "-n", "3")
    assert (result["run"]["model"], result["run"]["dtype"]) == (SMOLLM2, kind)
    assert not result["coverage"]["limits"]
    names = {checkpoint["name"] for checkpoint in result["checkpoints"]}
    assert {"model.layers.29.self_attn.q_proj", "model.layers.0.self_attn.k_proj"} <= names


def test_q_and_k_that_were_not_reordered_are_caught(smollm2):
    result = judge([], RECORD, "-m", smollm2("f16", False), "-p", PROMPT, "-n", "1")
    assert result["verdict"] == "diverged"
    assert result["findings"][0]["checkpoint"] == "model.layers.0.self_attn.q_proj"
    assert "set aside" not in str(result["notes"])


def test_flash_attention_may_sum_many_keys_in_f16(smollm2, tmp_path):
    text = (RECORD.parents[1] / "speed" / "prompt.txt").read_text()[:900]
    consistent(["--save-trace", tmp_path], RECORD, "-m", smollm2("f16"), "-p", text, "-n", "6")
    assert json.loads((tmp_path / "trace.json").read_text())["attention_sums"] == "f16"


@pytest.mark.parametrize("family", TINY)
def test_each_architecture_in_f32(tiny, family):
    model, run = tiny(family)
    result = consistent(model, RECORD, *run, "-fa", "off", "-ctk", "f32", "-ctv", "f32")
    assert result["run"]["dtype"] == ("f16" if "gemma" in family else "f32")
    assert len(result["checkpoints"]) >= 6 * (1 if family == "granite" else 12)


@pytest.mark.parametrize("options", ["", "-b 8 -ub 4", "-ctk bf16 -ctv bf16", "--no-warmup"])
def test_options(tiny, options):
    model, run = tiny()
    assert not consistent(model, RECORD, *run, *options.split())["coverage"]["limits"]


@pytest.mark.parametrize(
    ("options", "decoding"),
    [("", "greedy"), ("--temp 5 -s 1", "sampled"), ("--repeat-penalty 9", "sampled")],
)
def test_only_a_choice_that_had_to_be_the_best_is_greedy(tiny, tmp_path, options, decoding):
    model, run = tiny()
    consistent([*model, "--save-trace", tmp_path], RECORD, *run, *options.split())
    assert json.loads((tmp_path / "trace.json").read_text())["decoding"] == decoding


def test_unmodified_programs(tiny):
    model, run = tiny()
    consistent(model, "llama-cli", *run, "--single-turn")
    consistent(model, "llama-simple", *run[:2], "-n", "3", LETTERS)


def test_a_wrong_setting_is_located(tiny):
    model, run = tiny()
    finding = judge(model, RECORD, *run, "--rope-freq-base", "500")["findings"][0]
    assert finding["checkpoint"] == "model.layers.0.self_attn.o_proj.input"


def test_what_cannot_be_judged_is_no_bug(tiny, tmp_path):
    model, run = tiny()
    inconclusive("cache: q8_0", model, RECORD, *run, "-ctk", "q8_0", "-ctv", "q8_0")
    inconclusive("weights: q4_0", model, RECORD, *tiny("llama", "q4_0")[1])
    inconclusive("not linked to libllama", model, RECORD, "true")

    writer = gguf.GGUFWriter(vector := tmp_path / "vector.gguf", "controlvector")
    writer.add_tensor("direction.1", np.ones(128, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    inconclusive("control vector", model, RECORD, *run, "--control-vector", vector)

    cached = [*run, "--prompt-cache", tmp_path / "prompt"]
    consistent(model, RECORD, *cached)
    inconclusive("came from a cache", model, RECORD, *cached)


def test_limits(tiny, tmp_path):
    model, run = tiny()
    result = consistent([*model, "--capture-tokens", "22"], RECORD, *run)
    assert "limit, after 22 tokens" in str(result["notes"])
    flags = [*model, "--capture-mib", "1", "--save-trace", tmp_path]
    result = consistent(flags, RECORD, *run[:2], "-p", LETTERS * 10)
    assert re.search(r"limit, after \d\d tokens", str(result["notes"]))
    assert 0.9 < sum(file.stat().st_size for file in tmp_path.glob("rank0/*")) / 2**20 < 1.01
    result = consistent([*model, "--keep-compiled"], RECORD, *run)
    assert [checkpoint["name"] for checkpoint in result["checkpoints"]] == ["lm_head"]


def test_a_recording_that_fails_does_not_change_the_output(tiny, tmp_path):
    def run():
        ended = subprocess.run([RECORD, *tiny()[1]], cwd=tmp_path, capture_output=True, check=True)
        return ended.stdout, ended.stderr

    (text, _), (again, errors) = run(), run()
    assert text == again and b"holds an earlier run" in errors
    assert (tmp_path / "difftest-trace" / "rank0.done").exists()


@contextmanager
def server(*options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, address = f"http://127.0.0.1:{port}", ["--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(["llama-server", *address, *options]) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=60):
                    break
                time.sleep(0.1)
            yield [os.environ["DIFFTEST"], "capture", "server", url, "--max-new-tokens", "8"]
        finally:
            process.kill()


def test_a_server_is_judged_from_its_logprobs(smollm2):
    flags = ["--model", SMOLLM2, "--dtype", "f16"]
    with server("-m", smollm2("f16"), "--repeat-penalty", "2") as capture:
        assert "one number for each token" in str(consistent(flags, *capture)["notes"])
        # The server leaves out a token that ends within a character.
        consistent(flags, *capture, "--prompt", "A parrot \U0001f99c, a parrot \U0001f99c, a")
    with server("-m", smollm2("f16"), "--rope-freq-base", "10000") as capture:
        assert judge(flags, *capture, "--prompt", PROMPT)["verdict"] == "diverged"


def test_a_quantised_server_is_no_bug(tiny):
    model, run = tiny("llama", "q4_0")
    with server(*run[:2]) as capture:
        inconclusive("quantised", model, *capture, "--prompt", LETTERS)
