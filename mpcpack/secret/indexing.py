"""Gathers and scatters. A secret index is never opened.

A few become one-hot codes, in a product with the whole axis. Many on a long axis are sorted, and
merged with the axis's own positions.
"""

import math
from collections.abc import Callable
from functools import cached_property, reduce

import numpy as np
import torch
from torch import Tensor

from mpcpack import protocols
from mpcpack.protocols import Share, sorting
from mpcpack.secret import layout
from mpcpack.secret.arithmetic import add, matmul, mul, transposed
from mpcpack.secret.comparisons import less, one_hot
from mpcpack.secret.scales import common_bits
from mpcpack.secret.steps import from_ring, require_within, ring, share_with, step
from mpcpack.secret.values import Secret, Value, differentiable, is_secret

_ONE_HOT_ELEMENTS = 2**24  # bounds the memory of a secret look-up in a large table
_WORDS_PER_STAGE = 5000  # as many take about as long as a stage's rounds do


def costs(batch: int, count: int, size: int, width: int) -> tuple[int, int]:
    """About how many words `count` indices send: as one-hot codes, and by sorting."""
    halvings, merges = count.bit_length(), (count + size).bit_length()
    pairs = count * halvings**2 // 4 + (count + size) * merges
    rounds = (halvings**2 // 2 + merges) * _WORDS_PER_STAGE
    return batch * (count * size + size * width), batch * pairs * (width + 3) + rounds


def from_start(index: Value, size: int | Tensor) -> Value:
    """An index that may count from the end, as one that does not."""
    if is_secret(index):
        require_within(index, -int(size), int(size) - 1, "an index")
        return add(index, mul(less(index, -0.5), size))
    index = index.long()
    if ((index < -size) | (index >= size)).any():
        raise IndexError(f"an index is out of range for size {torch.as_tensor(size).tolist()}")
    return torch.where(index < 0, index + size, index)


class _OneHot:
    def __init__(self, index: Secret, size: int) -> None:
        batch, count = index.shape
        self._index, self._size = index, size
        self._groups = torch.arange(count).split(max(_ONE_HOT_ELEMENTS // max(batch * size, 1), 1))

    def _code(self, group: Tensor) -> Secret:
        return one_hot(layout.take(self._index, 1, group), self._size)

    def pick(self, table: Value) -> Secret:
        return layout.concat([matmul(self._code(group), table) for group in self._groups], 1)

    def add_up(self, values: Value) -> Secret:
        sums = (matmul(transposed(self._code(g)), layout.take(values, 1, g)) for g in self._groups)
        return reduce(add, sums)


class _Sorted:
    """Both methods are linear and exact, and each is the other's gradient."""

    def __init__(self, index: Secret, size: int) -> None:
        self._index, self._size = index.detach(), size

    @cached_property
    def _route(self) -> tuple[sorting.Permutation, sorting.Lookup]:
        ops, (share, bits) = protocols.current(), ring(self._index)
        queries, order = sorting.sort(ops, 2 * share.T)
        # Half a step under each position, and under one more for what is past the end.
        edges = 2 * np.arange(self._size + 1)[:, None] - 1 << bits
        keys = ops.plus(np.zeros((len(edges), len(share)), np.int64), edges)
        return order, sorting.Lookup(ops, keys, queries)

    def _fetch(self, table: Share) -> Share:
        order, lookup = self._route
        return order.undo(protocols.current(), lookup.fetch(np.insert(table, self._size, 0, 0)))

    def _add_up(self, values: Share) -> Share:
        order, lookup = self._route
        return lookup.add_up(order.apply(protocols.current(), values))[:-1]

    def _routed(self, name: str, move: Callable[[Share], Share], x: Value) -> Secret:
        @step(name)
        def apply(x: Value, index: Secret) -> Secret:
            bits = common_bits(x)
            moved = move(share_with(x, bits).numpy().swapaxes(0, 1)).swapaxes(0, 1)
            return from_ring(moved, moved.shape, bits)

        return apply(x, self._index)

    def pick(self, table: Value) -> Secret:
        return differentiable(self._routed("pick", self._fetch, table), (table, self.add_up))

    def add_up(self, values: Value) -> Secret:
        sums = self._routed("add_up", self._add_up, values)
        return differentiable(sums, (values, self.pick))


def _choice(index: Secret, size: int, width: int, from_end: bool) -> _OneHot | _Sorted:
    require_within(index, -size if from_end else 0, size - 1, "an index")
    as_codes, by_sorting = costs(len(index), index.shape[1], size, width)
    if as_codes <= by_sorting:
        return _OneHot(index, size)
    return _Sorted(from_start(index, size) if from_end else index, size)


def pick(table: Value, index: Secret, from_end: bool) -> Secret:
    """The rows of a table [batch, row, column] at an index [batch, count]."""
    return _choice(index, table.shape[1], table.shape[2], from_end).pick(table)


def add_up(values: Value, index: Secret, size: int) -> Secret:
    """The transpose of `pick`: adds each row of `values` into its place among `size` zeros."""
    return _choice(index, size, values.shape[2], from_end=False).add_up(values)


def gather(x: Value, indices: Value, *, axis: int = 0, from_end: bool = True) -> Value:
    axis %= x.dim()
    size = x.shape[axis]
    if not is_secret(indices):
        return layout.take(x, axis, from_start(indices, size))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    table = layout.reshape(layout.move_axis(x, axis, 0), (1, size, math.prod(before + after)))
    found = pick(table, layout.reshape(indices, (1, indices.numel())), from_end)
    rows = layout.reshape(found, (indices.numel(), *before, *after))
    return layout.reshape(layout.move_axis(rows, 0, axis), (*before, *indices.shape, *after))


def gather_elements(x: Value, indices: Value, *, axis: int = 0, from_end: bool = True) -> Value:
    axis %= x.dim()
    size = x.shape[axis]
    if not is_secret(indices):
        return layout.rearrange(x, lambda all_: all_.gather(axis, from_start(indices, size)))
    reach = tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))
    rows = layout.move_axis(layout.rearrange(x, lambda all_: all_[reach]), axis, -1)
    indices, batch = layout.move_axis(indices, axis, -1), math.prod(rows.shape[:-1])
    flat = layout.reshape(indices, (batch, indices.shape[-1]))
    found = pick(layout.reshape(rows, (batch, size, 1)), flat, from_end)
    return layout.move_axis(layout.reshape(found, indices.shape), -1, axis)


def scatter(
    x: Value, targets: Tensor, updates: Value, combine: Callable[[Value, Value], Value]
) -> Value:
    """Writes `updates` at flat positions, in as many passes as one position is named. Flat too."""
    flat, targets, updates = (layout.reshape(each, [-1]) for each in (x, targets, updates))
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
