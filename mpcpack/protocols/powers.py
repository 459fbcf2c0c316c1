"""Exponentials, logarithms, roots and quotients over the whole range of the ring.

Each takes a share with `bits` fractional bits, and gives one with as many unless it says otherwise.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mpcpack.protocols.curves import curves
from mpcpack.protocols.operations import Operations

# A positive ring element under 4^30 is m * 4^(6 k + j), with m from 1 to 4, k under 5, j under 6.
_COARSE, _FINE = range(0, 30, 6), range(6)
MANTISSA_BITS = 58
_EXP_FLOOR = -20


def look_up(rows: np.ndarray, whole: Any, table: Sequence[Any]) -> np.ndarray:
    """`whole` times table[0] under the first bound, and so on. `rows` are from `below`."""
    result = whole * table[-1]
    for row, (lower, upper) in zip(rows, pairwise(table), strict=True):
        result = result + row * (lower - upper)
    return result


class Scientific(NamedTuple):
    mantissa: np.ndarray
    coarse: np.ndarray  # whether it is under 1, and under each further power of 4^6
    fine: np.ndarray
    factor: Any


def scientific(
    ops: Operations, x: np.ndarray, coarse: Sequence[int] = (), fine: Sequence[int] = ()
) -> Scientific:
    """Finds the exponent in two comparisons. Zero and less have a mantissa of 1.

    The factor is coarse[1 + k] * fine[j], with coarse[0] for zero and less.
    """
    one = int(ops.is_first)
    first = ops.below(x, [4**exponent for exponent in _COARSE], times_x=True)
    lifted = look_up(first.products[0], x, [0, *(4 ** (24 - k) for k in _COARSE)])
    lifted += first.bits[0] * 4**24
    carried = [look_up(first.bits, one, coarse)] if coarse else []
    second = ops.below(lifted, [4 ** (24 + j) for j in _FINE[1:]], *carried, times_x=True)
    mantissa = look_up(second.products[0], lifted, [4 ** (5 - j) for j in _FINE])
    factor = look_up(second.products[1], carried[0], fine) if coarse else None
    return Scientific(mantissa, first.bits, second.bits, factor)


def _even(x: np.ndarray, bits: int) -> tuple[np.ndarray, int]:
    return (x * 2, bits + 1) if bits % 2 else (x, bits)


def log(ops: Operations, x: np.ndarray, bits: int, result_bits: int) -> np.ndarray:
    number, one, unit = scientific(ops, x), int(ops.is_first), math.log(2) * 2**result_bits
    result = ops.series("log", number.mantissa, MANTISSA_BITS, result_bits)
    result += look_up(number.coarse, one, [round((2 * k - bits) * unit) for k in (0, *_COARSE)])
    return result + look_up(number.fine, one, [round(2 * j * unit) for j in _FINE])


def sqrt(ops: Operations, x: np.ndarray, bits: int) -> np.ndarray:
    x, even = _even(x, bits)
    number = scientific(ops, x, [0, *(2**k for k in _COARSE)], [2**j for j in _FINE])
    root = ops.series("sqrt", number.mantissa, MANTISSA_BITS, 30)
    return ops.multiply(root, number.factor, 30 + even // 2 - bits)


def inverse_root(
    ops: Operations, x: np.ndarray, factor: float
) -> tuple[np.ndarray, np.ndarray, int]:
    """Two shares whose product is factor / sqrt(x) for a whole x, and its fractional bits."""
    coarse, fine = [2 ** (24 - k) for k in (0, *_COARSE)], [2 ** (5 - j) for j in _FINE]
    number, bits = scientific(ops, x, coarse, fine), 31 - math.frexp(factor)[1]
    root = ops.series("rsqrt", number.mantissa, MANTISSA_BITS, bits, factor)
    return root, number.factor, bits + 29


def rsqrt(ops: Operations, x: np.ndarray, bits: int, factor: float) -> np.ndarray:
    x, even = _even(x, bits)
    root, scale, product_bits = inverse_root(ops, x, factor)
    return ops.multiply(root, scale, product_bits - even // 2 - bits)


def divide(
    ops: Operations, a: np.ndarray, b: np.ndarray, a_bits: int, b_bits: int, bits: int
) -> np.ndarray:
    """a / b, or zero where b is. `a` may be a public float64, which then has no fractional bits.

    Both are first scaled by b's coarse exponent, so that nothing is much larger than the quotient.
    """
    signs = ops.below(b, times_x=True)
    sign = ops.plus(-2 * signs.bits[0], 1)
    number = scientific(ops, b - 2 * signs.products[0][0])
    fine = look_up(number.fine, int(ops.is_first), [4 ** (5 - j) for j in _FINE])
    inverse = ops.series("reciprocal", number.mantissa, MANTISSA_BITS, 24)
    inverse = ops.multiply(inverse, ops.multiply(fine, sign))  # it has 34 fractional bits

    guarded = bits + 2
    shifts = [2 * k - guarded + a_bits - b_bits for k in _COARSE]
    chosen = np.diff(number.coarse, axis=0, append=np.full_like(b[None], ops.is_first))
    scaled: Any
    if a.dtype == np.float64:
        limbs = [np.round(a * 2.0**-shift).clip(-(2.0**62), 2.0**62) for shift in shifts]
        scaled = sum(one * limb.astype(np.int64) for one, limb in zip(chosen, limbs, strict=True))
    else:
        down = [min(shift, 62) for shift in shifts if shift > 0]
        ups = len(shifts) - len(down)
        up = sum((one << -shift for one, shift in zip(chosen[:ups], shifts, strict=False)), 0 * b)
        left = np.stack([a, *(ops.truncate(a, *down) if down else ())], -1)
        right = np.stack([up, *chosen[ups:]], -1)
        scaled = ops.multiply(left[..., None, :], right[..., None, :], op="gram")[..., 0, 0]

    high = ops.shift(scaled, 27)
    parts = ops.multiply(np.stack([high, scaled - (high << 27)], -1), inverse[..., None])
    return ops.shift(parts[..., 0] + ops.shift(parts[..., 1], 27), 34 - 27 + 2)


def _exponential(
    ops: Operations, x: np.ndarray, bits: int, top: int, squarings: int, result_bits: int
) -> np.ndarray:
    """e^x up to `top`, as a power of a root. Noise above it, and far below."""

    def room(stage: int) -> int:  # the fractional bits of a root whose square must fit
        if stage == squarings:
            return result_bits
        return min(int(61.9 - top * 2.0 ** (stage + 1 - squarings) / math.log(2)) // 2, 30)

    lowered, factor = ops.plus(x, -top << bits), math.exp(top / 2**squarings)
    root = ops.series("exp", lowered, bits + squarings, room(0), factor)
    for stage in range(squarings):
        root = ops.multiply(root, root, 2 * room(stage) - room(stage + 1))
    return root


def decay(ops: Operations, x: np.ndarray, bits: int, result_bits: int) -> np.ndarray:
    """e^x for x <= 0, and exactly zero far out, where masked scores lie."""
    power = _exponential(ops, x, bits, 0, 2, result_bits)
    return power - ops.below(x, [_EXP_FLOOR << bits], power).products[0][0]


def exp(ops: Operations, x: np.ndarray, bits: int) -> np.ndarray:
    """It saturates at e^20, or where a product would overflow."""
    top = max(min(int((62 - 2 * bits) * math.log(2)), 20), 0)
    power = _exponential(ops, x, bits, top, 3, bits)
    found = ops.below(x, [_EXP_FLOOR << bits, (top << bits) + 1], power)
    beyond = ops.plus(-found.bits[1], 1)
    return found.products[0][1] - found.products[0][0] + beyond * round(math.exp(top) * 2**bits)


def piecewise(
    ops: Operations, x: np.ndarray, bits: int, name: str, left: int, right: int | None, speed: int
) -> np.ndarray:
    """A curve at 2^speed x, and a constant on each side of its interval. A `right` of None is x.

    A `speed` of 1 also doubles the curve, which makes tanh + 1 of the sigmoid.
    """
    curve, unit = curves()[name], 2 ** (bits - speed)
    inner = ops.series(name, x, bits - speed, bits + speed)
    bounds = [math.ceil(curve.low * unit), math.floor(curve.high * unit)]
    found = ops.below(x, bounds, inner, times_x=right is None)
    result = found.products[-1][1] - found.products[-1][0]
    if right is None:
        result += x - found.products[0][1]
    elif right:
        result += ops.plus(-found.bits[1], 1) * (right << bits)
    return result + found.bits[0] * (left << bits) if left else result
