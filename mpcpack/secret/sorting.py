"""Stable sorting by Batcher's merge exchange, a network whose pairs depend on the length alone."""

from collections.abc import Iterator

import crypten
import numpy
import torch

from mpcpack.secret.arithmetic import add, mul, neg, sub
from mpcpack.secret.comparisons import less, negation, when_negative
from mpcpack.secret.layout import concat, narrow
from mpcpack.secret.values import (
    Value,
    differentiable,
    fraction_bits,
    is_secret,
    reinterpret,
)

# Up to this length a value and its position share one ring element, and so one comparison.
# Among n values, no two may then differ by 2^63 / n steps of the encoding.
_LONGEST_PACKED = 2**14

Pairs = tuple[torch.Tensor, torch.Tensor]


def _stages(size: int) -> Iterator[Pairs]:
    """The positions that each stage compares. No position is in two pairs of one stage."""
    places = numpy.arange(size)
    strides = [2**power for power in reversed(range(max(size - 1, 0).bit_length()))]
    for stride in strides:
        by_residue = {residue: places[places & stride == residue] for residue in (0, stride)}
        merges = [(wider - stride, stride) for wider in strides if wider > stride]
        for distance, residue in [(stride, 0), *merges]:
            left = by_residue[residue]
            if len(left := left[: numpy.searchsorted(left, size - distance)]):
                yield torch.from_numpy(left), torch.from_numpy(left + distance)


def _gaps(x: Value, pairs: Pairs) -> Value:
    return x.index_select(-1, pairs[1]).sub(x.index_select(-1, pairs[0]))


def _exchanged(x: Value, pairs: Pairs, gaps: Value) -> Value:
    """Swaps the pairs whose gaps are given. A zero leaves its pair alone."""
    return x.index_add(-1, pairs[0], gaps).index_add(-1, pairs[1], gaps.neg())


def sort(x: Value, descending: bool = False, *, any_size: bool = False) -> tuple[Value, Value]:
    """The last axis in order, and where each value came from. Equal values keep their order.

    With `any_size` the values may fill the ring, for twice the comparisons.
    """
    if not is_secret(x):
        return tuple(torch.sort(x, stable=True, descending=descending))  # type: ignore[return-value]
    size = x.shape[-1]
    weight = 0 if any_size or size > _LONGEST_PACKED else size
    swaps: list[tuple[Pairs, Value]] = []
    with crypten.no_grad():
        values = reinterpret(neg(x) if descending else x.clone(), 0)
        keys = add(values.mul(weight), torch.arange(size))
        for pairs in _stages(size):
            key_gaps, value_gaps = _gaps(keys, pairs), _gaps(values, pairs)
            if weight:
                swap, key_gaps, value_gaps = when_negative(key_gaps, value_gaps)
            else:
                order = sub(value_gaps, less(key_gaps, 0))
                swap, _, key_gaps, value_gaps = when_negative(order, key_gaps, value_gaps)
            keys, values = _exchanged(keys, pairs, key_gaps), _exchanged(values, pairs, value_gaps)
            if x.requires_grad:
                swaps.append((pairs, swap))
        indices = sub(keys, values.mul(weight))
        result = reinterpret(neg(values) if descending else values, fraction_bits(x))

    def gradient(grad: Value) -> Value:
        for pairs, swap in reversed(swaps):
            grad = _exchanged(grad, pairs, mul(_gaps(grad, pairs), swap))
        return grad

    return differentiable(result, (x, gradient)), indices


def topk(x: Value, count: int, largest: bool = True) -> tuple[Value, Value]:
    """The extreme values of the last axis, in order, and their indices."""
    values, indices = sort(x, descending=largest)
    return narrow(values, -1, 0, count), narrow(indices, -1, 0, count)


def is_among(x: Value, wanted: Value) -> Value:
    """Whether each of a vector's values is in `wanted`, from two sorts instead of all pairs."""
    skipped, size = len(wanted), len(wanted) + len(x)
    with crypten.no_grad():
        values, origins = sort(concat([wanted, x], 0), any_size=True)
        earlier = values.roll(1)
        continues = mul(negation(less(earlier, values)), (torch.arange(size) > 0).long())
        # A run of equal values begins with the wanted ones, so its first passes the answer on.
        found = mul(less(origins, skipped), negation(continues))
        for reach in (2**power for power in range((size - 1).bit_length())):
            passed = mul(crypten.stack([found, continues]).roll(reach, 1), continues)
            found, continues = add(found, passed[0]), passed[1]
        restored, _ = sort(add(origins.mul(2), found))
        return sub(restored, torch.arange(size) * 2)[skipped:]
