"""The processes that stay warm between the tests of one session or xdist worker."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.processes.inline_pool import InlinePool
from mpcpack.runtime.processes.pool import Shape
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.testing.plugin.rank.fixtures import forget_shared
from mpcpack.testing.plugin.rank.harness import LEAVING

Owner = pytest.Item | pytest.Class | None  # of processes that serve it alone, and end with it


class Ranks(InlinePool):
    """One set of processes at a time, and the shared fixtures that it holds."""

    def __init__(self, inline_rank: int | None, owner: Owner) -> None:
        super().__init__(LEAVING)
        self.inline_rank, self.owner = inline_rank, owner
        self.held: dict[Any, Callable[[], None]] = {}  # each with its teardown, in order of set-up
        self.setting: object = None  # the config and engine that they were set up under
        self.has_failed = False
        if owner is not None:
            owner.addfinalizer(self.close)

    @property
    def size(self) -> int:
        return self.shape.world_size + self.shape.has_dealer if self.shape else 0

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
    def lend(
        self, shape: Shape, inline_rank: int | None, owner: Owner, setting: object
    ) -> Iterator[Ranks]:
        """`setting` is that of the shared fixtures that the job needs, if it needs any."""
        __tracebackhide__ = True
        fit = [
            ranks
            for ranks in reversed(self._idle)
            if (ranks.shape, ranks.inline_rank, ranks.owner) == (shape, inline_rank, owner)
            if setting is None or not ranks.held or ranks.setting == setting
        ]
        ranks = max(fit, key=lambda each: bool(each.held)) if fit else Ranks(inline_rank, owner)
        self._idle = [other for other in self._idle if other is not ranks and other.shape]
        if inline_rank is not None:  # this process is a rank of one set at a time
            self.close(lambda other: other.inline)
        try:
            yield ranks
        finally:
            ranks.has_failed |= bool(ranks.failures)
            self._idle.append(ranks)
            # The next test most likely wants the same ranks, so they stay even if they are many.
            room = max(self._max_idle, ranks.size) if self._max_idle else 0
            for_anyone = [idle for idle in self._idle if idle.owner is None]
            while sum(idle.size for idle in for_anyone) > room:
                for_anyone.pop(0).close()

    def end_test(self) -> None:
        """Failed ranks were kept to tear down their fixtures, or for Hypothesis to shrink on.

        An inline rank's threads and sockets stay only for a class or a shared fixture.
        """
        self.close(lambda each: each.has_failed or (each.inline and not (each.held or each.owner)))

    def close(self, is_unwanted: Callable[[Ranks], object] | None = None) -> None:
        for ranks in filter(is_unwanted, self._idle[::-1]):
            self._idle.remove(ranks)
            ranks.close()


_POOL = pytest.StashKey[WarmParties]()


def pool_of(config: pytest.Config) -> WarmParties:
    if _POOL not in config.stash:
        config.stash[_POOL] = WarmParties(config.stash[SETTINGS].max_idle)
        config.add_cleanup(config.stash[_POOL].close)
    return config.stash[_POOL]
