"""A small engine for mixtures of experts, which shares out a transformers model's over the ranks.

It takes the families whose mixture has a router and stacked SwiGLU experts, such as Mixtral,
Qwen's mixtures and DeepSeek-V3. Attention stays whole on every rank.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear, silu

Bug = Literal["never-reduced", "reduced-twice", "shared-repeated", "lost-offset", "raw-weights"]


@dataclass(frozen=True)
class Plan:
    # Each rank has some experts whole, or some columns of every expert.
    experts: Literal["dealt", "cut"] = "dealt"
    # Each rank has some columns of the shared expert, or all of it and adds its share.
    shared: Literal["cut", "replicated"] = "cut"
    # One all-reduce for the routed and the shared experts together, or one for each.
    is_joint: bool = True
    router: torch.dtype = torch.float32
    bug: Bug | None = None
    # What is done to the input of each of the experts' products.
    quantise: Callable[[Tensor], Tensor] = torch.clone


def convert(model: Any, plan: Plan, block: int | None = None) -> Any:
    """Replaces each mixture. The plan's bug goes into `block` alone, if one is given."""
    for number, layer in enumerate(model.model.layers):
        own = plan if block in (None, number) else replace(plan, bug=None)
        for name, module in layer.named_children():
            if hasattr(module, "experts"):
                setattr(layer, name, Mixture(module, own))
    return model


def _place() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def _share(weight: Tensor, axis: int) -> Tensor:
    rank, ranks = _place()
    return weight.tensor_split(ranks, axis)[rank].clone()


def _reduce(term: Tensor, plan: Plan) -> Tensor:
    times = {"never-reduced": 0, "reduced-twice": 2}.get(plan.bug or "", 1)
    for _ in range(times * dist.is_initialized()):
        dist.all_reduce(term)
    return term


class Router(nn.Module):
    """Softmax routing, or DeepSeek's: sigmoids, chosen with a bias from the best groups."""

    def __init__(self, source: Any, plan: Plan) -> None:
        super().__init__()
        self.weight, self.top_k, self.dtype = source.weight, source.top_k, plan.router
        self.choice_bias = getattr(source, "e_score_correction_bias", None)
        self.groups = getattr(source, "num_group", 1), getattr(source, "topk_group", 1)
        self.scale = getattr(source, "routed_scaling_factor", 1.0)
        self.renormalises = getattr(source, "norm_topk_prob", True) and plan.bug != "raw-weights"

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`[N, hidden]` to logits `[N, E]`, weights `[N, k]` and ids `[N, k]`."""
        logits = linear(x.to(self.dtype), self.weight.to(self.dtype))
        if self.choice_bias is None:
            scores = merits = logits.float().softmax(-1)
        else:
            scores = logits.float().sigmoid()
            merits = (scores + self.choice_bias).unflatten(-1, (self.groups[0], -1))
            ranked = merits.topk(2).values.sum(-1).argsort(descending=True).argsort()
            merits = merits.masked_fill(ranked[..., None] >= self.groups[1], -torch.inf).flatten(1)
        ids = merits.topk(self.top_k).indices
        weights = scores.gather(-1, ids)
        if self.renormalises:
            weights = weights / weights.sum(-1, keepdim=True)
        return logits, (weights * self.scale).to(self.dtype), ids


class Experts(nn.Module):
    def __init__(self, source: Any, plan: Plan) -> None:
        super().__init__()
        self.plan, self.first = plan, 0
        # `[E, width, hidden]` twice, and `[E, hidden, width]`.
        (gate, up), down = source.gate_up_proj.chunk(2, 1), source.down_proj
        if plan.experts == "dealt" and plan.bug != "lost-offset":
            self.first = int(_share(torch.arange(len(down)), 0)[0])
        axes = (0, 0, 0) if plan.experts == "dealt" else (1, 1, 2)
        self.gate, self.up, self.down = map(nn.Parameter, map(_share, (gate, up, down), axes))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Sums a token's experts in f32 and rounds once, as fused kernels do."""
        total = torch.zeros_like(x, dtype=torch.float32)
        for own in range(len(self.down)):
            tokens, slots = torch.where(ids == self.first + own)
            given = self.plan.quantise(x[tokens])
            inner = silu(linear(given, self.gate[own])) * linear(given, self.up[own])
            result = linear(self.plan.quantise(inner), self.down[own]).float()
            total.index_add_(0, tokens, result * weights[tokens, slots, None])
        return total.to(x.dtype) if self.plan.is_joint else _reduce(total.to(x.dtype), self.plan)


class Mixture(nn.Module):
    def __init__(self, source: Any, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self.gate, self.experts = Router(source.gate, plan), Experts(source.experts, plan)
        self.shared_expert_gate = getattr(source, "shared_expert_gate", None)
        self.shared_name = next(
            (x for x in source._modules if x.rstrip("s") == "shared_expert"), ""
        )
        if self.shared_name:
            shared = getattr(source, self.shared_name)
            self.add_module(self.shared_name, shared)
            for leaf, axis in {"gate_proj": 0, "up_proj": 0, "down_proj": 1}.items():
                if plan.shared == "cut":
                    layer = getattr(shared, leaf)
                    layer.weight = nn.Parameter(_share(layer.weight, axis))

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden.flatten(0, 1)
        _, weights, ids = self.gate(x)
        total: Tensor = self.experts(x, ids, weights)
        if self.shared_name:
            total = total + self._shared(x)
        return (_reduce(total, self.plan) if self.plan.is_joint else total).view_as(hidden)

    def _shared(self, x: Tensor) -> Tensor:
        result: Tensor = getattr(self, self.shared_name)(x)
        if self.plan.shared == "cut" and not self.plan.is_joint:
            result = _reduce(result, Plan())
        if self.shared_expert_gate is not None:
            result = result * self.shared_expert_gate(x).sigmoid()
        if self.plan.shared == "replicated" and self.plan.is_joint:
            return result if self.plan.bug == "shared-repeated" else result / _place()[1]
        return result
