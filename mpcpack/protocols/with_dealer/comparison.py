"""Exact comparison with public bounds, in four rounds.

The parties open c = x + r. The sign of x is the top bit of c, xor that of r, xor whether the rest
of c is below the rest of r. They read from dealt tables how each of 16 digits compares, and two
levels of gates join the digits. Bits are held in planes: one word for 64 values.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from mpcpack.protocols.operations import Below
from mpcpack.protocols.with_dealer import loops
from mpcpack.protocols.with_dealer.dealer import Corrections, Dealer, chunks, recipe
from mpcpack.protocols.with_dealer.loops import GATE_INPUTS, TABLE_WORDS, mask_product_count
from mpcpack.protocols.with_dealer.party import MaskHolder

_INPUTS = np.array(GATE_INPUTS)
_XOR = np.bitwise_xor
# (how many inputs a gate opens, how many gates there are); the last gate need not say "equal"
_LEVELS = ((7, 4), (6, 1))


def _words(count: int) -> int:
    return -(-count // 64)


@lru_cache(maxsize=256)
def _chunks(count: int) -> list[tuple[slice, slice]]:
    """The values of each chunk, and their words."""
    return [(part, slice(part.start // 64, _words(part.stop))) for part in chunks(count)]


@recipe
def deal_comparison(
    dealer: Dealer, count: int, bounds: int, times_x: bool, others: int
) -> Corrections:
    masks = dealer.random((1 + others, count))
    for values, _ in _chunks(count):
        mask = masks[0, values]
        tables = dealer.others((_words(len(mask)), TABLE_WORDS), _XOR)
        loops.add_tables(mask, tables)
        yield tables
    for inputs, gates in _LEVELS:
        gate_masks = dealer.random((_words(count), bounds, inputs, gates), _XOR)
        for _, words in _chunks(count):
            some = gate_masks[words]
            products = dealer.others((len(some), bounds, mask_product_count(inputs), gates), _XOR)
            loops.add_mask_products(some, products, inputs, gates)
            yield products
    flips = dealer.random((_words(count), bounds), _XOR)
    for values, words in _chunks(count):
        own = np.ascontiguousarray(masks[not times_x :, values])
        shares = dealer.others((1 + len(own), bounds, own.shape[1]))
        loops.add_flips(flips[words], own, shares, bounds)
        yield shares


def _join_digits(party: MaskHolder, digits: np.ndarray, count: int) -> np.ndarray:
    """From [words, bounds, below or equal, digit] to whether the whole is below."""
    words, bounds = digits.shape[:2]
    for inputs, gates in _LEVELS:
        # The top digit's "below" only joins the result by xor, so it stays closed.
        digits = digits.reshape(words, bounds, 8, gates)
        masks = party.random((words, bounds, inputs, gates))
        [opened] = party.open(digits.take(_INPUTS[:inputs], 2) ^ masks, xor=True)
        joined = np.empty((words, bounds, 2, gates), np.int64)
        for _, some in _chunks(count):
            products = party.dealt((len(masks[some]), bounds, mask_product_count(inputs), gates))
            loops.run_gates(
                opened[some], masks[some], products, joined[some], inputs, gates, party.is_first
            )
        joined[:, :, 0] ^= digits[:, :, 3]
        digits = joined
    return digits[:, :, 0, 0]


def below(
    party: MaskHolder,
    x: np.ndarray,
    bounds: Sequence[int] = (0,),
    *others: np.ndarray,
    times_x: bool = False,
) -> Below:
    """Whether x - bound is negative, and that times x if `times_x` and times each of `others`."""
    shape, count, rows = (len(bounds), *x.shape), x.size, len(bounds)
    if not party.ask("comparison", count, rows, times_x, len(others)):
        zeros = np.zeros((1 + times_x + len(others), *shape), np.int64)
        return Below(zeros[0], list(zeros[1:]))
    factors = np.ascontiguousarray([x, *others] if others else x).reshape(1 + len(others), count)
    masked = party.random(factors.shape)
    masked += factors
    [opened] = party.open(masked)
    del masked

    digits = np.empty((_words(count), rows, 2, 16), np.int64)
    signs, limits = np.empty((_words(count), rows), np.int64), np.array(bounds, np.int64)
    for values, words in _chunks(count):
        tables = party.dealt((len(signs[words]), TABLE_WORDS))
        loops.read_tables(
            opened[0, values], limits, tables, digits[words], signs[words], party.is_first
        )
    signs ^= _join_digits(party, digits, count)
    del digits
    signs ^= party.random(signs.shape)
    [flipped] = party.open(signs, xor=True)

    opened, factors = opened[not times_x :], factors[not times_x :]
    bits, products = np.empty(shape, np.int64), np.empty((len(factors), *shape), np.int64)
    for values, words in _chunks(count):
        dealt = party.dealt((1 + len(factors), rows, values.stop - values.start))
        loops.unflip(
            flipped[words],
            dealt,
            opened,
            factors,
            bits,
            products,
            rows,
            values.start,
            party.is_first,
        )
    return Below(bits, list(products))
