"""Fourier series, with nothing opened.

An angle is the sum of its shares, so a wave is a cosine and a sine that one party knows, each times
a number that the other knows. The products are only as long as their weights need.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from mpcpack.protocols.curves import WEIGHT_BITS, curves
from mpcpack.protocols.operations import Share
from mpcpack.protocols.two_party import gilboa
from mpcpack.protocols.two_party.gilboa import Term
from mpcpack.protocols.two_party.transfers import Transfers

_FINEST = 25  # fractional bits, beyond which the curves' own errors prevail
_SPARE_BITS = 5  # below the result's last, for the errors of all the products
_GUARD_BITS = 2  # more, for the rounding of each bit's term
_FLOAT_BITS = 50
_MOST_AT_ONCE = 1 << 15


class _Plan(NamedTuple):
    weights: np.ndarray  # a - i b for each wave a cos + b sin
    lengths: np.ndarray  # the bits of each cosine and sine
    terms: list[Term]
    ring_bits: int


def _waves(turns: np.ndarray, count: int) -> np.ndarray:
    return np.exp(2j * np.pi * turns)[None].repeat(count, axis=0).cumprod(axis=0)


@cache
def _plan(name: str, precision: int) -> _Plan:
    curve = curves()[name]
    weights = np.array(curve.weights) @ [[1], [-1j]] / 2**WEIGHT_BITS
    sizes = [math.isqrt(a * a + b * b).bit_length() - WEIGHT_BITS for a, b in curve.weights]
    lengths = (np.repeat(sizes, 2) + precision).clip(0)
    terms = [
        Term(row, length - 1 - place, row, precision + _GUARD_BITS - _FLOAT_BITS - place)
        for row, length in enumerate(lengths)
        for place in range(length)
    ]
    inside = _waves(np.linspace(curve.low, curve.high, 256) / curve.period, len(weights))
    largest = abs((weights * inside).real.sum(0) + curve.constant / 2**WEIGHT_BITS).max()
    whole_bits = math.frexp(1.1 * largest)[1] + 2  # what a truncation needs to spare
    return _Plan(weights, lengths[:, None], terms, precision + _GUARD_BITS + whole_bits)


def _parts(waves: np.ndarray) -> np.ndarray:
    return np.stack([waves.real, waves.imag], axis=1).reshape(-1, waves.shape[-1])


def series(
    transfers: Transfers, name: str, x: Share, bits: int, result_bits: int, factor: float
) -> tuple[Share, int]:
    """The curve times `factor`, and how many more fractional bits it has than `result_bits`."""
    link, curve, (mantissa, exponent) = transfers.link, curves()[name], math.frexp(factor)
    if abs(mantissa) == 0.5:
        mantissa, exponent = 2 * mantissa, exponent - 1
    precision = min(max(result_bits + exponent, 0) + _SPARE_BITS, _FINEST)
    plan, unit = _plan(name, precision), 2 ** (precision + _GUARD_BITS)
    turns = x.reshape(-1) * round(2.0 ** (64 - bits) / curve.period) / 2.0**64
    total = np.empty(x.size, np.int64)
    for start in range(0, x.size, _MOST_AT_ONCE):
        some = turns[start : start + _MOST_AT_ONCE]
        choosing, offering = (_waves(half, len(plan.weights)) for half in link.halves(some))
        # With n bits a number c from -1 to 1 is 2^-n - 1 plus its bits, which weigh 1, 1/2, ...
        steps = 2.0**plan.lengths
        choices = ((_parts(choosing) + 1) / 2 * steps).clip(0, steps - 1).astype(np.int64)
        factors = _parts((mantissa * plan.weights * offering).conj())
        values = (factors * 2**_FLOAT_BITS).astype(np.int64)
        shares = gilboa.products(transfers, plan.terms, choices, values, plan.ring_bits)[:, 0]
        rest = (factors * (1 / steps - 1)).sum(0) + mantissa * curve.constant / 2**WEIGHT_BITS
        offered = shares[1] + np.round(rest * unit).astype(np.int64)
        total[start : start + _MOST_AT_ONCE] = link.joined(shares[0], offered, len(some))
    spare = 64 - plan.ring_bits
    extra_bits = precision + _GUARD_BITS + spare - exponent - result_bits
    return total.reshape(x.shape) << spare, extra_bits
