"""From a vLLM scheduler's messages to a trace, with transformers computing the values."""

from types import SimpleNamespace

import pytest
import tiny
import torch
from difftest_capture._attach.limits import Limits
from difftest_capture._attach.vllm_requests import Schedule
from difftest_capture._attach.vllm_trace import convert
from difftest_capture._spool import Spool

BLOCK = 4
STORY = [5, 9, 13, 7, 22, 41, 3, 19, 28, 11]


class Engine:
    """Spools the first block's output and the logits. It has no cache, and is always right."""

    def __init__(self, folder):
        self.model, self.texts, self.fed = tiny.load("qwen3", torch.float32), {}, {}
        self.folder, self.trace = folder / "vllm", folder / "trace"
        self.folder.mkdir()
        self.spool = Spool(self.folder / "rank0")
        self.spool.add("open", 0, 1, True)
        self.spool.add("declare", {"model": str(tiny.GOLDEN / "qwen3"), "compute_dtype": "f32"})
        self.schedule = Schedule(self.spool, Limits(self.model.config, 4, 1), [BLOCK], False)

    @torch.no_grad()
    def step(self, lengths, **arrivals):
        """Each arrival is a prompt, its blocks, and how many of its tokens are cached."""
        old = [name for name in lengths if name not in arrivals]
        cached = {"req_ids": old, "new_block_ids": [None] * len(old)}
        cached["num_computed_tokens"] = [self.fed[name] for name in old]
        new = [request(name, *arrival) for name, arrival in arrivals.items()]
        self.schedule.update(
            SimpleNamespace(scheduled_cached_reqs=SimpleNamespace(**cached), scheduled_new_reqs=new)
        )
        ids, hidden, logits = [], [], []
        for name, (prompt, _, hit) in arrivals.items():
            self.texts[name], self.fed[name] = list(prompt), hit
        for name, length in lengths.items():
            text = self.texts[name][: self.fed[name] + length]
            output = self.model(torch.tensor([text]), output_hidden_states=True)
            ids += text[-length:]
            hidden.append(output.hidden_states[1][0, -length:])
            logits.append(output.logits[0, -1])
            self.fed[name] += length
            if text == self.texts[name]:
                self.texts[name].append(int(logits[-1].argmax()))
        rows, choosers = self.schedule.begin(lengths, torch.tensor(ids))
        if rows:
            self.spool.add("add", "model.layers.0", tensor=torch.cat(hidden)[rows])
            if names := list(choosers.values()):
                self.spool.add(
                    "add_last", "lm_head", names, tensor=torch.stack(logits)[[*choosers]]
                )
            self.spool.add("chose", {name: self.texts[name][-1] for name in names})
            self.spool.add("end")

    def finish(self, ended_well=True):
        convert(self.folder, self.trace, ended_well)
        return self.trace


def request(name, prompt, blocks, hit):
    return SimpleNamespace(
        req_id=name,
        prompt_token_ids=prompt,
        block_ids=(blocks,),
        num_computed_tokens=hit,
        sampling_params=SimpleNamespace(temperature=0, max_tokens=3),
        lora_request=None,
        mm_features=[],
        prompt_embeds=None,
    )


@pytest.mark.parametrize("is_hit_right", [True, False])
def test_chunks_and_a_prefix_hit_in_the_pass_that_fills_it(attached, judge, is_hit_right):
    engine = Engine(attached())
    engine.step({"a": 6}, a=(STORY, [1, 2, 3], 0))
    other = [*STORY[:7], STORY[7] if is_hit_right else 4, 30]
    engine.step({"b": 1, "a": 4}, b=(other, [1, 2, 4], 8))
    engine.step({"a": 1, "c": 2, "b": 1}, c=([8, 30], [5], 0))
    engine.step({"c": 1})
    result = judge(engine.finish())
    assert [row["prompt_tokens"] for row in result["generations"]] == [STORY, other, [8, 30]]
    assert result["verdict"] == ("consistent" if is_hit_right else "diverged"), result["doubts"]
    assert [x["batch_rows"] for x in result["findings"][:1]] == ([] if is_hit_right else [[1]])


def test_requests_past_the_limit_or_of_unknown_blocks_are_left_out(attached, consistent):
    engine = Engine(attached(tokens=32))
    late = {name: (STORY, [n, n + 1, n + 2], 0) for name, n in (("c", 10), ("d", 20))}
    engine.step({"a": 10, "b": 2}, a=(STORY, [1, 2, 3], 0), b=(STORY, [7, 8, 9], 8))
    engine.step({"a": 1, "c": 10, "d": 10}, **late)
    engine.step({"a": 1, "c": 1, "d": 1})
    result = consistent(engine.finish())
    assert [len(row["engine"]["tokens"]) for row in result["generations"]] == [2, 2]
    assert "cached prefix" in str(result["notes"]) and "limit of 32" in str(result["notes"])


def test_blocks_that_an_unrecorded_request_took_over_are_not_traced_back(attached, consistent):
    engine = Engine(attached(tokens=32))
    engine.step({"a": 10}, a=(STORY, [1, 2, 3], 0))
    other = STORY[::-1] * 2
    engine.step({"long": 20}, long=(other, [1, 2, 3, 4, 5], 0))
    engine.step({"b": 1}, b=(other[:9], [1, 2, 6], 8))
    assert len(consistent(engine.finish())["generations"]) == 1


def test_a_prompt_above_the_limit_is_judged_in_part(attached, consistent):
    engine = Engine(attached(tokens=8))
    engine.step({"a": 10}, a=(STORY, [1, 2, 3], 0))
    result = consistent(engine.finish())
    assert result["coverage"]["limits"] and "limit of 8" in str(result["notes"])


@pytest.mark.parametrize(("ended_well", "verdict"), [(True, "consistent"), (False, "inconclusive")])
def test_a_worker_that_is_killed_while_it_writes(attached, judge, ended_well, verdict):
    engine = Engine(attached())
    engine.step({"a": 10}, a=(STORY, [1, 2, 3], 0))
    engine.step({"a": 1})
    spool = engine.folder / "rank0"
    spool.write_bytes(spool.read_bytes()[:-100])
    result = judge(engine.finish(ended_well))
    assert result["verdict"] == verdict
    assert ("last pass was left out" in str(result["notes"])) == ended_well


def test_a_server_that_did_not_answer_cannot_pass(attached, judge):
    folder = attached()
    engine = Engine(folder)
    engine.step({"a": 10}, a=(STORY, [1, 2, 3], 0))
    (folder / "unanswered").write_text("It answered with 500.")
    assert judge(engine.finish())["doubts"] == ["It answered with 500."]
