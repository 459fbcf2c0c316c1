"""Exponentials, logarithms, roots and quotients over the whole range of the ring.

Each takes a share with `bits` fractional bits, and gives one with as many unless it says otherwise.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mpcpack.engine.native.comparison import below
from mpcpack.engine.native.party import Party
from mpcpack.engine.native.products import multiply, truncate, truncations
from mpcpack.engine.native.waves import curves, series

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
    party: Party, x: np.ndarray, coarse: Sequence[int] = (), fine: Sequence[int] = ()
) -> Scientific:
    """Finds the exponent in two comparisons. Zero and less have a mantissa of 1.

    The factor is coarse[1 + k] * fine[j], with coarse[0] for zero and less.
    """
    one = int(party.is_first)
    first = below(party, x, [4**exponent for exponent in _COARSE], times_x=True)
    lifted = look_up(first.products[0], x, [0, *(4 ** (24 - k) for k in _COARSE)])
    lifted += first.bits[0] * 4**24
    carried = [look_up(first.bits, one, coarse)] if coarse else []
    second = below(party, lifted, [4 ** (24 + j) for j in _FINE[1:]], *carried, times_x=True)
    mantissa = look_up(second.products[0], lifted, [4 ** (5 - j) for j in _FINE])
    factor = look_up(second.products[1], carried[0], fine) if coarse else None
    return Scientific(mantissa, first.bits, second.bits, factor)


def _even(x: np.ndarray, bits: int) -> tuple[np.ndarray, int]:
    return (x * 2, bits + 1) if bits % 2 else (x, bits)


def log(party: Party, x: np.ndarray, bits: int, result_bits: int) -> np.ndarray:
    number, one, unit = scientific(party, x), int(party.is_first), math.log(2) * 2**result_bits
    result = series(party, "log", number.mantissa, MANTISSA_BITS, result_bits)
    result += look_up(number.coarse, one, [round((2 * k - bits) * unit) for k in (0, *_COARSE)])
    return result + look_up(number.fine, one, [round(2 * j * unit) for j in _FINE])


def sqrt(party: Party, x: np.ndarray, bits: int) -> np.ndarray:
    x, even = _even(x, bits)
    number = scientific(party, x, [0, *(2**k for k in _COARSE)], [2**j for j in _FINE])
    root = series(party, "sqrt", number.mantissa, MANTISSA_BITS, 30)
    return multiply(party, root, number.factor, 30 + even // 2 - bits)


def inverse_root(party: Party, x: np.ndarray, factor: float) -> tuple[np.ndarray, np.ndarray, int]:
    """Two shares whose product is factor / sqrt(x) for a whole x, and its fractional bits."""
    coarse, fine = [2 ** (24 - k) for k in (0, *_COARSE)], [2 ** (5 - j) for j in _FINE]
    number, bits = scientific(party, x, coarse, fine), 31 - math.frexp(factor)[1]
    root = series(party, "rsqrt", number.mantissa, MANTISSA_BITS, bits, factor)
    return root, number.factor, bits + 29


def rsqrt(party: Party, x: np.ndarray, bits: int, factor: float) -> np.ndarray:
    x, even = _even(x, bits)
    root, scale, product_bits = inverse_root(party, x, factor)
    return multiply(party, root, scale, product_bits - even // 2 - bits)


def divide(
    party: Party, a: np.ndarray, b: np.ndarray, a_bits: int, b_bits: int, bits: int
) -> np.ndarray:
    """a / b, or zero where b is. `a` may be a public float64, which then has no fractional bits.

    Both are first scaled by b's coarse exponent, so that nothing is much larger than the quotient.
    """
    signs = below(party, b, times_x=True)
    sign = party.plus(-2 * signs.bits[0], 1)
    number = scientific(party, b - 2 * signs.products[0][0])
    fine = look_up(number.fine, int(party.is_first), [4 ** (5 - j) for j in _FINE])
    inverse = series(party, "reciprocal", number.mantissa, MANTISSA_BITS, 24)
    inverse = multiply(party, inverse, multiply(party, fine, sign))  # it has 34 fractional bits

    guarded = bits + 2
    shifts = [2 * k - guarded + a_bits - b_bits for k in _COARSE]
    chosen = np.diff(number.coarse, axis=0, append=np.full_like(b[None], party.is_first))
    scaled: Any
    if a.dtype == np.float64:
        limbs = [np.round(a * 2.0**-shift).clip(-(2.0**62), 2.0**62) for shift in shifts]
        scaled = sum(one * limb.astype(np.int64) for one, limb in zip(chosen, limbs, strict=True))
    else:
        down = [min(shift, 62) for shift in shifts if shift > 0]
        ups = len(shifts) - len(down)
        up = sum((one << -shift for one, shift in zip(chosen[:ups], shifts, strict=False)), 0 * b)
        left = np.stack([a, *(truncations(party, a, *down) if down else ())], -1)
        right = np.stack([up, *chosen[ups:]], -1)
        scaled = multiply(party, left[..., None, :], right[..., None, :], op="gram")[..., 0, 0]

    high = truncate(party, scaled, 27)
    parts = multiply(party, np.stack([high, scaled - (high << 27)], -1), inverse[..., None])
    return truncate(party, parts[..., 0] + truncate(party, parts[..., 1], 27), 34 - 27 + 2)


def _exponential(
    party: Party, x: np.ndarray, bits: int, top: int, squarings: int, result_bits: int
) -> np.ndarray:
    """e^x up to `top`, as a power of a root. Noise above it, and far below."""

    def room(stage: int) -> int:  # the fractional bits of a root whose square must fit
        if stage == squarings:
            return result_bits
        return min(int(61.9 - top * 2.0 ** (stage + 1 - squarings) / math.log(2)) // 2, 30)

    lowered, factor = party.plus(x, -top << bits), math.exp(top / 2**squarings)
    root = series(party, "exp", lowered, bits + squarings, room(0), factor)
    for stage in range(squarings):
        root = multiply(party, root, root, 2 * room(stage) - room(stage + 1))
    return root


def decay(party: Party, x: np.ndarray, bits: int, result_bits: int) -> np.ndarray:
    """e^x for x <= 0, and exactly zero far out, where masked scores lie."""
    power = _exponential(party, x, bits, 0, 2, result_bits)
    return power - below(party, x, [_EXP_FLOOR << bits], power).products[0][0]


def exp(party: Party, x: np.ndarray, bits: int) -> np.ndarray:
    """It saturates at e^20, or where a product would overflow."""
    top = max(min(int((62 - 2 * bits) * math.log(2)), 20), 0)
    power = _exponential(party, x, bits, top, 3, bits)
    found = below(party, x, [_EXP_FLOOR << bits, (top << bits) + 1], power)
    beyond = party.plus(-found.bits[1], 1)
    return found.products[0][1] - found.products[0][0] + beyond * round(math.exp(top) * 2**bits)


def piecewise(
    party: Party, x: np.ndarray, bits: int, name: str, left: int, right: int | None, speed: int
) -> np.ndarray:
    """A curve at 2^speed x, and a constant on each side of its interval. A `right` of None is x.

    A `speed` of 1 also doubles the curve, which makes tanh + 1 of the sigmoid.
    """
    curve, unit = curves()[name], 2 ** (bits - speed)
    inner = series(party, name, x, bits - speed, bits + speed)
    bounds = [math.ceil(curve.low * unit), math.floor(curve.high * unit)]
    found = below(party, x, bounds, inner, times_x=right is None)
    result = found.products[-1][1] - found.products[-1][0]
    if right is None:
        result += x - found.products[0][1]
    elif right:
        result += party.plus(-found.bits[1], 1) * (right << bits)
    return result + found.bits[0] * (left << bits) if left else result
