"""Maxima, softmax and sums of squares, over the last axis."""

import math

import numpy as np

from mpcpack.engine.native import powers
from mpcpack.engine.native.comparison import below
from mpcpack.engine.native.party import Party
from mpcpack.engine.native.products import multiply, scale, truncate, truncations
from mpcpack.engine.native.waves import series

_TERM_BITS = 30  # of a softmax's exponentials
_GUARD_BITS = 4


def _tournament(party: Party, *rows: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Each array where the first has its first maximum, and each round's "the right one won"."""
    # With the contested axis first, neighbours are long runs of memory.
    alive, wins = [np.ascontiguousarray(np.moveaxis(row, -1, 0)) for row in rows], []
    while (size := len(alive[0])) > 1:
        gaps = [row[: size - 1 : 2] - row[1::2] for row in alive]
        found = below(party, gaps[0], (0,), *gaps[1:], times_x=True)
        alive = [row[::2].copy() for row in alive]
        for row, gap in zip(alive, found.products, strict=True):
            row[: size // 2] -= gap[0]
        wins.append(found.bits[0])
    return [row[0] for row in alive], wins


def tournament(party: Party, x: np.ndarray) -> list[np.ndarray]:
    """The maximum, and then each round's wins."""
    [peak], wins = _tournament(party, x)
    return [peak, *wins]


def largest_and_label(party: Party, x: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    return _tournament(party, x, labels)[0]


def place_of(party: Party, rows: int, *wins: np.ndarray) -> np.ndarray:
    """The winner's one-hot code, from following the wins back down the tree."""
    place = np.full((1, rows), party.is_first, np.int64)
    for won in reversed(wins):
        pairs = len(won)
        right = won if won is wins[-1] else multiply(party, place[:pairs], won)
        wider = np.empty((len(place) + pairs, rows), np.int64)
        wider[::2], wider[1::2] = place, right
        wider[: 2 * pairs : 2] -= right
        place = wider
    return place.T


def largest_and_place(party: Party, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    peak, *wins = tournament(party, x)
    return peak, place_of(party, len(x), *wins)


def _exponentials(party: Party, x: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    peak = tournament(party, x)[0][..., None]
    return peak, powers.decay(party, x - peak, bits, _TERM_BITS)


def softmax(party: Party, x: np.ndarray, bits: int) -> np.ndarray:
    _, terms = _exponentials(party, x, bits)
    sums = terms.sum(-1, keepdims=True)
    # A sum lies between 1 and the row's length, so one comparison finds its exponent.
    most = max(((x.shape[-1] - 1).bit_length() - 1) // 2, 1)
    bounds = [4**exponent << _TERM_BITS for exponent in range(1, most + 1)]
    found = below(party, sums, bounds, times_x=True)
    table = [4 ** (most - exponent) for exponent in range(most + 1)]
    mantissa = powers.look_up(found.products[0], sums, table)
    inverse = series(party, "reciprocal", mantissa, _TERM_BITS + 2 * most, _TERM_BITS)
    inverse = multiply(party, inverse, powers.look_up(found.bits, party.is_first, table), 2 * most)
    return multiply(party, terms, inverse, 2 * _TERM_BITS - bits)


def log_sum_exp(party: Party, x: np.ndarray, bits: int) -> np.ndarray:
    peak, terms = _exponentials(party, x, bits)
    return peak + powers.log(party, terms.sum(-1, keepdims=True), _TERM_BITS, bits)


def _squares(party: Party, x: np.ndarray) -> tuple[np.ndarray, int]:
    """With x = h 2^cut + l, the exact sums of h h, h l and l l in a new first axis, and the cut."""
    cut = min(20, (61 - x.shape[-1].bit_length()) // 2)
    high = truncate(party, x, cut)
    limbs = np.stack([high, x - (high << cut)], -2)
    sums = multiply(party, limbs, limbs, op="gram")
    return np.stack([sums[..., 0, :1], sums[..., 0, 1:], sums[..., 1, 1:]]), cut


def mean_square(party: Party, x: np.ndarray, bits: int, divisor: float) -> np.ndarray:
    sums, cut = _squares(party, x)
    places = np.array([2 * cut, cut + 1, 0]).reshape(3, *[1] * x.ndim) + _GUARD_BITS - bits
    parts = scale(party, sums, 2.0**places, np.array([divisor], np.float64))
    return truncate(party, parts.sum(0), _GUARD_BITS)


def unit_rms(
    party: Party, x: np.ndarray, bits: int, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """x / sqrt(mean(x^2) + epsilon), and what x was multiplied by.

    The sum of squares is exact if it fits the ring, and otherwise loses the low limb's bits.
    """
    count = x.shape[-1]
    (high, cross, low), cut = _squares(party, x)
    padding = round(count * epsilon * 4**bits)
    exact = party.plus((high << 2 * cut) + (cross << cut + 1) + low, padding % (1 << 62))
    carries = truncations(party, np.stack([cross, low]), cut - 1, 2 * cut)
    rough = party.plus(high + carries[0][0] + carries[1][1], padding >> 2 * cut)
    found = below(party, rough, [1 << 59 - 2 * cut], exact - rough)
    fits, squares = found.bits[0], rough + found.products[0][0]

    root, factor, gain_bits = powers.inverse_root(party, squares, math.sqrt(count))
    gain = multiply(party, root, factor)
    lowered = truncate(party, gain, cut)
    gain = lowered + multiply(party, fits, gain - lowered)
    return multiply(party, x, gain, gain_bits - bits), truncate(party, gain, gain_bits - 2 * bits)
