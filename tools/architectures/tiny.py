"""Builds a tiny model of any architecture, with random weights under which every layer matters."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from .corrections import CORRECTIONS
from .shrink import Size, shrink

CAUSAL = list(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# Many of these types have a causal form too, so their names here begin with this.
SEQ2SEQ_PREFIX = "seq2seq-"
SEQ2SEQ = [SEQ2SEQ_PREFIX + x for x in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES]
MOST_WEIGHTS = 30_000_000


def build(
    name: str, folder: Path, size: Size | None = None, seed: int = 0, **settings: object
) -> Path:
    """Saves a model of the type `name` in `folder`."""
    default = transformers.AutoConfig.for_model(name.removeprefix(SEQ2SEQ_PREFIX))
    small = shrink(default.to_dict(), size or Size())
    if name.startswith(SEQ2SEQ_PREFIX):
        if not default.is_encoder_decoder:
            raise ValueError("it is no encoder-decoder")
        auto = transformers.AutoModelForSeq2SeqLM
        small["decoder_start_token_id"] = small.get("decoder_start_token_id") or 0
    else:
        auto = transformers.AutoModelForCausalLM
        # BERT and its kin attend causally only when told to.
        small |= {"is_decoder": True} if "is_decoder" in small else {}
    text = small.get("text_config") or small
    text |= CORRECTIONS.get(text["model_type"], {}) | settings
    config = type(default).from_dict(small)
    with torch.device("meta"):
        weights = sum(x.numel() for x in auto.from_config(config).parameters())
    if weights > MOST_WEIGHTS:
        raise ValueError(f"shrunk, it still has {weights} weights")
    torch.manual_seed(seed)
    model = auto.from_config(config, dtype=torch.float32)
    _randomise(model)
    model.save_pretrained(folder)
    if type(model.config) not in auto._model_mapping:
        # The model took the text part of the config, by which it cannot be loaded again.
        config.save_pretrained(folder)
    return folder


def load(source: Path | str, dtype: torch.dtype = torch.bfloat16, **options: object) -> Any:
    is_seq2seq = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    return auto.from_pretrained(source, dtype=dtype, **options)


@torch.no_grad()
def _randomise(model: nn.Module) -> None:
    """transformers starts matrices so small that sublayers add little and routers tie."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if not (weight.requires_grad and weight.numel()):
                continue
            # One whose mean stands out, such as a state's decay rates, means something as it is.
            is_noise = weight.numel() > 1 and weight.mean().abs() <= weight.std() / 2
            if isinstance(module, nn.Embedding):
                weight.normal_(std=0.5)
            elif isinstance(module, nn.Conv1d) and weight.ndim == 3:
                weight.normal_(std=weight[0].numel() ** -0.5)
            elif weight.ndim > 1 and is_noise:
                # Either of the last two axes may be the input's.
                weight.normal_(std=(weight.shape[-1] * weight.shape[-2]) ** -0.25)
            else:
                weight.add_(0.1 * torch.randn_like(weight))
    for name, bias in model.named_buffers():
        # Such as the bias by which a router chooses.
        if name.endswith("bias") and bias.is_floating_point() and not bias.any():
            bias.normal_(std=0.05)
