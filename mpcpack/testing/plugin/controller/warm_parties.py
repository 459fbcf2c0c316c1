"""The processes that stay warm between the tests of one session or xdist worker."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from mpcpack.runtime.processes.pool import Pool, Shape
from mpcpack.testing.plugin.flags import SETTINGS


def _size(pool: Pool) -> int:
    return pool.shape.world_size + pool.shape.has_dealer if pool.shape else 0


class WarmParties:
    def __init__(self, max_idle: int) -> None:
        self._max_idle = max_idle
        self._idle: OrderedDict[Shape, Pool] = OrderedDict()

    @contextmanager
    def lend(self, shape: Shape) -> Iterator[Pool]:
        __tracebackhide__ = True
        pool = self._idle.pop(shape, None) or Pool()
        try:
            yield pool
        finally:
            if self._idle.setdefault(shape, pool) is not pool:  # another thread was quicker
                pool.close()
            # The next test most likely wants the same ranks, so they stay even if they are many.
            room = max(self._max_idle, _size(pool)) if self._max_idle else 0
            while sum(map(_size, self._idle.values())) > room:
                self._idle.popitem(last=False)[1].close()

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()


_POOL = pytest.StashKey[WarmParties]()


def pool_of(config: pytest.Config) -> WarmParties:
    if _POOL not in config.stash:
        config.stash[_POOL] = WarmParties(config.stash[SETTINGS].max_idle)
        config.add_cleanup(config.stash[_POOL].close)
    return config.stash[_POOL]
