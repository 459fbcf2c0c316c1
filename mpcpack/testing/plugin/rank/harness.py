"""The harness around a test's body, inside a rank."""

import inspect
import os
import sys
import unittest
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from mpcpack.runtime import current_party
from mpcpack.runtime.rank import uplink
from mpcpack.testing.plugin import tracebacks
from mpcpack.testing.plugin.messages import Ending, Orders, Patch, RankFixture, attributes_of
from mpcpack.testing.plugin.namespaces import Namespace
from mpcpack.testing.plugin.rank import relaying
from mpcpack.testing.plugin.rank.unraisable import warning_of_uncaught_exceptions
from mpcpack.wire.steps import OutOfStep, off_the_record
from mpcpack.wire.transports.interface import LinkLost

_OUTCOMES: dict[Any, Any] = {
    pytest.skip.Exception: "skipped",
    unittest.SkipTest: "skipped",
    pytest.xfail.Exception: "xfailed",
    pytest.exit.Exception: "exit",
}


class _Fixtures:
    """Sets up each fixture once, and tears them down in reverse."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._values: dict[RankFixture, Any] = {}

    def resolve(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {
            name: self.value(value) if isinstance(value, RankFixture) else value
            for name, value in arguments.items()
        }

    def value(self, fixture: RankFixture) -> Any:
        if fixture not in self._values:
            arguments = self.resolve(fixture.arguments)
            with off_the_record():
                value = fixture.function(**arguments)
                if inspect.isgeneratorfunction(fixture.function):
                    value = self._first_of(value, fixture.name)
            self._values[fixture] = value
        return self._values[fixture]

    def _first_of(self, generator: Iterator[Any], name: str) -> Any:
        for value in generator:
            self._cleanup.callback(_tear_down, generator, name)
            return value
        raise ValueError(f"The fixture {name!r} did not yield a value.")


def _tear_down(generator: Iterator[Any], name: str) -> None:
    with off_the_record():
        for _ in generator:
            raise ValueError(f"The fixture {name!r} has more than one yield.")


def _apply(patch: Patch, monkeypatch: pytest.MonkeyPatch) -> None:
    target: Any = patch.module
    for attribute in patch.path:
        target = getattr(target, attribute)
    if patch.is_item and patch.value:
        monkeypatch.setitem(target, patch.key, *patch.value)
    elif patch.is_item:
        monkeypatch.delitem(target, patch.key, raising=False)
    elif patch.value:
        monkeypatch.setattr(target, patch.key, patch.value[0], raising=False)
    else:
        monkeypatch.delattr(target, patch.key, raising=False)


class Harness:
    """Called on every rank in place of `fn`. `named` are its arguments that are fixtures."""

    def __init__(self, fn: Callable[..., Any], named: dict[str, Any], orders: Orders) -> None:
        self._fn, self._named, self._orders = fn, named, orders
        self._namespace = Namespace(getattr(fn, "test_method", fn))
        self._failure: BaseException | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        orders, result = self._orders, None
        with relaying.relaying(orders), pytest.MonkeyPatch.context() as monkeypatch:
            self._namespace.publish(monkeypatch)
            monkeypatch.setattr(pytest, "set_trace", uplink.set_trace)
            for patch in orders.patches:
                _apply(patch, monkeypatch)
            # The body's failure is reported first, since a teardown may wait for other ranks.
            with self._reporting(), ExitStack() as cleanup, self._reporting():
                fixtures = _Fixtures(cleanup)
                if orders.style is not None:
                    attributes = attributes_of(self._fn)
                    attributes.update(fixtures.resolve(attributes))
                for fixture in orders.fixtures:
                    fixtures.value(fixture)
                result = self._call(args, {**kwargs, **fixtures.resolve(self._named)})
        # What a test returns is a mistake to report, and may be a share that cannot be sent.
        return repr(type(result)) if orders.style and result is not None else result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as checks:
            checks.enter_context(warning_of_uncaught_exceptions(self._orders.place))
            if self._orders.check_ranges:
                from mpcpack.numerics import checking_ranges

                checks.enter_context(checking_ranges())
            if self._orders.trace and current_party().rank == 0:
                return uplink.step_through(self._fn, *args, **kwargs)
            return self._fn(*args, **kwargs)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        pid = os.getpid()
        try:
            yield
        except (OutOfStep, LinkLost):
            raise
        except BaseException as error:
            style = self._orders.style
            if style is None or error is self._failure or os.getpid() != pid:
                raise
            if isinstance(error, BdbQuit):
                sys.settrace(None)
            raised = pytest.ExceptionInfo.from_exception(error)
            place = tracebacks.place_of(raised, self._orders.place)
            kind = next((_OUTCOMES[cls] for cls in type(error).__mro__ if cls in _OUTCOMES), None)
            if kind is not None:
                # Returning, not raising, lets the other ranks go on, and perhaps fail.
                code = getattr(error, "returncode", None)
                relaying.ask(Ending(kind, raised.typename, str(error), place, code))
                return
            self._failure, longrepr = error, tracebacks.draw(raised, style, place)
            ending = Ending("failed", raised.typename, raised.exconly(True), place, longrepr)
            if relaying.ask(ending) and (trace := error.__traceback__):
                uplink.post_mortem(tracebacks.users_traceback(trace) or trace)
            raise
