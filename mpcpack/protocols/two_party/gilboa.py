"""Sums of products of one party's bits with the other's numbers, in one round (Gilboa).

For each bit c and number v there is a transfer with pads m0 and m1 and a random choice r. The
chooser sends c xor r, and the other party v - (m1 - m0), without the low bits that v lacks.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mpcpack.protocols.two_party import loops
from mpcpack.protocols.two_party.link import Link, pack, unpack
from mpcpack.protocols.two_party.loops import Words
from mpcpack.protocols.two_party.transfers import Transfers

_MESSAGE_WORDS = 1 << 20


class Term(NamedTuple):
    """A bit of a row of choices, times a row of signed values that is shifted left."""

    choice: int
    bit: int
    value: int
    shift: int


def binary(bits: int, choice: int = 0, value: int = 0) -> list[Term]:
    """The product with the lowest `bits` of a row of choices."""
    return [Term(choice, bit, value, bit) for bit in range(bits)]


def products(
    transfers: Transfers, terms: Iterable[Term], choices: np.ndarray, values: np.ndarray, bits: int
) -> np.ndarray:
    """Shares modulo 2^bits of the sum of the terms, as [2, low and high word, count].

    The first is for this party's choices and the peer's values, and the second for the reverse.
    """
    table = np.array(list(terms), np.int64)
    choices, values = (np.ascontiguousarray(np.atleast_2d(rows)) for rows in (choices, values))
    length = int(loops.widths(table, bits).sum())
    words, count = -(-length // 64), choices.shape[1]
    shares = np.empty((4, count), np.int64)
    for start in range(0, count, step := _MESSAGE_WORDS // (words + 2) - 8):
        own, numbers, sums = (rows[:, start : start + step] for rows in (choices, values, shares))
        sent, kept = np.empty((2, words, own.shape[1]), np.uint64)
        for some, pads in transfers.take(len(table), own.shape[1]):
            parts = (rows[:, some] for rows in (own, numbers, sent, kept, sums))
            loops.offer(table, bits, pads, *parts)
        loops.collect(table, bits, own, _exchange(transfers.link, sent, length), kept, sums)
    return shares.reshape(2, 2, count)


def one_way(
    transfers: Transfers, terms: Iterable[Term], choices: np.ndarray, values: np.ndarray, bits: int
) -> np.ndarray:
    """The low word of one of the two, for a sum that is the same whichever party chooses."""
    link = transfers.link
    shares = products(transfers, terms, link.halves(choices)[0], link.halves(values)[1], bits)
    return link.joined(shares[0, 0], shares[1, 0], choices.shape[-1])


def _exchange(link: Link, message: Words, length: int) -> Words:
    """Of a short message, the bits that fill up each value's last word are worth leaving out."""
    if len(message) > 2:
        return link.exchange(message)[0]
    octets = message[-1].view(np.uint8).reshape(-1, 8)
    tail = np.unpackbits(octets, axis=1, count=(length - 1) % 64 + 1, bitorder="little")
    theirs = np.zeros_like(message)
    theirs[:-1], packed = link.exchange(message[:-1], pack(tail))
    used = np.packbits(unpack(packed, tail.shape), axis=1, bitorder="little")
    theirs[-1].view(np.uint8).reshape(-1, 8)[:, : used.shape[1]] = used
    return theirs
