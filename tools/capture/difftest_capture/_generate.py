"""Follows transformers' `generate`: how it decodes, and the tokens that it chooses."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from ._errors import CaptureError
from ._padded import Passes
from ._writer import Writer, copy


def watch(model: Any, passes: Passes, writer: Writer, undo: ExitStack) -> None:
    """Wraps `model.generate` until `undo` closes."""
    generate, make_processors = model.generate, model._get_logits_processor
    processors: list[object] = []

    @wraps(make_processors)
    def note_processors(*args: Any, **kwargs: Any) -> Any:
        made = make_processors(*args, **kwargs)
        processors[:] = made
        return made

    @wraps(generate)
    def traced(*args: Any, **kwargs: Any) -> Any:
        if passes.is_paused:
            return generate(*args, **kwargs)
        kw = dict(zip(inspect.signature(generate).parameters, args, strict=False)) | kwargs
        inputs = kw.pop("inputs", None)
        config, _ = model._prepare_generation_config(kw.pop("generation_config", None), **kw)
        _check_decoding(config, kw)
        with passes.generating():
            result = generate(*args, **kwargs)

        steering = [getattr(x, "__name__", type(x).__name__) for x in processors]
        steering += ["stop_strings"] * bool(config.stop_strings)
        steering += ["stopping_criteria"] * bool(kw.get("stopping_criteria"))
        declare_decoding(writer, config.do_sample, steering)

        prompt = passes.prompt
        if not model.config.is_encoder_decoder:
            # The prompt may have been fed in chunks.
            given = kw.get("input_ids") if inputs is None else inputs
            prompt = prompt if given is None else given.shape[1]
        sequences = copy(getattr(result, "sequences", result))
        writer.write(
            "output_ids", _choices(sequences, prompt, config.eos_token_id)[:, : passes.end]
        )
        return result

    _replace(model, "_get_logits_processor", note_processors, undo)
    _replace(model, "generate", traced, undo)


def declare_decoding(writer: Writer, is_sampled: bool, steering: Sequence[str]) -> None:
    """Only if nothing in `steering` had a say is a greedy token the largest logit."""
    if steering and not is_sampled and "decoding" not in writer.declared:
        writer.note(
            "The chosen tokens were not checked against the logits, because the engine used "
            f"{', '.join(steering)}. The model's generation_config.json may be what sets that."
        )
    writer.declare({"decoding": "sampled" if is_sampled else "forced" if steering else "greedy"})


def _choices(sequences: Tensor, prompt: int, eos: Any) -> Tensor:
    """The token chosen at each position: -1 within the prompt, and after a row's end."""
    chosen = sequences[:, 1:].clone()
    chosen[:, : prompt - 1] = -1
    is_end = torch.isin(chosen, torch.as_tensor([] if eos is None else eos).cpu().long()).long()
    return chosen.masked_fill(is_end.cumsum(1) > is_end, -1)


def _check_decoding(config: Any, arguments: dict[str, Any]) -> None:
    mode = config.get_generation_mode(arguments.get("assistant_model")).value
    if arguments.get("custom_generate") is not None:
        mode = "custom_generate"
    if mode not in ("greedy_search", "sample"):
        raise CaptureError(
            f"{mode.replace('_', ' ')} may reorder or roll back the cache, which cannot be traced: "
            "generate greedily or by sampling, with num_beams=1 and no assistant"
        )
    if config.use_cache is False:
        raise CaptureError(
            "use_cache=False computes each position many times, and a trace holds it once: "
            "generate with the cache, or capture one forward pass over the whole text"
        )


def _replace(model: nn.Module, name: str, method: object, undo: ExitStack) -> None:
    if name in vars(model):
        undo.callback(setattr, model, name, vars(model)[name])
    else:
        undo.callback(delattr, model, name)
    setattr(model, name, method)
