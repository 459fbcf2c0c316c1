"""Extends 128 base transfers at 4 bytes each (Roy, "SoftSpokenOT", with k = 4).

A correlated transfer leaves the offering party a 128-bit block K, and the choosing party a random
bit r and K xor r Delta. Delta is the offering party's secret, and the same in all its transfers.
K is even and Delta is odd, so r is the lowest bit of the chooser's block.
"""

import numpy as np

from mpcpack.compat.keystreams import Keystream
from mpcpack.protocols.two_party import base
from mpcpack.protocols.two_party.link import Link
from mpcpack.protocols.two_party.loops import Blocks, Words

_BITS, _SEEDS, _GROUPS = 4, 16, 32
_SEED_BITS = np.arange(_SEEDS)[:, None] >> np.arange(_BITS) & 1


def _pads(key: bytes) -> Words:
    return Keystream(key, "pads").draw((_SEEDS, 2)).view(np.uint64)


def _streams(seeds: Words) -> list[Keystream]:
    return [Keystream(seed.tobytes(), "rows") for seed in seeds.reshape(-1, 2)]


def _sums(streams: list[Keystream], words: int) -> tuple[Words, Words]:
    """For each group the xor of all its streams, and for each bit that of those that have it."""
    rows = np.empty((_GROUPS, _SEEDS, words), np.uint64)
    for stream, row in zip(streams, rows.reshape(-1, words), strict=True):
        stream.fill(row)
    by_bit = []
    for _ in range(_BITS):
        by_bit.append(np.bitwise_xor.reduce(rows[:, 1::2], axis=1))
        rows = rows[:, ::2] ^ rows[:, 1::2]
    return rows, np.stack(by_bit, axis=1)


def _transposed(rows: Words) -> Words:
    """From 128 rows of bits to a block for each column."""
    squares = rows.reshape(2, 64, -1)
    for width in (32, 16, 8, 4, 2, 1):
        low, high = np.moveaxis(squares.reshape(-1, 2, width, squares.shape[-1]), 1, 0)
        differ = (low >> np.uint64(width) ^ high) & np.uint64((2**64 - 1) // (2**width + 1))
        high ^= differ
        low ^= differ << np.uint64(width)
    return squares.T.reshape(-1, 2)


class SoftSpoken:
    """A party has 16 seeds for each 4 bits of the peer's Delta, who lacks the one they name."""

    def __init__(self, link: Link, delta: Words) -> None:
        self._link = link
        bits = np.unpackbits(delta.view(np.uint8), bitorder="little")
        self._delta = bits.reshape(_GROUPS, _BITS, 1).astype(np.uint64)
        offered, chosen = base.transfer_keys(link, 1 - bits)

        # Each seed goes out four times, under the key that each bit of its number selects.
        seeds = link.random(_GROUPS, _SEEDS, 2)
        pads = np.array(list(map(_pads, offered))).reshape(-1, 2, _SEEDS, 2)
        selected = np.where(np.tile(_SEED_BITS.T, (_GROUPS, 1))[..., None], pads[:, 1], pads[:, 0])
        locked = link.exchange(selected ^ seeds.repeat(_BITS, axis=0), setup=True)
        unlocked = (locked ^ np.array(list(map(_pads, chosen)))).reshape(_GROUPS, _BITS, _SEEDS, 2)
        # The seed that differs from Delta in no bit comes out as noise, which cancels in `extend`.
        differing = (bits.reshape(_GROUPS, 1, _BITS) != _SEED_BITS).argmax(axis=2)
        theirs = np.take_along_axis(unlocked, differing[:, None, :, None], axis=1)
        self._own, self._theirs = _streams(seeds), _streams(theirs)

    def extend(self, count: int) -> Blocks:
        """At least `count` more transfers each way, in one round."""
        words = -(-count // 64)
        sums, chosen = _sums(self._own, words)
        choices = sums[0]  # the other groups' sums are corrected to the first's
        corrections = self._link.exchange(sums[1:] ^ choices, setup=True)
        sums, offered = _sums(self._theirs, words)
        sums[1:] ^= corrections
        offered ^= sums * self._delta
        offered[0, 0], chosen[0, 0] = 0, choices[0]
        return _transposed(offered), _transposed(chosen)
