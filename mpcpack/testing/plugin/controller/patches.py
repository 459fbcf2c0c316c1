"""Finds what fixtures have patched, with MonkeyPatch or mock, for the ranks to do the same."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from itertools import islice
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import pytest

from mpcpack.runtime.shipping.importable import import_path, travels_by_value
from mpcpack.testing.plugin.messages import Patch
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
    is_item: bool
    key: Any
    original: Any = None  # of an attribute


def _changes(patcher: Any) -> list[_Change]:
    """Those that are in force."""
    if isinstance(patcher, pytest.MonkeyPatch):
        attributes = [_Change(target, False, *rest) for target, *rest in patcher._setattr]
        return attributes + [_Change(target, True, key) for target, key, _ in patcher._setitem]
    if hasattr(patcher, "is_local"):
        return [_Change(patcher.target, False, patcher.attribute, patcher.temp_original)]
    if (before := getattr(patcher, "_original", None)) is None:
        return []
    target, keys = patcher.in_dict, {**patcher.values, **(before if patcher.clear else {})}
    return [
        _Change(target, True, key)
        for key in keys
        if [*map(id, _present(target, True, key))] != [*map(id, _present(before, True, key))]
    ]


def _present(target: Any, is_item: bool, key: Any) -> tuple[Any, ...]:
    if is_item:
        return (target[key],) if key in target else ()
    if inspect.isclass(target):  # getattr would unwrap a staticmethod
        return (vars(target)[key],) if key in vars(target) else ()
    return (getattr(target, key),) if hasattr(target, key) else ()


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

        def noting(method: Callable[..., Any]) -> Callable[..., Any]:
            @wraps(method)
            def noted(patcher: Any, *args: Any, **kwargs: Any) -> Any:
                __tracebackhide__ = True
                own.append(patcher)
                self._patchers.setdefault(patcher, {})
                return method(patcher, *args, **kwargs)

            return noted

        def forget() -> None:
            for patcher in own:
                if not _changes(patcher):  # or else the fixture has left its patch behind
                    self._patchers.pop(patcher, None)

        request.addfinalizer(forget)
        with ExitStack() as undo:
            for owner, names in _ENTRIES.items():
                for name in names:
                    undo.callback(setattr, owner, name, method := getattr(owner, name))
                    setattr(owner, name, noting(method))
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
        for patcher, (target, is_item, key, _), (module, *path) in self._travelling():
            tool = "monkeypatch" if isinstance(patcher, pytest.MonkeyPatch) else "mock.patch"
            value = _present(target, is_item, key)
            found.append(Patch(tool, sys.modules[module], tuple(path), is_item, key, value))
        return found

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """For pickling: a wrapper with a function's name and place would travel as that name."""
        __tracebackhide__ = True
        with pytest.MonkeyPatch.context() as patches:
            for _, (target, is_item, key, original), _ in reversed(list(self._travelling())):
                if not is_item and isinstance(target, ModuleType | type):
                    present = _present(target, is_item, key)
                    if present and getattr(present[0], "__name__", None) == key:
                        patches.setattr(target, key, original)
            yield
