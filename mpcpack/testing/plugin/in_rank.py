"""The harness around a test's body, inside a rank."""

import inspect
import os
import sys
import unittest
from bdb import BdbQuit
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import pytest

import mpcpack
from mpcpack.runtime import current_party, uplink
from mpcpack.testing.plugin import relaying
from mpcpack.testing.plugin.messages import Ending, Orders, Patch, RankFixture
from mpcpack.wire.steps import OutOfStep, off_the_record
from mpcpack.wire.transport import LinkLost

_PACKAGE = os.path.dirname(mpcpack.__file__) + os.sep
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


def _publish_module(fn: Callable[..., Any], monkeypatch: pytest.MonkeyPatch) -> None:
    namespace = getattr(inspect.unwrap(fn), "__globals__", {})
    name = namespace.get("__name__")
    if name and getattr(sys.modules.get(name), "__dict__", None) is not namespace:
        monkeypatch.setitem(sys.modules, name, _ModuleView(namespace))  # type: ignore[misc]
        while name := name.rpartition(".")[0]:  # importlib mode makes up the packages too
            with suppress(ImportError):
                import_module(name)
            if name not in sys.modules:
                monkeypatch.setitem(sys.modules, name, SimpleNamespace(__path__=[]))  # type: ignore[misc]


def _users_frames(excinfo: pytest.ExceptionInfo[BaseException], *, shorten: bool) -> Any:
    def is_users(entry: Any) -> bool:
        file = str(entry.path)
        hidden = "__unittest" in entry.frame.f_globals or file == inspect.getfile(ExitStack)
        return not (hidden or file.startswith(_PACKAGE))

    entries = excinfo.traceback.filter(is_users).filter(excinfo)
    if shorten:
        entries[1:-1] = [entry.with_repr_style("short") for entry in entries[1:-1]]
    return entries


def _picture(excinfo: pytest.ExceptionInfo[BaseException], how: dict[str, Any]) -> Any:
    """The traceback as pytest shows it. Only here do the frames still have their variables."""
    how = dict(how)
    full, shorten = how.pop("full"), how.pop("shorten")
    if isinstance(excinfo.value, pytest.fail.Exception) and not excinfo.value.pytrace:
        how["style"] = "value"
    if full or not _users_frames(excinfo, shorten=False):
        return excinfo.getrepr(funcargs=True, tbfilter=False, **how)
    picture = excinfo.getrepr(
        funcargs=True, tbfilter=lambda each: _users_frames(each, shorten=shorten), **how
    )
    if picture.reprcrash is not None:
        picture.reprcrash.path, picture.reprcrash.lineno = _place(excinfo)
    return picture


def _place(excinfo: pytest.ExceptionInfo[BaseException]) -> tuple[str, int]:
    entry = (_users_frames(excinfo, shorten=False) or excinfo.traceback)[-1]
    return str(entry.path), entry.lineno + 1


def _open_debugger(error: BaseException) -> None:
    trace: Any = error.__traceback__
    while trace.tb_next and trace.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        trace = trace.tb_next
    last, entry = trace, trace
    while entry := entry.tb_next:
        frame = entry.tb_frame
        hidden = frame.f_locals.get("__tracebackhide__") or "__unittest" in frame.f_globals
        if not (hidden or frame.f_code.co_filename.startswith(_PACKAGE)):
            last = entry
    rest, last.tb_next = last.tb_next, None  # so that the prompt opens at the user's line
    try:
        uplink.post_mortem(trace)
    finally:
        last.tb_next = rest


class Harness:
    """Called on every rank in place of `fn`. `named` are its arguments that are fixtures."""

    def __init__(self, fn: Callable[..., Any], named: dict[str, Any], orders: Orders) -> None:
        self._fn, self._named, self._orders = fn, named, orders
        self._failure: BaseException | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        orders, result = self._orders, None
        with relaying.relaying(orders), pytest.MonkeyPatch.context() as monkeypatch:
            _publish_module(getattr(self._fn, "test_method", self._fn), monkeypatch)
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
            how = self._orders.traceback
            if how is None or error is self._failure or os.getpid() != pid:
                raise
            if isinstance(error, BdbQuit):
                sys.settrace(None)
            excinfo = pytest.ExceptionInfo.from_exception(error)
            kind = next((_OUTCOMES[cls] for cls in type(error).__mro__ if cls in _OUTCOMES), None)
            raised, place = excinfo.typename, _place(excinfo)
            if kind is not None:
                # Returning, not raising, lets the other ranks go on, and perhaps fail.
                code = getattr(error, "returncode", None)
                relaying.ask(Ending(kind, raised, str(error), place, code))
                return
            self._failure = error
            ending = Ending("failed", raised, excinfo.exconly(True), place, _picture(excinfo, how))
            if relaying.ask(ending):
                _open_debugger(error)
            raise
