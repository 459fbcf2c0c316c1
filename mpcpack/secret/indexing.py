"""Gathers and scatters. A secret index is never opened: it becomes a one-hot product."""

from collections.abc import Callable

import torch
from torch import Tensor

from mpcpack.secret import layout
from mpcpack.secret.arithmetic import dot, matmul
from mpcpack.secret.comparisons import one_hot
from mpcpack.secret.values import Value, is_secret

_ONE_HOT_ELEMENTS = 2**24  # bounds the memory of a secret look-up in a large table


def from_start(index: Tensor, size: int | Tensor) -> Tensor:
    index = index.long()
    if ((index < -size) | (index >= size)).any():
        raise IndexError(f"an index is out of range for size {torch.as_tensor(size).tolist()}")
    return torch.where(index < 0, index + size, index)


def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis %= x.dim()
    size = x.shape[axis]
    if not is_secret(indices):
        return layout.take(x, axis, from_start(indices, size))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = layout.move_axis(x, axis, 0).reshape(size, -1)
    flat = indices.reshape(-1)
    groups = torch.arange(len(flat)).split(max(_ONE_HOT_ELEMENTS // size, 1))
    found = [matmul(one_hot(layout.take(flat, 0, group), size), table) for group in groups]
    rows = layout.reshape(layout.concat(found, 0), (len(flat), *before, *after))
    return layout.reshape(layout.move_axis(rows, 0, axis), (*before, *indices.shape, *after))


def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis %= x.dim()
    size = x.shape[axis]
    if not is_secret(indices):
        return layout.rearrange(x, lambda all_: all_.gather(axis, from_start(indices, size)))
    reach = tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))
    rows = layout.move_axis(layout.rearrange(x, lambda all_: all_[reach]), axis, -1)
    picked = dot(one_hot(indices, size), rows.unsqueeze(axis))
    return layout.reshape(picked, indices.shape)


def scatter(
    x: Value, targets: Tensor, updates: Value, combine: Callable[[Value, Value], Value]
) -> Value:
    """Writes `updates` at flat positions, in as many passes as one position is named. Flat too."""
    flat, targets, updates = x.reshape(-1), targets.reshape(-1), updates.reshape(-1)
    order = targets.argsort(stable=True)
    repeats = torch.arange(len(order)) - torch.searchsorted(targets[order], targets[order])
    for repeat in repeats.unique():
        chosen = order[repeats == repeat]
        places = targets[chosen]
        new = combine(layout.take(flat, 0, places), layout.take(updates, 0, chosen))
        sources = torch.arange(len(flat))
        sources[places] = len(flat) + torch.arange(len(places))
        flat = layout.take(layout.concat([flat, new], 0), 0, sources)
    return flat
