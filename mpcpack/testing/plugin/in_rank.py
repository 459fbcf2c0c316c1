"""The harness around a test's body, inside a rank."""

import inspect
import os
import sys
import unittest
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest

from mpcpack.runtime import current_party, uplink
from mpcpack.testing.plugin import pictures, relaying
from mpcpack.testing.plugin.messages import Ending, Orders, Patch, RankFixture
from mpcpack.wire.steps import OutOfStep, off_the_record
from mpcpack.wire.transport import LinkLost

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
    target: Any = import_module(patch.home[0])
    for attribute in patch.home[1:]:
        target = getattr(target, attribute)
    if patch.is_item and patch.value:
        monkeypatch.setitem(target, patch.key, *patch.value)
    elif patch.is_item:
        monkeypatch.delitem(target, patch.key, raising=False)
    elif patch.value:
        monkeypatch.setattr(target, patch.key, patch.value[0], raising=False)
    else:
        monkeypatch.delattr(target, patch.key, raising=False)


class _ModuleView:
    """Lets pickle and monkeypatch find by name what travelled here from a test module."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        namespace.setdefault("__spec__", None)
        self.__dict__ = namespace


def _globals_of(fn: Callable[..., Any]) -> dict[str, Any]:
    return getattr(inspect.unwrap(getattr(fn, "test_method", fn)), "__globals__", {})


def _publish(
    namespace: dict[str, Any], imports: dict[str, str], monkeypatch: pytest.MonkeyPatch
) -> None:
    """Only the globals that a test uses travel with it. This makes a module of them again."""
    modules: dict[str, Any] = sys.modules
    name = namespace.get("__name__")
    if not name or getattr(modules.get(name), "__dict__", None) is namespace:
        return
    for alias, module in imports.items():  # for whoever types at a debugger's prompt
        if module in modules:
            namespace.setdefault(alias, modules[module])
    monkeypatch.setitem(modules, name, _ModuleView(namespace))
    while name := name.rpartition(".")[0]:  # importlib mode makes up the packages too
        with suppress(ImportError):
            import_module(name)
        if name not in modules:
            monkeypatch.setitem(modules, name, SimpleNamespace(__path__=[]))


class Harness:
    """Called on every rank in place of `fn`. `named` are its arguments that are fixtures."""

    def __init__(self, fn: Callable[..., Any], named: dict[str, Any], orders: Orders) -> None:
        self._fn, self._named, self._orders = fn, named, orders
        self._imports = {
            alias: value.__name__
            for alias, value in _globals_of(fn).items()
            if type(value) is ModuleType
        }
        self._failure: BaseException | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        orders, result = self._orders, None
        with relaying.relaying(orders), pytest.MonkeyPatch.context() as monkeypatch:
            _publish(_globals_of(self._fn), self._imports, monkeypatch)
            monkeypatch.setattr(pytest, "set_trace", uplink.set_trace)
            for patch in orders.patches:
                _apply(patch, monkeypatch)
            # The body's failure is reported first, since a teardown may wait for other ranks.
            with self._reporting(), ExitStack() as cleanup, self._reporting():
                fixtures = _Fixtures(cleanup)
                for fixture in orders.fixtures:
                    fixtures.value(fixture)
                result = self._call(args, {**kwargs, **fixtures.resolve(self._named)})
        return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with ExitStack() as checks:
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
            place = pictures.place_of(raised, self._orders.place)
            kind = next((_OUTCOMES[cls] for cls in type(error).__mro__ if cls in _OUTCOMES), None)
            if kind is not None:
                # Returning, not raising, lets the other ranks go on, and perhaps fail.
                code = getattr(error, "returncode", None)
                relaying.ask(Ending(kind, raised.typename, str(error), place, code))
                return
            self._failure, picture = error, pictures.draw(raised, style, place)
            ending = Ending("failed", raised.typename, raised.exconly(True), place, picture)
            if relaying.ask(ending) and (trace := error.__traceback__):
                uplink.post_mortem(pictures.users_traceback(trace) or trace)
            raise
