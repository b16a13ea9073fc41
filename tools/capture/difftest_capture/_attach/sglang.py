"""Records the passes of an SGLang scheduler."""

import os
from functools import wraps
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .._errors import CaptureError
from .._precision import precision
from .._spool import Spool
from . import run
from .guard import Guard, describe
from .limits import Limits
from .sglang_requests import Schedule
from .vllm import _identity

EAGER = (
    "difftest turned off SGLang's compilation and CUDA graphs to see inside the model, so a bug in "
    "those would not show. --keep-compiled leaves them on, and records the logits alone."
)
COMPILED = "SGLang kept its CUDA graphs, as --keep-compiled asks, so only its logits were recorded."


def patch_arguments(module: Any) -> None:
    def run_eagerly(arguments: Any) -> None:
        run.saw(
            "SGLang was started. It is recorded once a request reaches its scheduler: have the "
            "script generate, or give a server --prompt."
        )
        run.offer_interpreter()
        # A child process is sent arguments that are resolved, and can no longer be changed.
        if not (getattr(arguments, "_resolution_finished", False) or run.settings().keep_compiled):
            arguments.cuda_graph_config = None
            arguments.cuda_graph_backend_decode = arguments.cuda_graph_backend_prefill = "disabled"
            arguments.enable_torch_compile = False
            run.changed(EAGER)

    Guard().before(module.ServerArgs, "resolve_once", run_eagerly)


def patch_worker(module: Any) -> None:
    """Only the scheduler's batches come this way. Warm-up passes call the model themselves."""

    def begin(worker: Any, batch: Any, *_args: Any, **_kwargs: Any) -> None:
        runner = worker.model_runner
        if "_difftest" not in vars(runner):
            guard = Guard()
            runner._difftest = guard.run(_begin, runner, guard)
        if runner._difftest:
            runner._difftest.batch = batch

    Guard().before(module.TpModelWorker, "forward_batch_generation", begin)


def _begin(runner: Any, guard: Guard) -> "Recorder | None":
    from sglang.srt.runtime_context import get_parallel

    parallel = get_parallel()
    # The ranks of one engine are children of one process.
    instance = f"{os.getppid()}-{parallel.dp_rank}"
    if run.is_recorded_by_script() or not (folder := run.claim("sglang", instance)):
        return None
    _check(runner, parallel)
    rank = parallel.pp_rank * parallel.tp_size + parallel.tp_rank
    path = folder / f"rank{rank}"
    return None if path.exists() else Recorder(runner, parallel, rank, Spool(path), guard)


def _check(runner: Any, parallel: Any) -> None:
    """Refuses a run that the reference would not reproduce, however healthy."""
    model, given = runner.model_config, runner.server_args.resolved_dict()
    refusals = {
        "its model has an encoder": model.is_encoder_decoder,
        "it decodes speculatively: turn that off": given["speculative_algorithm"],
        "it loads dummy weights: load the model's own": given["load_format"] == "dummy",
        "it overrides the model's settings: put them in the config.json of a copy of the model": (
            given["json_model_override_args"] not in (None, "{}")
        ),
        "it quantises its all-reduces: turn that off": given["enable_quant_communications"],
        "it splits a pass into micro-batches: turn that off": given["enable_two_batch_overlap"],
        "its ranks hold different tokens: turn off data and context parallelism of attention": (
            parallel.attn_tp_size != parallel.tp_size or given["enable_attn_tp_input_scattered"]
        ),
        "another process has half of each request: turn off disaggregation": (
            given["disaggregation_mode"] != "null"
        ),
        "it runs on several machines: use one": given["nnodes"] > 1,
    }
    for reason, applies in refusals.items():
        if applies:
            raise CaptureError(f"SGLang cannot be judged, since {reason}")


