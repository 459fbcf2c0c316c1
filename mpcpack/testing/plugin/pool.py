"""The processes that stay warm between the tests of one session or xdist worker."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

from mpcpack.runtime.crew import Crew, Shape


def _size(crew: Crew) -> int:
    return crew.shape.world_size + crew.shape.has_dealer if crew.shape else 0


class Pool:
    def __init__(self, max_idle: int) -> None:
        self._max_idle = max_idle
        self._idle: OrderedDict[Shape, Crew] = OrderedDict()

    @contextmanager
    def lend(self, shape: Shape) -> Iterator[Crew]:
        crew = self._idle.pop(shape, None) or Crew()
        try:
            yield crew
        finally:
            if self._idle.setdefault(shape, crew) is not crew:  # another thread was quicker
                crew.close()
            while self._idle and sum(map(_size, self._idle.values())) > self._max_idle:
                self._idle.popitem(last=False)[1].close()

    def close(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()
