"""Sends the prompts to SGLang's server, from the thread that warms it up."""

import asyncio
import os
import sys
import time
from typing import Any

from . import run
from .guard import Guard


def patch_server(module: Any) -> None:
    guard, loops = Guard(), []
    router = module.app.router
    guard.before(router, "lifespan_context", lambda _: loops.append(asyncio.get_running_loop()))
    guard.after(module, "_wait_and_warmup", lambda *_, **__: _serve(module, loops[-1]))


def _serve(module: Any, loop: asyncio.AbstractEventLoop) -> None:
    # A script that starts a server may have requests of its own, and stops it itself.
    if not (run.settings().has_prompts or os.getppid() == run.settings().parent):
        advice = "This server is recorded until it ends. With --prompt, difftest would stop it."
        print(f"difftest: {advice}", file=sys.stderr, flush=True)
        return
    guard = Guard()
    guard.on_failure = (run.FOLDER / "unanswered").write_text
    guard.run(_send_prompts, module, loop)
    # One rank's answer is enough for a reply, and the others may still be writing.
    time.sleep(1)
    (run.FOLDER / "served").touch()


def _send_prompts(module: Any, loop: asyncio.AbstractEventLoop) -> None:
    """They go to the manager behind the HTTP routes, so that no key or certificate is needed."""
    settings, manager = run.settings(), module._global_state.tokenizer_manager
    sampling = {
        "max_new_tokens": settings.max_new_tokens,
        "ignore_eos": settings.ignore_eos,
        "temperature": 0,
        "repetition_penalty": 1,
    }
    field = "text" if isinstance(settings.prompts[0], str) else "input_ids"
    request = module.GenerateReqInput(**{field: settings.prompts}, sampling_params=sampling)

    async def generate() -> None:
        await anext(manager.generate_request(request, None))

    asyncio.run_coroutine_threadsafe(generate(), loop).result()
