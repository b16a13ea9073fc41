"""Copies a trace with only its block outputs. Usage: python block_outputs.py TRACE COPY"""

import re
import shutil
import sys
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file

KEPT = re.compile(r"(model\.layers\.\d+|model\.embed_tokens|lm_head|\w+_(ids|mask))(@\d+)?")


def main() -> None:
    trace, copy = map(Path, sys.argv[1:])
    shutil.copytree(trace, copy)
    for path in copy.glob("rank*/*.safetensors"):
        with safe_open(path, "pt") as file:
            names = filter(KEPT.fullmatch, file.keys())
            kept = {name: file.get_tensor(name).clone() for name in names}
            metadata = file.metadata()
        save_file(kept, path, metadata)


if __name__ == "__main__":
    main()
