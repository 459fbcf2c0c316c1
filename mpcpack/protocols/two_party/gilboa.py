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


def binary(bits: int) -> list[Term]:
    """The product of the first row of values with the lowest `bits` of the first of choices."""
    return [Term(0, bit, 0, bit) for bit in range(bits)]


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


def one_way(transfers: Transfers, own: np.ndarray, length: int, bits: int) -> np.ndarray:
    """Shares modulo 2^bits of own numbers of `length` bits times the peer's."""
    shares = products(transfers, binary(length), *transfers.link.halves(own.reshape(-1)), bits)
    return transfers.link.joined(shares[0, 0], shares[1, 0], own.size).reshape(own.shape)


def _exchange(link: Link, message: Words, length: int) -> Words:
    """Of a short message, the bits that fill up each value's last word are worth leaving out."""
    if len(message) > 2:
        return link.exchange(message)
    octets = message[-1].view(np.uint8).reshape(-1, 8)
    tail = np.unpackbits(octets, axis=1, count=(length - 1) % 64 + 1, bitorder="little")
    theirs, whole = np.zeros_like(message), message[:-1].size
    received = link.exchange(np.append(message[:-1], pack(tail).view(np.uint64)))
    theirs.reshape(-1)[:whole] = received[:whole]
    used = np.packbits(unpack(received[whole:], tail.shape), axis=1, bitorder="little")
    theirs[-1].view(np.uint8).reshape(-1, 8)[:, : used.shape[1]] = used
    return theirs
