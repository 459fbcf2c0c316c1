"""Exponentials, logarithms, roots and quotients over the whole range of the ring.

Each takes a share with `bits` fractional bits, and gives one with as many or with `result_bits`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from mpcpack.protocols.curves import curve_for, curves
from mpcpack.protocols.operations import LIMIT, Below, Operations, Share
from mpcpack.protocols.public_factors import scale

# A positive ring element under LIMIT, times 4^n for some n from 0 to _TOP, is a mantissa in [1, 4).
_TOP = 30
MANTISSA_BITS = 2 * _TOP
CURVE_BITS = 30  # all that a series is good for
_EXP_FLOOR = -20
_LOG_2 = 0.6931471805599453  # written out, since hosts must agree on every bit of it
_ONE = np.ones(1)


def look_up(rows: np.ndarray, whole: Any, table: Sequence[Any]) -> Share:
    """`whole` times table[0] under the first bound, and so on. `rows` are from `below`."""
    result = whole * table[-1]
    for row, (lower, upper) in zip(rows, pairwise(table), strict=True):
        result = result + row * (lower - upper)
    return result


class _Stage(NamedTuple):
    """One comparison in the search for n."""

    found: Below
    parts: Sequence[int]  # of n: under the first bound, and so on

    def choose(self, ops: Operations, entry: Callable[[int], Any]) -> Share:
        return look_up(self.found.bits, int(ops.is_first), list(map(entry, self.parts)))


def _steps(ops: Operations) -> tuple[int, ...]:
    """What each stage leaves of the 32 exponents to choose from."""
    return (8, 4, 2, 1) if ops.frugal else (4, 1)


def _start_search(ops: Operations, x: Share, *others: Share) -> tuple[Share, _Stage]:
    """x times the first power of 4. Zero and less count as one unit, and alone get all of _TOP."""
    parts = range(0, 32, _steps(ops)[0])[::-1]
    found = ops.below(x, [1, *(4 ** (_TOP + 1 - n) for n in parts[:-1])], *others, times_x=True)
    lifted = look_up(found.products[0], x, [0, *(4**n for n in parts)]) + found.bits[0] * 4**_TOP
    return lifted, _Stage(found, [_TOP, *parts])


def _finish_search(
    ops: Operations, x: Share, carried: Share | None = None, base: float = 1
) -> tuple[Share, Any, list[_Stage]]:
    """The mantissa, and `carried` times base^(the rest of n), scaled up so as to be whole."""
    stages = []
    for before, step in pairwise(_steps(ops)):
        parts = range(0, before, step)[::-1]
        bounds = [4 ** (_TOP + 1 - n) for n in parts[:-1]]
        found = ops.below(x, bounds, *([] if carried is None else [carried]), times_x=True)
        x = look_up(found.products[0], x, [4**n for n in parts])
        if carried is not None:
            table = [int(base ** (n if base > 1 else n - parts[0])) for n in parts]
            carried = look_up(found.products[1], carried, table)
        stages.append(_Stage(found, parts))
    return x, carried, stages


def log(ops: Operations, x: Share, bits: int, result_bits: int) -> Share:
    if result_bits < 12:  # each stage's rounding would show
        return ops.shift(log(ops, x, bits, 16), 16 - result_bits)
    lifted, first = _start_search(ops, x)
    mantissa, _, stages = _finish_search(ops, lifted)
    unit = _LOG_2 * 2**result_bits
    result = ops.series("log", mantissa, MANTISSA_BITS, result_bits)
    result += first.choose(ops, lambda n: round((MANTISSA_BITS - bits - 2 * n) * unit))
    return result - sum(stage.choose(ops, lambda n: round(2 * n * unit)) for stage in stages)


def root(ops: Operations, x: Share) -> Share:
    """The square root of a whole x, with CURVE_BITS fractional bits. Zero for zero and less."""
    lifted, first = _start_search(ops, x)
    power = first.choose(ops, lambda n: 0 if n == _TOP else 1 << first.parts[1] - n)
    mantissa, power, _ = _finish_search(ops, lifted, power, 1 / 2)  # 2^(_TOP + 1 - n)
    return ops.multiply(ops.series("sqrt", mantissa, MANTISSA_BITS, CURVE_BITS - 1), power)


def inverse_root(ops: Operations, x: Share, factor: float = 1) -> tuple[Share, int]:
    """factor / sqrt(x) for a whole x, and its fractional bits. The factor must be no secret."""
    lifted, first = _start_search(ops, x)
    mantissa, power, _ = _finish_search(ops, lifted, first.choose(ops, lambda n: 1 << n), 2)
    bits = CURVE_BITS + 1 - math.frexp(factor)[1]
    inverse = ops.series("rsqrt", mantissa, MANTISSA_BITS, bits, factor)
    return ops.multiply(inverse, power), bits + _TOP


def _times(ops: Operations, x: Share, factor: float) -> Share:
    return scale(ops, x, np.array([factor]), _ONE)


def sqrt(ops: Operations, x: Share, bits: int) -> Share:
    return _times(ops, root(ops, x), math.sqrt(2.0 ** (bits - 2 * CURVE_BITS)))


def rsqrt(ops: Operations, x: Share, bits: int) -> Share:
    inverse, inverse_bits = inverse_root(ops, x)
    return _times(ops, inverse, math.sqrt(2.0 ** (3 * bits - 2 * inverse_bits)))


def divide(ops: Operations, a: np.ndarray, b: Share, a_bits: int, b_bits: int, bits: int) -> Share:
    """a / b, or zero where b is. `a` may be a public float64, which then has no fractional bits.

    The first stage of the search leaves 1 / b open by a factor of 2^spread. `a` is scaled by the
    least that 1 / b can be, with guard bits where those fit, and then meets the rest of 1 / b.
    """
    signs = ops.below(b, times_x=True)
    sign = ops.plus(-2 * signs.bits[0], 1)
    lifted, first = _start_search(ops, b - 2 * signs.products[0][0], sign)
    spread = 2 * _steps(ops)[0]
    most = spread + (2 if ops.frugal else 4)
    least = [2 * n - 62 + bits + b_bits - a_bits for n in first.parts[1:]]

    if a.dtype == np.float64:
        guards = [np.clip(61 - np.frexp(a)[1].astype(np.int64) - e, 0, most) for e in least]
        table = [np.rint(np.ldexp(a, e + guard)) for e, guard in zip(least, guards, strict=True)]
        table = [each.clip(-LIMIT, LIMIT).astype(np.int64) for each in table]
        scaled = look_up(first.found.products[1], sign, [0, *table])
    else:  # `a` itself is exact, so it needs no guard bits unless it is scaled down
        guards = [min(max(-e, 0), most) for e in least]
        shift = min(-least[-1] - guards[-1], 62)
        table = [int(2.0 ** min(e + g + shift, 61)) for e, g in zip(least, guards, strict=True)]
        power = look_up(first.found.products[1], sign, [0, *table])
        scaled = ops.multiply(a, power, shift, wide=True)
    unguarded = look_up(first.found.bits, int(ops.is_first), [0, *(1 << most - g for g in guards)])

    fits = unguarded.shape == b.shape  # or else a public `a` has broadcast it
    carried = unguarded if fits else np.full(b.shape, ops.is_first, np.int64)
    mantissa, carried, _ = _finish_search(ops, lifted, carried, 4)
    rest = _over_mantissa(ops, carried, mantissa, 63 - most - spread)
    rest = rest if fits else ops.multiply(rest, unguarded)
    return ops.multiply(scaled, rest, 61 - spread, wide=True)


def _over_mantissa(ops: Operations, whole: Share, mantissa: Share, bits: int) -> Share:
    """whole / mantissa. One step of Newton's doubles the series' digits, where that is cheap."""
    if ops.frugal:
        return ops.multiply(whole, ops.series("reciprocal", mantissa, MANTISSA_BITS, bits))
    guess = ops.series("reciprocal_fine", mantissa, MANTISSA_BITS, CURVE_BITS)
    both = ops.multiply(np.stack([mantissa, whole << bits]), guess, CURVE_BITS, wide=True)
    return ops.multiply(both[1], ops.plus(-both[0], 2 << MANTISSA_BITS), MANTISSA_BITS, wide=True)


def _square_root_of_exp(ops: Operations, x: Share, bits: int) -> Share:
    """e^(x / 2) with CURVE_BITS fractional bits, for x from _EXP_FLOOR to 0. Noise elsewhere."""
    fourth_root = ops.series("exp", x, bits + 2, CURVE_BITS)
    return ops.multiply(fourth_root, fourth_root, CURVE_BITS)


def decay(ops: Operations, x: Share, bits: int, result_bits: int) -> Share:
    """e^x for x <= 0, and exactly zero far out, where masked scores lie."""
    half = _square_root_of_exp(ops, x, bits)
    power = ops.multiply(half, half, 2 * CURVE_BITS - result_bits)
    return power - ops.below(x, [_EXP_FLOOR << bits], power).products[0][0]


def exp(ops: Operations, x: Share, bits: int) -> Share:
    """e^x = 2^k e^(x - k log 2), with k one of four that divide the ring's range among them.

    What does not fit becomes LIMIT, which is out of range and so is noticed.
    """
    tops, fine = [min(62 - bits, 61) * third // 3 for third in range(4)], max(bits, 32)
    bounds = [_EXP_FLOOR << bits, *(math.floor(k * _LOG_2 * 2**bits) + 1 for k in tops)]
    found, one = ops.below(x, bounds, times_x=True), int(ops.is_first)
    inside = found.products[0][-1] - found.products[0][0]
    offsets = look_up(found.bits, one, [0, *(round(k * _LOG_2 * 2**fine) for k in tops), 0])
    half = _square_root_of_exp(ops, (inside << fine - bits) - offsets, fine)
    power = look_up(found.bits, one, [0, *(1 << k for k in tops), 0])
    result = ops.multiply(ops.multiply(half, half), power, 2 * CURVE_BITS - bits, wide=True)
    return result + ops.plus(-found.bits[-1], 1) * LIMIT


def wave(ops: Operations, x: Share, bits: int, name: str) -> Share:
    """The "sin" or "cos" of x."""
    if (fine := curve_for(name, bits)) == name:
        return ops.series(name, x, bits, bits)
    # A series takes its angle by a whole multiplier, which has too few digits here.
    return ops.series(fine, _times(ops, x, 2.0 ** (32 - bits) / math.tau), 32, bits)


def piecewise(
    ops: Operations, x: Share, bits: int, name: str, left: int, right: int | None, speed: int
) -> Share:
    """A curve at 2^speed x, and a constant on each side of its interval. A `right` of None is x.

    A `speed` of 1 also doubles the curve, which makes tanh + 1 of the sigmoid.
    """
    curve, unit = curves()[name := curve_for(name, bits)], 2 ** (bits - speed)
    inner = ops.series(name, x, bits - speed, bits + speed)
    bounds = [math.ceil(curve.low * unit), math.floor(curve.high * unit) + 1]
    found = ops.below(x, bounds, inner, times_x=right is None)
    result = found.products[-1][1] - found.products[-1][0]
    if right is None:
        result += x - found.products[0][1]
    elif right:
        result += ops.plus(-found.bits[1], 1) * (right << bits)
    return result + found.bits[0] * (left << bits) if left else result
