"""The join on shares. docs/tables.md says what each party sees.

An owner's share of its table is the table itself, and the others' is zero. That is safe because
the five operations mask whatever they open, and give fresh shares back.
"""

import hashlib
from collections.abc import Sequence

import numpy as np

from mpcpack.protocols import Operations, Share
from mpcpack.protocols.sorting import Lookup
from mpcpack.tables.reading import Table

# A hash has 62 bits, and a 63rd puts a query after its key. Two tables of a million rows then have
# a false match with a chance of 10^12 / 2^62, and as much again from a clash within one of them.
_LAST_HASH = (1 << 62) - (1 << 20)


def arranged(table: Table, salt: bytes, size: int, rank: int) -> Share:
    """Its hashes, ascending, and then its columns, in `size` rows.

    Empty keys and the padding get a hash that no other table has.
    """
    digests = b"".join(
        hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=8, salt=salt).digest()
        for key in table.keys
    )
    hashes = (np.frombuffer(digests, "<u8") % np.uint64(_LAST_HASH)).view(np.int64) + 1
    rows, unmatched = np.zeros((size, 1 + len(table.columns)), np.int64), _LAST_HASH + 1 + rank
    rows[:, 0] = unmatched
    hashes[np.array(table.keys, object) == ""] = unmatched
    rows[: len(hashes)] = np.stack([hashes, *table.columns], 1)
    return rows[rows[:, 0].argsort(kind="stable")]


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
    """Whether each row is in the join, and all tables' columns side by side."""
    rows, found = _join_pair(ops, tables[0], tables[1], repeats[1:2])
    for table, bit in zip(tables[2:], repeats[2:, None], strict=True):
        # A row that was lost before may match here, so its bit goes along.
        rows, _ = _join_pair(ops, np.hstack([rows[:, :1], found, rows[:, 1:]]), table, bit)
        found = rows[:, 1:2]
        rows = np.hstack([rows[:, :1], ops.times_bit(rows[:, 2:], found)])
    return found, rows[:, 1:]
