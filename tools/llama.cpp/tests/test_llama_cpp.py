"""Real llama.cpp, on SmolLM2 and on a tiny model of each architecture that the recorder knows."""

import json
import os
import re
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import gguf
import numpy as np
import pytest
from llama_runs import (
    LETTERS,
    NEEDS_LLAMA_CPP,
    PROMPT,
    RECORD,
    SMOLLM2,
    TINY,
    consistent,
    inconclusive,
    judge,
)

pytestmark = NEEDS_LLAMA_CPP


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
    assert len(result["checkpoints"]) >= 6 * (1 if family in ("granite", "qwen3_moe") else 12)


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
    inconclusive("iq4_nl", model, RECORD, *run, "-ctk", "iq4_nl", "-ctv", "iq4_nl")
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
    # The session file has every token, key and value. The printed text can lose its end at exit.
    def run(session):
        command = [RECORD, *tiny()[1], "--prompt-cache", session, "--prompt-cache-all"]
        ended = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
        return (tmp_path / session).read_bytes(), ended.stderr

    (state, _), (again, errors) = run("first"), run("second")
    assert state == again and b"holds an earlier run" in errors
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
        consistent(["--model", run[1], "--dtype", "f16"], *capture, "--prompt", LETTERS)
