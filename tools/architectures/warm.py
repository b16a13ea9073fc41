"""A Python that has imported PyTorch and transformers already, for runs by the thousand.

The imports take 5 s, and judging a tiny model takes less. So DIFFTEST_PYTHON is pointed at
`warm_client.py`, which hands its streams and arguments to this server, and the server forks.
Settings that the libraries read as they are imported are the server's, not the client's.
"""

import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PRELOADED = (
    "torch._dynamo",
    "transformers.generation.utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.mixtral.modeling_mixtral",
)


@contextmanager
def python() -> Iterator[Path]:
    """Runs the server, and gives the program to use in place of `python`."""
    with tempfile.TemporaryDirectory() as folder:
        address, program = Path(folder, "socket"), Path(folder, "python")
        client = [sys.executable, "-IS", str(Path(__file__).with_name("warm_client.py"))]
        program.write_text(f'#!/bin/sh\nexec {shlex.join([*client, str(address)])} "$@"\n')
        program.chmod(0o700)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(str(address))
            listener.listen()
            # The server ends with its standard input, and so with this process.
            server = subprocess.Popen(
                [sys.executable, "-P", __file__, str(listener.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        with server:
            yield program


def _serve(listener: socket.socket) -> None:
    for module in PRELOADED:
        importlib.import_module(module)
    # transformers builds this table on its first load, in a third of a second.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("")
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork() == 0:
                try:
                    listener.close()
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    client.sendall(bytes([_become(client) % 256]))
                finally:
                    os._exit(0)


def _become(client: socket.socket) -> int:
    """Runs what the client was asked to, and gives the exit status."""
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    request = json.loads(client.makefile("rb").readline())
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    threading.Thread(target=_end_with, args=[client], daemon=True).start()
    try:
        _run(request["arguments"])
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=sys.stderr)
        return end.code if isinstance(end.code, int) else int(end.code is not None)
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def _end_with(client: socket.socket) -> None:
    client.recv(1)
    os._exit(1)


def _run(arguments: list[str]) -> None:
    # Options such as -u and -B are passed over.
    while arguments[0].startswith("-") and arguments[0] not in ("-c", "-m"):
        arguments = arguments[1:]
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    elif arguments[0] == "-m":
        sys.argv, sys.path[:0] = arguments[1:], [""]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:0] = arguments, [str(Path(arguments[0]).parent)]
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _serve(socket.socket(fileno=int(sys.argv[1])))
    # Taking PyTorch down in order is slow, and prints warnings.
    os._exit(0)
