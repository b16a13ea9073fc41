"""Finds a model's stacks and checkpoints, under the names that they have in the whole model."""

from contextlib import suppress

from torch import nn

from ._errors import CaptureError
from ._structure import has_weights as has_weights
from ._structure import is_coarse as is_coarse
from ._structure import is_convolution, leaf


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside wrappers, such as that of DistributedDataParallel."""
    inner = [child for child in model.children() if has_weights(child)]
    is_wrapper = len(inner) == 1 and not is_pretrained(model) and any(stacks(inner[0]))
    return unwrap(inner[0]) if is_wrapper else model


def is_pretrained(module: nn.Module) -> bool:
    """Whether it has the methods of a transformers model."""
    return hasattr(type(module), "get_input_embeddings")


def is_encoder_decoder(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def stacks(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that embed tokens and run blocks on them, such as `encoder` or `model`."""
    modules = {_plain(name): module for name, module in model.named_modules()}
    if is_encoder_decoder(model):
        both = [_ask(model, "get_encoder"), _ask(model, "get_decoder")]
        if model not in both and all(map(has_weights, both)):
            return {name: module for name, module in modules.items() if module in both}
    if found := {name: module for name, module in modules.items() if _has_embed_tokens(module)}:
        return found
    embedding = _ask(model, "get_input_embeddings")
    around = [x for x in modules if is_pretrained(modules[x]) and embedding in modules[x].modules()]
    return {name: modules[name] for name in around[-1:]}


def roles(model: nn.Module) -> dict[str, nn.Module]:
    """The stacks, with those of an encoder-decoder as `encoder` and `decoder` wherever they lie."""
    found = stacks(model)
    if not is_encoder_decoder(model):
        return found
    known = {_ask(model, f"get_{role}"): role for role in ("encoder", "decoder")}
    return {known.get(module, name): module for name, module in found.items()}


def embedding(stack: nn.Module) -> nn.Module | None:
    """The module that embeds a stack's tokens. A pipeline's later stages have none."""
    if _has_embed_tokens(stack):
        return stack.embed_tokens if isinstance(stack.embed_tokens, nn.Module) else None
    return _ask(stack, "get_input_embeddings")


def embeddings(model: nn.Module) -> set[nn.Module]:
    return {x for x in map(embedding, stacks(model).values()) if x is not None}


def hidden_width(model: nn.Module) -> int:
    """The width of the residual stream, or 0 if the model does not say."""
    config = getattr(model, "config", None)
    width = getattr(getattr(config, "text_config", None) or config, "hidden_size", 0)
    return width if isinstance(width, int) else 0


def _ask(model: nn.Module, getter: str) -> nn.Module | None:
    """What a getter of transformers gives, where the model has it and has that part."""
    with suppress(AttributeError, NotImplementedError):
        part = getattr(model, getter)()
        return part if isinstance(part, nn.Module) else None
    return None


def _has_embed_tokens(module: nn.Module) -> bool:
    # A pipeline's later stages may have None there.
    return "embed_tokens" in module._modules or "embed_tokens" in vars(module)


def _plain(name: str) -> str:
    """Without wrappers' segments, such as `_fsdp_wrapped_module`."""
    return ".".join(segment for segment in name.split(".") if not segment.startswith("_"))


def first_block(stack: nn.Module) -> int:
    """The number by which the cache knows the stack's first block: 0, except in a pipeline."""
    numbers = (getattr(module, "layer_idx", None) for module in stack.modules())
    return next((number for number in numbers if isinstance(number, int)), 0)


def checkpoints(model: nn.Module) -> dict[str, nn.Module]:
    """The modules whose outputs are recorded. A module that stacks share is there twice."""
    found, tokens = {}, embeddings(model)
    for path, module in model.named_modules(remove_duplicate=False):
        name = _plain(path)
        is_table = isinstance(module, nn.Embedding) and module not in tokens
        # A list is never called. That of experts stays, to show what lies within it.
        is_list = isinstance(module, nn.ModuleList) and leaf(name) != "experts"
        # Nothing without weights is a checkpoint: dropout, activations, rotary tables.
        if name and has_weights(module) and not (is_table or is_list or is_convolution(module)):
            found[name] = module
    for name, stack in stacks(model).items():
        found.pop(name, None)
        found = _renumbered(found, f"{name}.layers.", stack)
        if _scales_embeddings_later(stack):
            found.pop(f"{name}.embed_tokens", None)
    head = _ask(model, "get_output_embeddings")
    if head is not None and head in found.values() and head not in tokens:
        found = {x: module for x, module in found.items() if head not in module.modules()}
        found["lm_head"] = head
    return found


def _renumbered(found: dict[str, nn.Module], prefix: str, stack: nn.Module) -> dict[str, nn.Module]:
    """Undoes the renumbering from 0 that a stage's `layers[first:end]` brings."""
    if f"{prefix}0" not in found:
        return found
    first = first_block(stack)
    count = getattr(getattr(stack, "config", None), "num_hidden_layers", 1)
    has_all = f"{prefix}{count - 1}" in found
    if not (first or has_all or has_weights(embedding(stack))):
        raise CaptureError(
            f"this stage has no embedding, yet its first block is {prefix}0: keep the blocks' "
            "numbers in the whole model, as their places in the list or as their layer_idx"
        )

    def rename(name: str) -> str:
        number, dot, rest = name.removeprefix(prefix).partition(".")
        return f"{prefix}{int(number) + first}{dot}{rest}" if number.isdigit() else name

    return found if has_all else {rename(name): module for name, module in found.items()}


def _scales_embeddings_later(stack: nn.Module) -> bool:
    """Gemma's checkpoint is the scaled embedding, which some versions have no module for."""
    is_gemma = getattr(getattr(stack, "config", None), "model_type", "").startswith("gemma")
    return is_gemma and not hasattr(embedding(stack), "embed_scale")
