"""Decides, in the test process, how each fixture gets to the ranks."""

import copyreg
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from types import FunctionType
from typing import Any

import pytest

from mpcpack.runtime.options import Options
from mpcpack.runtime.processes.pool import Pool
from mpcpack.runtime.shipping.calls import ship_call
from mpcpack.testing.defaults import is_property_test
from mpcpack.testing.plugin import controller
from mpcpack.testing.plugin.controller.patches import PatchRecord
from mpcpack.testing.plugin.rank import builtin_fixtures, endings
from mpcpack.testing.plugin.rank.fixtures import RankFixture, attributes_of

_IN_EACH_RANK = "a `party` argument, and it runs in each rank"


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
                        patches.setattr(base, name, controller.examples.bare(member))
            yield

    def _prepared(self, name: str, value: Any) -> Any:
        if isinstance(value, RankFixture):
            return value
        if (recipe := self._recipe(name, value)) is None:
            self._by_value[name if name.startswith("self.") else f"The fixture {name!r}"] = value
            return value
        return self._rank_fixtures.setdefault(id(value), RankFixture(name, recipe))

    def _recipe(self, name: str, value: Any) -> Callable[..., Any] | None:
        """How a rank makes its own of one of pytest's fixtures."""
        match value:
            case pytest.MonkeyPatch():
                return builtin_fixtures.monkeypatch
            case pytest.WarningsRecorder():
                return builtin_fixtures.recwarn
            case pytest.CaptureFixture():
                return partial(builtin_fixtures.capture, value.captureclass)
            case pytest.LogCaptureFixture():
                return partial(builtin_fixtures.caplog, type(value.handler))
            case pytest.FixtureRequest():
                node = builtin_fixtures.Node(name=value.node.name, nodeid=value.node.nodeid)
                facts = {"node": node, "path": self._item.path, "fixturename": value.fixturename}
                if hasattr(value, "param"):
                    facts["param"] = value.param
                    self._by_value[f"The parameter of {value.fixturename!r}"] = value.param
                return partial(builtin_fixtures.request, **facts)
        if name == "record_property" and getattr(value, "__module__", "") == "_pytest.junitxml":
            return builtin_fixtures.record_property
        if name == "subtests" and type(value).__name__.lower() == "subtests":
            self.subtests = value
            return partial(copy, endings.Reporter(self._item))
        return None

    def why_not_sent(self, pool: Pool, options: Options, *call: Any) -> str | None:
        """Names what does not reach the ranks, by sending each thing alone."""
        size = options.world_size

        def trouble(send: Callable[..., Any], *arguments: Any) -> Exception | None:
            try:
                with self.pickling():
                    send(*arguments)
            except Exception as error:
                return error
            return None

        for what, value, advice in self._travellers():
            if error := trouble(pool.run, id, [value], {}, replace(options, faults=())):
                cause = str(error.__cause__ or error).rstrip(".")
                return f"{what} cannot travel to the ranks: {cause}.\n{advice}."
        for fixture in self.fixtures:
            if error := trouble(ship_call, fixture.function, (), {}, range(size), size):
                return f"In the fixture {fixture.name!r}: {error}"
        error = trouble(ship_call, *call, range(size), size)
        return str(error) if error else None

    def _travellers(self) -> Iterator[tuple[str, Any, str]]:
        for what, value in self._by_value.items():
            yield what, value, f"Ask for plain values, or give its fixture {_IN_EACH_RANK}"
        for patch in self.patches():
            advice = f"Give the fixture that patches it {_IN_EACH_RANK}"
            yield f"What {patch.tool} put in {patch}", patch, advice
        for name, value in self.drawn.items():
            advice = "Draw plain values, and make this one from them in the test"
            yield f"What Hypothesis drew for {name!r}", value, advice
