"""Sets up fixtures in a rank: those of one test, and the shared ones that outlive its job."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext, suppress
from typing import Any, NamedTuple

import pytest

from mpcpack.testing.plugin.messages import RankFixture
from mpcpack.testing.plugin.rank.side_effects import SideEffects
from mpcpack.wire.steps import off_the_record


class Fixtures:
    """Sets up each fixture once, and tears them down in reverse."""

    def __init__(self, cleanup: ExitStack, *, has_own_job: bool = False) -> None:
        self._cleanup = cleanup
        self._apart_from_test = nullcontext if has_own_job else off_the_record
        self._values: dict[RankFixture, Any] = {}

    def resolve(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self.value(value) if isinstance(value, RankFixture) else value
            for name, value in arguments.items()
        }

    def value(self, fixture: RankFixture) -> Any:
        if fixture not in self._values:
            arguments = self.resolve(fixture.arguments)
            with self._apart_from_test():
                value = fixture.function(**arguments)
                if inspect.isgeneratorfunction(fixture.function):
                    value = self._first_of(value, fixture.name)
            self._values[fixture] = value
        return self._values[fixture]

    def _first_of(self, generator: Iterator[Any], name: str) -> Any:
        for value in generator:
            self._cleanup.callback(_run_to_end, generator, name)
            return value
        raise ValueError(f"The fixture {name!r} did not yield a value.")


def _run_to_end(generator: Iterator[Any], name: str) -> None:
    with off_the_record():
        for _ in generator:
            raise ValueError(f"The fixture {name!r} has more than one yield.")


class _Shared(NamedTuple):
    value: Any
    cleanup: ExitStack
    effects: SideEffects


_shared: dict[int, _Shared] = {}


class SetUp:
    """The job that sets up a shared fixture, which this rank then keeps under `key`."""

    def __init__(self, key: int, fixture: RankFixture, cls: type | None) -> None:
        self._key, self._fixture, self._class = key, fixture, cls
        self.__wrapped__ = fixture.function

    def __call__(self) -> None:
        with ExitStack() as cleanup:
            fixtures = Fixtures(cleanup, has_own_job=True)
            fixtures.resolve(self._fixture.arguments)
            with SideEffects(self._fixture.function, self._class) as effects:
                value = fixtures.value(self._fixture)
            _shared[self._key] = _Shared(value, cleanup.pop_all(), effects)


def shared_value(key: int) -> Any:
    _shared[key].effects.repeat()
    return _shared[key].value


def tear_down(key: int) -> None:
    _shared[key].effects.repeat()
    _shared.pop(key).cleanup.close()


def forget_shared() -> None:
    """For a rank whose process goes on after the others have ended."""
    while _shared:
        # A teardown that needs the others fails, but it must have the chance to undo its patches.
        with suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
            tear_down(next(reversed(_shared)))
