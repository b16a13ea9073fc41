"""A capture that fails, or reaches its limit, leaves the engine's results as they were."""

import pytest
import tiny
import torch
from difftest_capture import _reductions, _writer
from difftest_capture._attach import transformers_call
from difftest_capture._attach.guard import EngineCall, Guard

INPUTS = {"input_ids": tiny.PROMPTS, "attention_mask": (tiny.PROMPTS != 0).long()}


def generate(model, **options):
    """Asserts that the attached capture changes nothing, and leaves nothing behind."""
    options = INPUTS | {"max_new_tokens": 8, "eos_token_id": None} | options
    expected = model.generate(**options)
    call = EngineCall(model.generate, (), options)
    result = transformers_call.Recording(Guard()).record(model, "generate", call)
    assert torch.equal(result, expected)
    assert "generate" not in vars(model)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def fail_after(calls, function):
    counter = iter(range(calls))

    def failing(*args, **kwargs):
        if next(counter, None) is None:
            raise RuntimeError("out of luck")
        return function(*args, **kwargs)

    return failing


def test_what_cannot_be_traced_is_a_doubt(attached, judge):
    folder = attached()
    generate(tiny.load("qwen3"), num_beams=2)
    result = judge(folder / "transformers")
    assert result["verdict"] == "inconclusive"
    assert "beam search" in result["doubts"][0]


def test_a_failure_in_a_later_step_bars_a_pass(attached, judge, monkeypatch):
    folder = attached()
    monkeypatch.setattr(_writer.Writer, "write", fail_after(100, _writer.Writer.write))
    generate(tiny.load("qwen3"))
    result = judge(folder / "transformers")
    assert (result["verdict"], result["findings"]) == ("inconclusive", [])
    assert "RuntimeError: out of luck" in result["doubts"][0]
    assert result["checkpoints"]


@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_failure_beside_an_operation_runs_it_once(attached, metadata, monkeypatch, moment):
    folder = attached()
    monkeypatch.setattr(transformers_call._launch, "place", lambda: (0, 2))
    monkeypatch.setattr(transformers_call, "_group", lambda *_: [0, 1])
    observe = getattr(_reductions.Reductions, moment)
    monkeypatch.setattr(_reductions.Reductions, moment, fail_after(5, observe))
    generate(tiny.load("qwen3"))
    assert "out of luck" in metadata(folder / "transformers")["doubts"]


def test_the_engines_own_error_is_raised_once(attached):
    attached()
    model, calls = tiny.load("qwen3"), []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1) or 1 / 0)
    call = EngineCall(model.generate, (), INPUTS | {"max_new_tokens": 1})
    with pytest.raises(ZeroDivisionError):
        transformers_call.Recording(Guard()).record(model, "generate", call)
    assert calls == [1]


@pytest.mark.parametrize("name", ["qwen3", "mt5"])
def test_a_long_generation_is_judged_up_to_the_limit(attached, consistent, name):
    folder = attached(tokens=48)
    generate(tiny.load(name), max_new_tokens=14)
    result = consistent(folder / "transformers")
    assert any("limit of 48 tokens" in note for note in result["notes"])
    assert 3 <= len(result["generations"][0]["engine"]["tokens"]) < 14


def test_the_limit_on_bytes_holds(attached, consistent, read):
    folder = attached(mebibytes=1)
    prompts = torch.randint(3, 40, (8, 120), generator=torch.Generator().manual_seed(0))
    generate(tiny.load("qwen3"), input_ids=prompts, attention_mask=torch.ones_like(prompts))
    assert any("limit of 1 MiB" in note for note in consistent(folder / "transformers")["notes"])
    assert sum(value.nbytes for value in read(folder / "transformers").values()) < 1 << 20
