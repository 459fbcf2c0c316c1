"""Turns some correlated transfers into 13 times as many, at 0.3 bytes each (Yang et al., "Ferret").

Each tree gives a run of transfers in which just one choice is 1 (Guo et al., "Half-Tree"). Adding
ten old transfers to each makes the choices look random, if learning parity with noise is hard.
"""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from mpcpack.protocols.two_party import loops
from mpcpack.protocols.two_party.link import Link
from mpcpack.protocols.two_party.loops import CHUNK, DEPTH, ONE, TABLE, TREES, WEIGHT, Blocks, Words

# With DEPTH, TABLE and WEIGHT this is emp-ot's ferret_b9. docs/two-party.md has its security.
NOISE = 2400
SEED = TABLE + NOISE * DEPTH  # the transfers that a batch uses up
# Trees grow in chunks, and a run of chunks is encoded while its table stays in the cache.
_RUNS, _RUN = 5, NOISE // TREES // 5


def chunks(link: Link, delta: Words, seed: Blocks) -> Iterator[Blocks]:
    """Transfers without end, for a round in each batch. A chunk is valid until the next."""
    leaves, setup = np.empty((_RUNS + 1, _RUN, CHUNK, 2), np.uint64), True
    while True:
        batch = _batch(link, delta, seed, leaves, setup)
        seed, setup = np.concatenate(list(islice(batch, -(-SEED // CHUNK))), axis=1), False
        yield from batch


def _batch(link: Link, delta: Words, seed: Blocks, leaves: Words, setup: bool) -> Iterator[Blocks]:
    offered, chosen = (side[TABLE:SEED].reshape(_RUNS, _RUN, DEPTH, TREES, 2) for side in seed)
    tweaks, sums = [link.next_tweak() for _ in range(_RUNS)], np.empty_like(offered)
    sums[:, :, 0] = link.random(_RUNS, _RUN, TREES, 2)
    for run, chunk in np.ndindex(_RUNS, _RUN):
        loops.grow_trees(tweaks[run], delta, sums[run, chunk], leaves[run, chunk])
    # A transfer's choice unmasks the sum of one side of a level. The path takes the other side.
    sums = link.exchange(sums ^ offered, setup=setup) ^ chosen
    holes = ((~chosen[..., 0] & ONE) << np.arange(DEPTH, dtype=np.uint64)[:, None]).sum(axis=2)
    columns = np.empty((_RUN * CHUNK, WEIGHT), np.uint16)
    for run in range(_RUNS):
        own, theirs = leaves[run], leaves[-1]
        for each in zip(holes[run], sums[run], theirs, strict=True):
            loops.regrow_trees(tweaks[run], *each)
        link.common.fill(columns)
        for side, blocks in zip(seed, (own, theirs), strict=True):
            loops.encode(side[:TABLE], columns, blocks.reshape(-1, 2))
        yield from zip(own, theirs, strict=True)
