"""Moving and summing elements, none of which needs a message.

Results are laid out alike on every party, and are contiguous. Only parts of a weight that the
protocols keep open stay views, so that they can recognise them.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy
import torch

from mpcpack import protocols
from mpcpack.compat.autograd.views import positions
from mpcpack.secret.publics import as_public
from mpcpack.secret.scales import common_bits
from mpcpack.secret.steps import from_share, share_with, step
from mpcpack.secret.values import Secret, Value, differentiable, is_secret, parts


def locally(name: str, linear: Callable[..., torch.Tensor]) -> Callable[..., Secret]:
    """The step in which each party applies a linear function of torch's to its own share."""

    @step(name)
    def apply(x: Secret, *arguments: Any) -> Secret:
        share, bits = parts(x)
        return from_share(linear(share, *arguments), bits)

    return apply


def _view_if_kept(view: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def apply(share: torch.Tensor, *arguments: Any) -> torch.Tensor:
        result = view(share, *arguments)
        return result if protocols.current().is_kept(share) else result.contiguous()

    return apply


def _added_into_zeros(x: torch.Tensor, axis: int, index: torch.Tensor, size: int) -> torch.Tensor:
    shape = list(x.shape)
    shape[axis] = size
    return x.new_zeros(shape).index_add(axis, index, x)


_reshape = locally("reshape", torch.reshape)
_permute = locally("permute", _view_if_kept(torch.permute))
_narrow = locally("narrow", _view_if_kept(torch.narrow))
_expand = locally("expand", _view_if_kept(torch.Tensor.expand))
_select = locally("index_select", torch.index_select)
_spread = locally("index_add", _added_into_zeros)
_sum = locally("sum", lambda x, axes: x.sum(axes, keepdim=True).contiguous())
_cumsum = locally("cumsum", torch.cumsum)
_clone = locally("clone", torch.clone)


def clone(x: Value) -> Value:
    return differentiable(_clone(x), (x, lambda grad: grad)) if is_secret(x) else x.clone()


def reshape(x: Value, shape: Sequence[int]) -> Value:
    if not is_secret(x):
        return x.reshape(tuple(shape))
    before = parts(x)[0].shape
    return differentiable(_reshape(x, tuple(shape)), (x, lambda grad: reshape(grad, before)))


def unsqueeze(x: Value, axis: int) -> Value:
    shape = list(x.shape)
    shape.insert(axis % (len(shape) + 1), 1)
    return reshape(x, shape)


def permute(x: Value, axes: Sequence[int]) -> Value:
    axes = [axis % x.dim() for axis in axes]
    if axes == sorted(axes):
        return x
    if not is_secret(x):
        return x.permute(axes)
    back = [axes.index(axis) for axis in range(len(axes))]
    return differentiable(_permute(x, axes), (x, lambda grad: permute(grad, back)))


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
    result = _select(x, axis, flat)
    result = differentiable(result, (x, lambda grad: spread(grad, axis, flat, size)))
    return result if index.dim() == 1 else reshape(result, shape)


def spread(x: Value, axis: int, index: torch.Tensor, size: int) -> Value:
    """The transpose of `take`: adds slice i into place index[i] of an axis of zeros."""
    if not is_secret(x):
        return _added_into_zeros(x, axis, index, size)
    return differentiable(_spread(x, axis, index, size), (x, lambda grad: take(grad, axis, index)))


def narrow(x: Value, axis: int, start: int, length: int) -> Value:
    if not is_secret(x):
        return x.narrow(axis, start, length)
    size = x.shape[axis]

    def gradient(grad: Secret) -> Secret:
        return spread(grad, axis, torch.arange(start, start + length), size)

    return differentiable(_narrow(x, axis, start, length), (x, gradient))


def unbind(x: Value, axis: int = 0) -> list[Value]:
    shape = [size for other, size in enumerate(x.shape) if other != axis % x.dim()]
    return [reshape(narrow(x, axis, place, 1), shape) for place in range(x.shape[axis])]


def rearrange(x: Value, move: Callable[[torch.Tensor], torch.Tensor]) -> Value:
    """Applies a torch function that only selects, copies and reorders elements."""
    return take(reshape(x, [-1]), 0, move(positions(x.shape))) if is_secret(x) else move(x)


def broadcast(x: Value, shape: Sequence[int]) -> Value:
    full = numpy.broadcast_shapes(x.shape, tuple(shape))  # torch's own imports sympy
    if x.shape == full:
        return x
    if not is_secret(x):
        return x.expand(full)
    before = x.shape
    return differentiable(_expand(x, full), (x, lambda grad: unbroadcast(grad, before)))


@step("concat")
def _concat(axis: int, *values: Value) -> Secret:
    bits = common_bits(*values)
    return from_share(torch.cat([share_with(value, bits) for value in values], axis), bits)


def concat(values: Sequence[Value], axis: int) -> Value:
    if not is_secret(*values):
        return torch.cat(list(values), axis)
    # Exporters join an empty cache, of shape [0], to tensors of any shape.
    values = [value for value in values if value.shape != (0,)] or [values[0]]
    result, start, sources = _concat(axis % values[0].dim(), *values), 0, []
    for value in values:
        length = value.shape[axis]
        sources.append((value, partial(narrow, axis=axis, start=start, length=length)))
        start += length
    return differentiable(result, *sources)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(value, axis) for value in values], axis)


def flat(values: Iterable[Value]) -> Value:
    """All their elements in one vector."""
    return concat([reshape(value, [-1]) for value in values], 0)


def pieces(vector: Value, shapes: Iterable[Sequence[int]]) -> Iterator[Value]:
    """Undoes `flat`."""
    start = 0
    for shape in shapes:
        yield reshape(narrow(vector, 0, start, math.prod(shape)), shape)
        start += math.prod(shape)


def take_or_fill(x: Value, axis: int, index: torch.Tensor, fill: Value = 0) -> Value:
    """Like `take`, with `fill` wherever the index is negative."""
    missing = index < 0
    if not missing.any():
        return take(x, axis, index)
    shape = list(x.shape)
    shape[axis] = 1
    if not is_secret(fill):
        fill = as_public(fill) if is_secret(x) else torch.as_tensor(fill, dtype=x.dtype)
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
    return differentiable(_sum(x, tuple(axes)), (x, lambda grad: broadcast(grad, shape)))


def summed(x: Value, axis: int) -> Value:
    """Sums over an axis, which goes."""
    return unbind(total(x, [axis]), axis)[0]


def running_total(x: Secret, axis: int) -> Secret:
    backwards = torch.arange(x.shape[axis]).flip(0)

    def gradient(grad: Secret) -> Secret:
        return take(running_total(take(grad, axis, backwards), axis), axis, backwards)

    return differentiable(_cumsum(x, axis), (x, gradient))


def unbroadcast(grad: Value, shape: Sequence[int]) -> Value:
    """The gradient of an operand that was broadcast from `shape`."""
    if grad.shape == shape:
        return grad
    padded = [1] * (grad.dim() - len(shape)) + list(shape)
    axes = [axis for axis, size in enumerate(padded) if size != grad.shape[axis]]
    return reshape(total(grad, axes), shape)


def gather_axes(x: Value, axes: Sequence[int]) -> Value:
    """Merges axes into one last axis, and leaves size one in their places."""
    gone = sorted({axis % x.dim() for axis in axes})
    kept = [axis for axis in range(x.dim()) if axis not in gone]
    count = math.prod(x.shape[axis] for axis in gone)
    return reshape(permute(x, kept + gone), [*reduced_shape(x.shape, gone), count])
