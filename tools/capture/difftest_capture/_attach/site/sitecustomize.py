"""Python imports this as it starts, since difftest puts this folder first on PYTHONPATH.

Any Python may run it, however old. It then runs the `sitecustomize` that it stands in front of.
"""
# pathlib would add milliseconds to the start of every process.
# ruff: noqa: PTH100, PTH120

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
_package = os.path.dirname(os.path.dirname(_here))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

# Where one difftest runs another, the inner one comes first.
if sys.version_info >= (3, 10) and "_difftest" not in sys.modules:
    # Last, so that a script which imports difftest_capture gets its own copy, if it has one.
    sys.path.append(os.path.dirname(_package))
    # Under another name, and without its __init__.py, which imports PyTorch.
    sys.modules["_difftest"] = type(sys)("_difftest")
    sys.modules["_difftest"].__path__ = [_package]
    __import__("_difftest._attach.engines", fromlist=["watch"]).watch()

_own = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as _error:
    if getattr(_error, "name", None) != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _own)
