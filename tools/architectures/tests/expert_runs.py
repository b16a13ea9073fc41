"""Run under torchrun: shares out mixtures of experts, some wrongly, and writes a trace of each."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

from architectures import parallel, runs, tiny
from architectures.parallel import Plan

MODELS = ("deepseek_v3", "qwen2_moe", "mixtral")
HEALTHY = {
    "dealt-joint": ("deepseek_v3", Plan()),
    "dealt-apart": ("deepseek_v3", Plan(is_joint=False, router=torch.bfloat16)),
    "cut-joint": ("deepseek_v3", Plan("cut")),
    "cut-apart": ("mixtral", Plan("cut", is_joint=False)),
    "replicated-joint": ("deepseek_v3", Plan(shared="replicated")),
    "replicated-apart": ("qwen2_moe", Plan(shared="replicated", is_joint=False)),
    "gated-joint": ("qwen2_moe", Plan(router=torch.bfloat16)),
}
# Each is in block 1.
FAULTY = {
    "never-reduced-apart": ("mixtral", Plan(is_joint=False, bug="never-reduced")),
    "reduced-twice-joint": ("deepseek_v3", Plan(bug="reduced-twice")),
    "shared-repeated": ("deepseek_v3", Plan(shared="replicated", bug="shared-repeated")),
    "lost-offset-apart": ("mixtral", Plan(is_joint=False, bug="lost-offset")),
    "raw-weights": ("deepseek_v3", Plan(bug="raw-weights")),
}
# What transformers does by itself.
STOCK = {
    "stock-all-reduce": ("qwen2_moe", {"ep_size": 2}),
    "stock-all-to-all": ("mixtral", {"ep_size": 2, "ep_implementation": "all_to_all"}),
}


def main():
    out = Path(sys.argv[1])
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo")
    for name, (family, plan) in (HEALTHY | FAULTY).items():
        model = parallel.convert(tiny.load(out / family), plan, block=1)
        runs.trace(model, out / name, steps=2 if name in HEALTHY else 0)
    for name, (family, settings) in STOCK.items():
        model = tiny.load(out / family, distributed_config=DistributedConfig(tp_size=2, **settings))
        runs.trace(model, out / name, steps=2)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
