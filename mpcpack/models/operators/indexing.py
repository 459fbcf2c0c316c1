"""Slices, gathers and scatters. A secret index is never opened: it becomes a one-hot product."""

import math
from typing import Literal

import torch
from torch import Tensor

from mpcpack.engine.functions import layout
from mpcpack.engine.functions.arithmetic import add, dot, matmul, mul, sub
from mpcpack.engine.functions.comparisons import floor, less, maximum, minimum, one_hot, select
from mpcpack.engine.functions.powers import divide
from mpcpack.engine.functions.values import Value, is_secret
from mpcpack.models.operators.elementwise import mod
from mpcpack.models.operators.registry import Context, operator

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_COMBINE = {"none": lambda _, new: new, "add": add, "mul": mul, "max": maximum, "min": minimum}
_COMBINE["mean"] = add
_ONE_HOT_ELEMENTS = 2**24  # bounds the memory of a secret look-up in a large table


def _from_start(index: Tensor, size: int | Tensor) -> Tensor:
    index = index.long()
    if ((index < -size) | (index >= size)).any():
        raise IndexError(f"an index is out of range for size {torch.as_tensor(size).tolist()}")
    return torch.where(index < 0, index + size, index)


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


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis %= x.dim()
    size = x.shape[axis]
    if not is_secret(indices):
        return layout.take(x, axis, _from_start(indices, size))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = layout.move_axis(x, axis, 0).reshape(size, -1)
    flat = indices.reshape(-1)
    groups = torch.arange(len(flat)).split(max(_ONE_HOT_ELEMENTS // size, 1))
    found = [matmul(one_hot(layout.take(flat, 0, group), size), table) for group in groups]
    rows = layout.reshape(layout.concat(found, 0), (len(flat), *before, *after))
    return layout.reshape(layout.move_axis(rows, 0, axis), (*before, *indices.shape, *after))


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis %= x.dim()
    size = x.shape[axis]
    if not is_secret(indices):
        return layout.rearrange(x, lambda all_: all_.gather(axis, _from_start(indices, size)))
    reach = tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))
    rows = layout.move_axis(layout.rearrange(x, lambda all_: all_[reach]), axis, -1)
    picked = dot(one_hot(indices, size), rows.unsqueeze(axis))
    return layout.reshape(picked, indices.shape)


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
        indices = _from_start(indices, sizes)
    offsets = layout.total(mul(indices, strides), [-1]).reshape(batches, -1)
    rows = add(offsets, torch.arange(batches)[:, None] * count)
    found = gather(layout.reshape(x, (batches * count, *rest)), rows)
    return layout.reshape(found, (*indices.shape[:-1], *rest))


def _scatter(
    x: Value, targets: Tensor, updates: Value, reduction: Reduction, context: Context
) -> Value:
    """Writes `updates` at flat positions, in as many passes as one position is named."""
    flat, targets, updates = x.reshape(-1), targets.reshape(-1), updates.reshape(-1)
    order = targets.argsort(stable=True)
    repeats = torch.arange(len(order)) - torch.searchsorted(targets[order], targets[order])
    for repeat in repeats.unique():
        chosen = order[repeats == repeat]
        places = targets[chosen]
        new = _COMBINE[reduction](layout.take(flat, 0, places), layout.take(updates, 0, chosen))
        sources = torch.arange(len(flat))
        sources[places] = len(flat) + torch.arange(len(places))
        flat = layout.take(layout.concat([flat, new], 0), 0, sources)
    if reduction == "mean":
        counts = 1 + torch.bincount(targets, minlength=len(flat))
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
    targets = layout.positions(x.shape).gather(axis, _from_start(indices, x.shape[axis]))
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
