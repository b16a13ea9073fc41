"""One rank's part of a trace folder, and what the format says of names."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor

from ._errors import CaptureError

FORMATS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
MAX_RANKS = 1024
# The head's output, and the same after a soft cap.
LOGITS = ("lm_head", "logits")
# Only a folder with this file in it is ever replaced. It holds the run's id, if there is one.
MARK = ".difftest-capture"


def default_folder() -> Path:
    """The folder that `difftest layer-by-layer -- COMMAND` will judge, if it started us."""
    return Path(os.environ.get("DIFFTEST_TRACE_DIR") or "difftest-trace")


def is_memory(name: str) -> bool:
    """Whether a decoder's checkpoint runs over the encoder's positions."""
    return name.endswith((".EncDecAttention.k", ".EncDecAttention.v"))


def input_names(stack: str) -> tuple[str, str]:
    """What a trace calls the tokens and the mask of a stack."""
    prefix = "decoder_" if stack == "decoder" else ""
    return f"{prefix}input_ids", f"{prefix}attention_mask"


def copy(tensor: Tensor) -> Tensor:
    """The values as they are now, on the host: the engine may go on to overwrite them."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


class Writer:
    """Writes each tensor to a file of its own at once, so that a crash loses nothing before it."""

    def __init__(
        self,
        trace: Path,
        rank: int,
        world_size: int,
        overwrite: bool = False,
        run_id: str | None = None,
        marks_done: bool = False,
    ) -> None:
        if not 0 <= rank < world_size <= MAX_RANKS:
            raise CaptureError(
                f"rank {rank} of {world_size} is impossible: count ranks from 0, and give a "
                f"world_size above the rank and of at most {MAX_RANKS}"
            )
        self.rank, self.world_size = rank, world_size
        self.declared: set[str] = set()
        self._folder = trace.absolute() / f"rank{rank}"
        self._files = 0
        self._notes: set[str] = set()
        # These are in every file, so that no file that is left over or copied can be misread.
        self._stamp = {"run_id": run_id} if run_id else {}
        self._stamp |= {"marks_done": "true"} if marks_done else {}
        trace.mkdir(parents=True, exist_ok=True)
        # A rank that overwrites may clear the folders of others, so the ranks take turns.
        with FileLock(trace / f"{MARK}.lock") if overwrite else nullcontext():
            for number in _to_clear(trace, rank, world_size, run_id):
                _clear(trace / f"rank{number}", overwrite)
            self._folder.mkdir()
            (self._folder / MARK).write_text(run_id or "")
        self.declare({"difftest_trace": 1, "rank": rank, "world_size": world_size})

    def declare(self, metadata: Mapping[str, object]) -> None:
        """Adds metadata. A key's first value stands, and `None` is no value."""
        given = {key: str(value) for key, value in metadata.items() if value is not None}
        self._save({}, {key: value for key, value in given.items() if key not in self.declared})
        self.declared.update(given)

    def note(self, text: str) -> None:
        """Adds a sentence for the report. A header holds only strings, so the list is JSON."""
        if text not in self._notes:
            self._notes.add(text)
            self._save({}, {"notes": json.dumps([text])})

    def doubt(self, text: str) -> None:
        """Adds a reason why the run must not pass."""
        self._save({}, {"doubts": json.dumps([text])})

    def write(self, name: str, tensor: Tensor, position: int | None = None) -> None:
        """Adds a tensor, as a piece that starts at `position` if one is given."""
        self._save({name if position is None else f"{name}@{position}": copy(tensor)}, {})

    def write_pieces(self, name: str, pieces: Mapping[int, Tensor]) -> None:
        """Adds a tensor's pieces, by their first positions, in one file."""
        self._save({f"{name}@{first}": copy(piece) for first, piece in pieces.items()}, {})

    def finish(self) -> None:
        self._folder.with_suffix(".done").touch()

    def _save(self, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        if tensors or metadata:
            path = self._folder / f"{self._files:06}.safetensors"
            save_file(tensors, path, self._stamp | metadata or None)
            self._files += 1


def _to_clear(trace: Path, rank: int, world_size: int, run_id: str | None) -> list[int]:
    """The ranks whose folders must go before this one starts."""
    # An earlier run may have had more ranks, which nobody else would clear.
    ranks = [rank, *range(world_size, MAX_RANKS)] if rank == 0 else [rank]
    # The finished ranks of the run that this one replaces go too, since they may not start again.
    if (earlier := _run_of(trace, rank)) is not None:
        for other in set(range(world_size)) - {rank}:
            theirs = _run_of(trace, other)
            # If the earlier run had this id too, the id tells nothing.
            is_ours = theirs == run_id != earlier
            if theirs is not None and not is_ours and (trace / f"rank{other}.done").exists():
                ranks.append(other)
    return ranks


def _run_of(trace: Path, rank: int) -> str | None:
    """The id of the capture in a rank's folder, which may be empty, or `None` if there is none."""
    mark = trace / f"rank{rank}" / MARK
    return mark.read_text() if mark.exists() else None


def _clear(folder: Path, overwrite: bool) -> None:
    single = folder.with_suffix(".safetensors")
    if single.exists():
        raise CaptureError(f"{single} is of an earlier run: remove it, or choose another folder")
    if folder.exists():
        is_ours = (folder / MARK).exists() and all(
            path.name == MARK or re.fullmatch(r"\d+\.safetensors", path.name)
            for path in folder.iterdir()
        )
        if not (is_ours and overwrite):
            remedy = "allow it to be replaced with the overwrite option" if is_ours else "remove it"
            raise CaptureError(f"{folder} exists already: {remedy}, or choose another folder")
        shutil.rmtree(folder)
    folder.with_suffix(".done").unlink(missing_ok=True)
