"""The processes that stay warm between the tests of one session or xdist worker."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from mpcpack.runtime.crew import Crew, Shape
from mpcpack.testing.plugin.flags import SETTINGS


def _size(crew: Crew) -> int:
    return crew.shape.world_size + crew.shape.has_dealer if crew.shape else 0


class Pool:
    def __init__(self, max_idle: int) -> None:
        self._max_idle = max_idle
        self._idle: OrderedDict[Shape, Crew] = OrderedDict()

    @contextmanager
    def lend(self, shape: Shape) -> Iterator[Crew]:
        __tracebackhide__ = True
        crew = self._idle.pop(shape, None) or Crew()
        try:
            yield crew
        finally:
            if self._idle.setdefault(shape, crew) is not crew:  # another thread was quicker
                crew.close()
            # The next test most likely wants the same ranks, so they stay even if they are many.
            room = max(self._max_idle, _size(crew)) if self._max_idle else 0
            while sum(map(_size, self._idle.values())) > room:
                self._idle.popitem(last=False)[1].close()

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()


_POOL = pytest.StashKey[Pool]()


def pool_of(config: pytest.Config) -> Pool:
    if _POOL not in config.stash:
        config.stash[_POOL] = Pool(config.stash[SETTINGS].max_idle)
        config.add_cleanup(config.stash[_POOL].close)
    return config.stash[_POOL]
