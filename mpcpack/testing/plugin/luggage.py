"""Decides, in the test process, how each fixture and each monkeypatch gets to the ranks."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest

from mpcpack.runtime.shipping import travels_by_value, why_it_cannot_travel
from mpcpack.testing.plugin import twins
from mpcpack.testing.plugin.messages import Patch, RankFixture

_CAPTURES = ("capsys", "capfd", "capsysbinary", "capfdbinary", "capteesys")
_TWINS: dict[type, Callable[..., Any]] = {
    pytest.MonkeyPatch: twins.monkeypatch,
    pytest.LogCaptureFixture: twins.caplog,
    pytest.WarningsRecorder: twins.recwarn,
}


class Luggage:
    def __init__(self, item: pytest.Function) -> None:
        self._item = item
        self._twins: dict[int, RankFixture] = {}
        self._by_value: dict[str, Any] = {}
        self.fixtures: list[RankFixture] = []  # those that ask for `party`, in order of set-up

    def add_fixture(self, name: str, function: Callable[..., Any], named: dict[str, Any]) -> Any:
        self.fixtures.append(RankFixture(name, function, self.prepare(named)))
        return self.fixtures[-1]

    def prepare(self, named: dict[str, Any]) -> dict[str, Any]:
        """Replaces pytest's own fixtures, which are tied to this process, by their twins."""
        return {name: self._prepared(name, value) for name, value in named.items()}

    def _prepared(self, name: str, value: Any) -> Any:
        if isinstance(value, RankFixture):
            return value
        if id(value) not in self._twins:
            if (twin := self._twin(name, value)) is None:
                self._by_value[name] = value
                return value
            self._twins[id(value)] = twin
        return self._twins[id(value)]

    def _twin(self, name: str, value: Any) -> RankFixture | None:
        if type(value) in _TWINS:
            return RankFixture(name, _TWINS[type(value)])
        if isinstance(value, pytest.CaptureFixture):
            return RankFixture(
                name, twins.capture, {"name": name if name in _CAPTURES else "capsys"}
            )
        if isinstance(value, pytest.FixtureRequest):
            node = SimpleNamespace(name=self._item.name, nodeid=self._item.nodeid)
            facts = {"node": node, "path": self._item.path, "fixturename": value.fixturename}
            if hasattr(value, "param"):
                facts["param"] = self._by_value[f"{value.fixturename}'s parameter"] = value.param
            return RankFixture(name, twins.request, facts)
        if name == "record_property" and getattr(value, "__module__", "") == "_pytest.junitxml":
            return RankFixture(name, twins.record_property)
        return None

    def patches(self) -> list[Patch]:
        """What has been changed with the monkeypatch fixture, and does not travel anyway."""
        monkeypatch = self._item.funcargs.get("monkeypatch")
        found = []
        # pytest offers no public list of the changes.
        for is_item, record in ((False, "_setattr"), (True, "_setitem")):
            for target, key, _ in getattr(monkeypatch, record, ()):
                if target is not os.environ and (home := _home_of(target)):
                    found.append(Patch(home, is_item, key, _present(target, key, is_item)))
        return found

    def culprit(self, patches: list[Patch], world_size: int) -> str | None:
        """Names the fixture or patch that cannot travel, if it is one of them."""
        for name, value in self._by_value.items():
            if (cause := why_it_cannot_travel(value, world_size)) is not None:
                return (
                    f"The fixture {name!r} cannot travel to the ranks: {str(cause).rstrip('.')}.\n"
                    "Let it ask for the `party` fixture, so that each rank makes its own, or "
                    "have it return plain values."
                )
        for patch in patches:
            if (cause := why_it_cannot_travel(patch, world_size)) is not None:
                return (
                    f"What monkeypatch put in {'.'.join(patch.home)}.{patch.key} cannot travel "
                    f"to the ranks: {str(cause).rstrip('.')}.\n"
                    "Let the fixture that patches it ask for `party`, so that it runs in each rank."
                )
        return None


def _present(target: Any, key: Any, is_item: bool) -> tuple[Any, ...]:
    if is_item:
        return (target[key],) if key in target else ()
    if inspect.isclass(target):  # getattr would unwrap a staticmethod
        return (vars(target)[key],) if key in vars(target) else ()
    return (getattr(target, key),) if hasattr(target, key) else ()


def _holders(target: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(target, ModuleType):
        yield (target.__name__,)
    elif inspect.isclass(target):
        if "<locals>" not in target.__qualname__:
            yield (target.__module__, *target.__qualname__.split("."))
    else:
        for name, module in list(sys.modules.items()):
            if isinstance(module, ModuleType):
                yield from (
                    (name, key) for key, held in list(vars(module).items()) if held is target
                )


def _home_of(target: Any) -> tuple[str, ...] | None:
    """Where a rank finds its own copy of `target`. None if it only ever gets ours."""
    for home in _holders(target):
        module = sys.modules.get(home[0])
        if module is not None and home[0] != "__main__" and not travels_by_value(module):
            return home
    return None
