import pytest
import torch
from difftest_worker import weights
from difftest_worker.loading import Checkpoint

from architectures import tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # Its files hold each expert apart, and transformers fuses them.
    return tiny.build("mixtral", tmp_path_factory.mktemp("model"))


def deferred(folder, dtype):
    return Checkpoint(str(folder), ["model.safetensors"], "", None, False).load(dtype).weights


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_recipe_gives_what_transformers_loads(folder, dtype):
    loaded, held = tiny.load(folder, dtype).state_dict(), weights.Held(torch.device("cpu"))
    found = deferred(folder, dtype)
    assert found.keys() == loaded.keys()
    for name, weight in found.items():
        assert torch.equal(held.get(weight, weight.dtype), loaded[name].float()), name


def test_nothing_is_read_until_it_is_used_and_one_block_is_held(folder, monkeypatch):
    read, read_file = [], weights._read
    monkeypatch.setattr(weights, "_read", lambda *x: read.append(x[1]) or read_file(*x))
    monkeypatch.setattr(weights, "CACHE_BYTES", 0)
    found, held = deferred(folder, torch.float32), weights.Held(torch.device("cpu"))
    assert read == []

    def reads_of(block):
        read.clear()
        for name in filter(lambda name: f".{block}." in name, found):
            held.get(found[name], torch.float32)
        return len(read)

    counts = [reads_of(block) for block in (0, 0, 1, 0)]
    assert counts[1] == 0 < counts[0] == counts[3]
