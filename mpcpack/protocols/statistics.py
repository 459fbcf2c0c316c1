"""Maxima, softmax and sums of squares, over the last axis."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from mpcpack.protocols import powers
from mpcpack.protocols.operations import LIMIT, Operations, Share
from mpcpack.protocols.public_factors import multiply_public, scale

_TERM_BITS = 30  # of a softmax's exponentials
_LEVELS = (0, 32, 62)  # over 2 to one of these, a sum of squares fits and keeps 28 bits or all


def _tournament(ops: Operations, *rows: Share) -> tuple[list[Share], list[Share]]:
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


def tournament(ops: Operations, x: Share, with_place: bool = False) -> list[Share]:
    """The maximum, and then each round's wins, or the winner's place."""
    [peak], wins = _tournament(ops, x)
    return [peak, place_of(ops, len(x), *wins)] if with_place else [peak, *wins]


def largest_and_label(ops: Operations, x: Share, labels: Share) -> list[Share]:
    return _tournament(ops, x, labels)[0]


def place_of(ops: Operations, rows: int, *wins: Share) -> Share:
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


def _exponentials(ops: Operations, x: Share, bits: int) -> tuple[Share, Share]:
    peak = tournament(ops, x)[0][..., None]
    return peak, powers.decay(ops, x - peak, bits, _TERM_BITS)


def softmax(ops: Operations, x: Share, bits: int) -> Share:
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


def log_sum_exp(ops: Operations, x: Share, bits: int) -> Share:
    peak, terms = _exponentials(ops, x, bits)
    return peak + powers.log(ops, terms.sum(-1, keepdims=True), _TERM_BITS, bits)


def _squares(ops: Operations, x: Share, shift: int) -> tuple[Share, Share]:
    """The exact sum of squares as high 2^shift + low, where low is smaller than 2^shift."""
    rows = x[..., None, :]
    high = ops.multiply(rows, rows, shift, "gram", wide=True)[..., 0]
    return high, ops.multiply(rows, rows, op="gram")[..., 0] - (high << shift)


def mean_square(ops: Operations, x: Share, bits: int, divisor: float) -> Share:
    """The sum of squares over a divisor that is at most twice their number."""
    shift = min(x.shape[-1].bit_length() + 1 + bits, 62)
    weights = np.array([[2.0 ** (shift - bits)], [2.0**-bits]]) / divisor
    return multiply_public(ops, np.concatenate(_squares(ops, x, shift), -1), weights, "matmul", {})


def _leading_digits(
    ops: Operations, x: Share, padding: int, levels: Sequence[int]
) -> tuple[Share, Share]:
    """The sum of squares and the padding, over 2^level, for the lowest level at which that fits.

    Also returns, for each level but the last, whether no higher one was needed.
    """
    *lower, top = levels
    high, low = _squares(ops, x, top)
    lows = [low, *(ops.truncate(low, *lower[1:]) if lower[1:] else ())]
    total, fits = ops.plus(high, (padding >> top) % LIMIT), list[Share]()
    for (level, above), part in reversed(list(zip(pairwise(levels), lows, strict=True))):
        finer = ops.plus((high << top - level) + part, (padding >> level) % LIMIT)
        found = ops.below(total, [1 << 61 - (above - level)], finer - total)
        total = total + found.products[0][0]
        fits.insert(0, found.bits[0])
    return total, np.stack(fits)


def root_mean_square(ops: Operations, x: Share, bits: int, divisor: float) -> Share:
    """The root of `mean_square`, which itself need not fit. The divisor is at least 1."""
    total, fits = _leading_digits(ops, x, 0, _LEVELS)
    root = scale(ops, powers.root(ops, total), np.ones(1), np.sqrt([divisor]))
    power = powers.look_up(fits, int(ops.is_first), [1 << level // 2 for level in _LEVELS])
    return ops.multiply(root, power, powers.CURVE_BITS, wide=True)


def unit_rms(
    ops: Operations, x: Share, bits: int, epsilon: float, gain_bits: int | None = None
) -> tuple[Share, Share]:
    """x / sqrt(mean(x^2) + epsilon), and what x was multiplied by."""
    count, levels = x.shape[-1], _LEVELS[:2] if ops.narrow_layers else _LEVELS
    total, fits = _leading_digits(ops, x, round(count * epsilon * 4**bits), levels)
    inverse, places = powers.inverse_root(ops, total, math.sqrt(count))
    half = levels[-1] // 2
    power = powers.look_up(fits, int(ops.is_first), [1 << half - level // 2 for level in levels])
    gain = ops.multiply(inverse, power, half, wide=True)
    if ops.narrow_layers:
        values = ops.multiply(x, gain, places - bits)
    else:  # the gain of a large x has too few digits, so its fraction follows
        fraction = ops.multiply(inverse, power) - (gain << half)
        values = ops.multiply(x, gain) + ops.multiply(x, fraction, half, wide=True)
        values = ops.shift(values, places - bits)
    return values, ops.shift(gain, places - bits - (bits if gain_bits is None else gain_bits))
