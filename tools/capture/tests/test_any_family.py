"""What is recorded of models that difftest has no code for."""

import pytest
import torch
from difftest_capture import CaptureError, capture

from architectures import runs, tiny


@pytest.fixture
def build(tmp_path):
    return lambda name: tiny.load(tiny.build(name, tmp_path / "model"), torch.float32)


@pytest.mark.parametrize(
    ("name", "embedding", "projection"),
    [
        ("gpt2", "transformer.wte", "transformer.h.1.mlp.c_proj"),
        ("opt", "model.decoder.embed_tokens", "model.decoder.layers.1.fc2"),
        ("bloom", "transformer.word_embeddings", "transformer.h.1.self_attention.dense"),
        ("gpt_neox", "gpt_neox.embed_in", "gpt_neox.layers.1.attention.dense"),
        ("mamba", "backbone.embeddings", "backbone.layers.1.mixer.out_proj"),
        ("qwen3_next", "model.embed_tokens", "model.layers.0.linear_attn.out_proj"),
        (
            "gemma3",
            "model.language_model.embed_tokens",
            "model.language_model.layers.1.mlp.down_proj",
        ),
    ],
)
def test_each_step_of_generate_is_recorded(build, read, tmp_path, name, embedding, projection):
    model = build(name)
    tensors = read(runs.trace(model, tmp_path, steps=3))
    for position, length in ((0, 13), (13, 1), (14, 1)):
        ids, given = (tensors[f"{x}@{position}"] for x in ("input_ids", f"{projection}.input"))
        assert ids.shape == (2, length)
        assert torch.equal(tensors[f"{embedding}@{position}"], model.get_input_embeddings()(ids))
        expected = model.get_submodule(projection)(given)
        torch.testing.assert_close(tensors[f"{projection}@{position}"], expected)
    assert torch.equal(tensors["lm_head@13"].argmax(-1), tensors["input_ids@14"])
    assert not [key for key in tensors if "wpe" in key or "positions" in key or "conv" in key]


def test_bart_has_its_stacks_and_cross_attention(build, read, tmp_path):
    tensors = read(runs.trace(build("seq2seq-bart"), tmp_path, steps=2))
    keys = "model.decoder.layers.1.encoder_attn.k_proj"
    assert [tensors[key].shape for key in tensors if keys in key] == [(2, 13, 64)]
    assert tensors["model.encoder.embed_tokens"].shape == (2, 13, 64)
    assert tensors["model.decoder.embed_tokens@1"].shape == (2, 1, 64)
    assert torch.equal(tensors["decoder_input_ids@1"], tensors["output_ids"][:, :1])


@pytest.mark.parametrize(("name", "router"), [("deepseek_v3", "gate"), ("gpt_oss", "router")])
def test_all_that_a_router_returns_is_recorded(build, tmp_path, name, router):
    model = build(name)
    tensors, block = runs.read(runs.trace(model, tmp_path)), "model.layers.1"
    given = tensors[f"{block}.post_attention_layernorm"].flatten(0, 1)
    logits, weights, ids = model.get_submodule(f"{block}.mlp.{router}")(given)
    routed = model.get_submodule(f"{block}.mlp.experts")(given, ids, weights)
    expected = {router: logits, f"{router}.ids": ids, f"{router}.weights": weights}
    for leaf, value in (expected | {"experts": routed}).items():
        torch.testing.assert_close(tensors[f"{block}.mlp.{leaf}"], value.view(2, 13, -1))


def test_without_ids_from_the_router_those_of_the_experts_are_recorded(build, tmp_path):
    tensors = runs.read(runs.trace(build("dbrx"), tmp_path))
    mixture = "transformer.blocks.1.ffn"
    assert torch.equal(tensors[f"{mixture}.experts.ids"], tensors[f"{mixture}.router"].topk(2)[1])


def test_ids_that_may_be_a_ranks_own_are_left_out(build, tmp_path):
    def keep_own(_module, _args, output):
        logits, weights, ids = output
        return logits, weights * (ids >= 4), torch.where(ids >= 4, ids - 4, 4)

    model = build("mixtral")
    model.model.layers[1].mlp.gate.register_forward_hook(keep_own)
    with capture(model, tmp_path, world_size=2):
        model(**runs.inputs(model))
    routings = [name for name in runs.read(tmp_path) if name.endswith(".ids")]
    assert routings == [f"model.layers.{block}.mlp.gate.ids" for block in (0, 2)]


def test_a_sublayer_is_recorded_where_it_changes_its_projections_output(build, tmp_path):
    model = build("olmo2")
    with runs.plant(model.model.layers[1].mlp):
        tensors = runs.read(runs.trace(model, tmp_path))
    assert "model.layers.0.mlp" not in tensors
    inner, outer = tensors["model.layers.1.mlp.down_proj"], tensors["model.layers.1.mlp"]
    assert torch.equal(outer, inner * runs.PLANTED_SCALE)


def test_scaled_logits_are_recorded_beside_the_heads(build, tmp_path):
    model = build("cohere")
    tensors = runs.read(runs.trace(model, tmp_path))
    assert torch.equal(tensors["logits"], tensors["lm_head"] * model.logit_scale)


def test_what_runs_a_few_positions_at_a_time_is_left_out(build, read, tmp_path):
    model = build("llama")
    mlp = model.model.layers[1].mlp
    forward = mlp.forward
    mlp.forward = lambda x: torch.cat([forward(part) for part in x.split(4, 1)], 1)
    tensors = read(runs.trace(model, tmp_path, steps=2))
    assert "model.layers.1@13" in tensors
    assert not [key for key in tensors if "layers.1.mlp.up_proj" in key]


def test_an_image_is_refused(build, tmp_path):
    model = build("gemma3")
    with pytest.raises(CaptureError, match="pixel_values"), capture(model, tmp_path):
        model(**runs.inputs(model), pixel_values=torch.zeros(1, 3, 8, 8))


def test_recurrent_state_from_outside_is_refused(build, tmp_path):
    model, ids = build("mamba"), torch.tensor([[40]])
    state = model(ids, use_cache=True).cache_params
    with pytest.raises(CaptureError, match=r"outside|filled earlier"), capture(model, tmp_path):
        model(ids, cache_params=state)
