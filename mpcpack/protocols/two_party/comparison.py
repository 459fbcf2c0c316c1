"""The sign of a secret: its shares' top bits, and the carry out of the sum of the others.

That carry says whether one party's number is greater than the other's. A 1-of-16 transfer compares
each 4-bit digit, and a tree of ANDs joins the digits (Rathee et al., "CrypTFlow2").
"""

from collections.abc import Sequence

import numpy as np

from mpcpack.protocols.operations import Below, Share
from mpcpack.protocols.two_party import gilboa
from mpcpack.protocols.two_party.transfers import Transfers

_MOST_AT_ONCE = 1 << 18
_SIXTEEN = np.arange(16, dtype=np.uint32)
# A table has 16 bits for "greater" and then 16 for "equal". These are the entries with each bit.
_WITH_BIT = np.array([0xAAAAAAAA, 0xCCCCCCCC, 0xF0F0F0F0, 0xFF00FF00], np.uint64)[:, None]
_BIT_VALUES = np.array([1, 2, 4, 8], np.uint64)[:, None]


def _all_tables() -> np.ndarray:
    """At 16 digit + flips: how the digit compares with each entry's number xor the flips."""
    digit, other = _SIXTEEN[:, None, None], _SIXTEEN[:, None] ^ _SIXTEEN
    entries = (digit > other) | (digit == other).astype(np.uint32) << 16
    return (entries << _SIXTEEN).sum(axis=2, dtype=np.uint32).reshape(-1)


_TABLES = _all_tables()


def _digits(numbers: np.ndarray) -> np.ndarray:
    octets = np.ascontiguousarray(numbers).view(np.uint8).reshape(-1, 8).T
    return np.stack([octets & 15, octets >> 4], axis=1).reshape(-1)


def _compare_digits(transfers: Transfers, numbers: np.ndarray) -> np.ndarray:
    """Shares by xor of [greater or equal, digit, value], for the offering party's digit."""
    link = transfers.link
    choosing, offering = link.halves(numbers)
    count = 16 * len(choosing)
    masks, own_masks = np.empty((2, count), np.uint32)
    entries = np.empty(count, np.uint8)
    for some, pads in transfers.take(4, count):
        # An entry's mask has a bit of four pads, so only the entry of all four choices opens.
        masks[some] = np.bitwise_xor.reduce(pads[0] ^ (pads[0] ^ pads[2]) & _WITH_BIT)
        own_masks[some] = np.bitwise_xor.reduce(pads[4])
        entries[some] = (pads[6] * _BIT_VALUES).sum(0)
    flips = (_digits(~choosing) ^ entries).reshape(2, -1)
    [packed] = link.exchange(flips[0] | flips[1] << 4)
    tables = _TABLES.take(_digits(offering) << 4 | np.concatenate([packed & 15, packed >> 4]))

    offered = link.random_bits(2, count)
    tables ^= masks ^ offered[0] * np.uint32(0xFFFF) ^ offered[1] * np.uint32(0xFFFF0000)
    found = (link.exchange(tables)[0] ^ own_masks) >> entries
    chosen = np.stack([found, found >> 16]).astype(np.uint8) & 1
    return link.joined(chosen.reshape(2, 16, -1), offered.reshape(2, 16, -1), len(numbers))


def conjunction(transfers: Transfers, x: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Shares by xor of a row of bits AND each of up to 8 others."""
    octets = np.empty((4, len(x)), np.uint8)
    for some, pads in transfers.take(1, len(x)):
        octets[:, some] = pads[::2, 0]
    zero, one, own = octets[:3, None] >> np.arange(len(ys), dtype=np.uint8)[:, None] & 1
    theirs = transfers.link.exchange_bits(np.vstack([x ^ octets[3], ys ^ zero ^ one]))
    return x & (ys ^ theirs[1:]) ^ own ^ zero ^ theirs[0] & (zero ^ one)


def _signs(transfers: Transfers, x: Share) -> np.ndarray:
    digits = _compare_digits(transfers, x << 1)
    while digits.shape[1] > 1:
        low, high = digits[:, ::2], digits[:, 1::2]
        joined = conjunction(transfers, high[1].reshape(-1), low.reshape(2, -1))
        digits = joined.reshape(low.shape)
        digits[0] ^= high[0]
    return digits[0, 0] ^ (x < 0)


def times_bits(
    transfers: Transfers, bits: np.ndarray, factors: Sequence[Share], with_bits: bool = True
) -> list[Share]:
    """From a row of bits that are shared by xor, additive shares of them and of their products.

    With b = b0 xor b1, b y0 is b0 y0 + b1 (1 - 2 b0) y0, and b is b0 + b1 - 2 b0 b1.
    """
    link, own = transfers.link, bits.astype(np.int64)
    choosing, offering = link.halves(own if with_bits else own[:0])
    choices = np.concatenate([choosing, *[own] * len(factors)])
    values = np.concatenate([-2 * offering, *[(1 - 2 * own) * factor for factor in factors]])
    shares = gilboa.products(transfers, gilboa.binary(1), choices, values, 64)[:, 0]
    both, crossed = np.split(shares, [len(choosing)], axis=1)
    rows = (crossed[0] + crossed[1]).reshape(len(factors), len(own))
    products = [own * factor + row for factor, row in zip(factors, rows, strict=True)]
    return [own + link.joined(both[0], both[1], len(own)), *products] if with_bits else products


def below(transfers: Transfers, x: Share, bounds: Sequence[int], factors: Sequence[Share]) -> Below:
    limits = np.array(bounds, np.int64)[:, None] * transfers.link.is_first
    flat = [each.reshape(-1) for each in (x, *factors)]
    results = np.empty((len(flat), len(bounds), x.size), np.int64)
    for start in range(0, x.size if bounds else 0, step := -(-_MOST_AT_ONCE // (len(bounds) or 1))):
        own, *others = (each[start : start + step] for each in flat)
        signs = _signs(transfers, (own - limits).reshape(-1))
        rows = times_bits(transfers, signs, [np.tile(each, len(bounds)) for each in others])
        results[..., start : start + step] = np.reshape(rows, (len(flat), len(bounds), -1))
    bits, *products = results.reshape(len(flat), len(bounds), *x.shape)
    return Below(bits, products)
