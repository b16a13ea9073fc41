"""The engines that can be recorded, and the import hook that waits for them.

Every Python process of the command imports this, so it imports next to nothing.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module

# Importing typing takes longer than all the rest.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Once the module on the left has been imported, it is given to this function of ours.
PATCHES = {
    "transformers.generation.utils": "transformers:patch_generate",
    "transformers.modeling_utils": "transformers:patch_forward",
    "vllm.engine.arg_utils": "vllm:patch_arguments",
    "vllm.v1.worker.worker_base": "vllm:patch_worker",
    "vllm.entrypoints.launchers.launcher": "vllm_server:patch_server",
    "sglang.srt.server_args": "sglang:patch_arguments",
    "sglang.srt.managers.tp_worker": "sglang:patch_worker",
    "sglang.srt.entrypoints.http_server": "sglang_server:patch_server",
}
# For each engine, what turns its recording into a trace: `f(recording, trace, ended_well)`. Of
# several engines in one command, the first here is judged.
CONVERTERS = {
    "vllm": "vllm_trace:convert",
    "sglang": "vllm_trace:convert",
    "transformers": "finish:move",
}

# What difftest and the command's processes tell each other. src/run/attach.rs lists its files.
FOLDER = os.path.join(os.path.dirname(os.path.dirname(os.path.dirname(__file__))), "run")  # noqa: PTH118, PTH120


def load(function: str) -> Any:
    module, _, name = function.partition(":")
    return getattr(import_module(f".{module}", __package__), name)


def watch() -> None:
    try:
        open(f"{FOLDER}/started", "a").close()  # noqa: PTH123
    except OSError:
        # This process has outlived the run, or may not write there.
        return
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """Leaves the finding to the others, and has the module patched once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in PATCHES:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                spec = finder.find_spec(name, path, target)
                if spec is not None:
                    spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                    return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        from .guard import Guard

        Guard().run(lambda: load(PATCHES[module.__name__])(module))
