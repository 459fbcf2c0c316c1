"""Moving and summing elements, none of which needs a message.

Secret results are contiguous: shares travel as raw memory, which every party must lay out alike.
Only parts of a weight that the engine keeps open stay views, so that it can recognise them.
"""

import math
from collections.abc import Callable, Sequence

import crypten
import numpy
import torch

from mpcpack.secret.values import Value, differentiable, is_secret, lift
from mpcpack.torch_ops import engines as engine


def _is_kept(x: Value) -> bool:
    return is_secret(x) and engine.current().is_kept(x.share)


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return x.reshape(tuple(shape))


def permute(x: Value, axes: Sequence[int]) -> Value:
    axes = [axis % x.dim() for axis in axes]
    if axes == sorted(axes):
        return x
    if not is_secret(x):
        return x.permute(axes)
    with crypten.no_grad():
        moved = x.permute(axes)
        result = moved if _is_kept(x) else moved.reshape(-1).reshape(moved.shape)
    back = [axes.index(axis) for axis in range(len(axes))]
    return differentiable(result, (x, lambda grad: permute(grad, back)))


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = list(range(x.dim()))
    axes.insert(destination % x.dim(), axes.pop(source))
    return permute(x, axes)


def take(x: Value, axis: int, index: torch.Tensor) -> Value:
    """Replaces an axis by the axes of `index`, whose entries must not be negative."""
    axis %= x.dim()
    size, flat = x.shape[axis], index.reshape(-1)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape = (*before, *index.shape, *after)
    if not is_secret(x):
        return x.index_select(axis, flat).reshape(shape)

    def gradient(grad: Value) -> Value:
        return spread(reshape(grad, (*before, len(flat), *after)), axis, flat, size)

    with crypten.no_grad():
        result = x.index_select(axis, flat).reshape(shape)
    return differentiable(result, (x, gradient))


def spread(x: Value, axis: int, index: torch.Tensor, size: int) -> Value:
    """The transpose of `take`: adds slice i into place index[i] of an axis of zeros."""
    shape = list(x.shape)
    shape[axis] = size
    if not is_secret(x):
        return x.new_zeros(shape).index_add(axis, index, x)
    with crypten.no_grad():
        result = lift(torch.zeros(shape)).index_add(axis, index, lift(x))
    return differentiable(result, (x, lambda grad: take(grad, axis, index)))


def narrow(x: Value, axis: int, start: int, length: int) -> Value:
    if _is_kept(x):
        return x.narrow(axis, start, length)
    return take(x, axis, torch.arange(start, start + length))


def positions(shape: Sequence[int]) -> torch.Tensor:
    return torch.arange(math.prod(shape)).reshape(tuple(shape))


def rearrange(x: Value, move: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    """Applies a torch function that only selects, copies and reorders elements."""
    return take(x.reshape(-1), 0, move(positions(x.shape))) if is_secret(x) else move(x)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    full = numpy.broadcast_shapes(x.shape, tuple(shape))  # torch's own imports sympy
    if x.shape == full:
        return x
    return x.expand(full) if _is_kept(x) else rearrange(x, lambda elements: elements.expand(full))


def concat(values: Sequence[Value], axis: int) -> Value:
    if not is_secret(*values):
        return torch.cat(list(values), axis)
    # Exporters join an empty cache, of shape [0], to tensors of any shape.
    parts = [lift(value) for value in values if value.shape != (0,)] or [values[0]]
    return crypten.cat(parts, dim=axis % parts[0].dim())


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    return concat([value.unsqueeze(axis) for value in values], axis)


def take_or_fill(x: Value, axis: int, index: torch.Tensor, fill: Value = 0) -> Value:
    """Like `take`, with `fill` wherever the index is negative."""
    missing = index < 0
    if not missing.any():
        return take(x, axis, index)
    shape = list(x.shape)
    shape[axis] = 1
    if not is_secret(fill):
        fill = torch.as_tensor(fill, dtype=torch.float64 if is_secret(x) else x.dtype)
    filled = concat([x, broadcast(reshape(fill, ()), shape)], axis)
    return take(filled, axis, index.masked_fill(missing, x.shape[axis]))


def reduced_shape(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    gone = {axis % len(shape) for axis in axes}
    return [1 if axis in gone else size for axis, size in enumerate(shape)]


def total(x: Value, axes: Sequence[int]) -> Value:
    """Sums over axes, which stay with size one."""
    if not axes:
        return x
    if not is_secret(x):
        return x.sum(tuple(axes), keepdim=True)
    shape = x.shape
    with crypten.no_grad():
        result = x.sum(tuple(axes), keepdim=True)
    return differentiable(result, (x, lambda grad: broadcast(grad, shape)))


def unbroadcast(grad: Value, shape: Sequence[int]) -> Value:
    """The gradient of an operand that was broadcast from `shape`."""
    padded = [1] * (grad.dim() - len(shape)) + list(shape)
    axes = [axis for axis, size in enumerate(padded) if size != grad.shape[axis]]
    return reshape(total(grad, axes), shape)


def gather_axes(x: Value, axes: Sequence[int]) -> Value:
    """Merges axes into one last axis, and leaves size one in their places."""
    gone = sorted({axis % x.dim() for axis in axes})
    kept = [axis for axis in range(x.dim()) if axis not in gone]
    count = math.prod(x.shape[axis] for axis in gone)
    return reshape(permute(x, kept + gone), [*reduced_shape(x.shape, gone), count])
