"""Which of SGLang's requests are recorded, given batches and a cache like its scheduler's."""

from types import SimpleNamespace

import pytest
import torch
from difftest_capture import _spool
from difftest_capture._attach.limits import Limits
from difftest_capture._attach.sglang_requests import INTERRUPTED, UNKNOWN_PREFIX, Schedule

PROMPTS = {"a": [5, 9, 13], "b": [5, 9, 7], "c": [5, 9, 13, 4]}


class Scheduler:
    def __init__(self, folder, config):
        self.path, self.slots = folder / "spool", torch.zeros(3, 8, dtype=torch.long)
        pool = SimpleNamespace(req_to_token=self.slots)
        self.schedule = Schedule(_spool.Spool(self.path), Limits(config, 4, 1), pool)

    def step(self, **slots):
        """Each request's slots so far, as those that are cached and those that the pass fills."""
        sampling = SimpleNamespace(max_new_tokens=4, top_k=1, beam_width=None)
        extras = ["lora_id", "multimodal_inputs", "input_embeds", "custom_logit_processor"]
        common = dict.fromkeys(extras) | {"sampling_params": sampling}
        requests = [SimpleNamespace(rid=x, origin_input_ids=PROMPTS[x], **common) for x in slots]
        pools, ids = [[*PROMPTS].index(name) for name in slots], []
        for pool, (name, (old, new)) in zip(pools, slots.items(), strict=True):
            self.slots[pool, : len(old + new)] = torch.tensor(old + new)
            ids += [*PROMPTS[name], 1, 1][len(old) : len(old + new)]
        inputs = SimpleNamespace(
            input_ids=torch.tensor(ids),
            out_cache_loc=torch.tensor([slot for _, new in slots.values() for slot in new]),
            seq_lens=torch.tensor([len(old + new) for old, new in slots.values()]),
            req_pool_indices=torch.tensor(pools),
            extend_seq_lens_cpu=[len(new) for _, new in slots.values()],
            forward_mode=SimpleNamespace(is_decode=lambda: False),
        )
        return self.schedule.begin(SimpleNamespace(reqs=requests), inputs)

    def entries(self, kind):
        return [arguments for found, arguments in _spool.read(self.path) if found == kind]


@pytest.fixture
def scheduler(attached, llama):
    return Scheduler(attached(), llama.config)


def test_a_hit_is_copied_from_the_request_that_computed_it(scheduler):
    assert scheduler.step(b=([], [1, 2, 3]), a=([], [4, 5])) == ([0, 1, 2, 3, 4], {0: "b"})
    assert scheduler.step(a=([4, 5], [6])) == ([0], {0: "a"})
    assert scheduler.step(c=([4, 5, 6], [7])) == ([0], {0: "c"})
    assert scheduler.entries("reuse") == [["c", [5, 9, 13], "a"]]
    assert not scheduler.entries("note")


def test_keys_of_another_request_are_not_taken_for_its_own(scheduler):
    scheduler.step(a=([], [1, 2, 3]), b=([], [4, 5, 6]))
    # The cache has kept a's copy of the two tokens that they share.
    assert scheduler.step(b=([1, 2, 6], [7]), a=([1, 2, 3], [8])) == ([1], {1: "a"})
    assert scheduler.step(c=([4, 5, 3], [9])) == ([], {})
    assert scheduler.entries("note") == [[INTERRUPTED], [UNKNOWN_PREFIX]]
