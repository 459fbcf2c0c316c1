"""Products with public fractions, which keep their digits however small they are."""

import math
from typing import Any

import numpy as np

from mpcpack.protocols.operations import Operations
from mpcpack.protocols.ring import bilinear

_HALF = 16
_LIMB = 21
_FRACTION = 39  # of a factor that meets a limb: three such products add up to less than LIMIT


def scale(ops: Operations, x: np.ndarray, factor: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    """x * factor / divisor for public float64s, to within one unit, wherever the result fits.

    x is cut into three limbs. Each meets the whole part of its factor exactly, and the fractions
    are truncated together.
    """
    middle, high = ops.truncate(x, _LIMB, 2 * _LIMB)
    limbs = x - (middle << _LIMB), middle - (high << _LIMB), high
    sign = (np.sign(factor) * np.sign(divisor)).astype(np.int64)
    rest, divisor = np.abs(factor), np.abs(divisor)
    exact: Any = 0
    fractions: Any = 0
    for upper, limb in zip((x, middle, high), limbs, strict=True):
        whole, rest = np.divmod(rest, divisor)
        exact += upper * (sign * whole.astype(np.int64))
        fractions += limb * (sign * np.round(rest / divisor * 2.0**_FRACTION).astype(np.int64))
        rest = rest * 2.0**_LIMB
    return exact + ops.shift(fractions, _FRACTION)


def multiply_public(
    ops: Operations, x: np.ndarray, weights: np.ndarray, op: str, options: dict[str, Any]
) -> np.ndarray:
    """A matmul or convolution with 32 bits of the public float64 `weights`, in two halves."""
    largest = np.abs(weights).max(initial=0)
    shift = _HALF - max(min(math.frexp(largest)[1], 0), -2 * _HALF)
    high = np.round(scaled := weights * 2.0**shift)
    low = np.round((scaled - high) * 2.0**_HALF)
    result = bilinear(op, x, high.astype(np.int64), options)
    if not low.any():
        return ops.shift(result, shift)
    rest = bilinear(op, x, low.astype(np.int64), options)
    return ops.as_one(_join_halves, result, rest, shift)


def _join_halves(ops: Operations, high: np.ndarray, low: np.ndarray, shift: int) -> np.ndarray:
    return ops.shift(high + ops.shift(low, _HALF), shift)
