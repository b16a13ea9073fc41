"""Answers difftest's requests on standard input and output, until the input ends."""

import json
import os
import sys
import traceback
from pathlib import Path


def main() -> None:
    # Whatever a library prints must not land among the replies.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Run as a script, this folder comes first on the path, and its modules would hide others.
    folder = Path(__file__).resolve().parent
    sys.path[:] = [str(folder.parent), *(x for x in sys.path if Path(x).resolve() != folder)]

    def fail(message: str) -> None:
        replies.write(json.dumps({"error": message}).encode() + b"\n")
        replies.flush()

    try:
        import torch
        import transformers  # noqa: F401

        from difftest_worker.channel import Channel
        from difftest_worker.errors import explain
        from difftest_worker.service import Service
    except (ImportError, SyntaxError, TypeError) as error:
        # An old Python fails on this package's own source, in one of the last two ways.
        return fail(
            f"{sys.executable} cannot run it ({error}): install torch and transformers in Python "
            "3.10 or later, and set DIFFTEST_PYTHON to that interpreter"
        )

    channel = Channel(os.fdopen(0, "rb"), replies)
    service = Service(channel)
    while request := channel.line():
        given = [channel.matrix(shape) for shape in request.pop("matrices")]
        try:
            with torch.no_grad():
                result = getattr(service, request.pop("ask"))(*given, **request)
        except Exception as error:
            if os.environ.get("DIFFTEST_WORKER_LOG"):
                traceback.print_exc()
            fail(explain(error))
            continue
        if isinstance(result, torch.Tensor):
            channel.send({"matrix": result.shape}, result)
        else:
            channel.send({"value": result})


if __name__ == "__main__":
    main()
