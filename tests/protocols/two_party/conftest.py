"""Two parties in two threads of the test's own process, and what each was sent."""

from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest

from mpcpack.compat.keystreams import Keys, key_from_seed
from mpcpack.protocols.two_party.operations import TwoParty


class Pair:
    def __init__(self, seed=0):
        own = [key_from_seed(3 * seed + place) for place in range(3)]
        self.parties = [TwoParty(Keys(rank, 2, own[rank], {1 - rank: own[2]})) for rank in (0, 1)]
        self.received = [[], []]
        self.random = np.random.default_rng(seed)
        self._inboxes = [SimpleQueue(), SimpleQueue()]
        for rank, party in enumerate(self.parties):
            party.link._swap = lambda words, rank=rank: self._swap(rank, words)

    def _swap(self, rank, words):
        self._inboxes[1 - rank].put(words.copy())
        theirs = self._inboxes[rank].get(timeout=60)
        assert theirs is not None, "the other party failed"
        assert theirs.shape == words.shape
        self.received[rank].append(theirs.copy())
        return theirs

    def run(self, work, *pairs):
        """The two results of `work(party, *its side of each pair)`."""

        def one(rank):
            try:
                return work(self.parties[rank], *(pair[rank] for pair in pairs))
            except BaseException:
                self._inboxes[1 - rank].put(None)
                raise

        for messages in self.received:
            messages.clear()
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(one, (0, 1)))

    def shares(self, values):
        values = np.asarray(values, np.int64)
        mask = self.random.integers(-(2**63), 2**63, values.shape)
        return values - mask, mask

    def compute(self, work, *values):
        """The value that `work` gives shares of."""
        first, second = self.run(work, *map(self.shares, values))
        return np.add(first, second)

    @property
    def bytes(self):
        return 2 * sum(message.nbytes for message in self.received[0])


@pytest.fixture(scope="session")
def new_pair():
    return Pair
