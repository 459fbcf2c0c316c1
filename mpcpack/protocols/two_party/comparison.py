"""The sign of a secret: its shares' top bits, and the carry out of the sum of the others.

That carry says whether one party's number is greater than the other's. A 1-of-16 transfer compares
each 4-bit digit, and a tree of ANDs joins the digits (Rathee et al., "CrypTFlow2").
"""

from collections.abc import Sequence

import numpy as np

from mpcpack.protocols.operations import Below, Share
from mpcpack.protocols.two_party import gilboa
from mpcpack.protocols.two_party.transfers import BIT_PLACES, Transfers

_MOST_AT_ONCE = 1 << 18
_SIXTEEN = np.arange(16, dtype=np.uint32)
# A table has 16 bits for "greater" and then 16 for "equal". These are the entries with each bit.
_WITH_BIT = np.array([[0xAAAA], [0xCCCC], [0xF0F0], [0xFF00]], np.uint64) * np.uint64(
    0x1000100010001
)


def _all_tables() -> np.ndarray:
    """At 16 digit + flips: how the digit compares with each entry's number xor the flips."""
    digit, other = _SIXTEEN[:, None, None], _SIXTEEN[:, None] ^ _SIXTEEN
    entries = (digit > other) | (digit == other).astype(np.uint32) << 16
    return (entries << _SIXTEEN).sum(axis=2, dtype=np.uint32).reshape(-1)


_TABLES = _all_tables()


def _digits(numbers: np.ndarray) -> np.ndarray:
    """From [..., value] to [..., 16 x value], lowest digits first."""
    octets = np.ascontiguousarray(numbers)[..., None].view(np.uint8).swapaxes(-1, -2)
    return np.stack([octets & 15, octets >> 4], axis=-2).reshape(*numbers.shape[:-1], -1)


def _compare_digits(transfers: Transfers, choosing: np.ndarray, offering: np.ndarray) -> np.ndarray:
    """Shares by xor of [greater or equal, bound, role, digit, value], for up to 4 offered rows."""
    link, count = transfers.link, 16 * len(choosing)
    masks, own_masks = np.empty((2, len(offering), count), np.uint32)
    entries = np.empty(count, np.uint8)
    for some, pads in transfers.take(4, count):
        entries[some] = (pads[6] << BIT_PLACES).sum(0)
        for word in range(-(-len(offering) // 2)):
            # An entry's mask has a bit of four pads, so only the entry of all four choices opens.
            zero, one, own = pads[word:6:2]
            for rows, parts in (masks, zero ^ (zero ^ one) & _WITH_BIT), (own_masks, own):
                target = rows[2 * word : 2 * word + 2, some]
                target[:] = np.bitwise_xor.reduce(parts)[:, None].view(np.uint32).T[: len(target)]
    flips = link.exchange_digits(_digits(choosing) ^ entries)
    tables = _TABLES.take(_digits(offering) << 4 | flips)
    offered = link.random_bits(2, *tables.shape)
    tables ^= masks ^ offered[0] * np.uint32(0xFFFF) ^ offered[1] * np.uint32(0xFFFF0000)
    found = (link.exchange(tables) ^ own_masks) >> entries
    chosen = np.stack([found, found >> 16], dtype=np.uint8, casting="unsafe") & 1
    return np.stack([chosen, offered], axis=2).reshape(2, len(offering), 2, 16, -1)


def conjunction(transfers: Transfers, x: np.ndarray, ys: np.ndarray) -> np.ndarray:
    """Shares by xor of a row of bits AND each of up to 8 others."""
    octets = np.empty((4, len(x)), np.uint8)
    for some, pads in transfers.take(1, len(x)):
        octets[:, some] = pads[::2, 0]
    zero, one, own = octets[:3, None] >> np.arange(len(ys), dtype=np.uint8)[:, None] & 1
    theirs = transfers.link.exchange_bits(np.vstack([x ^ octets[3], ys ^ zero ^ one]))
    return x & (ys ^ theirs[1:]) ^ own ^ zero ^ theirs[0] & (zero ^ one)


def _signs(transfers: Transfers, x: Share, bounds: np.ndarray) -> np.ndarray:
    """Shares by xor of [bound, value]. Who offers subtracts bounds, so one choice serves all."""
    choosing, offering = transfers.link.halves(x)
    offering = offering - bounds[:, None]
    groups = np.split(offering << 1, range(4, len(bounds), 4))
    digits = np.hstack([_compare_digits(transfers, ~(choosing << 1), rows) for rows in groups])
    if not transfers.link.is_first:  # both need the same values in the same order
        digits = digits[:, :, ::-1]
    while digits.shape[3] > 1:
        low, high = digits[:, :, :, ::2], digits[:, :, :, 1::2]
        joined = conjunction(transfers, high[1].reshape(-1), low.reshape(2, -1))
        digits = joined.reshape(low.shape)
        digits[0] ^= high[0]
    chosen, offered = digits[0, :, :, 0].swapaxes(0, 1)[:: 1 if transfers.link.is_first else -1]
    return transfers.link.joined(chosen ^ (choosing < 0), offered ^ (offering < 0), len(x))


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
    flat = [each.reshape(-1) for each in (x, *factors)]
    results = np.empty((len(flat), len(bounds), x.size), np.int64)
    for start in range(
        0, x.size if len(bounds) else 0, step := -(-_MOST_AT_ONCE // (len(bounds) or 1))
    ):
        own, *others = (each[start : start + step] for each in flat)
        signs = _signs(transfers, own, np.array(bounds, np.int64)).reshape(-1)
        rows = times_bits(transfers, signs, [np.tile(each, len(bounds)) for each in others])
        results[..., start : start + step] = np.reshape(rows, (len(flat), len(bounds), -1))
    bits, *products = results.reshape(len(flat), len(bounds), *x.shape)
    return Below(bits, products)
