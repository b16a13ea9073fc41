"""What the user is told when the worker cannot go on."""

import torch
import transformers


class Refusal(Exception):
    """Its message gives the cause and the remedy."""


def explain(error: Exception) -> str:
    if isinstance(error, Refusal):
        return str(error)
    is_full = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if is_full or "allocate memory" in str(error):
        return (
            "it ran out of memory: judge a run with fewer or shorter prompts, or if a GPU is what "
            "is full, free it or hide it with CUDA_VISIBLE_DEVICES="
        )
    return (
        f"transformers {transformers.__version__} failed with {type(error).__name__}: "
        f"{str(error).strip()[:600]}. See that it can load and run this model by itself; "
        "DIFFTEST_WORKER_LOG=1 shows the traceback"
    )
