"""Records the passes of a vLLM worker, with either of its model runners."""

import platform
from functools import wraps
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._errors import CaptureError
from .._precision import precision
from .._spool import Spool
from . import run
from .guard import Guard, describe
from .limits import Limits
from .vllm_requests import Schedule

EAGER = (
    "difftest turned off vLLM's compilation and CUDA graphs to see inside the model, so a bug in "
    "those would not show. --keep-compiled leaves them on, and records the logits alone."
)
COMPILED = "vLLM ran compiled, as --keep-compiled asks, so only its logits were recorded."


def patch_arguments(module: Any) -> None:
    def run_eagerly(arguments: Any, *_args: Any, **_kwargs: Any) -> None:
        run.hint(
            "vLLM was started. It is recorded once a request reaches its workers: have the script "
            "generate, or give a server --prompt."
        )
        run.offer_interpreter()
        if not (arguments.enforce_eager or run.settings().keep_compiled):
            arguments.enforce_eager = True
            run.changed(EAGER)
            (run.FOLDER / "vllm.eager").touch()

    Guard().before(module.EngineArgs, "create_engine_config", run_eagerly)


def patch_worker(module: Any) -> None:
    """Only the scheduler's passes come through the wrapper. Warm-up calls the worker itself."""

    def begin(wrapper: Any, *_args: Any, **_kwargs: Any) -> None:
        if "_difftest" not in vars(wrapper):
            wrapper._difftest = guard = Guard()
            guard.run(_restore_stage_buffers, wrapper.worker)
            guard.run(_begin, wrapper.worker, guard)

    Guard().before(module.WorkerWrapperBase, "execute_model", begin)


def _restore_stage_buffers(worker: Any) -> None:
    """The older CPU runner makes these only in its warm-up for compilation, which is off."""
    runner, ranks = worker.model_runner, worker.vllm_config.parallel_config
    is_later_stage = worker.rank // ranks.tensor_parallel_size % ranks.pipeline_parallel_size > 0
    if is_later_stage and runner.intermediate_tensors is None and _is_made_eager():
        runner.intermediate_tensors = runner.get_model().make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
        )


def _is_made_eager() -> bool:
    return (run.FOLDER / "vllm.eager").exists()


def _begin(worker: Any, guard: Guard) -> None:
    config = worker.vllm_config
    parallel = config.parallel_config
    # Under torchrun, each process makes an instance of its own.
    is_external = parallel.distributed_executor_backend == "external_launcher"
    instance = f"{'launched' if is_external else config.instance_id}-{parallel.data_parallel_rank}"
    if not run.is_recorded_by_script() and (folder := run.claim("vllm", instance)):
        _check(config)
        rank = worker.rank % (parallel.tensor_parallel_size * parallel.pipeline_parallel_size)
        if not (path := folder / f"rank{rank}").exists():
            Recorder(worker.model_runner, config, rank, Spool(path), guard)


def _check(config: Any) -> None:
    """Refuses a run that the reference would not reproduce, however healthy."""
    model = config.model_config
    refusals = {
        "it runs a pooling model, which has no logits": model.runner_type != "generate",
        "its model has an encoder": model.is_encoder_decoder,
        "it decodes speculatively: turn that off": config.speculative_config,
        "it loads dummy weights: load the model's own": config.load_config.load_format == "dummy",
        "it is given hf_overrides: put them in the config.json of a copy of the model": (
            model.hf_overrides
        ),
        "it calibrates its cache's scales as it runs: turn off calculate_kv_scales": (
            getattr(config.cache_config, "calculate_kv_scales", False)
        ),
        "some layers' cache is not quantised: leave out kv_cache_dtype_skip_layers": (
            getattr(config.cache_config, "kv_cache_dtype_skip_layers", None)
        ),
        "it splits a pass into micro-batches: turn that off": (
            getattr(config.parallel_config, "use_ubatching", False)
        ),
        "it splits a prompt over ranks: turn off prefill context parallelism": (
            getattr(config.parallel_config, "prefill_context_parallel_size", 1) > 1
        ),
    }
    for reason, applies in refusals.items():
        if applies:
            raise CaptureError(f"vLLM cannot be judged, since {reason}")


