"""The processes that stay warm between the tests of one session or xdist worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import pytest

from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.processes.inline_pool import InlinePool
from mpcpack.runtime.processes.pool import Shape
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.testing.plugin.rank.fixtures import forget_shared
from mpcpack.testing.plugin.rank.harness import LEAVING


class Ranks(InlinePool):
    """One set of processes at a time, and the shared fixtures that it holds."""

    _last_inline: ClassVar["Ranks | None"] = None

    def __init__(self) -> None:
        super().__init__(LEAVING)
        self.held: dict[Any, Callable[[], None]] = {}  # each with its teardown, in order of set-up
        self.setting: object = None  # the config and engine that they were set up under

    @property
    def size(self) -> int:
        return self.shape.world_size + self.shape.has_dealer if self.shape else 0

    def run_inline(self, rank: int | None) -> None:
        """This process is a rank of one set at a time, since shared fixtures change it."""
        if rank != self.inline_rank:
            self.close()
        self.inline_rank = rank
        if rank is not None and Ranks._last_inline is not self:
            if Ranks._last_inline is not None and Ranks._last_inline.inline:
                Ranks._last_inline.close()
            Ranks._last_inline = self

    def suits(self, setting: object) -> bool:
        return setting is None or not self.held or self.setting == setting

    def tear_down(self, fixture: Any) -> None:
        """Other fixtures stay, and so do the processes."""
        if fixture in self.held and self.supervisor.all_alive():
            self.held.pop(fixture)()
        self.held.pop(fixture, None)

    def close(self) -> None:
        try:
            while self.held and not self.supervisor.left_messages():
                self.tear_down(next(reversed(self.held)))
        finally:
            super().close()

    def kill(self) -> None:
        self.held.clear()
        inline = self.inline
        super().kill()
        if inline is not None:
            with inline.in_role(Console()):
                forget_shared()


class WarmParties:
    def __init__(self, max_idle: int) -> None:
        self._max_idle = max_idle
        self._idle: list[Ranks] = []  # the longest idle first

    @contextmanager
    def lend(self, shape: Shape, setting: object) -> Iterator[Ranks]:
        """`setting` is that of the shared fixtures that the job needs, if it needs any."""
        __tracebackhide__ = True
        fit = [ranks for ranks in self._idle if ranks.shape == shape and ranks.suits(setting)]
        ranks = max(reversed(fit), key=lambda ranks: bool(ranks.held), default=None) or Ranks()
        self._idle = [other for other in self._idle if other is not ranks and other.shape]
        try:
            yield ranks
        finally:
            if ranks.shape is not None:
                self._idle.append(ranks)
            # The next test most likely wants the same ranks, so they stay even if they are many.
            room = max(self._max_idle, ranks.size) if self._max_idle else 0
            while sum(idle.size for idle in self._idle) > room:
                self._idle.pop(0).close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()


_POOL = pytest.StashKey[WarmParties]()
_OWN = pytest.StashKey[Ranks]()


def pool_of(config: pytest.Config) -> WarmParties:
    if _POOL not in config.stash:
        config.stash[_POOL] = WarmParties(config.stash[SETTINGS].max_idle)
        config.add_cleanup(config.stash[_POOL].close)
    return config.stash[_POOL]


def ranks_of(node: pytest.Item | pytest.Class) -> Ranks:
    """Processes that serve one test or class alone, and end with it."""
    if _OWN not in node.stash:
        node.stash[_OWN] = Ranks()
    if node.stash[_OWN].shape is None:
        node.addfinalizer(node.stash[_OWN].close)
    return node.stash[_OWN]
