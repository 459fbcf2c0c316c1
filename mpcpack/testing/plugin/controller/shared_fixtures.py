"""Fixtures that ask for `party` and have a scope wider than one test.

pytest sets up and tears down a stand-in. Each set of ranks sets up the fixture itself when a test
first needs it there, in a job with a seed of its own. So neither the fixture's shares nor a test's
depend on which tests ran before.
"""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, contextmanager
from typing import Any
from unittest import mock

import pytest

from mpcpack.testing.plugin.controller.fixture_transfer import FixtureTransfer
from mpcpack.testing.plugin.controller.warm_parties import Ranks
from mpcpack.testing.plugin.rank import fixtures
from mpcpack.testing.plugin.rank.fixtures import RankFixture

_keys = itertools.count()


class SharedFixture(RankFixture):
    """In a test's job it travels as a key, without the arguments that it was made from."""

    def __init__(
        self,
        request: pytest.FixtureRequest,
        function: Callable[..., Any],
        named: dict[str, Any],
        transfer: FixtureTransfer,
        seed: int,
    ) -> None:
        self.key, self.transfer, self.seed = next(_keys), transfer, seed
        super().__init__(str(request.fixturename), fixtures.shared_value, {"key": self.key})
        self.recipe = transfer.add_fixture(self.name, function, named)
        self.holders: set[Ranks] = set()
        self.errors: list[BaseException] = []  # of teardowns, for pytest to raise in their turn
        self._surroundings = dict(os.environ), os.getcwd()
        self.cls = _class_in_reach(self.recipe, request)
        request.addfinalizer(self._tear_down)

    def __reduce__(self) -> Any:
        return RankFixture, (self.name, self.function, self.arguments)

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """As pytest's own set-up would have found them, before narrower fixtures ran."""
        environment, folder = self._surroundings
        with mock.patch.dict(os.environ, environment, clear=True), chdir(folder):
            yield

    def _tear_down(self) -> None:
        __tracebackhide__ = True
        while self.holders:
            self.holders.pop().tear_down(self)
        if self.errors:
            raise self.errors[0]


def _class_in_reach(recipe: RankFixture, request: pytest.FixtureRequest) -> type | None:
    """The test class, if the fixture may put something on it. A class travels only if it must."""
    if request.scope == "class" and isinstance(own := recipe.arguments.get("request"), RankFixture):
        own.arguments["cls"] = request.cls
        return request.cls
    owner = getattr(recipe.function, "__self__", None)
    return owner if isinstance(owner, type) else None


def shared_among(values: Iterable[Any]) -> list[SharedFixture]:
    """The shared fixtures that these values are or depend on, in the order of their set-up."""
    found: set[SharedFixture] = set()
    for value in values:
        if isinstance(value, SharedFixture):
            found.update([value], shared_among([value.recipe]))
        elif isinstance(value, RankFixture):
            found.update(shared_among(value.arguments.values()))
    return sorted(found, key=lambda fixture: fixture.key)
