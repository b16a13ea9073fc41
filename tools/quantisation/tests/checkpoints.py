"""Tiny quantised checkpoints, each written by its format's own library.

Each takes a model's folder and a new one, and gives the weights as the library reads them.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUP = 32


def plain(folder, family="llama", **settings):
    """Its rows and columns differ in size, so that no scale will do for another."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **SIZES | settings)
    )
    for name, weight in model.named_parameters():
        if "_proj" in name and "bias" not in name:
            sizes = [torch.rand(*weight.shape[:-2], size // 16) + 0.5 for size in weight.shape[-2:]]
            rows, columns = (x.repeat_interleave(16, -1) for x in sizes)
            weight.data *= rows[..., None] * columns[..., None, :]
    model.save_pretrained(folder)
    return folder


def rewrite(source, folder, config, convert):
    """`convert` gives a projection's tensors and its weight as they read."""
    tensors, expected = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        stored = {name: weight}
        if "proj" in name and "bias" not in name:
            stored, expected[name] = convert(name, weight)
        tensors |= {key: x.contiguous() for key, x in stored.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    return expected


def fp8(source, folder, block=(32, 32)):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=block)
    owner = SimpleNamespace(quantization_config=config)

    def convert(name, weight):
        stored = Fp8Quantize(owner).convert({name: weight})
        return stored, Fp8Dequantize(owner)._dequantize_one(*stored.values(), torch.float32)

    return rewrite(source, folder, json.loads(config.to_json_string()), convert)


def mxfp4(source, folder):
    """gpt-oss's experts. transformers can pack them only on a GPU, so the bytes are random."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    def convert(name, weight):
        if weight.ndim < 3:
            return {name: weight}, weight
        shape = len(weight), weight.shape[2], weight.shape[1] // 32
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, shape, dtype=torch.uint8)
        read = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, read

    left_out = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": left_out}
    return rewrite(source, folder, config, convert)


def compressed_tensors(source, folder, preset, dtype=torch.float32):
    """One projection is left out."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    left_out = ["lm_head", "model.layers.1.self_attn.o_proj"]
    config = q.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=left_out)
    q.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            _calibrate(module, scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: x for name, x in model.state_dict().items() if name.endswith("proj.weight")}


@torch.no_grad()
def _calibrate(module, args):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, whole = module.weight, None
    if hasattr(module, "weight_global_scale"):
        whole = module.weight_global_scale.copy_(generate_gparam(*weight.aminmax()))
    down, across = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.view(down, len(weight) // down, across, -1)
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
    own = {"weight_scale": scale, "weight_zero_point": zero}
    for name, value in (own | {"input_scale": 0.03, "input_global_scale": 200.0}).items():
        if (parameter := getattr(module, name, None)) is not None:
            parameter.data = torch.as_tensor(value).to(parameter.dtype).view(parameter.shape)


def _library(name):
    """A module of a library whose own start-up code cannot run here."""
    place = os.environ.get("DIFFTEST_QUANTISERS") or pytest.skip("run tools/setup/quantisers")
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:depth]), ModuleType(parts[depth - 1]))
        package.__path__ = [str(Path(place, *parts[:depth]))]
    return importlib.import_module(name)


def _in_groups(weight, bits):
    """A layer, and a scale and a zero point `[out, groups]` that cover any order of its columns."""
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    shape, middle = (len(weight), weight.shape[1] // GROUP), 2 ** (bits - 1)
    scales = weight.abs().amax(1, keepdim=True) / (middle - 2) * (1 + torch.rand(shape) / 4)
    return layer, scales.half().float(), torch.randint(middle - 1, middle + 2, shape).float()


def awq(source, folder):
    gemm = _library("awq.modules.linear.gemm")

    def convert(name, weight):
        layer, scales, zeros = _in_groups(weight, 4)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, GROUP, False, scales.T, zeros.T)
        read = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP)
        return packed.state_dict(prefix=name.removesuffix("weight")), read.T

    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    return rewrite(source, folder, config | {"zero_point": True}, convert)


def gptq(source, folder, bits=4):
    """With act-order."""
    kind = _library("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def convert(name, weight):
        packed = kind(bits, GROUP, *weight.shape[::-1], False, weight_dtype=torch.float32)
        groups = (torch.randperm(weight.shape[1]) // GROUP).int()
        packed.pack(*_in_groups(weight, bits), groups)
        read = packed(torch.eye(weight.shape[1])).T
        packed.scales = packed.scales.half()
        return packed.state_dict(prefix=name.removesuffix("weight")), read

    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "desc_act": True}
    return rewrite(source, folder, config | {"sym": False}, convert)
