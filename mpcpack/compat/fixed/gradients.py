"""Gradients that come out wrong, or crash. Each repair leaves the other cases to CrypTen."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import crypten
import torch

Method = Callable[..., Any]


def constant(original: Method) -> Method:
    """CrypTen builds the result in a clone of the operand, and so gives it that gradient."""

    @wraps(original)
    def outside_the_graph(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.requires_grad:
            return original(self, *args, **kwargs)
        with crypten.no_grad():
            return original(self, *args, **kwargs)

    return outside_the_graph


def _with_kept(tensor: Any, dim: Any, dimensions: int) -> Any:
    for axis in sorted(axis % dimensions for axis in ([dim] if isinstance(dim, int) else dim)):
        tensor = tensor.unsqueeze(axis)
    return tensor


def norm_backward(original: Method) -> Method:
    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        operand, norm, p, dim, keepdim = ctx.saved_tensors
        if keepdim or dim is None or operand.dim() == 0:
            return original(ctx, gradient)
        if p != float("inf"):  # that one saves the position of the maximum instead
            norm = _with_kept(norm, dim, operand.dim())
        ctx.context = [operand, norm, p, dim, True]
        return original(ctx, _with_kept(gradient, dim, operand.dim()))

    return backward


def reduction_backward(averages: bool, original: Method) -> Method:
    """For sum and mean, which handle only one dimension."""

    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        size, dim, keepdim = ctx.saved_tensors
        if not isinstance(dim, tuple | list) or not size:
            return original(ctx, gradient)
        kept = gradient if keepdim else _with_kept(gradient, dim, len(size))
        spread = kept.mul(torch.ones(size, dtype=torch.long, device=gradient.device))
        return spread.div(math.prod(size[axis] for axis in dim)) if averages else spread

    return backward


def pos_pow_backward(original: Method) -> Method:
    """The factor p of p x^(p - 1) went into the exponent."""

    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        logarithm, power = ctx.saved_tensors
        if isinstance(power, int | float) and power == int(power):
            return original(ctx, gradient)
        return logarithm.mul(power - 1.0).exp().mul(power).mul(gradient)

    return backward


def take_backward(original: Method) -> Method:
    """An element that is taken twice got only one of its two gradients."""

    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        size, index, dim = ctx.saved_tensors
        if not size:
            return original(ctx, gradient)
        if dim is not None:
            ctx.context = [size, index % size[dim], dim % len(size)]
            return original(ctx, gradient)
        ctx.context = [(size.numel(),), index.flatten() % size.numel(), 0]
        return original(ctx, gradient.flatten()).reshape(size)

    return backward


def narrow_backward(original: Method) -> Method:
    @wraps(original)
    def backward(ctx: Any, gradient: Any) -> Any:
        side, dim, start, length = ctx.saved_tensors
        ctx.context = [side, dim % gradient.dim(), start + side if start < 0 else start, length]
        return original(ctx, gradient)

    return backward


def permute_forward(original: Method) -> Method:
    @wraps(original)
    def forward(ctx: Any, tensor: Any, *order: Any, dims: Any = None) -> Any:
        if dims is None:
            dims = order[0] if len(order) == 1 and not isinstance(order[0], int) else order
        return original(ctx, tensor, [dim + tensor.dim() if dim < 0 else dim for dim in dims])

    return forward


def view_backward(ctx: Any, gradient: Any) -> Any:
    """A gradient may be laid out in any way, and so may have no such view."""
    return gradient.reshape(ctx.saved_tensors[0])
