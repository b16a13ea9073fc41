"""Real llama.cpp on quantised models, judged against their GGUFs."""

import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from llama_runs import (
    NEEDS_LLAMA_CPP,
    PROMPT,
    RECORD,
    SMOLLM2,
    TINY,
    consistent,
    inconclusive,
    judge,
)

from weights_of import dequantised

pytestmark = NEEDS_LLAMA_CPP
KINDS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "BF16"]
Q8_CACHE = ["-ctk", "q8_0", "-ctv", "q8_0"]


def quantised(file, kind, *options):
    out = file.with_suffix(f".{kind}{len(options)}.gguf")
    if not out.exists():
        command = ["llama-quantize", *options, file, out, kind, "1"]
        subprocess.run(command, check=True, capture_output=True)
    return out


def ours(*arguments):
    return subprocess.run([os.environ["DIFFTEST"], *arguments], capture_output=True, text=True)


@pytest.mark.parametrize("kind", KINDS)
def test_each_type_equals_the_gguf_package_and_is_consistent(tiny, kind):
    _, (_, file, *prompt) = tiny("qwen3", "f32", 256)
    file = quantised(file, kind, "--pure")
    found, types = dequantised(os.environ["DIFFTEST"], file), set()
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 6)
    for name, weight in found.items():
        tensor = stored[names.get_name(name, (".weight",))]
        expected = gguf.dequantize(tensor.data, tensor.tensor_type)
        assert np.array_equal(weight.numpy(), expected.reshape(weight.shape)), name
        types.add(tensor.tensor_type.name)
    assert kind in types and len(found) == len(stored)
    consistent([], RECORD, "-m", file, *prompt)


@pytest.mark.parametrize(
    ("kind", "options"), [("Q8_0", []), ("Q4_0", []), ("Q4_K_M", []), ("Q8_0", Q8_CACHE)]
)
def test_smollm2(smollm2, tmp_path, kind, options):
    file = quantised(smollm2("f16"), kind)
    run = ["-p", PROMPT, "-n", "3", *options]
    result = consistent([], RECORD, "-m", file, *run)
    assert result["generations"][0]["prompt"] == PROMPT
    assert result["quantisation"]["kv_cache"] == ("q8_0" if options else None)
    assert result["coverage"]["typical_detectable_error"] < 0.003 < result["quantisation"]["cost"]

    # The engine gets a copy in which one tensor's scales are 2% too large.
    (wrong := tmp_path / "wrong.gguf").write_bytes(file.read_bytes())
    tensors = gguf.GGUFReader(wrong, "r+").tensors
    tensor = next(x for x in tensors if x.name == "blk.7.attn_output.weight")
    blocks = tensor.data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
    blocks[:, :2] = (blocks[:, :2].copy().view(np.float16) * np.float16(1.02)).view(np.uint8)
    result = judge(["--model", file], RECORD, "-m", wrong, *run)
    assert [x["checkpoint"] for x in result["findings"]] == ["model.layers.7.self_attn.o_proj"]


def test_a_prompt_that_is_long_enough_for_blas(tiny):
    _, (_, file, *_) = tiny("llama", "q8_0")
    result = consistent([], RECORD, "-m", file, "-p", "a cat sat on the mat " * 3, "-n", "3")
    assert "some passes unquantised" in str(result["quantisation"])


@pytest.mark.parametrize("cache", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_each_cache(tiny, cache):
    model, run = tiny("llama", "f32", 256)
    result = consistent(model, RECORD, *run, "-ctk", cache, "-ctv", cache)
    assert "Hadamard" in str(result["quantisation"])


@pytest.mark.parametrize("family", TINY)
def test_each_architecture_from_its_gguf(tiny, family):
    (_, folder), run = tiny(family, "q8_0")
    result = consistent([], RECORD, *run)
    assert (result["run"]["model"], result["quantisation"]["weights"]) == (str(run[1]), ["q8_0"])
    inconclusive("as --model", ["--model", folder], RECORD, *run)


def test_the_tokenizer_is_that_of_transformers(smollm2):
    text = "Ice  melts at 273.15 K, doesn't it?\n\U0001f99c"
    flags = ["--prompt", text, "--max-new-tokens=1", "--device=cpu", "--tp=1", "--format=json"]
    printed = ours("layer-by-layer", "--model", smollm2("f16"), *flags).stdout
    expected = transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode(text)
    assert f'"prompt_tokens":{expected}'.replace(" ", "") in "".join(printed.split())


def test_a_split_file_reads_as_the_whole(tiny, tmp_path):
    file = tiny("llama", "q8_0")[1][1]
    split = ["llama-gguf-split", "--split-max-tensors", "50", file, tmp_path / "part"]
    subprocess.run(split, check=True, capture_output=True)
    first, *others = sorted(tmp_path.glob("part-*"))
    whole, parts = (dequantised(os.environ["DIFFTEST"], x) for x in (file, first))
    torch.testing.assert_close(parts, whole, rtol=0, atol=0)
    assert "name the first" in ours("layer-by-layer", "--model", others[0]).stderr


def test_a_bad_file_is_refused_by_its_cause(tiny, tmp_path):
    file = tiny("qwen3", "f32", 256)[1][1]
    (cut := Path(tmp_path, "cut.gguf")).write_bytes(file.read_bytes()[:-5000])
    for model, cause in [(cut, "truncated"), (quantised(file, "IQ4_NL"), "IQ4_NL")]:
        ended = ours("layer-by-layer", "--model", model)
        assert ended.returncode == 2 and cause in ended.stderr
