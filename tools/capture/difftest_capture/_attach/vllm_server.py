"""Sends the prompts to the server of `vllm serve`, from a thread of that server's process."""

import http.client
import json
import os
import socket
import ssl
import sys
import threading
import time
from typing import Any

from .._errors import CaptureError
from . import run
from .guard import Guard

LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def patch_server(module: Any) -> None:
    Guard().after(module, "setup_server", _begin)


def _begin(result: tuple[str, socket.socket], args: Any, *_: object, **__: object) -> None:
    # A script that starts a server may have requests of its own, and stops it itself.
    if run.settings().has_prompts or os.getppid() == run.settings().parent:
        threading.Thread(target=_serve, args=(result[1], args), daemon=True).start()
    else:
        advice = "This server is recorded until it ends. With --prompt, difftest would stop it."
        print(f"difftest: {advice}", file=sys.stderr, flush=True)


def _serve(listener: socket.socket, args: Any) -> None:
    guard = Guard()
    guard.on_failure = (run.FOLDER / "unanswered").write_text
    guard.run(_send_prompts, listener, args)
    # One rank's answer is enough for a reply, and the others may still be writing.
    time.sleep(1)
    (run.FOLDER / "served").touch()


def _send_prompts(listener: socket.socket, args: Any) -> None:
    # The socket is bound before the model loads. Until it listens, its port could be another's.
    while not listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        time.sleep(0.2)
    settings = run.settings()
    completion = {
        "prompt": settings.prompts,
        "max_tokens": settings.max_new_tokens,
        "ignore_eos": settings.ignore_eos,
        "temperature": 0,
        # The model's generation_config.json may set another.
        "repetition_penalty": 1,
    }
    headers = {"Content-Type": "application/json"}
    if key := (args.api_key or [os.environ.get("VLLM_API_KEY")])[0]:
        headers["Authorization"] = f"Bearer {key}"
    connection = http.client.HTTPConnection("localhost")
    connection.sock = _connect(listener, bool(args.ssl_certfile))
    connection.request("POST", "/v1/completions", json.dumps(completion), headers)
    response = connection.getresponse()
    text = response.read().decode(errors="replace")
    connection.close()
    if response.status != http.HTTPStatus.OK:
        raise CaptureError(f"the server answered the prompts with {response.status}: {text[:400]}")


def _connect(listener: socket.socket, uses_tls: bool) -> socket.socket:
    """A connection to this process's own socket, whatever kind that is, and through no proxy."""
    address = listener.getsockname()
    if isinstance(address, tuple):
        address = (LOOPBACK.get(address[0], address[0]), *address[1:])
    client = socket.socket(listener.family)
    client.connect(address)
    if not uses_tls:
        return client
    # The peer is this very process, and its certificate is for a public name.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context.wrap_socket(client)
