"""The `difftest-capture` command."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from . import _server
from ._errors import CaptureError


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 32_768:
        raise argparse.ArgumentTypeError("write a whole number from 1 to 32768")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("difftest-capture", description="Makes traces for difftest.")
    commands = parser.add_subparsers(dest="command", required=True)

    add = commands.add_parser("convert", help="make a trace of .pt and .npz dumps").add_argument
    add("dumps", type=Path, help="a folder of dumps, or one file")
    add("trace", type=Path, help="a new or empty folder")
    add("--map", type=Path, metavar="MAP.yaml", help="how their names and axes become difftest's")

    add = commands.add_parser("ctranslate2", help="record a converted T5's logits").add_argument
    add("converted", type=Path, help="the folder that ct2-transformers-converter wrote")
    add("--model", required=True, metavar="ID|DIR", help="the model that it was converted from")
    add("--prompt", required=True, action="append", metavar="TEXT", help="repeatable")
    add("--max-new-tokens", type=_count, default=16, metavar="N", help="default: 16")
    add("--device", default="cpu", help="cpu (default), cuda or auto")
    add("--compute-type", default="default", metavar="TYPE", help="such as float32 or bfloat16")
    add("--tensor-parallel", action="store_true", help="shard over the processes of mpirun")
    add("--scores", action="store_true", help="record token_logprobs in place of logits")
    add("--trace", type=Path, metavar="DIR", help="default: $DIFFTEST_TRACE_DIR or difftest-trace")
    add("--overwrite", action="store_true", help="replace an earlier capture in that folder")

    add = commands.add_parser("server", help="record a server's log-probabilities").add_argument
    add("url", help="the address of an OpenAI-compatible server, such as http://127.0.0.1:8000")
    add("--model", metavar="ID|DIR", help="the model that it should run; default: what it says")
    add("--served-name", metavar="NAME", help="which of its models to ask, if it has several")
    add("--prompt", action="append", metavar="TEXT", help="repeatable; default: two prompts")
    add("--max-new-tokens", type=_count, default=32, metavar="N", help="default: 32")
    add("--trace", type=Path, metavar="DIR", help="default: $DIFFTEST_TRACE_DIR or difftest-trace")
    return parser


def _run(given: argparse.Namespace) -> list[str]:
    if given.command == "server":
        return _server.run(
            given.url,
            given.prompt or _server.PROMPTS,
            given.trace or Path(os.environ.get("DIFFTEST_TRACE_DIR") or "difftest-trace"),
            model=given.model,
            served_name=given.served_name,
            max_new_tokens=given.max_new_tokens,
        )
    try:
        from . import _convert, _ctranslate2, _name_map
        from ._writer import default_folder
    except ModuleNotFoundError as error:
        packages = "filelock numpy pyyaml safetensors torch"
        raise CaptureError(f"{error}: {sys.executable} -m pip install {packages}") from error
    if given.command == "convert":
        names = _name_map.load(given.map) if given.map else _name_map.NameMap()
        return _convert.convert(given.dumps, given.trace, names)
    return _ctranslate2.run(
        given.converted,
        given.model,
        given.prompt,
        given.trace or default_folder(),
        max_new_tokens=given.max_new_tokens,
        scores=given.scores,
        overwrite=given.overwrite,
        device=given.device,
        compute_type=given.compute_type,
        tensor_parallel=given.tensor_parallel,
    )


def _printable(text: str) -> str:
    """Names come from other people's files, and must not act on the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        lines = _run(_parser().parse_args(arguments))
    except (CaptureError, OSError) as error:
        print(f"error: {_printable(str(error))}", file=sys.stderr)
        return 2
    for line in lines:
        print(_printable(line))
    return 0


if __name__ == "__main__":
    sys.exit(main())
