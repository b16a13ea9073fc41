"""The transformers reference on a few architectures, and beside the native one."""

import pytest

from architectures import runs, survey, tiny

T5_BLOCK, BLOCK = "encoder.block.1.layer.1", "model.layers.1"
NATIVE = {
    "llama": (f"{BLOCK}.self_attn.k_proj", f"{BLOCK}.mlp"),
    "qwen3": (f"{BLOCK}.self_attn.q_norm", f"{BLOCK}.self_attn"),
    "seq2seq-t5": ("decoder.block.1.layer.1.EncDecAttention.v", T5_BLOCK),
}


@pytest.mark.parametrize("name", [*survey.MIXTURES, "gpt2", "seq2seq-bart", "zaya"])
def test_it_is_consistent_and_a_planted_error_is_located(difftest, tmp_path, name):
    model = tiny.load(tiny.build(name, tmp_path / "model"))
    line = survey.try_model(model, difftest, tmp_path, ["generate"], name)
    assert line["outcome"] == "passed", line
    assert line["generate-planted"]["verdict"] == "diverged"


def test_a_model_that_masks_its_activations_only_if_there_is_padding(difftest, tmp_path):
    model = tiny.load(tiny.build("qwen3_next", tmp_path / "model"))
    report = difftest.judge(runs.trace(model, tmp_path / "trace", lengths=(9,)))
    assert report["verdict"] == "consistent", report["doubts"]


def test_the_real_gpt2(difftest, tmp_path):
    model, module = tiny.load("openai-community/gpt2"), "transformer.h.7.mlp.c_proj"
    line = survey.try_model(model, difftest, tmp_path, ["forward"], "", module)
    assert line["outcome"] == "passed", line


@pytest.fixture(scope="module", params=NATIVE)
def native(request, tmp_path_factory):
    return tiny.build(request.param, tmp_path_factory.mktemp("model")), *NATIVE[request.param]


def agreed(difftest, trace, *flags):
    """The verdict and the first finding, which both references must give."""
    results = []
    for reference in ("native", "transformers"):
        report = difftest.judge(trace, *flags, reference=reference)
        first = [(x["checkpoint"], x["ranks"], x["cause"]) for x in report["findings"][:1]]
        results.append((report["verdict"], *first))
    assert results[0] == results[1], report["doubts"]
    return results[0]


def test_both_references_agree_on_transformers(difftest, native, tmp_path):
    folder, module, _ = native
    model = tiny.load(folder)
    assert agreed(difftest, runs.trace(model, tmp_path, steps=2)) == ("consistent",)
    with runs.plant(model.get_submodule(module)):
        assert agreed(difftest, runs.trace(model, tmp_path, steps=2))[1][0] == module


@pytest.mark.parametrize("fault", [None, "missing-all-reduce"])
def test_both_references_agree_on_our_engine(difftest, native, tmp_path, fault):
    folder, _, sublayer = native
    prompts = ["--input-ids=40,51,62,73,84,95,106", "--input-ids=90,80,70", "--max-new-tokens=2"]
    inject = [f"--inject={fault}@{sublayer}"] if fault else []
    difftest.run(f"--model={folder}", "--device=cpu", f"--save-trace={tmp_path}", *prompts, *inject)
    verdict, *first = agreed(difftest, tmp_path)
    assert verdict == ("diverged" if fault else "consistent")
    assert [cause for _, _, cause in first] == ([fault] if fault else [])
