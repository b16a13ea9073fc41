"""Turns the `[tokens, hidden]` passes of a serving engine into a padded batch.

Requests join and finish at any pass, so the batch's shape is known only at the end. Until then
the values stay in the host's memory.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._errors import CaptureError
from ._writer import LOGITS, Writer, copy, input_names, is_memory


class Span(NamedTuple):
    """Consecutive positions of one request."""

    request: Hashable
    start: int
    length: int


class Requests:
    def __init__(self) -> None:
        self.stack = ""
        # The pass in progress. Between passes there is none, and nothing is recorded.
        self.spans: list[Span] = []
        self._tokens: dict[str, dict[Hashable, list[int]]] = defaultdict(dict)
        self._passes: dict[str, list[Span]] = defaultdict(list)
        self._values: dict[tuple[str, str], dict[Span, Tensor]] = defaultdict(dict)
        self._chosen: dict[tuple[Hashable, int], int] = {}
        self._prompts: dict[Hashable, int] = {}
        # Each request that began from the prefix cache, and the part of another that it reused.
        self._reused: dict[Hashable, Span] = {}

    def expect(self, request: Hashable, prompt_length: int) -> None:
        """Says where a prompt ends. Ranks that see no logits could not tell, and must agree."""
        self._prompts[request] = prompt_length

    def reuse(self, request: Hashable, tokens: Sequence[int], source: Hashable) -> None:
        """Begins a request with `tokens`, whose cached keys and values `source` computed.

        Its row gets a copy of the source's values there, so that a wrong hit shows in attention.
        The source may compute them in the very pass that the request joins.
        """
        self._tokens[""][request] = list(tokens)
        self._reused[request] = Span(source, 0, len(tokens))
        self._passes[""].append(Span(request, 0, len(tokens)))

    def begin(
        self, stack: str, ids: Sequence[int], positions: Sequence[int], lengths: Mapping[Any, int]
    ) -> None:
        if not 0 < len(ids) == len(positions) == sum(lengths.values()) or min(lengths.values()) < 1:
            raise CaptureError(
                f"the step has {len(ids)} tokens and {len(positions)} positions, and its lengths "
                f"are {list(lengths.values())}: give each request in it its number of tokens"
            )
        spans, offset = [], 0
        for request, length in lengths.items():
            fed = self._tokens[stack].setdefault(request, [])
            if list(positions[offset : offset + length]) != [*range(len(fed), len(fed) + length)]:
                raise CaptureError(
                    f"request {request!r} should go on from position {len(fed)}, one at a time, "
                    f"and goes on from {positions[offset]}: prefix caching, preemption and "
                    "speculative decoding cannot be traced, so turn them off"
                )
            spans.append(Span(request, len(fed), length))
            fed += ids[offset : offset + length]
            offset += length
        self.stack, self.spans = stack, spans
        self._passes[stack] += spans

    def add(self, name: str, value: Tensor) -> None:
        stack, layouts = self.stack, [self.spans]
        if is_memory(name) and stack == "decoder":
            # Computed for the requests that have just joined, or again for all of them.
            stack, prompts = "encoder", self._tokens["encoder"]
            joined = [span for span in self.spans if span.start == 0]
            layouts = [
                [Span(span.request, 0, len(prompts.get(span.request, ()))) for span in spans]
                for spans in (joined, self.spans)
            ]
        elif name in LOGITS:
            layouts.append([Span(r, start + length - 1, 1) for r, start, length in self.spans])
        for spans in layouts:
            lengths = [span.length for span in spans]
            if value.ndim == 2 and len(value) == sum(lengths):
                for span, rows in zip(spans, copy(value).split(lengths), strict=True):
                    self._values[stack, name].setdefault(span, rows)
                return
        raise CaptureError(
            f"{name} has shape {list(value.shape)}, which is not [tokens, hidden] for this step's "
            f"{sum(span.length for span in self.spans)} tokens: turn off the padding of batches "
            "and sequence parallelism, or leave the name out with skip="
        )

    def add_last(self, name: str, requests: Sequence[Hashable], value: Tensor) -> None:
        """Adds `[requests, feature]`: a value at the last position that each has been fed."""
        for request, row in zip(requests, copy(value).split(1), strict=True):
            last = len(self._tokens[self.stack][request]) - 1
            self._values[self.stack, name].setdefault(Span(request, last, 1), row)

    def chose(self, tokens: Mapping[Any, int]) -> None:
        for request, token in tokens.items():
            if request not in self._tokens.get(self.stack, ()):
                raise CaptureError(f"request {request!r} chose a token, but was in no step")
            self._chosen[request, len(self._tokens[self.stack][request]) - 1] = int(token)

    def write(self, writer: Writer, has_tokens: bool = True) -> None:
        """`has_tokens` is false on a pipeline's later stages, which are fed hidden states."""
        requests = list(dict.fromkeys(chain(self._prompts, *self._tokens.values())))
        for stack, fed in self._tokens.items():
            offsets = self._offsets(stack, requests)
            rows = {request: row for row, request in enumerate(requests)}
            width = max((offsets[r] + len(tokens) for r, tokens in fed.items()), default=0)
            ids = torch.zeros(len(requests), width, dtype=torch.long)
            live = torch.zeros_like(ids, dtype=torch.bool)
            for request, tokens in fed.items():
                at = rows[request], slice(offsets[request], offsets[request] + len(tokens))
                ids[at], live[at] = torch.tensor(tokens), True
            for name, value in zip(input_names(stack), (ids, live), strict=True):
                if has_tokens:
                    writer.write(name, value)

            # A piece ends wherever all passes did, so that cached steps stay steps.
            begins = torch.ones(width, dtype=torch.bool)
            for request, start, length in self._passes[stack]:
                begins[offsets[request] + start + 1 : offsets[request] + start + length] = False
            pieces = begins.cumsum(0).tolist()
            for name in [name for own, name in self._values if own == stack]:
                spans = self._values.pop((stack, name))
                sample = next(iter(spans.values()))
                padded, absent = sample.new_zeros(*ids.shape, sample.shape[1]), live.clone()
                for (request, start, length), value in spans.items():
                    first = offsets[request] + start
                    at = rows[request], slice(first, first + length)
                    padded[at], absent[at] = value, False
                for request, (source, _, length) in self._reused.items():
                    at, origin = (
                        (rows[r], slice(offsets[r], offsets[r] + length)) for r in (request, source)
                    )
                    padded[at], absent[at] = padded[origin], absent[origin] | ~live[origin]
                _write_whole_positions(writer, name, padded, absent, pieces)

            if self._chosen and stack != "encoder":
                chosen = torch.full_like(ids, -1)
                for (request, position), token in self._chosen.items():
                    chosen[rows[request], offsets[request] + position] = token
                writer.write("output_ids", chosen)

    def _offsets(self, stack: str, requests: list[Hashable]) -> dict[Hashable, int]:
        """Pads on the left so that the prompts end together, since logits begin only there."""
        firsts = {request: length - 1 for request, length in self._prompts.items()}
        for request, position in self._chosen if stack != "encoder" else ():
            firsts.setdefault(request, position)
        for name in LOGITS:
            for span in self._values.get((stack, name), ()):
                firsts.setdefault(span.request, span.start)
        last = max(firsts.values(), default=0)
        return {request: last - firsts.get(request, last) for request in requests}


def _write_whole_positions(
    writer: Writer, name: str, padded: Tensor, absent: Tensor, pieces: list[int]
) -> None:
    """Leaves out each position at which a running request lacks a value: it would read as zeros."""
    is_whole = (~absent.any(0)).tolist()
    kept = {}
    for (_, whole), run in groupby(range(len(pieces)), lambda p: (pieces[p], is_whole[p])):
        positions = list(run)
        if whole:
            kept[positions[0]] = padded[:, positions]
    writer.write_pieces(name, kept)
