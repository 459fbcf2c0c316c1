"""Sorting, merging and look-ups, by networks whose pairs depend on the length alone.

A stage compares pairs of rows, and exchanges each pair or not by a secret bit. So the parties see
only what `below` and `times_bit` show, in an order that the sizes decide. The bits can be kept, to
move other data the same way or back.

Keys have the axes [row, batch], and data [row, batch, column].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpcpack.protocols.operations import Operations, Result, Share

_MOST_PAIRS = 1 << 17  # in one stage, which bounds its memory
_MOST_PLANNED = 1 << 16  # for more values, a request to the dealer at every stage costs less
_BEYOND_PLACES = 1 << 40


class Stage(NamedTuple):
    """Pairs each row that has `row & stride == residue` with the one `distance` after it."""

    stride: int
    residue: int
    distance: int
    start: int
    stop: int

    def pairs(self) -> tuple[np.ndarray, np.ndarray]:
        left = np.arange(self.start, self.stop)
        left += (left & -self.stride) + self.residue
        return left, left + self.distance


Network = tuple[Stage, ...]


def _network(size: int, patterns: list[tuple[int, int, int]]) -> Network:
    stages = []
    for stride, residue, distance in patterns:
        blocks, rest = divmod(max(size - distance - residue, 0), 2 * stride)
        count = blocks * stride + min(rest, stride)
        for start in range(0, count, _MOST_PAIRS):
            stages.append(Stage(stride, residue, distance, start, min(start + _MOST_PAIRS, count)))
    return tuple(stages)


def _strides(size: int) -> list[int]:
    return [1 << power for power in reversed(range(max(size - 1, 0).bit_length()))]


def sorting_network(size: int) -> Network:
    """Batcher's merge exchange."""
    patterns, strides = [], _strides(size)
    for stride in strides:
        patterns.append((stride, 0, stride))
        patterns += [(stride, stride, wider - stride) for wider in strides if wider > stride]
    return _network(size, patterns)


def merging_network(size: int) -> Network:
    """The bitonic merge, which sorts rows that first fall and then rise."""
    return _network(size, [(stride, 0, stride) for stride in _strides(size)])


def _run(ops: Operations, protocol: Callable[..., Result], x: Share, *operands: Any) -> Result:
    if x.size > _MOST_PLANNED:
        return protocol(ops, x, *operands)
    return ops.as_one(protocol, x, *operands)


class _Pairs:
    def __init__(self, x: Share, stage: Stage) -> None:
        self._x, self._rows = x, stage.pairs()
        self._left, self._right = (x.take(rows, 0) for rows in self._rows)
        self.gaps = self._right - self._left

    def exchange(self, gaps: Share) -> None:
        """Swaps the pairs whose gaps are given. A zero leaves its pair alone."""
        self._x[self._rows[0]] = self._left + gaps
        self._x[self._rows[1]] = self._right - gaps


def _replay(ops: Operations, x: Share, network: Network, *swaps: Share) -> Share:
    x = x.copy()
    for stage, swap in zip(network, swaps, strict=True):
        pairs = _Pairs(x, stage)
        pairs.exchange(ops.times_bit(pairs.gaps, swap[..., None]))
    return x


class Permutation(NamedTuple):
    network: Network
    swaps: list[Share]

    def apply(self, ops: Operations, x: Share) -> Share:
        return _run(ops, _replay, x, self.network, *self.swaps)

    def undo(self, ops: Operations, x: Share) -> Share:
        return _run(ops, _replay, x, self.network[::-1], *self.swaps[::-1])


def _order(ops: Operations, keys: Share, network: Network, keep: bool) -> tuple[Share, Permutation]:
    keys, swaps = keys.copy(), []
    for stage in network:
        pairs = _Pairs(keys, stage)
        [swap], [[gaps]] = ops.below(pairs.gaps, times_x=True)
        pairs.exchange(gaps)
        if keep:
            swaps.append(swap)
    return keys, Permutation(network, swaps)


def sort(ops: Operations, keys: Share, keep: bool = True) -> tuple[Share, Permutation]:
    """Equal keys come in any order. The permutation works only if it is to be kept."""
    return _run(ops, _order, keys, sorting_network(len(keys)), keep)


def _order_stably(
    ops: Operations, keys: Share, network: Network, keep: bool
) -> tuple[Share, Share, Permutation]:
    """A key may fill the ring, so its place breaks a tie in a comparison of its own.

    The keys never wait for that, since it does not matter which of two equal ones comes first. So
    the places follow one stage behind, in the same rounds.
    """
    keys, swaps, idle = keys.copy(), [], Stage(1, 0, 0, 0, 0)
    places = ops.plus(np.zeros_like(keys), np.arange(len(keys))[:, None])
    less = sign = keys[:0]
    for stage, previous in zip((*network, idle), (idle, *network), strict=True):
        ahead, behind = _Pairs(keys, stage), _Pairs(places, previous)
        both = np.concatenate([ahead.gaps, behind.gaps + sign * _BEYOND_PLACES])
        (negative, under_one), [(gaps, _)] = ops.below(both, (0, 1), times_x=True)
        count = len(ahead.gaps)
        ahead.exchange(gaps[:count])
        behind.exchange(gaps[count:] + less * _BEYOND_PLACES)
        less = negative[:count]
        sign = ops.plus(-less - under_one[:count], 1)
        if keep:
            swaps.append(negative[count:].copy())
    return keys, places, Permutation(network, swaps[1:])


def stable_sort(ops: Operations, keys: Share, keep: bool) -> tuple[Share, Share, Permutation]:
    """Also the row that each key came from. Equal keys keep their order."""
    if len(keys) < 2:
        return keys.copy(), np.zeros_like(keys), Permutation((), [])
    return _run(ops, _order_stably, keys, sorting_network(len(keys)), keep)


class Lookup:
    """Pairs each query with the last key that is under it. Both ascend, and no query equals a key.

    A table is merged in as the differences of its rows. A running sum, which takes no message,
    then leaves each row's value at all the queries that follow it.
    """

    def __init__(self, ops: Operations, keys: Share, queries: Share) -> None:
        self._ops, self._keys, self._queries = ops, len(keys), len(queries)
        both = np.concatenate([keys[::-1], queries])
        _, self._merge = _run(ops, _order, both, merging_network(len(both)), True)

    def fetch(self, table: Share) -> Share:
        """Each query's row of the table, or zeros if no key is under it."""
        blank = np.zeros((self._queries, *table.shape[1:]), np.int64)
        both = np.concatenate([np.diff(table, axis=0, prepend=0)[::-1], blank])
        sums = self._merge.apply(self._ops, both).cumsum(0)
        return self._merge.undo(self._ops, sums)[self._keys :]

    def add_up(self, values: Share) -> Share:
        """The transpose of `fetch`: for each key, the sum of its queries' values."""
        blank = np.zeros((self._keys, *values.shape[1:]), np.int64)
        tails = self._merge.apply(self._ops, np.concatenate([blank, values]))[::-1].cumsum(0)[::-1]
        return np.diff(self._merge.undo(self._ops, tails)[: self._keys], axis=0, prepend=0)[::-1]
