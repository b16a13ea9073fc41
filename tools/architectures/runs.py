"""Runs a model under the capture, healthy or with a planted error."""

from pathlib import Path
from typing import Any

import torch
from difftest_capture import capture
from safetensors.torch import load_file
from torch import Tensor, nn

from .shrink import FIRST_ORDINARY_TOKEN, VOCABULARY

PLANTED_SCALE = 1.03
LENGTHS = (13, 9)


def batch(lengths: tuple[int, ...], pads_left: bool, seed: int = 0) -> dict[str, Tensor]:
    """Random prompts of these lengths."""
    generator, shape = torch.Generator().manual_seed(seed), (len(lengths), max(lengths))
    ids = torch.randint(FIRST_ORDINARY_TOKEN, VOCABULARY, shape, generator=generator)
    mask = (torch.arange(shape[1]) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if pads_left else mask
    return {"input_ids": ids * mask, "attention_mask": mask}


def inputs(
    model: Any, generates: bool = False, lengths: tuple[int, ...] = LENGTHS, seed: int = 0
) -> dict[str, Tensor]:
    """A padded batch. Only `generate` counts positions from the end of padding on the left."""
    is_seq2seq = model.config.is_encoder_decoder
    given = batch(lengths, generates and not is_seq2seq, seed)
    if is_seq2seq and not generates:
        given["decoder_input_ids"] = batch((7,) * len(lengths), False, seed + 1)["input_ids"]
    return given


@torch.no_grad()
def trace(
    model: Any,
    folder: Path,
    steps: int = 0,
    lengths: tuple[int, ...] = LENGTHS,
    seed: int = 0,
    blocks_only: bool = False,
) -> Path:
    """Records `steps` of greedy decoding, or with none one forward pass."""
    given = inputs(model, steps > 0, lengths, seed)
    with capture(model, folder, overwrite=True, blocks_only=blocks_only):
        if steps:
            options = {"do_sample": False, "num_beams": 1, "use_cache": True, "eos_token_id": None}
            model.generate(**given, max_new_tokens=steps, **options)
        else:
            model(**given, use_cache=False)
    return folder


def plant(module: nn.Module) -> torch.utils.hooks.RemovableHandle:
    """Makes the module's output 3% too large, until the handle is removed."""

    def scale(_module: nn.Module, _args: object, output: Any) -> object:
        if isinstance(output, Tensor):
            return output * PLANTED_SCALE
        return type(output)([output[0] * PLANTED_SCALE, *output[1:]])

    return module.register_forward_hook(scale)


def read(folder: Path, rank: int = 0) -> dict[str, Tensor]:
    """The first piece of each of a rank's tensors, in the order in which they were recorded."""
    tensors: dict[str, Tensor] = {}
    for file in sorted((folder / f"rank{rank}").glob("*.safetensors")):
        for name, value in load_file(file).items():
            tensors.setdefault(name.partition("@")[0], value)
    return tensors
