"""difftest reads each format as its own library does, and names what is wrong with a bad one."""

import json
from functools import partial

import checkpoints
import pytest
import torch
from safetensors.torch import load_file, save_file

from weights_of import dequantised

PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4A16_ASYM"]
WRITERS = {
    name: partial(checkpoints.compressed_tensors, preset=name)
    for name in [*PRESETS, "MXFP4A16", "MXFP8A16", "NVFP4"]
} | {
    "fp8": checkpoints.fp8,
    "fp8 by tensor": partial(checkpoints.fp8, block=None),
    "awq": checkpoints.awq,
    "gptq": checkpoints.gptq,
    "gptq in 8 bits": partial(checkpoints.gptq, bits=8),
}
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return checkpoints.plain(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("name", WRITERS)
def test_weights_equal_the_librarys(difftest, llama, tmp_path, name):
    expected, found = WRITERS[name](llama, tmp_path), dequantised(difftest.binary, tmp_path)
    original = load_file(llama / "model.safetensors")
    assert len(expected) == 14 and not torch.equal(
        found[f"{DOWN}.weight"], original[f"{DOWN}.weight"]
    )
    for key, weight in expected.items():
        # compressed-tensors gives these in bf16, from scales in bf16.
        tolerance = 2**-7 if name == "NVFP4" else 0
        torch.testing.assert_close(found[key], weight.float(), rtol=tolerance, atol=0)


def test_gpt_oss_experts_equal_transformers(difftest, tmp_path):
    source = checkpoints.plain(tmp_path / "plain", "gpt_oss", num_local_experts=4)
    expected, found = checkpoints.mxfp4(source, tmp_path), dequantised(difftest.binary, tmp_path)
    for key, weight in expected.items():
        assert torch.equal(found[key], weight.flatten(0, -2)), key


def edit(folder, change=lambda tensors: None, **settings):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= settings
    (folder / "config.json").write_text(json.dumps(config))


def test_modelopts_names_for_nvfp4(difftest, llama, tmp_path):
    def rename(tensors):
        names = {"weight_global_scale": "weight_scale_2", "input_global_scale": "input_scale"}
        for name in list(tensors):
            module, _, leaf = name.rpartition(".")
            if leaf in names:
                tensors[f"{module}.{names[leaf]}"] = 1 / tensors.pop(name)
            elif leaf == "weight_packed":
                tensors[f"{module}.weight"] = tensors.pop(name)

    WRITERS["NVFP4"](llama, tmp_path)
    expected = dequantised(difftest.binary, tmp_path)
    edit(tmp_path, rename, quant_method="modelopt", quant_algo="NVFP4")
    torch.testing.assert_close(dequantised(difftest.binary, tmp_path), expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("fp8", "weight_scale_inv"),
        ("FP8", "input_scale"),
        ("W4A16_ASYM", "weight_zero_point"),
        ("NVFP4", "weight_global_scale"),
        ("awq", "scales"),
        ("gptq", "qzeros"),
    ],
)
def test_a_tensor_that_is_missing_or_misshapen_is_named(difftest, llama, tmp_path, name, tensor):
    key = f"{DOWN}.{tensor}"
    WRITERS[name](llama, tmp_path)
    changes = {
        f"{key} has shape": lambda x: x.update({key: torch.cat([x[key]] * 2)}),
        f"lack {key.removesuffix('_inv')}": lambda x: x.pop(key),
    }
    for message, change in changes.items():
        edit(tmp_path, change)
        (doubt,) = difftest.run(f"--model={tmp_path}", "--input-ids=5,6")["doubts"]
        assert doubt.startswith("exit 2") and message in doubt


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, '"bitsandbytes"'),
        ({"weight_block_size": [0, 32]}, "weight_block_size"),
        ({"quant_method": "awq", "version": "gemv"}, '"gemv"'),
    ],
)
def test_an_unknown_scheme_is_named(difftest, llama, tmp_path, settings, message):
    checkpoints.fp8(llama, tmp_path)
    edit(tmp_path, **settings)
    (doubt,) = difftest.run(f"--model={tmp_path}", "--input-ids=5,6")["doubts"]
    assert doubt.startswith("exit 2") and message in doubt


def test_our_engine_runs_the_dequantised_weights(difftest, llama, tmp_path):
    checkpoints.fp8(llama, tmp_path)
    flags = [f"--model={tmp_path}", "--input-ids=5,6,7,8", "--max-new-tokens=2", "--device=cpu"]
    healthy = difftest.run(*flags)
    assert (healthy["verdict"], healthy["quantisation"]["cost"]) == ("consistent", 0)
    assert difftest.run(*flags, "--inject=wrong-shard")["findings"][0]["cause"] == "wrong-shard"
