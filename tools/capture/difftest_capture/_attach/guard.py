"""Keeps the capture's failures away from the engine."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from inspect import Signature
from typing import Any, TypeVar

from .._errors import CaptureError
from . import run

T = TypeVar("T")


class Guard:
    """Runs the capture's code until that fails once, and none of it afterwards."""

    def __init__(self) -> None:
        self.has_failed = False
        # Puts the reason in the recording, once there is one.
        self.on_failure: Callable[[str], object] = lambda _reason: None

    def run(self, work: Callable[..., T], *args: Any, **kwargs: Any) -> T | None:
        if not self.has_failed:
            try:
                return work(*args, **kwargs)
            except Exception as error:
                self.fail(error)
        return None

    def fail(self, error: Exception) -> None:
        if self.has_failed:
            return
        self.has_failed = True
        cause = str(error) if isinstance(error, CaptureError) else describe(error)
        reason = f"The capture had to stop: {cause.rstrip('.')}."
        run.saw(reason)
        # If this fails too, as on a full disk, the rank's missing .done mark still bars a pass.
        with suppress(Exception):
            self.on_failure(reason)
        with suppress(Exception):
            print(f"difftest: {reason}", file=sys.stderr, flush=True)

    def before(self, owner: Any, name: str, observe: Callable[..., object]) -> None:
        """Has `observe` see the arguments of each call of a method."""
        original = getattr(owner, name)

        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            self.run(observe, *args, **kwargs)
            return original(*args, **kwargs)

        setattr(owner, name, method)

    def after(self, owner: Any, name: str, observe: Callable[..., object]) -> None:
        """Has `observe` see the result of each call of a method, and then its arguments."""
        original = getattr(owner, name)

        @wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            self.run(observe, result, *args, **kwargs)
            return result

        setattr(owner, name, method)

    def around(self, call: "EngineCall", wrapper: Callable[[], object]) -> Any:
        """The outcome of `call`, which `wrapper` is meant to make. Only its own errors pass."""
        try:
            if not self.has_failed:
                wrapper()
        except Exception as error:
            if call.is_running:
                raise
            self.fail(error)
        return call.outcome()


class EngineCall:
    """One call of a function of the engine's. It stands in for the function, and is made once."""

    __signature__: Signature

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        # It stays set if the function raises.
        self.is_running = False
        self._results: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __call__(self, *_args: Any, **_kwargs: Any) -> Any:
        return self.outcome()

    def outcome(self) -> Any:
        if not self._results:
            self.is_running = True
            self._results.append(self.function(*self.args, **self.kwargs))
            self.is_running = False
        return self._results[0]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:400]}".removesuffix(": ")
