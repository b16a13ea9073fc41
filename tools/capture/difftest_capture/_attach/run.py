"""The run that difftest has started: its settings, and what a process tells it."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from . import engines

FOLDER = Path(engines.FOLDER)


class Settings(NamedTuple):
    # The command's own trace folder.
    trace: str
    # The process id of difftest.
    parent: int
    tokens: int
    mebibytes: int
    keep_compiled: bool
    # The only blocks to record, if not all.
    layers: list[int] | None
    # What a server is sent, as texts or as token ids, and whether the user gave that.
    prompts: list[Any]
    has_prompts: bool
    max_new_tokens: int
    ignore_eos: bool


@cache
def settings() -> Settings:
    return Settings(**json.loads((FOLDER / "settings.json").read_bytes()))


def saw(sentence: str) -> None:
    """A reason why nothing was recorded, shown if the command leaves no trace."""
    _tell("seen", sentence)


def hint(sentence: str) -> None:
    """Shown if the command leaves no trace, and `saw` gave no reason."""
    _tell("hints", sentence)


def changed(sentence: str) -> None:
    """Shown if the command leaves a trace of its own, which cannot know of the change."""
    _tell("changes", sentence)


def _tell(topic: str, sentence: str) -> None:
    text = sentence.encode(errors="replace")
    with suppress(OSError):
        (FOLDER / topic / hashlib.sha256(text).hexdigest()).write_bytes(text)


def offer_interpreter(role: str = "importer") -> None:
    """Names this Python to difftest. A `recorder` is preferred to one that imported an engine."""
    with suppress(FileExistsError):
        (FOLDER / role).symlink_to(sys.executable)
        (FOLDER / f"{role}-path.json").write_text(json.dumps([*map(os.path.abspath, sys.path)]))


def is_recorded_by_script() -> bool:
    if "difftest_capture" in sys.modules:
        saw(
            "The script imports difftest_capture, so the recording was left to it: run the model "
            "within capture(), or remove the import."
        )
        return True
    return any(Path(settings().trace).iterdir())


def claim(engine: str, instance: str) -> Path | None:
    """The folder to record into, unless another instance of this engine came first."""
    mark = FOLDER / f"{engine}.instance"
    with suppress(FileExistsError):
        mark.symlink_to(instance)
    if str(mark.readlink()) != instance:
        return None
    offer_interpreter("recorder")
    (FOLDER / engine).mkdir(exist_ok=True)
    return FOLDER / engine
