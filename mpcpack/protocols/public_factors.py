"""Products with public fractions, to within a unit wherever the result fits.

The share is widened, multiplied by 64 fractional bits of the factor, and rounded. No step depends
on the factor, so a dealer learns nothing of it.
"""

from typing import Any

import numpy as np

from mpcpack.protocols.operations import Operations, Share
from mpcpack.protocols.ring import bilinear, result_shape
from mpcpack.protocols.wide_ring import Wide, times, times_digits

_DIGIT = 2.0**32
# In a model, a matrix of so many entries, one of them so large, keeps 32 fractional bits.
_LAYER_SIZE, _LAYER_WEIGHT = 256, 2.0**-8


def scale(ops: Operations, x: Share, factor: np.ndarray, divisor: np.ndarray) -> Share:
    """x * factor / divisor for public float64s. Whole ratios take no round."""
    size = np.abs(divisor)
    whole, rest = np.divmod(np.abs(factor), size)
    sign = (np.sign(factor) * np.sign(divisor)).astype(np.int64)
    if not rest.any():
        result = x * (sign * whole.astype(np.int64))
        ops.pretend(_widen_and_round, x, result)
        return result
    upper, rest = np.divmod(rest * _DIGIT, size)
    fraction = (upper.astype(np.int64) << 32) + np.rint(rest / size * _DIGIT).astype(np.int64)
    result = ops.round(times(ops.widen(x), Wide(fraction, whole.astype(np.int64))))
    return result if (sign > 0).all() else result * sign


def multiply_public(
    ops: Operations, x: Share, weights: np.ndarray, op: str, options: dict[str, Any]
) -> Share:
    """A matmul or convolution with the public float64 `weights`. Whole ones take no round."""
    whole = np.rint(weights)
    if not (rest := weights - whole).any():
        result = bilinear(op, x, whole.astype(np.int64), options)
        ops.pretend(_widen_and_round, x, result)
        return result
    zeros = np.zeros(result_shape(op, x, whole.astype(np.int64), options), np.int64)
    total = Wide(zeros, bilinear(op, x, whole.astype(np.int64), options) if whole.any() else zeros)
    is_layer = ops.narrow_layers and weights.size >= _LAYER_SIZE
    wide = ops.widen(x)
    for place in (32,) if is_layer and np.abs(weights).max() >= _LAYER_WEIGHT else (32, 0):
        rest *= _DIGIT
        rest -= (digits := np.rint(rest))
        if digits.any():
            part = times_digits(op, wide, digits.astype(np.int64), 31, 64 - place, options)
            total = total.plus(part.up(place))
    return ops.round(total)


def _widen_and_round(ops: Operations, x: Share, result: Share) -> None:
    ops.widen(x)
    ops.round(Wide(result, result))
