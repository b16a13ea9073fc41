"""Gives the weights of a model as difftest reads them, for tests to hold against other readers."""

import subprocess
import tempfile
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor


def dequantised(binary: Path | str, model: Path) -> dict[str, Tensor]:
    """Each as a matrix in f32, by its name in transformers."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "weights.safetensors")
        subprocess.run([binary, "weights", model, file], check=True)
        return {name: x.clone() for name, x in load_file(file).items()}
