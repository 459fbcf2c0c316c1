"""Sets up fixtures in a rank: those of one test, and the shared ones that outlive its job."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from types import MethodType
from typing import Any

import pytest

from mpcpack.testing.plugin.rank.namespaces import globals_of
from mpcpack.testing.plugin.rank.side_effects import with_side_effects
from mpcpack.wire.steps import off_the_record


@dataclass(eq=False)
class RankFixture:
    """Stands in the test process for a fixture that each rank sets up for itself."""

    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<fixture {self.name!r}, which has a value only in the ranks>"


def attributes_of(test: Callable[..., Any]) -> dict[str, Any]:
    """What travels on the instance of a test that is a method."""
    if isinstance(test, MethodType):
        return {} if isinstance(test.__self__, type) else getattr(test.__self__, "__dict__", {})
    return vars(test)["given"] if hasattr(test, "test_method") else {}  # a RankTest


class Fixtures(ExitStack):
    """Sets up each fixture once, and at its exit tears them down in reverse."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[RankFixture, Any] = {}

    def resolve(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(value) for name, value in arguments.items()}

    def value(self, fixture: Any) -> Any:
        """What is not a rank's fixture is its own value."""
        if not isinstance(fixture, RankFixture):
            return fixture
        if fixture not in self.values:
            value = fixture.function(**self.resolve(fixture.arguments))
            is_generator = inspect.isgeneratorfunction(fixture.function)
            self.values[fixture] = self._first_of(value, fixture.name) if is_generator else value
        return self.values[fixture]

    def _first_of(self, generator: Iterator[Any], name: str) -> Any:
        for value in generator:
            self.callback(_run_to_end, generator, name)
            return value
        raise ValueError(f"The fixture {name!r} did not yield a value.")


def _run_to_end(generator: Iterator[Any], name: str) -> None:
    with off_the_record():
        for _ in generator:
            raise ValueError(f"The fixture {name!r} has more than one yield.")


_shared: dict[int, tuple[Callable[[], Any], ExitStack]] = {}


def set_up(key: int, fixture: RankFixture, cls: type | None) -> None:
    """The job that sets up a shared fixture, which this rank then keeps under `key`."""
    with Fixtures() as fixtures:
        fixtures.resolve(fixture.arguments)
        make, namespace = partial(fixtures.value, fixture), globals_of(fixture.function)
        _shared[key] = with_side_effects(make, namespace, cls), fixtures.pop_all()


def shared_value(key: int) -> Any:
    return _shared[key][0]()


def tear_down(key: int) -> None:
    repeat_side_effects, cleanup = _shared.pop(key)
    repeat_side_effects()
    cleanup.close()


def forget_shared() -> None:
    """For a rank whose process goes on after the others have ended."""
    while _shared:
        # A teardown that needs the others fails, but it must have the chance to undo its patches.
        with suppress(Exception, pytest.fail.Exception, pytest.skip.Exception):
            tear_down(next(reversed(_shared)))
