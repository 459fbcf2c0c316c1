"""The harness around a test's body, inside a rank."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest

from mpcpack.runtime import current_party
from mpcpack.runtime.rank import uplink
from mpcpack.testing.defaults import running_with
from mpcpack.testing.plugin.messages import Orders, Patch, attributes_of
from mpcpack.testing.plugin.namespaces import Namespace
from mpcpack.testing.plugin.rank import endings, examples, relaying
from mpcpack.testing.plugin.rank.fixtures import Fixtures
from mpcpack.testing.plugin.rank.unraisable import warning_of_uncaught_exceptions
from mpcpack.wire.steps import OutOfStep
from mpcpack.wire.transports.interface import LinkLost

LEAVING = (KeyboardInterrupt, pytest.exit.Exception)


def _apply(patch: Patch, monkeypatch: pytest.MonkeyPatch) -> None:
    target: Any = patch.module
    try:
        for step in patch.path:
            target = getattr(target, step) if isinstance(step, str) else target[step[0]]
    except (AttributeError, LookupError):
        raise LookupError(
            f"A fixture patched {patch}, but a new import of {patch.module.__name__} has no such "
            "object. Give that fixture a `party` argument, and it runs in each rank."
        ) from None
    if patch.is_item and patch.value:
        monkeypatch.setitem(target, patch.key, *patch.value)
    elif patch.is_item:
        monkeypatch.delitem(target, patch.key, raising=False)
    elif patch.value:
        monkeypatch.setattr(target, patch.key, patch.value[0], raising=False)
    else:
        monkeypatch.delattr(target, patch.key, raising=False)


def _pass_breakpoint(*args: Any, **kwargs: Any) -> None:
    print("Passed a breakpoint: with --mpc-inline-rank, only that rank stops.", file=sys.stderr)


class Harness:
    """Called on every rank in place of `fn`. `named` are its arguments that are fixtures."""

    def __init__(self, fn: Callable[..., Any], named: dict[str, Any], orders: Orders) -> None:
        self._fn, self._named, self._orders = fn, named, orders
        self._namespace = Namespace(getattr(fn, "test_method", fn), orders.world_size)
        self._of_fixtures = [Namespace(one.function, orders.world_size) for one in orders.fixtures]
        self._failure: BaseException | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        orders, result = self._orders, None
        with relaying.relaying(orders), pytest.MonkeyPatch.context() as monkeypatch:
            self._namespace.publish(monkeypatch)
            if orders.inline_rank is None:
                monkeypatch.setattr(pytest, "set_trace", uplink.set_trace)
            elif not uplink.is_inline():
                for name in ("sys.breakpointhook", "pdb.set_trace", "pytest.set_trace"):
                    monkeypatch.setattr(name, _pass_breakpoint)
            # The body's failure is reported first, since a teardown may wait for other ranks.
            with self._reporting(), ExitStack() as cleanup, self._reporting():
                for patch in orders.patches:
                    _apply(patch, monkeypatch)
                fixtures = Fixtures(cleanup)
                for fixture in orders.shared:
                    fixtures.value(fixture)
                if orders.style is not None:
                    attributes = attributes_of(self._fn)
                    attributes.update(fixtures.resolve(attributes))
                for fixture in orders.fixtures:
                    fixtures.value(fixture)
                result = self._call(args, {**kwargs, **fixtures.resolve(self._named)})
        # What a test returns is a mistake to report, and may be a share that cannot be sent.
        return repr(type(result)) if orders.style and result is not None else result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        orders = self._orders
        with ExitStack() as checks:
            checks.enter_context(running_with(orders.options))
            checks.enter_context(warning_of_uncaught_exceptions(orders.place))
            if orders.check_ranges:
                from mpcpack.numerics import checking_ranges

                checks.enter_context(checking_ranges())
            if orders.example is not None:
                imports = self._namespace.imports_hypothesis
                checks.enter_context(examples.running(orders.example, imports_hypothesis=imports))
            if orders.trace and current_party().rank == (orders.inline_rank or 0):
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
            if uplink.is_inline() and isinstance(error, LEAVING):
                raise
            if style is None or error is self._failure or os.getpid() != pid:
                raise
            # After a skip, returning and not raising lets the other ranks go on, and perhaps fail.
            if endings.report(error, style, self._orders.place):
                self._failure = error
                raise
