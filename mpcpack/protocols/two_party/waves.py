"""Fourier series, with nothing opened.

An angle is the sum of its shares. One party's share is a sixteenth of a turn and a rest. For each
sixteenth, the other party writes the curve at its own share as a polynomial in that rest. A 1-of-16
transfer shares the right polynomial's coefficients, and short products evaluate it.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev

from mpcpack.protocols.curves import WEIGHT_BITS, curves
from mpcpack.protocols.operations import Share
from mpcpack.protocols.two_party import gilboa, loops
from mpcpack.protocols.two_party.gilboa import Term
from mpcpack.protocols.two_party.transfers import ENTRIES, Transfers, entry_keys

_FINEST = 26  # fractional bits, beyond which the curves' own errors prevail
_SPARE_BITS = 4  # below the result's last, for the errors of all the terms
_NODES = chebyshev.chebpts1(48)
_MOST_AT_ONCE = 1 << 14
_ROWS_AT_ONCE = 128  # whose tables stay in the cache, and are hashed under one tweak


class _Plan(NamedTuple):
    weights: np.ndarray  # from an angle's harmonics to each sixteenth's Chebyshev coefficients
    lengths: np.ndarray  # the bits of each polynomial's value
    terms: list[Term]
    octets: np.ndarray  # which bytes of a polynomial's words are sent
    ring_bits: int


def _harmonics(turns: np.ndarray, count: int) -> np.ndarray:
    waves = np.exp(2j * np.pi * turns)[..., None].repeat(count, axis=-1)
    waves[..., 0] = 1
    return waves.cumprod(axis=-1)


@cache
def _plan(name: str, precision: int) -> _Plan:
    curve = curves()[name]
    weights = np.array([curve.constant, *(a - 1j * b for a, b in curve.weights)]) / 2**WEIGHT_BITS
    at_nodes = weights * _harmonics((_NODES + 1) / 2 / ENTRIES, len(weights))
    local = chebyshev.chebfit(_NODES, at_nodes, len(_NODES) - 1).T

    starts = np.linspace(curve.low - curve.period / ENTRIES, curve.high, 256) / curve.period
    sizes = np.frexp(abs((_harmonics(starts, len(weights)) @ local).real).max(0))[1] + precision
    lengths = np.array([0, *sizes[1 : np.flatnonzero(sizes > 0)[-1] + 1].clip(1)])
    inside = np.linspace(curve.low, curve.high, 256) / curve.period
    largest = abs((_harmonics(inside, len(weights)) @ weights).real).max()
    whole_bits = math.frexp(1.1 * largest)[1] + 2  # what a truncation needs to spare
    lengths = lengths.clip(max=64 - whole_bits - precision)

    top, each = int(lengths.max()), _harmonics(np.arange(ENTRIES) / ENTRIES, len(weights)).T
    table = each[:, :, None] * local[:, None, : len(lengths)] * 2.0**precision
    terms = [Term(j, bit, j, top - n + bit + 1) for j, n in enumerate(lengths) for bit in range(n)]
    octets = 8 * np.arange(8) < whole_bits + precision + lengths[:, None]
    real = np.stack([table.real, -table.imag], axis=1).reshape(2 * len(weights), -1)
    return _Plan(real, lengths, terms, np.flatnonzero(octets), whole_bits + precision + top)


def _pads(encrypt: loops.Encrypt, keys: np.ndarray, size: int) -> np.ndarray:
    blocks = keys[..., None, :].repeat(-(-size // 16), axis=-2)
    blocks[..., 0] ^= np.arange(blocks.shape[-2], dtype=np.uint64)
    return loops.hashed(encrypt, blocks).view(np.uint8).reshape(*keys.shape[:-1], -1)[..., :size]


def _coefficients(
    transfers: Transfers, plan: _Plan, digits: np.ndarray, turns: np.ndarray, factor: float
) -> tuple[np.ndarray, np.ndarray]:
    """Shares of those that this party's digits choose, and of those that it offers."""
    link, count, size = transfers.link, len(digits), len(plan.octets)
    keys, own_keys, entries = entry_keys(transfers, count)
    moves = link.exchange_digits(digits - entries & 15)  # make the random entry the right one
    waves = factor * _harmonics(turns + moves / ENTRIES, len(plan.weights) // 2)
    offered = link.private.draw((count, len(plan.lengths)))
    tables, own_pads = np.empty((count, ENTRIES, size), np.uint8), np.empty((count, size), np.uint8)
    for start in range(0, count, _ROWS_AT_ONCE):
        some, encrypt = slice(start, start + _ROWS_AT_ONCE), link.next_tweak()
        exact = np.rint(waves[some].view(np.float64) @ plan.weights).astype(np.int64)
        masked = exact.reshape(len(exact), ENTRIES, -1) - offered[some, None]
        tables[some] = masked.view(np.uint8).take(plan.octets, -1) ^ _pads(
            encrypt, keys[some], size
        )
        own_pads[some] = _pads(encrypt, own_keys[some], size)
    chosen = np.zeros_like(offered)
    chosen.view(np.uint8)[:, plan.octets] = (
        link.exchange(tables)[np.arange(count), entries] ^ own_pads
    )
    return chosen.T, offered.T


def _evaluate(transfers: Transfers, plan: _Plan, angles: np.ndarray, factor: float) -> Share:
    choosing, offering = transfers.link.halves(angles)
    digits = (choosing >> 60 & 15).astype(np.uint8)
    chosen, offered = _coefficients(transfers, plan, digits, offering / 2.0**64, factor)
    rest = (choosing & (1 << 60) - 1) / 2.0**59 - 1
    # With n bits q, a polynomial's value is (2 q + 1) / 2^n - 1. The first has none, and is 1.
    steps, top = 1 << plan.lengths[:, None], plan.lengths.max()
    values = chebyshev.chebvander(rest, len(steps) - 1).T
    bits = ((values + 1) / 2 * steps).clip(0, steps - 1).astype(np.int64)
    lowest, unit = np.where(steps > 1, 1 - steps, 1), (1 << top) // steps
    shares = gilboa.products(transfers, plan.terms, bits, offered, plan.ring_bits)[:, 0]
    own = (chosen * (2 * bits + lowest) * unit).sum(0), (offered * lowest * unit).sum(0)
    return transfers.link.joined(shares[0] + own[0], shares[1] + own[1], len(angles))


def series(
    transfers: Transfers, name: str, x: Share, bits: int, result_bits: int, factor: float
) -> tuple[Share, int]:
    """The curve times `factor`, and how many more fractional bits it has than `result_bits`."""
    exponent = math.frexp(factor * (1 - 2.0**-20))[1]  # of the nearest power of two above
    precision = min(max(result_bits + exponent, 0) + _SPARE_BITS, _FINEST)
    plan = _plan(name, precision)
    angles = x.reshape(-1) * round(2.0 ** (64 - bits) / curves()[name].period)
    for start in range(0, x.size, _MOST_AT_ONCE):
        some = angles[start : start + _MOST_AT_ONCE]
        some[:] = _evaluate(transfers, plan, some, factor / 2**exponent)
    spare = 64 - plan.ring_bits
    extra_bits = precision + int(plan.lengths.max()) + spare - exponent - result_bits
    return angles.reshape(x.shape) << spare, extra_bits
