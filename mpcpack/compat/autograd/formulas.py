"""Gradients that are mended in place, so that they keep CrypTen's rounds. See also `routes`."""

import math
from functools import wraps
from typing import Any

import torch
from crypten import CrypTensor
from crypten.gradients import FUNCTION_REGISTRY

from mpcpack.compat.autograd.graph import needs_gradient
from mpcpack.compat.patching import Method, repair, replace
from mpcpack.compat.tensors.reductions import with_torch_names


def _with_kept(tensor: Any, dim: Any, dimensions: int) -> Any:
    for axis in sorted(axis % dimensions for axis in ([dim] if isinstance(dim, int) else dim)):
        tensor = tensor.unsqueeze(axis)
    return tensor


def mean_forward(original: Method) -> Method:
    """It took `keepdim` only by name, and only with a `dim`."""

    @with_torch_names
    @wraps(original)
    def forward(ctx: Any, tensor: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if dim is None and keepdim and tensor.dim():
            dim = tuple(range(tensor.dim()))
        return original(ctx, tensor, dim, keepdim=keepdim)

    return forward


def mean_backward(ctx: Any, gradient: Any) -> Any:
    """CrypTen multiplied by 1 / n in fixed point, which is 0 from n = 65,537."""
    size, dim, keepdim = ctx.saved_tensors
    if not size:
        return gradient
    count = math.prod(size) // max(gradient.nelement(), 1)
    kept = gradient if keepdim or dim is None else _with_kept(gradient, dim, len(size))
    return kept.expand(size).div(count or 1)


def variance_backward(original: Method) -> Method:
    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        operand, mean, divisor, dim, _ = ctx.saved_tensors
        ctx.context = [operand, mean, divisor, dim, True]
        return original(ctx, gradient.reshape(mean.size()))

    return backward


def pad_forward(ctx: Any, tensor: Any, pad: Any, mode: Any = "constant", value: Any = 0) -> Any:
    if not isinstance(mode, str):  # under autograd, CrypTen has the value first
        mode, value = value or "constant", mode
    ctx.save_multiple_for_backward([list(pad), needs_gradient(value)])
    return tensor.pad(pad, mode=mode, value=value)


def pad_backward(ctx: Any, gradient: Any) -> Any:
    pad, value_is_trained = ctx.saved_tensors
    inner = gradient.pad([-side for side in pad])
    return (inner, gradient.sum() - inner.sum()) if value_is_trained else inner


def dropout_forward(original: Method) -> Method:
    """With p = 1 it divided by zero."""

    @wraps(original)
    def forward(
        ctx: Any, tensor: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        if p != 1 or not training:
            return original(ctx, tensor, p, training, inplace)
        ctx.save_multiple_for_backward([torch.zeros((), device=tensor.device), 0.0])
        return tensor.mul_(0) if inplace else tensor.mul(0)

    return forward


def _dropout(original: Method) -> Method:
    @wraps(original)
    def only_in_training(
        self: Any, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Any:
        return original(self, 0.5 if p == 1 and not training else p, training, inplace)

    return only_in_training


@repair
def certain_dropout() -> None:
    """With p = 1, dropout divided by zero under autograd, and dropped in evaluation mode too."""
    replace(CrypTensor, "dropout", _dropout)
    for name in ("dropout", "_feature_dropout"):
        replace(FUNCTION_REGISTRY[name], "forward", dropout_forward)


@repair
def gradient_formulas() -> None:
    """Those of mean, var and pad were wrong, or crashed, for some shapes and options."""
    replace(FUNCTION_REGISTRY["mean"], "forward", mean_forward)
    replace(FUNCTION_REGISTRY["mean"], "backward", lambda _: mean_backward)
    replace(FUNCTION_REGISTRY["pad"], "forward", lambda _: pad_forward)
    replace(FUNCTION_REGISTRY["pad"], "backward", lambda _: pad_backward)
    replace(FUNCTION_REGISTRY["var"], "backward", variance_backward)
