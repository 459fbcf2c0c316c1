"""Finds what fixtures have patched, with MonkeyPatch or mock, for the ranks to do the same."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice, starmap
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import pytest

from mpcpack._scopes import holding
from mpcpack.compat.patching import Method, wrapping
from mpcpack.runtime.shipping.importable import import_path, travels_by_value
from mpcpack.testing.plugin.rank.patches import Patch, Step
from mpcpack.wire.sites import is_library_file

_DEPTH, _MOST_PARTS = 5, 1000
# Neither library lists its patches in public, or tells anyone when it makes one.
_ENTRIES: dict[Any, tuple[str, ...]] = {
    pytest.MonkeyPatch: ("__init__", "setattr", "delattr", "setitem", "delitem"),
    mock._patch: ("__enter__",),
    mock._patch_dict: ("_patch_dict",),
}


class _Change(NamedTuple):
    target: Any
    step: Step
    original: Any = None  # of an attribute


def _changes(patcher: Any) -> list[_Change]:
    """Those that are in force."""
    if isinstance(patcher, pytest.MonkeyPatch):
        items = [_Change(target, (key,)) for target, key, _ in patcher._setitem]
        return [*starmap(_Change, patcher._setattr), *items]
    if hasattr(patcher, "is_local"):
        return [_Change(patcher.target, patcher.attribute, patcher.temp_original)]
    if (before := getattr(patcher, "_original", None)) is None:
        return []
    target, keys = patcher.in_dict, {**patcher.values, **(before if patcher.clear else {})}
    return [
        _Change(target, step)
        for step in zip(keys)
        if [*map(id, _present(target, step))] != [*map(id, _present(before, step))]
    ]


def _present(target: Any, step: Step) -> tuple[Any, ...]:
    if inspect.isclass(target) and isinstance(step, str):  # getattr would unwrap a staticmethod
        target, step = vars(target), (step,)
    if isinstance(step, str):
        return (getattr(target, step),) if hasattr(target, step) else ()
    return (target[step[0]],) if step[0] in target else ()


def _parts(holder: Any) -> Iterator[tuple[Any, Any]]:
    if type(holder) in (list, tuple) or issubclass(type(holder), dict):
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        yield from (((key,), value) for key, value in islice(items, _MOST_PARTS))
    else:
        with suppress(AttributeError):
            yield from list(object.__getattribute__(holder, "__dict__").items())


def _is_own(name: str, module: Any) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    if not file or name == "__main__" or "-packages/" in file or is_library_file(file):
        return False
    return not travels_by_value(module)


def _path_to(target: Any) -> tuple[Any, ...] | None:
    """Also finds what a global of the project's own modules holds, as in `SETTINGS["model"]`."""
    if (path := import_path(target)) or isinstance(target, ModuleType | type):
        return path
    level: list[tuple[Any, Any]] = [
        ((name,), module) for name, module in list(sys.modules.items()) if _is_own(name, module)
    ]
    seen = set()
    for _ in range(_DEPTH):
        holders, level = level, []
        for path, holder in holders:
            for step, part in _parts(holder):
                if part is target:
                    return (*path, step)
                is_dunder = isinstance(step, str) and step.startswith("__")
                if not (is_dunder or id(part) in seen or type(part) is ModuleType):
                    seen.add(id(part))
                    level.append(((*path, step), part))
    return None


class PatchRecord:
    def __init__(self) -> None:
        # Each patcher, with the paths to its targets, which are slow to find.
        self._patchers: dict[Any, dict[int, tuple[Any, Any]]] = {}

    @contextmanager
    def recording(self, request: pytest.FixtureRequest) -> Iterator[None]:
        """Around the set-up of a fixture."""
        own = []

        def noted(method: Method, patcher: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            own.append(patcher)
            self._patchers.setdefault(patcher, {})
            return method(patcher, *args, **kwargs)

        def forget() -> None:
            for patcher in own:
                if not _changes(patcher):  # or else the fixture has left its patch behind
                    self._patchers.pop(patcher, None)

        request.addfinalizer(forget)
        with ExitStack() as undo:
            for owner, names in _ENTRIES.items():
                noting = {name: wrapping(noted, getattr(owner, name)) for name in names}
                undo.enter_context(holding(owner, **noting))
            yield

    def add_decorators(self, test: Callable[..., Any]) -> None:
        """A `@mock.patch` above `@given` acts in this process, around all the examples."""
        for patcher in getattr(test, "patchings", ()):
            self._patchers.setdefault(patcher, {})

    def _travelling(self) -> Iterator[tuple[Any, _Change, tuple[Any, ...]]]:
        """Leaves out what travels anyway: the environment, and objects that are sent by value."""
        for patcher, paths in list(self._patchers.items()):
            for change in _changes(patcher):
                if id(target := change.target) not in paths:
                    paths[id(target)] = target, None if target is os.environ else _path_to(target)
                if path := paths[id(target)][1]:
                    yield patcher, change, path

    def in_force(self) -> list[Patch]:
        found = []
        for patcher, (target, step, _), (module, *path) in self._travelling():
            tool = "monkeypatch" if isinstance(patcher, pytest.MonkeyPatch) else "mock.patch"
            found.append(Patch(tool, sys.modules[module], (*path, step), _present(target, step)))
        return found

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For pickling: a wrapper with a function's name and place would travel as that name."""
        __tracebackhide__ = True
        with pytest.MonkeyPatch.context() as patches:
            for _, (target, name, original), _ in reversed(list(self._travelling())):
                if isinstance(name, str) and isinstance(target, ModuleType | type):
                    present = _present(target, name)
                    if present and getattr(present[0], "__name__", None) == name:
                        patches.setattr(target, name, original)
            yield
