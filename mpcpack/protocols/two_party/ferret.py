"""Turns some correlated transfers into 13 times as many, at 0.3 bytes each (Yang et al., "Ferret").

Each tree gives a run of transfers in which just one choice is 1 (Guo et al., "Half-Tree"). Adding
ten old transfers to each makes the choices look random, if learning parity with noise is hard.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from mpcpack.protocols.two_party import loops
from mpcpack.protocols.two_party.link import Link
from mpcpack.protocols.two_party.loops import (
    CHUNK,
    DEPTH,
    ONE,
    TABLE,
    TREES,
    WEIGHT,
    Encrypt,
    Words,
)

# With DEPTH, TABLE and WEIGHT this is emp-ot's ferret_b9. docs/two-party.md has its security.
NOISE = 2400
SEED = TABLE + NOISE * DEPTH  # the transfers that a batch uses up
_CHUNKS = NOISE // TREES


def chunks(link: Link, delta: Words, seed: Words) -> Iterator[Words]:
    """`Blocks` without end, for a round in each batch. A chunk is finished when it is asked for."""
    leaves = np.empty((_CHUNKS, CHUNK, 2), np.uint64)
    is_first_batch = True
    while True:
        batch = _batch(link, delta, seed, leaves, is_first_batch)
        seed, is_first_batch = np.concatenate(list(islice(batch, -(-SEED // CHUNK)))), False
        yield from batch


def _batch(link: Link, delta: Words, seed: Words, leaves: Words, setup: bool) -> Iterator[Words]:
    table, paths = seed[:TABLE], seed[TABLE:SEED].reshape(_CHUNKS, DEPTH, TREES, 4)
    tweaks = [link.next_tweak() for _ in range(_CHUNKS)]
    sums = np.empty((_CHUNKS, DEPTH, TREES, 2), np.uint64)
    sums[:, 0] = link.random(_CHUNKS, TREES, 2)
    for tweak, own_sums, own_leaves in zip(tweaks, sums, leaves, strict=True):
        loops.grow_trees(tweak, delta, own_sums, own_leaves)
    [masked] = link.exchange(sums ^ paths[..., :2], setup=setup)

    # A transfer's choice unmasks the sum of one side of a level. The path takes the other side.
    sums = masked ^ paths[..., 2:]
    holes = ((~paths[..., 2] & ONE) << np.arange(DEPTH, dtype=np.uint64)[:, None]).sum(axis=1)
    for each in zip(tweaks, sums, holes, leaves, strict=True):
        yield _finished(link, table, *each)


def _finished(
    link: Link, table: Words, tweak: Encrypt, sums: Words, holes: Words, own_leaves: Words
) -> Words:
    their_leaves, blocks = np.empty_like(own_leaves), np.empty((CHUNK, 4), np.uint64)
    loops.regrow_trees(tweak, holes, sums, their_leaves)
    columns = link.common.fill(np.empty((CHUNK, WEIGHT), np.uint16))
    loops.encode(table, columns, own_leaves, their_leaves, blocks)
    return blocks
