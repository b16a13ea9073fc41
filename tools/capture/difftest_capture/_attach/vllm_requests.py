"""Chooses which of vLLM's requests are recorded, and how far.

It goes by what the scheduler sends, which is the same on every rank.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._spool import Spool
from . import run
from .limits import Limits

# The sampling parameters that can make a greedy token differ from the largest logit, each with
# the value at which it does not.
STEERING: dict[str, object] = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_tokens": 0,
    "logit_bias": None,
    "allowed_token_ids": None,
    "bad_words": [],
    "structured_outputs": None,
    "thinking_token_budget": None,
    "trace_decode_token_ids": None,
}
UNUSUAL = (
    "Requests with a LoRA adapter, media or embeddings for a prompt were not recorded, since the "
    "reference has only the model and tokens."
)
UNKNOWN_PREFIX = "A request was not recorded: its cached prefix came from no one recorded request."
PREEMPTED = "A request was preempted, and recorded only until then."


@dataclass
class _Request:
    prompt: int
    # The blocks that hold its keys and values, for each of the cache's groups.
    blocks: list[list[int]]
    # The position that it is fed next, and the one at which its recording stops.
    position: int
    end: int


class Schedule:
    def __init__(
        self, spool: Spool, limits: Limits, block_sizes: list[int], has_processors: bool
    ) -> None:
        self._spool, self._limits, self._block_sizes = spool, limits, block_sizes
        self._has_processors = has_processors
        self._requests: dict[str, _Request] = {}
        # The trace's width is the longest prompt's, plus the most steps after one.
        self._longest_prompt = self._most_steps = 0
        self._notes: set[str] = set()

    def update(self, scheduled: Any) -> None:
        cached = scheduled.scheduled_cached_reqs
        for name, blocks, position in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            self._reassign(blocks or (), 0)
            if (request := self._requests.get(name)) and self._goes_on(request, position):
                for own, more in zip(request.blocks, blocks or (), strict=False):
                    own += more
        for new in scheduled.scheduled_new_reqs:
            self._reassign(new.block_ids, new.num_computed_tokens)
            if request := self._requests.get(new.req_id):
                # The newer runner is sent a preempted request anew.
                self._goes_on(request, None)
            elif reason := self._admit(new):
                self._note(reason)

    def begin(self, lengths: dict[str, int], ids: Tensor) -> tuple[list[int], dict[int, str]]:
        """Spools a pass, given its requests' numbers of tokens in the order of the batch.

        Returns the tokens' rows that are recorded, and by their place in the batch the requests
        that choose a token.
        """
        rows: list[int] = []
        positions: list[int] = []
        kept, choosers, offset = {}, {}, 0
        for place, (name, length) in enumerate(lengths.items()):
            if request := self._requests.get(name):
                start, request.position = request.position, request.position + length
                if (taken := min(length, request.end - start)) > 0:
                    kept[name] = taken
                    rows += range(offset, offset + taken)
                    positions += range(start, start + taken)
                if taken == length and request.position >= request.prompt:
                    choosers[place] = name
                if taken < length and request.end >= 0:
                    self._note(self._limits.note)
            offset += length
        if rows:
            self._spool.add("begin", ids[rows].tolist(), positions, kept)
        return rows, choosers

    def _reassign(self, blocks: Any, cached: int) -> None:
        """Blocks past the `cached` positions are to be overwritten, whoever had them before."""
        for group, (ids, size) in enumerate(zip(blocks, self._block_sizes, strict=False)):
            if fresh := set(ids[cached // size :]):
                for request in self._requests.values():
                    request.blocks[group] = [-1 if x in fresh else x for x in request.blocks[group]]

    def _goes_on(self, request: _Request, position: int | None) -> bool:
        if position != request.position and request.position < request.end:
            request.end = -1
            self._note(PREEMPTED)
        return request.end >= 0

    def _admit(self, new: Any) -> str | None:
        """Returns the reason, if it is left out."""
        tokens, hit, limits = new.prompt_token_ids, new.num_computed_tokens, self._limits
        if not tokens or new.lora_request or new.mm_features or new.prompt_embeds is not None:
            return UNUSUAL
        # The last token that is chosen is never fed.
        steps = min(new.sampling_params.max_tokens or limits.new_tokens, limits.new_tokens) - 1
        longest, most = max(self._longest_prompt, len(tokens)), max(self._most_steps, steps)
        if self._requests and (len(self._requests) + 1) * (longest + most) > limits.tokens:
            return limits.note
        source = self._source(new.block_ids, hit) if hit else None
        if hit and source is None:
            return UNKNOWN_PREFIX

        self._longest_prompt, self._most_steps = longest, most
        end = min(len(tokens) + steps, limits.tokens)
        self._requests[new.req_id] = _Request(len(tokens), [*map(list, new.block_ids)], hit, end)
        self._spool.add("expect", new.req_id, len(tokens))
        self._spool.add("sampling", *self._sampling(new.sampling_params))
        if hit:
            self._spool.add("reuse", new.req_id, tokens[:hit], source)
        return None

    def _source(self, blocks: Any, length: int) -> str | None:
        """The request whose blocks hold these first `length` positions.

        Equal tokens would not do: two requests may each have computed them, with other roundings.
        """

        def holds(request: _Request) -> bool:
            for own, theirs, size in zip(blocks, request.blocks, self._block_sizes, strict=True):
                count = length // size
                # Block 0 stands for one that a sliding window has passed.
                pairs = zip(own[:count], theirs, strict=False)
                if len(theirs) < count or any(a not in (0, b) for a, b in pairs):
                    return False
            return length <= request.end

        return next((name for name, x in reversed(self._requests.items()) if holds(x)), None)

    def _sampling(self, parameters: Any) -> tuple[bool, list[str]]:
        """Whether it samples, and what else has a say in its choices."""
        steering = [
            name
            for name, neutral in STEERING.items()
            if getattr(parameters, name, None) not in (None, neutral)
        ]
        return parameters.temperature > 0, steering + ["logits_processors"] * self._has_processors

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._spool.add("note", text)
            run.saw(text)
