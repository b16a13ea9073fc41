"""Makes the trace of what was recorded. difftest runs this once the command has ended."""

import json
import shutil
import sys
from pathlib import Path

from . import run
from .engines import CONVERTERS, load


def move(recording: Path, trace: Path, _ended_well: bool) -> None:
    """For a recording that is a trace already. A rank's mark is moved after its folder."""
    for entry in sorted(recording.iterdir()):
        shutil.move(entry, trace / entry.name)


def main() -> None:
    sys.path[:] = json.loads((run.FOLDER / "recorder-path.json").read_bytes())
    for engine, convert in CONVERTERS.items():
        if (run.FOLDER / engine).is_dir():
            ended_well = sys.argv[1:] == ["ended-well"]
            load(convert)(run.FOLDER / engine, Path(run.settings().trace), ended_well)
            return


if __name__ == "__main__":
    main()
