"""Records what an engine computes, as a trace for difftest to judge."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._errors import CaptureError

if TYPE_CHECKING:
    from ._session import Capture, capture, record

__all__ = ["Capture", "CaptureError", "capture", "record"]


def __getattr__(name: str) -> Any:
    """Imports PyTorch only once it is needed: recording a server does without it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("._session", __name__), name)
