"""Slices, gathers and scatters."""

import math
from typing import Literal

import torch
from torch import Tensor

from mpcpack.models.operators.elementwise import mod
from mpcpack.models.operators.registry import Context, operator
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, mul, sub
from mpcpack.secret.comparisons import floor, less, maximum, minimum, one_hot, select
from mpcpack.secret.indexing import from_start, gather, gather_elements, scatter
from mpcpack.secret.powers import divide
from mpcpack.secret.values import Value, is_secret

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINE = {"none": lambda _, new: new, "add": add, "mul": mul, "max": maximum, "min": minimum}
_COMBINE["mean"] = add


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


operator("Gather")(gather)
operator("GatherElements")(gather_elements)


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
    offsets = layout.total(mul(indices, strides), [-1]).reshape(batches, -1)
    rows = add(offsets, torch.arange(batches)[:, None] * count)
    found = gather(layout.reshape(x, (batches * count, *rest)), rows)
    return layout.reshape(found, (*indices.shape[:-1], *rest))


def _scatter(
    x: Value, targets: Tensor, updates: Value, reduction: Reduction, context: Context
) -> Value:
    flat = scatter(x, targets, updates, _COMBINE[reduction])
    if reduction == "mean":
        counts = 1 + torch.bincount(targets.reshape(-1), minlength=len(flat))
        flat = divide(sub(flat, mod(flat, counts)) if context.integers[0] else flat, counts)
    return layout.reshape(flat if is_secret(flat) else flat.to(x.dtype), x.shape)


@operator("ScatterElements")
def scatter_elements(
    x: Value,
    indices: Tensor,
    updates: Value,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
    context: Context,
) -> Value:
    targets = layout.positions(x.shape).gather(axis, from_start(indices, x.shape[axis]))
    used = tuple(map(slice, indices.shape))  # torch allows more updates than indices
    return _scatter(
        x, targets, layout.rearrange(updates, lambda all_: all_[used]), reduction, context
    )


@operator("ScatterND")
def scatter_nd(
    x: Value, indices: Tensor, updates: Value, *, reduction: Reduction = "none", context: Context
) -> Value:
    return _scatter(
        x, layout.positions(x.shape)[indices.long().unbind(-1)], updates, reduction, context
    )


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
