"""Slices, gathers and scatters."""

import math
from typing import Literal

import torch
from torch import Tensor

from mpcpack.models.operators.registry import operator, operators
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, mul
from mpcpack.secret.comparisons import floor, less, one_hot, select
from mpcpack.secret.indexing import from_start, gather, gather_elements
from mpcpack.secret.values import Value, is_secret

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_IN_TORCH = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}

operators(
    Gather=lambda x, indices, *, axis=0: gather(x, indices, axis=axis),
    GatherElements=lambda x, indices, *, axis=0: gather_elements(x, indices, axis=axis),
)


@operator("Slice")
def slice_(
    x: Value, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None
) -> Value:
    sliced = range(len(starts)) if axes is None else axes.tolist()
    strides = [1] * len(starts) if steps is None else steps.tolist()
    for axis, start, end, step in zip(sliced, starts.tolist(), ends.tolist(), strides, strict=True):
        size = x.shape[axis]
        kept = range(size)[max(start, -size) : end : step]
        if kept != range(size):
            x = layout.take(x, axis, kept.start + torch.arange(len(kept)) * kept.step)
    return x


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    depth = indices.shape[-1]
    batches = math.prod(x.shape[:batch_dims])
    indexed, rest = x.shape[batch_dims : batch_dims + depth], x.shape[batch_dims + depth :]
    sizes, count = torch.tensor(indexed), math.prod(indexed)
    strides = torch.tensor([math.prod(indexed[axis + 1 :]) for axis in range(depth)])
    if is_secret(indices):
        indices = add(indices, mul(less(indices, -0.5), sizes))
    else:
        indices = from_start(indices, sizes)
    offsets = layout.reshape(layout.total(mul(indices, strides), [-1]), (batches, -1))
    rows = add(offsets, torch.arange(batches)[:, None] * count)
    found = gather(layout.reshape(x, (batches * count, *rest)), rows)
    return layout.reshape(found, (*indices.shape[:-1], *rest))


@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Tensor, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    indices = from_start(indices, x.shape[axis])
    updates = updates if is_secret(x, updates) else updates.to(x.dtype)
    if reduction == "none":
        return torch.scatter(x, axis, indices, updates)
    return torch.scatter_reduce(x, axis, indices, updates, _IN_TORCH[reduction])


@operator("ScatterND")
def scatter_nd(
    x: Value, indices: Tensor, updates: Value, *, reduction: Reduction = "none"
) -> Value:
    targets = layout.positions(x.shape)[indices.long().unbind(-1)]
    flat = (torch.reshape(each, [-1]) for each in (x, targets, updates))
    return layout.reshape(scatter_elements(*flat, reduction=reduction), x.shape)


@operator("OneHot")
def one_hot_values(indices: Value, depth: Tensor, values: Value, *, axis: int = -1) -> Value:
    size = int(depth)
    if is_secret(indices):
        hot = one_hot(floor(indices), size)
    else:
        index = indices.long().unsqueeze(-1)
        hot = torch.where(index < 0, index + size, index) == torch.arange(size)
    return layout.move_axis(select(hot, values[1], values[0]), -1, axis)


@operator("NonZero")
def nonzero(x: Tensor) -> Tensor:
    return x.nonzero().T
