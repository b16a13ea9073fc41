"""What difftest can ask. Each public method is a request."""

import json
import math
from functools import cache, lru_cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor

from . import experts, weights
from .arithmetic import Arithmetic, Interpreted, Jitter
from .channel import Channel
from .errors import Refusal
from .loading import Checkpoint, Model, Tokens
from .outline import Outline
from .program import Cuts, Program
from .quantised import Quantisers, with_wrong_scales
from .tracing import trace
from .weights import Held

FORMATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
# An engine may leave anything at padding. Larger values there are taken for zeros.
LARGEST_PADDING = 1e6


class Pass:
    """The nodes of one model on one batch."""

    def __init__(self, model: Model, tokens: Tokens, outline: Outline) -> None:
        self.model, self.tokens = model, tokens
        self._tape = trace(model, tokens, set(outline.called))
        self._cuts = Cuts(mark for name, mark in self._tape.marks.items() if name in outline.nodes)
        self._outline = outline
        self.program = cache(self._program)

    def _program(self, name: str) -> Program:
        marks, known = self._tape.marks, {x.names[0] for x in self._outline.nodes[name].inputs}
        inputs = [marks[x] for x in sorted(known) if x in marks]
        # The outline is of the model in f32, where a cast makes no other value.
        uncast = [x for x in map(self._tape.before_cast, inputs) if x]
        for wider in ([], uncast) if name in marks else ():
            cuts = self._cuts.preferring([marks[name], *inputs, *wider])
            program = Program(self._tape, cuts, marks[name])
            if known.issuperset(x.name for x in program.inputs):
                return program
        raise Refusal(
            f"the model computes {name} from other values on these inputs than on short ones, "
            "so that it cannot be replayed in parts: judge a shorter prompt"
        )


