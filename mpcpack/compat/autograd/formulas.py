"""Gradients that are mended in place, so that they keep CrypTen's rounds. See also `routes`."""

import math
from typing import Any

from crypten.gradients import FUNCTION_REGISTRY

from mpcpack.compat.autograd.graph import needs_gradient
from mpcpack.compat.patching import Method, Patch

_formulas = Patch("gradient-formulas", "Those of mean, var and pad were wrong for some shapes.")


@_formulas.instead(FUNCTION_REGISTRY["mean"], "backward")
def _mean_backward(ctx: Any, gradient: Any) -> Any:
    """CrypTen multiplied by 1 / n in fixed point, which is 0 from n = 65,537."""
    size, dim, keepdim = ctx.saved_tensors
    if not size:
        return gradient
    count = math.prod(size) // max(gradient.nelement(), 1)
    kept = gradient if keepdim or dim is None else gradient.unsqueeze(dim)
    return kept.expand(size).div(count or 1)


@_formulas.around(FUNCTION_REGISTRY["var"], "backward")
def _variance_backward(original: Method, ctx: Any, gradient: Any) -> Any:
    operand, mean, divisor, dim, _ = ctx.saved_tensors
    ctx.context = [operand, mean, divisor, dim, True]
    return original(ctx, gradient.reshape(mean.size()))


@_formulas.instead(FUNCTION_REGISTRY["pad"], "forward")
def _pad_forward(ctx: Any, tensor: Any, pad: Any, mode: Any = "constant", value: Any = 0) -> Any:
    if not isinstance(mode, str):  # under autograd, CrypTen has the value first
        mode, value = value or "constant", mode
    ctx.save_multiple_for_backward([list(pad), needs_gradient(value)])
    return tensor.pad(pad, mode=mode, value=value)


@_formulas.instead(FUNCTION_REGISTRY["pad"], "backward")
def _pad_backward(ctx: Any, gradient: Any) -> Any:
    pad, value_is_trained = ctx.saved_tensors
    inner = gradient.pad([-side for side in pad])
    return (inner, gradient.sum() - inner.sum()) if value_is_trained else inner
