"""Tells what a module does from its weights and its place, with no table of architectures."""

import re
from collections.abc import Iterator

from torch import Tensor, nn

# What most models, and the serving engines that copy their names, call a sublayer's last
# projection. The name holds where the weights tell nothing, as when they are quantised.
OUTPUT_PROJECTIONS = ("o", "wo", "o_proj", "down_proj")
# The first of these that a block has takes the residual after attention.
RESIDUAL_NORMS = ("pre_feedforward_layernorm", "post_attention_layernorm")


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def has_weights(module: object) -> bool:
    return isinstance(module, nn.Module) and next(module.parameters(), None) is not None


def is_composite(module: nn.Module) -> bool:
    return any(map(has_weights, module.children()))


def is_coarse(name: str) -> bool:
    """Whether it is a block, or lies outside the blocks."""
    return not any(segment.isdigit() for segment in name.split(".")[:-1])


def is_block(name: str) -> bool:
    return leaf(name).isdigit() and is_coarse(name)


def is_stock(module: nn.Module) -> bool:
    """Whether it runs transformers' own code, which never leaves a residual to be added later."""
    return type(module).__module__.startswith("transformers") and "forward" not in vars(module)


def is_experts(name: str, module: nn.Module) -> bool:
    """Whether it holds routed experts: a list of them, or their matrices stacked."""
    if leaf(name) == "experts":
        return True
    shapes = [weight.shape for weight in module.parameters(recurse=False)]
    is_stacked = bool(shapes) and all(len(x) > 1 for x in shapes) and len(shapes[0]) == 3
    return is_stacked and not (is_composite(module) or is_convolution(module))


def is_convolution(module: nn.Module) -> bool:
    """Its output is `[batch, feature, position]`."""
    return isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d)


def output_projections(found: dict[str, nn.Module], hidden: int) -> list[str]:
    """Of each module in a block, the last linear layer that gives a value of the hidden width."""
    named = [name for name in found if leaf(name) in OUTPUT_PROJECTIONS]
    others = {
        parent(name): name
        for name, module in found.items()
        if not is_coarse(name) and _output_width(module) == hidden
    }
    for name in named:
        others.pop(parent(name), None)
    inside_named = tuple(f"{name}." for name in named)
    return named + [name for name in others.values() if not name.startswith(inside_named)]


def residual_norms(found: dict[str, nn.Module]) -> Iterator[str]:
    """Of each block, the norm that takes the residual after attention."""
    for name, module in found.items():
        norms = [f"{name}.{x}" for x in RESIDUAL_NORMS if f"{name}.{x}" in found]
        if not norms and is_block(name):
            children = (f"{name}.{x}" for x, child in module.named_children() if _is_norm(child))
            # The first takes the block's input, which is recorded already.
            norms = [x for x in children if x in found][:0:-1]
        yield from norms[:1]


def changes_logits(config: object) -> bool:
    """Whether the model scales or caps its head's output, or its family does."""
    sources = [config, getattr(config, "text_config", None)]
    keys = [
        (source, key)
        for source in sources
        for key in dir(source)
        if re.fullmatch(r"(final_|output_)?logits?_(scal|soft_?cap)\w*|lm_head_multiplier", key)
    ]
    return any(getattr(x, key, None) for source, key in keys for x in (source, type(source)))


def _weight(module: nn.Module) -> Tensor | None:
    weight = getattr(module, "weight", None)
    return weight if isinstance(weight, Tensor) and not is_composite(module) else None


def _output_width(module: nn.Module) -> int | None:
    weight = _weight(module)
    if weight is None or weight.ndim != 2 or isinstance(module, nn.Embedding):
        return None
    # GPT-2's Conv1D, whose width is `nf`, holds its matrix transposed.
    return weight.shape[hasattr(module, "nf")]


def _is_norm(module: nn.Module) -> bool:
    weight = _weight(module)
    return weight is not None and weight.ndim == 1