class Recorder:
    """Spools one rank's passes, for `vllm_trace` to read."""

    def __init__(self, runner: Any, config: Any, rank: int, spool: Spool, guard: Guard) -> None:
        import vllm

        from .vllm_layers import Layers

        self._runner, self._spool, self._guard = runner, spool, guard
        guard.on_failure = lambda reason: spool.add("doubt", reason)
        settings, parallel = config.model_config, config.parallel_config
        ranks, stages = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        self._is_last_stage = rank >= ranks * (stages - 1)
        # The engine returns this rank's choices. The others' may differ, to no effect.
        self._chooses = rank == ranks * (stages - 1)
        spool.add("open", rank, ranks * stages, rank < ranks)
        self._model = runner.get_model()
        spool.add("declare", _identity(settings) | {"engine": f"vLLM {vllm.__version__}"})
        cache = config.cache_config.cache_dtype
        formats = {"weight_types": settings.quantization, "kv_cache": cache}
        spool.add("declare", {key: str(x) for key, x in formats.items() if x not in (None, "auto")})
        spool.add("declare", precision(self._model))
        if _cuts_toward_zero(runner.device, settings.dtype):
            spool.add("declare", {"rounding": "toward_zero"})

        self._limits = Limits(settings.hf_text_config, settings.dtype.itemsize, ranks, stages)
        spool.add("declare", self._limits.metadata)
        groups = runner.kv_cache_config.kv_cache_groups
        sizes = [getattr(group, "kv_cache_spec", group).block_size for group in groups]
        self._schedule = Schedule(spool, self._limits, sizes, bool(settings.logits_processors))
        self._scheduled: Any = None
        # Of the pass in progress: its sizes, the tokens' rows that are kept, and its names so far.
        self.tokens = self._requests = 0
        self._rows: list[int] = []
        self._names: set[str] = set()
        # The requests that choose a token in it, by their rows in the logits.
        self._choosers: dict[int, str] = {}

        compilation = config.compilation_config
        if compilation.mode or compilation.cudagraph_mode.name != "NONE":
            spool.add("note", COMPILED)
            self._layers = None
        else:
            self._layers = Layers(self._model, self, guard, parallel.data_parallel_size > 1)
            if _is_made_eager():
                spool.add("note", EAGER)
        self._hook_runner()

    def _hook_runner(self) -> None:
        runner, guard = self._runner, self._guard
        if hasattr(runner, "prepare_inputs"):
            guard.after(runner, "prepare_inputs", self._begin_newer)
            guard.after(runner, "sample", lambda result, *_, **__: self._end(result[0]))
        else:
            guard.after(runner, "_prepare_inputs", self._begin_older)
            guard.after(runner, "_sample", lambda result, *_, **__: self._end(result))
        if self._is_last_stage:
            guard.after(self._model, "compute_logits", self._keep_logits)
        execute = runner.execute_model

        @wraps(execute)
        def execute_model(scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            self._scheduled = scheduler_output
            if not kwargs.get("dummy_run"):
                guard.run(self._schedule.update, scheduler_output)
            try:
                result = execute(scheduler_output, *args, **kwargs)
            except Exception as error:
                guard.run(self._spool.add, "doubt", f"A pass of vLLM raised {describe(error)}.")
                raise
            if not self._is_last_stage:
                guard.run(self._end, None)
            self.tokens = 0
            return result

        runner.execute_model = execute_model

    def _begin_newer(self, batch: Any, *_args: Any, **_kwargs: Any) -> None:
        self._begin(batch.req_ids, batch.input_ids)

    def _begin_older(self, *_args: Any, **_kwargs: Any) -> None:
        self._begin(self._runner.input_batch.req_ids, self._runner.input_ids.gpu)

    def _begin(self, requests: list[str], ids: Tensor) -> None:
        lengths = {request: self._scheduled.num_scheduled_tokens[request] for request in requests}
        self._rows, self._choosers = self._schedule.begin(lengths, ids)
        self.tokens = sum(lengths.values()) if self._rows else 0
        self._requests = len(requests)
        self._names.clear()
        if self._layers:
            self._layers.begin()

    def keep(self, name: str, value: Tensor) -> None:
        """`value` is `[tokens, feature]`. A module's first call in a pass stands."""
        if name not in self._names:
            self._names.add(name)
            self._write("add", name, value[self._rows])

    def _keep_logits(self, logits: Tensor | None, *_args: Any, **_kwargs: Any) -> None:
        # A second call is for the prompts' log-probabilities.
        if self._choosers and logits is not None and "logits" not in self._names:
            self._names.add("logits")
            if len(logits) != self._requests:
                raise CaptureError(f"{self._requests} requests got {len(logits)} rows of logits")
            head = getattr(self._model, "logits_processor", None)
            is_plain = getattr(head, "scale", 1) == 1 and getattr(head, "soft_cap", None) is None
            name, rows = "lm_head" if is_plain else "logits", list(self._choosers)
            self._write("add_last", name, logits[rows], list(self._choosers.values()))

    def _write(self, kind: str, name: str, value: Tensor, *arguments: object) -> None:
        if self._limits.keeps(name):
            self._limits.spend(value.nbytes)
            self._spool.add(kind, name, *arguments, tensor=value)

    def _end(self, sampled: Any) -> None:
        if self._rows:
            if self._chooses:
                tokens = sampled.sampled_token_ids[:, 0].tolist()
                self._spool.add(
                    "chose", {name: tokens[row] for row, name in self._choosers.items()}
                )
            self._spool.add("end")
        self._rows, self._choosers = [], {}

    def mixture(self, name: str) -> None:
        self._spool.add("mixture", name)


def _cuts_toward_zero(device: torch.device, dtype: torch.dtype) -> bool:
    """Where an x86 CPU has no instruction that rounds to bf16, vLLM's kernels drop the low bits."""
    is_x86 = device.type == "cpu" and platform.machine() == "x86_64"
    return is_x86 and dtype == torch.bfloat16 and not torch.cpu._is_avx512_bf16_supported()


def _identity(settings: Any) -> dict[str, str | None]:
    from huggingface_hub import constants, try_to_load_from_cache

    folder = Path(settings.model)
    if not folder.exists():
        found = try_to_load_from_cache(settings.model, "config.json", revision=settings.revision)
        if not isinstance(found, str):
            return {"model": settings.model, "revision": settings.revision}
        folder = Path(found).parent
    # Offline, vLLM has itself replaced a hub id by its folder: `models--ID/snapshots/COMMIT`.
    if folder.parent.parent.parent == Path(constants.HF_HUB_CACHE):
        name = folder.parent.parent.name.removeprefix("models--").replace("--", "/")
        return {"model": name, "revision": folder.name}
    return {"model": str(folder.resolve())}
