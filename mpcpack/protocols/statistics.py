"""Maxima, softmax and sums of squares, over the last axis."""

import math

import numpy as np

from mpcpack.protocols import powers
from mpcpack.protocols.operations import Operations
from mpcpack.protocols.public_factors import scale

_TERM_BITS = 30  # of a softmax's exponentials
_GUARD_BITS = 4


def _tournament(ops: Operations, *rows: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each array where the first has its first maximum, and each round's "the right one won"."""
    # With the contested axis first, neighbours are long runs of memory.
    alive, wins = [np.ascontiguousarray(np.moveaxis(row, -1, 0)) for row in rows], []
    while (size := len(alive[0])) > 1:
        gaps = [row[: size - 1 : 2] - row[1::2] for row in alive]
        found = ops.below(gaps[0], (0,), *gaps[1:], times_x=True)
        alive = [row[::2].copy() for row in alive]
        for row, gap in zip(alive, found.products, strict=True):
            row[: size // 2] -= gap[0]
        wins.append(found.bits[0])
    return [row[0] for row in alive], wins


def tournament(ops: Operations, x: np.ndarray) -> list[np.ndarray]:
    """The maximum, and then each round's wins."""
    [peak], wins = _tournament(ops, x)
    return [peak, *wins]


def largest_and_label(ops: Operations, x: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    return _tournament(ops, x, labels)[0]


def place_of(ops: Operations, rows: int, *wins: np.ndarray) -> np.ndarray:
    """The winner's one-hot code, from following the wins back down the tree."""
    place = np.full((1, rows), ops.is_first, np.int64)
    for won in reversed(wins):
        pairs = len(won)
        right = won if won is wins[-1] else ops.multiply(place[:pairs], won)
        wider = np.empty((len(place) + pairs, rows), np.int64)
        wider[::2], wider[1::2] = place, right
        wider[: 2 * pairs : 2] -= right
        place = wider
    return place.T


def largest_and_place(ops: Operations, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    peak, *wins = tournament(ops, x)
    return peak, place_of(ops, len(x), *wins)


def _exponentials(ops: Operations, x: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    peak = tournament(ops, x)[0][..., None]
    return peak, powers.decay(ops, x - peak, bits, _TERM_BITS)


def softmax(ops: Operations, x: np.ndarray, bits: int) -> np.ndarray:
    _, terms = _exponentials(ops, x, bits)
    sums = terms.sum(-1, keepdims=True)
    # A sum lies between 1 and the row's length, so one comparison finds its exponent.
    most = max(((x.shape[-1] - 1).bit_length() - 1) // 2, 1)
    bounds = [4**exponent << _TERM_BITS for exponent in range(1, most + 1)]
    found = ops.below(sums, bounds, times_x=True)
    table = [4 ** (most - exponent) for exponent in range(most + 1)]
    mantissa = powers.look_up(found.products[0], sums, table)
    inverse = ops.series("reciprocal", mantissa, _TERM_BITS + 2 * most, _TERM_BITS)
    inverse = ops.multiply(inverse, powers.look_up(found.bits, ops.is_first, table), 2 * most)
    return ops.multiply(terms, inverse, 2 * _TERM_BITS - bits)


def log_sum_exp(ops: Operations, x: np.ndarray, bits: int) -> np.ndarray:
    peak, terms = _exponentials(ops, x, bits)
    return peak + powers.log(ops, terms.sum(-1, keepdims=True), _TERM_BITS, bits)


def _squares(ops: Operations, x: np.ndarray) -> tuple[np.ndarray, int]:
    """With x = h 2^cut + l, the exact sums of h h, h l and l l in a new first axis, and the cut."""
    cut = min(20, (61 - x.shape[-1].bit_length()) // 2)
    high = ops.shift(x, cut)
    limbs = np.stack([high, x - (high << cut)], -2)
    sums = ops.multiply(limbs, limbs, op="gram")
    return np.stack([sums[..., 0, :1], sums[..., 0, 1:], sums[..., 1, 1:]]), cut


def mean_square(ops: Operations, x: np.ndarray, bits: int, divisor: float) -> np.ndarray:
    sums, cut = _squares(ops, x)
    places = np.array([2 * cut, cut + 1, 0]).reshape(3, *[1] * x.ndim) + _GUARD_BITS - bits
    parts = scale(ops, sums, 2.0**places, np.array([divisor], np.float64))
    return ops.shift(parts.sum(0), _GUARD_BITS)


def unit_rms(
    ops: Operations, x: np.ndarray, bits: int, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """x / sqrt(mean(x^2) + epsilon), and what x was multiplied by.

    The sum of squares is exact if it fits the ring, and otherwise loses the low limb's bits.
    """
    count = x.shape[-1]
    (high, cross, low), cut = _squares(ops, x)
    padding = round(count * epsilon * 4**bits)
    exact = ops.plus((high << 2 * cut) + (cross << cut + 1) + low, padding % (1 << 62))
    carries = ops.truncate(np.stack([cross, low]), cut - 1, 2 * cut)
    rough = ops.plus(high + carries[0][0] + carries[1][1], padding >> 2 * cut)
    found = ops.below(rough, [1 << 59 - 2 * cut], exact - rough)
    fits, squares = found.bits[0], rough + found.products[0][0]

    root, factor, gain_bits = powers.inverse_root(ops, squares, math.sqrt(count))
    gain = ops.multiply(root, factor)
    lowered = ops.shift(gain, cut)
    gain = lowered + ops.multiply(fits, gain - lowered)
    return ops.multiply(x, gain, gain_bits - bits), ops.shift(gain, gain_bits - 2 * bits)
