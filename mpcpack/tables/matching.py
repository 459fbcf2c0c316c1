"""The join on shares. docs/tables.md says what each party sees.

An owner's share of its table is the table itself, and the others' is zero. That is safe because
the five operations mask whatever they open, and give fresh shares back.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from mpcpack.protocols import Operations, Share
from mpcpack.protocols.sorting import Lookup

# A hash has 62 bits, and a 63rd puts a query after its key. Two tables of a million rows then have
# a false match with a chance of 10^12 / 2^62, and as much again from a clash within one of them.
_HASHES = 1 << 62


def hashed(keys: Sequence[str], salt: bytes, size: int, number: int, tables: int) -> np.ndarray:
    """Empty keys, and the padding up to `size`, get a value that no other table has."""
    digests = b"".join(
        hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8, salt=salt).digest()
        for key in keys
    )
    hashes = np.full(size, _HASHES - 1 - number)
    real = np.frombuffer(digests, "<u8") % np.uint64(_HASHES - 1 - tables) + np.uint64(1)
    np.copyto(hashes[: len(keys)], real.view(np.int64), where=np.array(keys, object) != "")
    return hashes


def _exchanged(ops: Operations, bit: Share, left: Share, right: Share) -> tuple[Share, Share]:
    width = max(left.shape[1], right.shape[1])
    left, right = (np.pad(rows, [(0, 0), (0, width - rows.shape[1])]) for rows in (left, right))
    gaps = ops.times_bit(right - left, np.repeat(bit, len(left))[:, None])
    return left + gaps, right - gaps


def _join_pair(
    ops: Operations, left: Share, right: Share, right_repeats: Share
) -> tuple[Share, Share]:
    """Each row of the table that may repeat looks up the other. Which one that is stays secret."""
    many, one = _exchanged(ops, right_repeats, left, right)
    lookup = Lookup(ops, 2 * one[:, :1], ops.plus(2 * many[:, :1], 1))
    fetched = lookup.fetch(one[:, None])[:, 0]
    del lookup, one
    [found] = ops.below(many[:, :1] - fetched[:, :1], (1,)).bits
    ours, theirs = _exchanged(ops, right_repeats, many[:, 1:], fetched[:, 1:])
    columns = np.hstack([ours[:, : left.shape[1] - 1], theirs[:, : right.shape[1] - 1]])
    return np.hstack([many[:, :1], ops.times_bit(columns, found)]), found


def join(ops: Operations, tables: Sequence[Share], repeats: Share) -> tuple[Share, Share]:
    """All tables' columns side by side, and whether each row is in the join.

    A table has its ascending hashes in its first column, and a bit in `repeats`.
    """
    rows, found = _join_pair(ops, tables[0], tables[1], repeats[1:2])
    for table, bit in zip(tables[2:], repeats[2:, None], strict=True):
        # A row that was lost before may match here, so its bit goes along.
        rows, _ = _join_pair(ops, np.hstack([rows[:, :1], found, rows[:, 1:]]), table, bit)
        found = rows[:, 1:2]
        rows = np.hstack([rows[:, :1], ops.times_bit(rows[:, 2:], found)])
    return rows[:, 1:], found
