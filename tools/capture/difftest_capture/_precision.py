"""Tells the formats that a model computes in, and holds its weights in."""

import torch
from torch import nn

from ._writer import FORMATS


def precision(model: nn.Module) -> dict[str, object]:
    """The metadata, for a pass that is running: autocast shows only then."""
    weights = [weight for weight in model.parameters() if weight.ndim > 1]
    dtypes = {weight.dtype for weight in weights}
    # The coarsest: in f16, transformers keeps some of T5's weights in f32.
    held = compute = next((name for dtype, name in FORMATS.items() if dtype in dtypes), None)
    if dtypes == {torch.float64}:
        compute = "f32"
    device = weights[0].device.type if weights else "cpu"
    if torch.is_autocast_enabled(device):
        held = compute = FORMATS[torch.get_autocast_dtype(device)]
        dtypes.add(torch.get_autocast_dtype(device))
    elif compute == "f32" and device == "cuda" and _allows_tf32():
        compute = "tf32"
    return {
        "compute_dtype": compute,
        "weight_dtype": held if len(dtypes) == 1 else None,
        "weight_types": _quantisation(model),
    }


def _quantisation(model: nn.Module) -> object:
    """The method's name, whether the files call for it or transformers applied it on loading."""
    stated = getattr(getattr(model, "config", None), "quantization_config", None)
    method = (
        stated.get("quant_method")
        if isinstance(stated, dict)
        else getattr(stated, "quant_method", None)
    )
    return getattr(method, "value", method)


def _allows_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    # Reading the old setting fails once the new one has been used.
    if hasattr(matmul, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)
