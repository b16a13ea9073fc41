"""How much of a run is recorded.

Every rank must keep the same tokens, and cannot ask the others. So the limit on bytes is turned
into one on tokens, from the model's config alone.
"""

import math
from typing import Any

from .._errors import CaptureError
from . import run


class Limits:
    def __init__(self, config: Any, value_bytes: int, ranks: int, stages: int = 1) -> None:
        """`ranks` is the number in one of the pipeline's `stages`."""
        settings = run.settings()
        self._bytes = settings.mebibytes << 20
        self._layers = layers = settings.layers
        self.metadata = {"layers": ",".join(map(str, layers))} if layers else {}
        values = _values_of_a_token(config, ranks, stages, layers)
        fitting = self._bytes // (values * value_bytes)
        # Rows times positions, so padding counts.
        self.tokens = max(1, min(settings.tokens, fitting))
        # For each prompt. One long answer should leave room for other prompts.
        self.new_tokens = max(2, self.tokens // 16)
        limit, flag = f"{self.tokens} tokens", "--capture-tokens"
        if fitting < settings.tokens:
            limit, flag = f"{settings.mebibytes} MiB a rank, or {limit}", "--capture-mib"
        self.note = (
            f"The capture stopped at its limit of {limit}, with at most {self.new_tokens} new "
            f"ones for each prompt. The rest of the run was not judged: {flag} raises the limit."
        )

    def keeps(self, name: str) -> bool:
        """With some blocks chosen, the output of the block before each is kept too."""
        parts = name.split(".")
        block = next((int(part) for part in parts if part.isdecimal()), None)
        if not self._layers or block is None or block in self._layers:
            return True
        return block + 1 in self._layers and parts[-1].isdecimal()

    def spend(self, size: int) -> None:
        """Accounts for bytes that are about to be written, in case the estimate was too low."""
        self._bytes -= size
        if self._bytes < 0:
            raise CaptureError(
                f"a rank reached the limit of {run.settings().mebibytes} MiB within a pass: raise "
                "--capture-mib, or lower --capture-tokens"
            )


def _values_of_a_token(config: Any, ranks: int, stages: int, layers: list[int] | None) -> int:
    """More than a rank records of one token, in the usual architectures."""

    def size(name: str, default: int) -> int:
        value = getattr(config, name, None)
        return value if isinstance(value, int) and value > 0 else default

    hidden = size("hidden_size", 4096)
    heads = max(hidden, size("num_attention_heads", 1) * size("head_dim", 1))
    block = 12 * hidden + (6 * heads + 3 * size("intermediate_size", 4 * hidden)) // ranks
    blocks = math.ceil(size("num_hidden_layers", 32) / stages)
    blocks = min(blocks, len(layers) + 1) if layers else blocks
    stacks = 2 if getattr(config, "is_encoder_decoder", False) else 1
    return stacks * blocks * block + 2 * size("vocab_size", 1)
