"""Operations that only select, copy and reorder elements, which all have one gradient.

The same call on a tensor of positions tells where each element of the result came from.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from crypten.gradients import AutogradFunction

from mpcpack.compat.autograd.graph import attach
from mpcpack.compat.patching import Method


def positions(shape: Sequence[int], device: Any = None) -> torch.Tensor:
    return torch.arange(math.prod(shape), device=device).view(tuple(shape))


def zeros(like: Any, shape: Sequence[int]) -> Any:
    values = torch.zeros(tuple(shape), device=like.device)
    if not hasattr(like, "encoder"):  # another kind of CrypTensor
        return like.new(values)
    return like.new(values, precision=like.encoder._precision_bits)


def sent_back(gradient: Any, origins: torch.Tensor, shape: Sequence[int]) -> Any:
    """Adds each element of the gradient into the position that it came from, unless that is -1."""
    count = math.prod(shape)
    places = origins.reshape(-1).to(gradient.device) % (count + 1)
    sums = zeros(gradient, [count + 1]).index_add(0, places, gradient.reshape(-1))
    return sums.narrow(0, 0, count).reshape(tuple(shape))


def _take(tensor: Any, index: Any, dimension: int | None = None, *, dim: int | None = None) -> Any:
    dim = dimension if dim is None else dim
    if not torch.is_tensor(tensor):
        return tensor.take(index, dim)
    if dim is None or tensor.dim() == 0:
        return tensor.take(index.long())
    return tensor[(*[slice(None)] * (dim % tensor.dim()), index.long())]


def _call(name: str, tensor: Any, args: Any, kwargs: Any) -> Any:
    if name == "take":
        return _take(tensor, *args, **kwargs)
    return getattr(tensor, name)(*args, **kwargs)


def _frozen(value: Any) -> Any:
    """An index that the caller may go on to change."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if type(value) in (list, tuple):
        return type(value)(map(_frozen, value))
    return value.copy() if hasattr(value, "__array__") else value


def selection(name: str) -> type:
    class Selection(AutogradFunction):
        @staticmethod
        def forward(ctx: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            ctx.save_multiple_for_backward([tensor.size(), _frozen(args), kwargs])
            return _call(name, tensor, args, kwargs)

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            shape, args, kwargs = ctx.saved_tensors
            origins = _call(name, positions(shape, gradient.device), args, kwargs)
            return sent_back(gradient, origins, shape)

    return Selection


def reshaping(name: str) -> type:
    """A gradient may be laid out in any way, so it is reshaped, never viewed."""

    class Reshaping(AutogradFunction):
        @staticmethod
        def forward(ctx: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            ctx.save_for_backward(tensor.size())
            return _call(name, tensor, args, kwargs)

        @staticmethod
        def backward(ctx: Any, gradient: Any) -> Any:
            return gradient.reshape(ctx.saved_tensors[0])

    return Reshaping


def attach_parts(tensor: Any, name: str, parts: Sequence[Any], dim: int) -> None:
    """For the results of `split` and `unbind`, which lie one after another along `dim`."""
    shape, dim, start = tensor.size(), dim % tensor.dim(), 0

    def padded(before: int, length: int) -> Method:
        sides = [0, 0] * (len(shape) - 1 - dim) + [before, shape[dim] - before - length]
        return lambda grad: grad.reshape(*shape[:dim], length, *shape[dim + 1 :]).pad(sides)

    for part in parts:
        length = part.size(dim) if name == "split" else 1
        attach(part, name, (tensor, padded(start, length)))
        start += length
