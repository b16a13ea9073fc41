"""Run under torchrun: an engine with FP8 weights and activations, which writes a trace of each run.

Attention is whole on every rank. Feed-forward layers are cut, and experts cut or dealt.
"""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.nn.functional import linear

from architectures import parallel, runs

BLOCK = 32
LAYER = "model.layers.1.mlp"
ENGINES = {"dense": "llama", "cut": "qwen3_moe", "dealt": "qwen3_moe"}
BUGS = {1: ("healthy", "two-percent"), 2: ("healthy", "two-percent", "scales")}


def fp8(x):
    groups = x.float().unflatten(-1, (-1, BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    codes = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    return (codes.float() * scales).flatten(-2).to(x.dtype)


def weights(folder, engine, bug):
    tensors = load_file(folder / "model.safetensors")
    scales = {x.removesuffix("_scale_inv"): tensors.pop(x) for x in [*tensors] if "_scale_inv" in x}
    for name, scale in scales.items():
        is_wrong = name.startswith(LAYER) and "down_proj" in name
        if is_wrong and bug == "two-percent":
            scale = scale * 1.02
        elif is_wrong and bug == "scales" and dist.get_rank() == 1:
            if engine == "dealt":
                expert = int(name.split(".")[-3])
                scale = scales[name.replace(f"experts.{expert}", f"experts.{expert % 2}")]
            else:
                scale = scale.chunk(2, 1)[0].repeat(1, 2)
        tensors[name] = tensors[name].float() * scale.kron(torch.ones(BLOCK, BLOCK))
    return tensors


def product(layer, is_reduced, x):
    y = linear(fp8(x), layer.weight)
    if is_reduced:
        dist.all_reduce(y)
    return y


def load(folder, engine, bug):
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    tensors = weights(folder, engine, bug)
    model = kind.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.bfloat16)
    model.config.name_or_path = str(folder)
    for name, layer in model.named_modules():
        if name.endswith("_proj"):
            if ".mlp." in name:
                shards = layer.weight.chunk(dist.get_world_size(), int("down" in name))
                layer.weight.data = shards[dist.get_rank()].clone()
            layer.forward = partial(product, layer, "down" in name)
    if engine != "dense":
        parallel.convert(model, parallel.Plan(engine, is_joint=False, quantise=fp8))
    return model


def main():
    out = Path(sys.argv[1])
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo")
    ranks = dist.get_world_size()
    for engine, family in ENGINES.items():
        for bug in BUGS[ranks]:
            runs.trace(load(out / family, engine, bug), out / f"{engine}-{ranks}-{bug}", steps=2)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
