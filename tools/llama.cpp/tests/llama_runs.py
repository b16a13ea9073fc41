"""What the tests of real llama.cpp share: models, and ways to judge a command."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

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
    # The recorder does not know their modules.
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}

NEEDS_LLAMA_CPP = pytest.mark.skipif(
    not (os.environ.get("LLAMA_CPP_BIN") and os.environ.get("DIFFTEST")),
    reason="run tools/llama.cpp/check, which sets LLAMA_CPP_BIN and DIFFTEST",
)


@pytest.fixture(scope="session")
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


@pytest.fixture(scope="session")
def smollm2(folder):
    """Gives its GGUF."""
    return cache(
        lambda kind, reorder=True: convert(SMOLLM2, folder / f"{kind}{reorder}.gguf", kind, reorder)
    )


@pytest.fixture(scope="session")
def tiny(folder):
    """Gives the flags that name a tiny model to difftest, and to llama.cpp."""

    @cache
    def make(family="llama", kind="f32", width=128):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(
            family,
            vocab_size=57,
            hidden_size=width,
            intermediate_size=96 if width == 128 else width,
            # The sixth block of a Gemma 3 is the first without a window.
            num_hidden_layers=6,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=width // 4,
            pad_token_id=0,
            bos_token_id=1,
            eos_token_id=2,
            **TINY.get(family, {}),
        )
        model = transformers.AutoModelForCausalLM.from_config(config)
        # Norms start as ones and biases as zeros, which would hide a mix-up.
        for weight in model.parameters():
            weight.data += torch.randn_like(weight) * 0.08
        model.save_pretrained(path := folder / f"{family}-{kind}-{width}")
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
