"""Turns the spools of vLLM's or SGLang's workers into a trace."""

import os
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from .. import _spool
from .._generate import declare_decoding
from .._packed import Requests
from .._writer import Writer
from . import run

CUT_SHORT = (
    "The last pass was left out, since the engine stopped before every rank had finished it."
)


def convert(recording: Path, trace: Path, ended_well: bool) -> None:
    spools = sorted(recording.iterdir())
    counts = [Counter(kind for kind, _ in _spool.read(x, with_tensors=False)) for x in spools]
    # Ranks must list the same tokens. What a crash left of its last pass may show the cause.
    unanswered = run.FOLDER / "unanswered"
    has_failed = not ended_well or unanswered.exists() or any(count["doubt"] for count in counts)
    reached = [count["begin" if has_failed else "end"] for count in counts if count["begin"]]
    passes = min(reached, default=0)
    for path, count in zip(spools, counts, strict=True):
        if count["open"]:
            writer = _convert_rank(path, trace, passes)
            if unanswered.exists():
                writer.doubt(unanswered.read_text())
            if not has_failed and count["begin"] > passes:
                writer.note(CUT_SHORT)
            if count["end"] == count["begin"] or not has_failed:
                writer.finish()
        path.unlink()


def _convert_rank(path: Path, trace: Path, passes: int) -> Writer:
    entries = _spool.read(path)
    _, (rank, world_size, has_tokens) = next(entries)
    writer = Writer(trace, rank, world_size, False, os.environ["DIFFTEST_RUN_ID"], marks_done=True)
    requests, mixtures, model = Requests(), list[str](), dict[str, Any]()
    rename: Callable[[str], str] | None = None
    is_sampled, steering = False, set()
    # A request's entries come before its first pass, and count only if that does.
    arrivals = []
    for kind, arguments in entries:
        if kind in ("note", "doubt"):
            getattr(writer, kind)(*arguments)
        elif kind == "declare":
            model |= arguments[0]
            writer.declare(*arguments)
        elif kind == "mixture":
            mixtures += arguments
        elif kind in ("expect", "reuse"):
            arrivals.append((getattr(requests, kind), arguments))
        elif kind == "sampling":
            is_sampled |= arguments[0]
            steering.update(arguments[1])
        elif kind == "begin" and (passes := passes - 1) >= 0:
            for arrive, given in arrivals:
                arrive(*given)
            arrivals.clear()
            requests.begin("", *arguments)
        elif kind == "add" and passes >= 0:
            rename = rename or _renaming(model, mixtures)
            requests.add(rename(arguments[0]), arguments[1])
        elif kind in ("add_last", "chose") and passes >= 0:
            getattr(requests, kind)(*arguments)
    declare_decoding(writer, is_sampled, sorted(steering))
    requests.write(writer, has_tokens)
    return writer


def _renaming(model: dict[str, Any], mixtures: list[str]) -> Callable[[str], str]:
    """vLLM names a mixture's modules after the stored weights, and transformers may not."""
    prefixes: dict[str, str] = {}
    # A model that transformers cannot build keeps vLLM's names, which the judge lists as unknown.
    with suppress(Exception):
        for experts in mixtures:
            prefixes |= _mixture_names(_skeleton(model["model"], model.get("revision")), experts)

    def rename(name: str) -> str:
        old = next((old for old in prefixes if f"{name}.".startswith(f"{old}.")), None)
        return name if old is None else prefixes[old] + name.removeprefix(old)

    return rename


@cache
def _skeleton(name: str, revision: str | None) -> Any:
    """The model in transformers, without weights."""
    from transformers import AutoConfig, AutoModelForCausalLM

    options = {"revision": revision, "local_files_only": True, "trust_remote_code": False}
    config = AutoConfig.from_pretrained(name, **options)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def _mixture_names(skeleton: Any, experts: str) -> dict[str, str]:
    """From vLLM's names to transformers', inner ones first.

    There, the experts have a weight of three axes, and the router one with a row for each expert.
    """
    mixture = experts.rpartition(".")[0]
    block = mixture.rpartition(".")[0]
    weights = dict(skeleton.get_submodule(block).named_parameters(block))
    stacked = next(name for name, weight in weights.items() if weight.ndim == 3)
    their_experts = stacked.rpartition(".")[0]
    their_mixture = their_experts.rpartition(".")[0]
    router = next(
        name.removeprefix(f"{their_mixture}.").partition(".")[0]
        for name, weight in weights.items()
        if name.startswith(f"{their_mixture}.")
        and weight.ndim == 2
        and len(weight) == len(weights[stacked])
    )
    router = f"{their_mixture}.{router}"
    return {
        f"{experts}.ids": f"{router}.ids",
        f"{experts}.weights": f"{router}.weights",
        experts: their_experts,
        f"{mixture}.gate": router,
        f"{mixture}.router": router,
        mixture: their_mixture,
    }
