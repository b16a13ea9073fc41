import pytest
import torch
from difftest_worker import arithmetic
from difftest_worker.arithmetic import Arithmetic, Jitter, Rounding


@pytest.mark.parametrize("func", [torch.ops.aten.mm.default, torch.ops.aten.mul.Tensor])
def test_jitter_is_the_same_in_parts_as_whole(func, monkeypatch):
    x = torch.randn(50, 50, generator=torch.Generator().manual_seed(0))
    jitter = Jitter(2.0**-8, 1e-9, truncates=True, shrinks=True, seed=3, sums_in_f16=False)

    def two_results():
        replay = Arithmetic(None, torch.device("cpu"), jitter)
        return torch.stack([replay.apply(func, (x, x), {}, Rounding.RUN) for _ in range(2)])

    whole = two_results()
    monkeypatch.setattr(arithmetic, "CACHED_VALUES", 400)
    assert torch.equal(two_results(), whole)
    assert not torch.equal(whole[0], whole[1])
