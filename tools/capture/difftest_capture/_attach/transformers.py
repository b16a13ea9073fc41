"""Waits for the first `generate` or forward pass of a transformers language model."""

import threading
import traceback
from functools import wraps
from types import MethodType
from typing import Any

import torch

from . import run
from .engines import CONVERTERS, load
from .guard import EngineCall, Guard

LATER = (
    "Only the first generate or forward pass was recorded. The script ran more: to judge another, "
    "remove those before it, or wrap it in difftest_capture.capture."
)
# A first call with no more positions than this is taken for a warm-up, if another follows.
WARM_UP_POSITIONS = 4

_first = threading.Lock()
# That of the first call, from its end until the next call.
_writers: list[Any] = []


def patch_generate(module: Any) -> None:
    original = module.GenerationMixin.generate

    @wraps(original)
    def generate(model: Any, *args: Any, **kwargs: Any) -> Any:
        return _call(model, "generate", original, args, kwargs)

    module.GenerationMixin.generate = generate


def patch_forward(module: Any) -> None:
    base = module.PreTrainedModel

    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        # Looked up each time, since torch.fx replaces it while it traces.
        return _call(model, "forward", super(base, type(model)).__call__, args, kwargs)

    def built(*_args: Any, **_kwargs: Any) -> None:
        run.offer_interpreter()
        run.hint(
            "transformers built a model, but no language model ran. Call its generate, or call "
            "the model with its head, as model(...) and outside torch.compile."
        )

    base.__call__ = call
    Guard().after(base, "post_init", built)


def _call(model: Any, method: str, original: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_compiling() and hasattr(model, "_get_logits_processor"):
        if not (_first.locked() or _is_called_by_engine()) and _first.acquire(blocking=False):
            guard = Guard()
            if recording := guard.run(lambda: load("transformers_call:Recording")(guard)):
                call = EngineCall(MethodType(original, model), args, kwargs)
                result = recording.record(model, method, call)
                _writers.extend(filter(None, [recording.writer]))
                return result
        elif _writers:
            writer = _writers.pop()
            if 0 < writer.recorded <= WARM_UP_POSITIONS < writer.limits.tokens:
                Guard().run(writer.doubt, f"The call that was judged looks like a warm-up. {LATER}")
            else:
                Guard().run(writer.note, LATER)
    return original(model, *args, **kwargs)


def _is_called_by_engine() -> bool:
    """Whether another engine runs the model as a part of its own, as vLLM may."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    callers = {str(module).partition(".")[0] for module in modules}
    return not callers.isdisjoint(CONVERTERS.keys() - {"transformers"})
