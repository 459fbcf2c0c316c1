"""Sorting along the last axis."""

import numpy as np

from mpcpack import protocols
from mpcpack.protocols import sorting
from mpcpack.secret.steps import from_ring, ring_rows, step
from mpcpack.secret.values import Secret, differentiable


def sort(x: Secret, descending: bool, *, indices: bool) -> tuple[Secret, ...]:
    """The values in order, and where each came from. Equal values keep their order.

    Without the `indices` it takes half the comparisons.
    """
    shape, keep = x.shape, x.requires_grad
    permutation: sorting.Permutation

    @step("sort")
    def forward(x: Secret, sign: int) -> tuple[Secret, ...]:
        nonlocal permutation
        rows, bits = ring_rows(x)
        protocol = sorting.stable_sort if indices else sorting.sort
        keys, *places, permutation = protocol(protocols.current(), sign * rows.T, keep)
        return from_ring(sign * keys.T, shape, bits), *(from_ring(at.T, shape, 0) for at in places)

    @step("unsort")
    def backward(grad: Secret) -> Secret:
        rows, bits = ring_rows(grad)
        restored = permutation.undo(protocols.current(), rows.T[..., np.newaxis])
        return from_ring(restored.T, shape, bits)

    values, *places = forward(x, -1 if descending else 1)
    return differentiable(values, (x, backward)), *places
