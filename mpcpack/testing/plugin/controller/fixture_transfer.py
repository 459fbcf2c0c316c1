"""Decides, in the test process, how each fixture gets to the ranks."""

import copyreg
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import pytest

from mpcpack.errors import PartyError
from mpcpack.runtime.options import Options
from mpcpack.runtime.processes.failures import Failure
from mpcpack.runtime.processes.pool import Pool
from mpcpack.runtime.shipping.calls import ship_call
from mpcpack.testing.defaults import is_property_test
from mpcpack.testing.plugin import tracebacks
from mpcpack.testing.plugin.controller.examples import bare
from mpcpack.testing.plugin.controller.patches import PatchRecord
from mpcpack.testing.plugin.messages import Patch, RankFixture, attributes_of
from mpcpack.testing.plugin.rank import builtin_fixtures, endings

_BUILTIN_FIXTURES: dict[type, Callable[..., Any]] = {
    pytest.MonkeyPatch: builtin_fixtures.monkeypatch,
    pytest.WarningsRecorder: builtin_fixtures.recwarn,
}


class FixtureTransfer:
    def __init__(self, item: pytest.Function, record: PatchRecord, *, is_shared: bool) -> None:
        self._item, self._record = item, record
        # A shared fixture must not see the patches of the test that happens to need it first.
        self.patches = record.in_force().copy if is_shared else record.in_force
        self.subtests: Any = None  # pytest's own, if the ranks have asked for it
        self.drawn: dict[str, Any] = {}  # the arguments of Hypothesis's example
        self._rank_fixtures: dict[int, RankFixture] = {}
        self._by_value: dict[str, Any] = {}
        self.fixtures: list[RankFixture] = []  # those that ask for `party`, in order of set-up

    def add_fixture(self, name: str, function: Callable[..., Any], named: dict[str, Any]) -> Any:
        self.fixtures.append(RankFixture(name, function, self.prepare(named)))
        return self.fixtures[-1]

    def prepare(self, named: dict[str, Any]) -> dict[str, Any]:
        """Replaces pytest's own fixtures, which are tied to this process, by those of the ranks."""
        return {name: self._prepared(name, value) for name, value in named.items()}

    @contextmanager
    def with_rank_fixtures_on_self(self, fn: Callable[..., Any]) -> Iterator[None]:
        """The same for those that a fixture put on the test's instance: `self.caplog = caplog`."""
        __tracebackhide__ = True
        attributes = attributes_of(fn)
        with pytest.MonkeyPatch.context() as patches:
            for name, value in list(attributes.items()):
                if (prepared := self._prepared(f"self.{name}", value)) is not value:
                    patches.setitem(attributes, name, prepared)
            yield

    @contextmanager
    def pickling(self) -> Iterator[None]:
        """Takes out of the way what would keep a job from travelling as it is."""
        __tracebackhide__ = True
        reducers: Any = vars(copyreg)["dispatch_table"]
        with pytest.MonkeyPatch.context() as patches, self._record.lifted():
            # A function carries its marks, and they hold the parameters of all its tests.
            patches.setitem(reducers, pytest.Mark, lambda mark: (type(None), ()))
            # A class travels whole, and what @given wraps around a method cannot.
            for base in getattr(self._item.cls, "__mro__", ()):
                for name, member in list(vars(base).items()):
                    if isinstance(member, FunctionType) and is_property_test(member):
                        patches.setattr(base, name, bare(member))
            yield

    def _prepared(self, name: str, value: Any) -> Any:
        if isinstance(value, RankFixture):
            return value
        if id(value) not in self._rank_fixtures:
            if (fixture := self._rank_fixture(name, value)) is None:
                self._by_value[name] = value
                return value
            self._rank_fixtures[id(value)] = fixture
        return self._rank_fixtures[id(value)]

    def _rank_fixture(self, name: str, value: Any) -> RankFixture | None:
        if type(value) in _BUILTIN_FIXTURES:
            return RankFixture(name, _BUILTIN_FIXTURES[type(value)])
        if isinstance(value, pytest.CaptureFixture):
            return RankFixture(name, builtin_fixtures.capture, {"kind": value.captureclass})
        if isinstance(value, pytest.LogCaptureFixture):
            return RankFixture(name, builtin_fixtures.caplog, {"kind": type(value.handler)})
        if isinstance(value, pytest.FixtureRequest):
            node = builtin_fixtures.Node(name=value.node.name, nodeid=value.node.nodeid)
            facts = {"node": node, "path": self._item.path, "fixturename": value.fixturename}
            if hasattr(value, "param"):
                facts["param"] = self._by_value[f"{value.fixturename}'s parameter"] = value.param
            return RankFixture(name, builtin_fixtures.request, facts)
        if name == "record_property" and getattr(value, "__module__", "") == "_pytest.junitxml":
            return RankFixture(name, builtin_fixtures.record_property)
        if name == "subtests" and type(value).__name__.lower() == "subtests":
            self.subtests, item = value, self._item
            style, place = tracebacks.style_of(item.config), tracebacks.start_of(item)
            return RankFixture(name, endings.Subtests, {"style": style, "place": place})
        return None

    def why_not_sent(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], world_size: int
    ) -> str | None:
        """Names the fixture, patch or part of the call that cannot be pickled."""

        def trouble(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> BaseException | None:
            try:
                with self.pickling():
                    ship_call(fn, args, kwargs, range(world_size), world_size)
            except Exception as error:
                return error
            return None

        for value, refusal in self._travellers():
            if error := trouble(id, value):
                return refusal(error.__cause__ or error)
        for fixture in self.fixtures:
            if error := trouble(fixture.function):
                return f"In the fixture {fixture.name!r}: {error}"
        error = trouble(fn, *args, **kwargs)
        return str(error) if error else None

    def why_not_loaded(
        self, failures: Sequence[Failure], pool: Pool, options: Options
    ) -> str | None:
        """Names the fixture or patch that was pickled, but that the ranks could not unpickle."""

        def trouble(value: Any) -> BaseException | None:
            try:
                with self.pickling():
                    pool.run(id, [value], {}, replace(options, faults=()))
            except PartyError as error:
                return error.__cause__ or error
            return None

        if any(failure.report.summary.startswith("could not load") for failure in failures):
            for value, refusal in self._travellers():
                if error := trouble(value):
                    return refusal(error)
        return None

    def _travellers(self) -> list[tuple[Any, Callable[[BaseException], str]]]:
        return [
            *((value, partial(_refusal, name)) for name, value in self._by_value.items()),
            *((patch, partial(_patch_refusal, patch)) for patch in self.patches()),
            *((value, partial(_drawn_refusal, name)) for name, value in self.drawn.items()),
        ]


def _drawn_refusal(name: str, cause: BaseException) -> str:
    return (
        f"What Hypothesis drew for {name!r} cannot travel to the ranks: {str(cause).rstrip('.')}.\n"
        "Draw plain values, and make this one from them in the test."
    )


def _patch_refusal(patch: Patch, cause: BaseException) -> str:
    return (
        f"What {patch.tool} put in {patch} cannot travel to the ranks: {str(cause).rstrip('.')}.\n"
        "Give the fixture that patches it a `party` argument, and it runs in each rank."
    )


def _refusal(name: str, cause: BaseException) -> str:
    what = name if name.startswith("self.") else f"The fixture {name!r}"
    return (
        f"{what} cannot travel to the ranks: {str(cause).rstrip('.')}.\n"
        "Ask for plain values, or make this one in a fixture that has a `party` argument, "
        "which runs in each rank."
    )
