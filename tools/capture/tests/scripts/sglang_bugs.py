"""Importing this plants bugs in SGLang's Llama, each in a block of its own."""

import torch
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.runtime_context import get_parallel

load_weights, all_reduce = LlamaForCausalLM.load_weights, GroupCoordinator.all_reduce
skipped = []


def plant(model, weights):
    load_weights(model, weights)
    blocks = model.model.layers
    # The next all-reduce is the one that sums this layer's terms.
    blocks[3].self_attn.o_proj.register_forward_hook(lambda *_: skipped.append(True))
    if get_parallel().tp_rank == 1:
        weight = blocks[20].mlp.gate_up_proj.weight
        weight.data = torch.cat(weight.data.chunk(2)[::-1])


LlamaForCausalLM.load_weights = plant
GroupCoordinator.all_reduce = lambda group, x: (
    x if skipped and skipped.pop() else all_reduce(group, x)
)
