"""Stands in for SGLang's kernels, whose build for the CPU is not published.

SGLang imports them, but on a CPU without AMX it computes with PyTorch and calls none.
"""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_args, **_kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} has no stand-in")

    return kernel
