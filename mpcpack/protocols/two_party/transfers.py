"""A party's supply of random oblivious transfers. Each is handed out once."""

from collections.abc import Iterator

import numpy as np

from mpcpack.protocols.two_party import ferret, loops
from mpcpack.protocols.two_party.link import Link
from mpcpack.protocols.two_party.loops import CHUNK, PLANES, Blocks, Words
from mpcpack.protocols.two_party.softspoken import SoftSpoken

ENTRIES = 16
BIT_PLACES = np.arange(4, dtype=np.uint64)[:, None]
_FEWEST = 1 << 11
_MOST_WITHOUT_FERRET = 1 << 17  # about where its start has paid for itself


class Transfers:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._delta = link.random(2) | np.array([1, 0], np.uint64)
        self._chunks: Iterator[Blocks] = iter(())
        self._extension: SoftSpoken | None = None
        self._extended = 0
        self._pads = np.empty((PLANES, 0), np.uint64)

    def take(self, rows: int, count: int) -> Iterator[tuple[slice, Words]]:
        """`rows` transfers each way for each of `count` values, as pads [PLANES, rows, some].

        The planes are the low and high words of the two pads that this party offers, those of the
        pad that it chose, and its choice. It knows nothing of the peer's choice or other pad.
        """
        start = 0
        while start < count:
            if self._pads.shape[1] < rows:
                self._pads = self._hashed(self._next_chunk(rows * (count - start)))
                continue
            size = min(count - start, self._pads.shape[1] // rows)
            pads, self._pads = self._pads[:, : rows * size], self._pads[:, rows * size :]
            yield slice(start, start + size), pads.reshape(PLANES, rows, size)
            start += size

    def _next_chunk(self, wanted: int) -> Blocks:
        if (blocks := next(self._chunks, None)) is not None:
            return blocks
        self._extension = self._extension or SoftSpoken(self.link, self._delta)
        count = max(wanted, self._extended) + _FEWEST  # doubling keeps the rounds few
        if self._extended + count > _MOST_WITHOUT_FERRET:
            seed = self._extension.extend(ferret.SEED)
            self._chunks = ferret.chunks(self.link, self._delta, seed)
        else:
            blocks = self._extension.extend(count)
            self._extended += count
            self._chunks = iter(np.split(np.array(blocks), range(CHUNK, count, CHUNK), axis=1))
        return next(self._chunks)

    def _hashed(self, blocks: Blocks) -> Words:
        """Without this, the two pads of every transfer would differ by the same Delta."""
        room = np.empty((size := PLANES * len(blocks[0])) + 8, np.uint64)
        pads = room[-room.ctypes.data % 64 // 8 :][:size].reshape(PLANES, -1)  # on cache lines
        loops.hash_blocks(self.link.next_tweak(), self._delta, blocks[0], blocks[1], pads)
        return pads


def entry_keys(transfers: Transfers, count: int) -> tuple[Words, Words, np.ndarray]:
    """1-of-16 transfers: the blocks that this party offers, the one that it chose, and which.

    An entry's block is the xor of four pads, one for each bit of its number.
    """
    keys, own = np.empty((ENTRIES, count, 2), np.uint64), np.empty((count, 2), np.uint64)
    entries = np.empty(count, np.uint8)
    for some, pads in transfers.take(4, count):
        zero, one, chosen = np.moveaxis(pads[:6].reshape(3, 2, 4, -1), 1, -1)
        keys[0, some], own[some] = np.bitwise_xor.reduce(zero), np.bitwise_xor.reduce(chosen)
        for bit, change in enumerate(zero ^ one):
            keys[1 << bit : 2 << bit, some] = keys[: 1 << bit, some] ^ change
        entries[some] = (pads[6] << BIT_PLACES).sum(0)
    return keys.swapaxes(0, 1), own, entries