class Service:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        # True f32: cuDNN's convolutions would use TF32, and so might products.
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self._held = Held(self._device)
        self._model = lru_cache(32)(self._load)
        self._pass = lru_cache(32)(self._trace)

    def open(self, decoded: dict[str, Any], replaced: list[str], **place: Any) -> dict[str, Any]:
        """Describes the model that `Checkpoint` finds at `place`."""
        overrides: dict[str, Tensor | None] = dict.fromkeys(replaced)
        for name, (shape, is_transposed) in decoded.items():
            overrides[name] = weights.decoded(name, shape, is_transposed, self._channel)
        self._checkpoint = Checkpoint(**place, overrides=overrides)
        model = self._model("f32", None)
        self._outline = Outline(model)
        config = self._checkpoint.config
        text = config.get_text_config(decoder=True)

        def setting(*names: str) -> Any:
            values = (getattr(x, name, None) for name in names for x in (config, text))
            return next((value for value in values if value is not None), None)

        ends = setting("eos_token_id")
        start = setting("decoder_start_token_id", "bos_token_id", "pad_token_id") or 0
        return {
            "version": transformers.__version__,
            "device": self._device.type,
            "nodes": self._outline.describe(),
            "weights": {name: _matrix_shape(x) for name, x in model.weights.items()},
            "origins": {
                name: (x.sources[0], x.is_verbatim)
                for name, x in model.weights.items()
                if x.sources
            },
            "heads": _whole(setting("num_attention_heads")),
            "window": _whole(setting("sliding_window")),
            "start_token": start if model.has_encoder else None,
            "pad_token": _whole(setting("pad_token_id")),
            "eos_tokens": [
                x for x in (ends if isinstance(ends, list) else [ends]) if _whole(x) is not None
            ],
        }

    def weight(self, name: str, part: str, rows: list[int], columns: list[int]) -> Tensor:
        """A block of a weight as a matrix. `name.T` is the transpose of `name`."""
        weight = self._model("f32", None).weights[name.removesuffix(".T")]
        value = self._held.get(weight, torch.float32, part).reshape(_matrix_shape(weight))
        return (value.T if name.endswith(".T") else value)[slice(*rows), slice(*columns)]

    def node(
        self,
        *inputs: Tensor,
        name: str,
        run: dict[str, Any],
        change: str | None,
        jitter: dict[str, Any] | None,
        share: tuple[int, int] | None,
        quantises_inputs: bool,
        quantises_cache: bool,
        scales: dict[str, Any] | None,
    ) -> Tensor:
        """A node's value from its inputs, each `[B·T, features]`."""
        found, node = self._pass_of(run, change), self._outline.nodes[name]
        given = {}
        for source, matrix in zip(node.inputs, inputs, strict=True):
            is_padding = ~found.tokens.live[source.layout.sequence].reshape(-1, 1)
            matrix.masked_fill_(is_padding & ~(matrix.abs() < LARGEST_PADDING), 0)
            if source.is_index:
                matrix = matrix.long().clamp(0, source.inputs[0].layout.width - 1)
            given[source.names[0]] = source.layout.from_matrix(matrix, found.tokens).to(
                self._device
            )
        narrower = FORMATS[run["weights"]] if run["compute"] == "f32" else None
        arithmetic = self._arithmetic(
            narrower, Jitter(**jitter, sums_in_f16=run["sums_in_f16"]) if jitter else None
        )
        if quantises_inputs or quantises_cache:
            arithmetic.quantisers = Quantisers(self._channel, quantises_inputs, quantises_cache)
        wrong = partial(with_wrong_scales, self._held, scales) if scales else None
        arithmetic.is_routing = node.is_routing
        rounds_all = node.is_routing or run["compute"] == "f32"
        value = found.program(name).run(
            found.model, given, arithmetic, rounds_all, experts.Rank(share, wrong)
        )
        return node.layout.to_matrix(value)

    def logits(self, run: dict[str, Any], first: int) -> Tensor:
        """By the model's plain forward pass in f32, `[B·(T - first), vocabulary]`."""
        tokens = _tokens(*_hashable(run))
        count = tokens.ids[-1].shape[1] - first
        model = self._model("f32", None)
        with Interpreted(self._arithmetic(None, None)):
            logits = model.logits(tokens, count)
        return logits[:, -count:].flatten(0, 1)

    def changed(self, run: dict[str, Any], change: str, names: list[str]) -> list[str]:
        """Those of the nodes that another config computes otherwise. None, if it is impossible."""
        usual = self._pass_of(run, None)
        try:
            other = self._pass_of(run, change)
            digests = {name: other.program(name).digest(other.model) for name in names}
        except Exception:
            # transformers refuses a config that contradicts itself, in all manner of ways.
            return []
        return [x for x in names if digests[x] != usual.program(x).digest(usual.model)]

    def settings(self) -> list[Any]:
        """The config as transformers has it, and the defaults of its class."""
        text = self._checkpoint.config.get_text_config(decoder=True)
        # Through text, since JSON has no infinity, and a config may hold any object.
        tables = json.dumps([text.to_dict(), _defaults(text)], default=str)
        return list(json.loads(tables, parse_constant=lambda _: None))

    def _load(self, compute: str, change: str | None) -> Model:
        config = self._checkpoint.changed(change) if change else None
        return self._checkpoint.load(FORMATS[compute], config)

    def _pass_of(self, run: dict[str, Any], change: str | None) -> Pass:
        return self._pass(run["compute"], change, _hashable(run))

    def _trace(self, compute: str, change: str | None, fed: Any) -> Pass:
        return Pass(self._model(compute, change), _tokens(*fed), self._outline)

    def _arithmetic(self, dtype: torch.dtype | None, jitter: Jitter | None) -> Arithmetic:
        """Weights are rounded to `dtype`, or else to the format that the model holds each in."""
        return Arithmetic(lambda x: self._held.get(x, dtype or x.dtype), self._device, jitter)


def _hashable(run: dict[str, Any]) -> tuple[Any, bool]:
    return tuple(tuple(map(tuple, rows)) for rows in run["tokens"]), run["own_positions"]


def _tokens(stacks: Any, own_positions: bool) -> Tokens:
    """In `stacks`, a token at padding is given as -1 less its id."""
    # A decoder that did not run is fed one token, since the model would not run without.
    given = [torch.tensor([row or (0,) for row in rows]) for rows in stacks]
    ids = [torch.where(x < 0, -1 - x, x) for x in given]
    return Tokens(ids, [x >= 0 for x in given], own_positions)


def _matrix_shape(weight: Tensor) -> tuple[int, int]:
    return math.prod(weight.shape[:-1]), math.prod(weight.shape[-1:])


def _whole(value: object) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 1 << 32 else None


def _defaults(config: Any) -> dict[str, Any]:
    try:
        defaults: dict[str, Any] = type(config)().to_dict()
    except (TypeError, ValueError):
        return {}
    return defaults
