"""The arguments and results of PyTorch's operators: lists, tuples and dicts, and nothing else.

PyTorch's own pytrees take any container, and cost more than a small operation does.
"""

from collections.abc import Callable
from typing import Any


def leaves(nested: Any) -> list[Any]:
    if isinstance(nested, dict):
        nested = list(nested.values())
    if isinstance(nested, list | tuple):
        return [leaf for item in nested for leaf in leaves(item)]
    return [nested]


def replaced(kind: Any, change: Callable[[Any], Any], nested: Any) -> Any:
    """With each leaf of this kind changed. Tuples become lists."""
    if isinstance(nested, list | tuple):
        return [replaced(kind, change, item) for item in nested]
    if isinstance(nested, dict):
        return {key: replaced(kind, change, item) for key, item in nested.items()}
    return change(nested) if isinstance(nested, kind) else nested
