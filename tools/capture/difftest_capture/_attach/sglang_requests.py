"""Chooses which of SGLang's requests are recorded, and how far.

It goes by the scheduler's batches, which are the same on every rank.
"""

from dataclasses import dataclass
from typing import Any

from .._spool import Spool
from . import run
from .limits import Limits

# The sampling parameters that can make a greedy token differ from the largest logit, each with
# the value at which it does not.
STEERING = {
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_new_tokens": 0,
    "logit_bias": None,
    "json_schema": None,
    "regex": None,
    "ebnf": None,
    "structural_tag": None,
    "watermark": None,
}
UNUSUAL = (
    "Requests with a LoRA adapter, media, embeddings for a prompt or several beams were not "
    "recorded, since the reference has only the model and tokens."
)
UNKNOWN_PREFIX = "A request was not recorded: its cached prefix came from no one recorded request."
INTERRUPTED = (
    "A request was recorded only until it was retracted, or its keys and values were exchanged "
    "for another request's."
)
# What a slot of the cache holds: the number of the pass that filled it, and the slot.
Entry = tuple[int, int]


@dataclass
class _Request:
    prompt: int
    # The position at which its recording stops.
    end: int
    # For each position so far: its token, and its keys and values.
    tokens: list[int]
    entries: list[Entry]
    is_running: bool = True


class Schedule:
    def __init__(self, spool: Spool, limits: Limits, pool: Any) -> None:
        self._spool, self._limits, self._pool = spool, limits, pool
        # `None` for one that was left out.
        self._requests: dict[str, _Request | None] = {}
        # For each slot of the cache, the pass that filled it last.
        self._filled: dict[int, int] = {}
        self._pass = 0
        # The trace has this many rows, as wide as the longest prompt and the most steps after one.
        self._rows = self._longest_prompt = self._most_steps = 0
        self._notes: set[str] = set()

    def begin(self, batch: Any, inputs: Any) -> tuple[list[int], dict[int, str]]:
        """Spools a pass, given its `ScheduleBatch` and its `ForwardBatch`.

        Returns the tokens' rows that are recorded, and by their place in the batch the requests
        that choose a token.
        """
        self._pass += 1
        slots = inputs.out_cache_loc.tolist()
        self._filled |= dict.fromkeys(slots, self._pass)
        ids, ends, pools = (
            x.tolist() for x in (inputs.input_ids, inputs.seq_lens, inputs.req_pool_indices)
        )
        is_decode = inputs.forward_mode.is_decode()
        lengths = [1] * len(ends) if is_decode else list(inputs.extend_seq_lens_cpu)

        rows: list[int] = []
        positions: list[int] = []
        kept, choosers, offset = {}, {}, 0
        for place, (given, length) in enumerate(zip(batch.reqs, lengths, strict=True)):
            start = ends[place] - length
            if request := self._request(given, pools[place], start):
                if (taken := min(length, request.end - start)) > 0:
                    kept[given.rid] = taken
                    rows += range(offset, offset + taken)
                    positions += range(start, start + taken)
                    request.tokens += ids[offset : offset + taken]
                    request.entries += [(self._pass, x) for x in slots[offset : offset + taken]]
                if taken == length and start + length >= request.prompt:
                    choosers[place] = given.rid
                if taken < length:
                    request.is_running = False
                    # The scheduler runs a step ahead, and may feed a request that is complete.
                    if start + 1 < request.prompt + (given.sampling_params.max_new_tokens or start):
                        self._note(self._limits.note)
            offset += length
        if rows:
            self._spool.add("begin", [ids[row] for row in rows], positions, kept)
        return rows, choosers

    def _request(self, given: Any, pool: int, start: int) -> _Request | None:
        """The request, if it is recorded and has its own first `start` positions in the cache."""

        def cached() -> list[Entry]:
            slots = self._pool.req_to_token[pool, :start].tolist()
            return [(self._filled.get(slot, 0), slot) for slot in slots]

        if given.rid not in self._requests:
            self._requests[given.rid] = None
            if not given.rid.startswith("HEALTH_CHECK") and (
                reason := self._admit(given, cached())
            ):
                self._note(reason)
        request = self._requests[given.rid]
        # The radix cache keeps one copy of a prefix that two requests computed. The two differ by
        # their roundings, even in one pass: an all-reduce's order depends on the row.
        if request and request.is_running and cached() != request.entries:
            request.is_running = False
            self._note(INTERRUPTED)
        return request if request and request.is_running else None

    def _admit(self, given: Any, cached: list[Entry]) -> str | None:
        """Returns the reason, if it is left out."""
        tokens, sampling, limits = list(given.origin_input_ids), given.sampling_params, self._limits
        extras = given.lora_id, given.multimodal_inputs, given.input_embeds, sampling.beam_width
        if any(extra is not None for extra in extras):
            return UNUSUAL
        # The last token that is chosen is never fed.
        steps = min(sampling.max_new_tokens or limits.new_tokens, limits.new_tokens) - 1
        longest, most = max(self._longest_prompt, len(tokens)), max(self._most_steps, steps)
        if self._rows and (self._rows + 1) * (longest + most) > limits.tokens:
            return limits.note
        hit = len(cached)
        sources = [
            name
            for name, other in self._requests.items()
            if other and other.entries[:hit] == cached and other.tokens[:hit] == tokens[:hit]
        ]
        if hit and not sources:
            return UNKNOWN_PREFIX

        self._rows, self._longest_prompt, self._most_steps = self._rows + 1, longest, most
        end = min(len(tokens) + steps, limits.tokens)
        self._requests[given.rid] = _Request(len(tokens), end, tokens[:hit], cached)
        self._spool.add("expect", given.rid, len(tokens))
        steering = [
            name
            for name, neutral in STEERING.items()
            if getattr(sampling, name, None) not in (None, neutral)
        ]
        steering += ["custom_logit_processor"] * bool(given.custom_logit_processor)
        # SGLang turns a temperature of 0 into a top_k of 1.
        self._spool.add("sampling", sampling.top_k != 1, steering)
        if hit:
            self._spool.add("reuse", given.rid, tokens[:hit], sources[0])
        return None

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.add(text)
            self._spool.add("note", text)
            run.saw(text)