class Recorder:
    """Spools one rank's passes, in the entries that `vllm_trace` reads."""

    def __init__(self, runner: Any, parallel: Any, rank: int, spool: Spool, guard: Guard) -> None:
        import sglang

        from .sglang_layers import Layers

        self._spool, self._guard = spool, guard
        guard.on_failure = lambda reason: spool.add("doubt", reason)
        ranks, stages, settings = parallel.tp_size, parallel.pp_size, runner.model_config
        self._is_last_stage = rank >= ranks * (stages - 1)
        # The engine returns this rank's choices. The others' may differ, to no effect.
        self._chooses = rank == ranks * (stages - 1)
        spool.add("open", rank, ranks * stages, rank < ranks)
        source = SimpleNamespace(model=settings.model_path, revision=settings.revision)
        spool.add("declare", _identity(source) | {"engine": f"SGLang {sglang.__version__}"})
        formats = {"weight_types": settings.quantization, "kv_cache": runner.kv_cache_dtype}
        spool.add("declare", {key: str(x) for key, x in formats.items() if x})
        spool.add("declare", precision(runner.model))

        self._limits = Limits(settings.hf_text_config, settings.dtype.itemsize, ranks, stages)
        spool.add("declare", self._limits.metadata)
        self._schedule = Schedule(spool, self._limits, runner.req_to_token_pool)
        # The scheduler's batch that is about to run.
        self.batch: Any = None
        # Of the pass in progress: its number of tokens, the rows that are kept, and its names.
        self.tokens = 0
        self._rows: list[int] = []
        self._names: set[str] = set()
        # The requests that choose a token in it, by their rows in the logits.
        self._choosers: dict[int, str] = {}

        self._layers = None if run.settings().keep_compiled else Layers(runner.model, self, guard)
        spool.add("note", EAGER if self._layers else COMPILED)
        self._hook(runner)

    def _hook(self, runner: Any) -> None:
        original, guard = runner.forward, self._guard

        @wraps(original)
        def forward(inputs: Any, *args: Any, **kwargs: Any) -> Any:
            guard.run(self._begin, inputs)
            try:
                output = original(inputs, *args, **kwargs)
            except Exception as error:
                guard.run(self._spool.add, "doubt", f"A pass of SGLang raised {describe(error)}.")
                raise
            guard.run(self._end, output, inputs.batch_size)
            return output

        runner.forward = forward
        guard.after(runner, "sample", self._keep_choices)

    def _begin(self, inputs: Any) -> None:
        batch, self.batch = self.batch, None
        self._rows, self._choosers = self._schedule.begin(batch, inputs) if batch else ([], {})
        self.tokens = len(inputs.input_ids) if self._rows else 0
        self._names.clear()
        if self._layers:
            self._layers.begin()

    def keep(self, name: str, value: Tensor) -> None:
        """`value` is `[tokens, feature]`. A module's first call in a pass stands."""
        if name not in self._names:
            self._names.add(name)
            self._write("add", name, value[self._rows])

    def _write(self, kind: str, name: str, value: Tensor, *arguments: object) -> None:
        if self._limits.keeps(name):
            self._limits.spend(value.nbytes)
            self._spool.add(kind, name, *arguments, tensor=value)

    def _end(self, output: Any, requests: int) -> None:
        self.tokens = 0
        if not self._rows:
            return
        if self._layers and output.can_run_graph:
            raise CaptureError("SGLang replayed a CUDA graph, in which its dumper sees nothing")
        if not (self._is_last_stage and self._choosers):
            self._choosers = {}
            self._spool.add("end")
            return
        # Before the sampler, which changes them in place.
        logits = output.logits_output.next_token_logits
        if len(logits) != requests:
            raise CaptureError(f"{requests} requests got {len(logits)} rows of logits")
        self._write("add_last", "lm_head", logits[[*self._choosers]], [*self._choosers.values()])

    def _keep_choices(self, sampled: Tensor, *_args: Any, **_kwargs: Any) -> None:
        choosers, self._choosers = self._choosers, {}
        if choosers:
            if self._chooses:
                tokens = sampled.tolist()
                self._spool.add("chose", {name: tokens[row] for row, name in choosers.items()})
            self._spool.add("end")
