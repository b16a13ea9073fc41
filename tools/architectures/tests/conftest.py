import os
from pathlib import Path

import pytest
import torch

from architectures import warm
from architectures.judging import Difftest

torch.set_num_threads(1)


@pytest.fixture(scope="session")
def python():
    with warm.python() as program:
        yield program


@pytest.fixture(scope="session")
def difftest(python):
    binary = os.environ.get("DIFFTEST") or pytest.skip("set DIFFTEST to the difftest binary")
    return Difftest(Path(binary), python)
