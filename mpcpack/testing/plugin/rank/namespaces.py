"""A test travels with copies of the globals that it uses. This makes a module of them again."""

import ast
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from importlib.util import resolve_name
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import pytest

from _mpcpack_hook import nested_code
from mpcpack.runtime.shipping.calls import why_it_cannot_travel
from mpcpack.runtime.shipping.importable import travels_by_value

_LOOK_UPS = {"globals", "eval", "exec"}


@lru_cache(maxsize=64)
def _from_imports(file: str, package: str | None) -> list[tuple[str, str, str]]:
    """Each `from module import name as alias` in the file."""
    try:
        return [
            (resolve_name("." * node.level + (node.module or ""), package), one.name, alias)
            for node in ast.parse(Path(file).read_bytes()).body
            if isinstance(node, ast.ImportFrom)
            for one in node.names
            if (alias := one.asname or one.name)
        ]
    except (OSError, SyntaxError, ImportError):
        return []


def _has_identity(value: Any) -> bool:
    """Whether a copy would not do: a registry or a sentinel, but not a constant or an array."""
    constant = str | bytes | int | float | tuple | ModuleType
    return not (isinstance(value, constant) or callable(value) or hasattr(type(value), "__array__"))


class _ModuleView:
    def __init__(self, namespace: dict[str, Any]) -> None:
        namespace.setdefault("__spec__", None)
        self.__dict__ = namespace


def globals_of(fn: Callable[..., Any]) -> dict[str, Any]:
    return getattr(inspect.unwrap(fn), "__globals__", {})


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> frozenset[str]:
    return frozenset(name for each in nested_code(code) for name in each.co_names)


def _mentioned(fn: Callable[..., Any]) -> set[str]:
    """The names in a function, and in the functions and classes of its module that it leads to."""
    namespace = globals_of(fn)
    names: set[str] = set()
    pending: list[Any] = [fn, type(getattr(fn, "__self__", None))]
    while pending:
        value = pending.pop()
        if isinstance(value, type):
            if value.__module__ == namespace.get("__name__"):
                pending += [one for one in vars(value).values() if not isinstance(one, type)]
        elif isinstance(value, FunctionType | MethodType | staticmethod | classmethod):
            inner: Any = getattr(value, "__func__", value)
            function = inspect.unwrap(inner)
            if getattr(function, "__globals__", None) is namespace:
                new = _names_in(function.__code__) - names
                names |= new
                pending += [namespace[name] for name in new if name in namespace]
    return names


class _LeftBehind:
    def __init__(self, complaint: str) -> None:
        self._complaint = complaint

    def __repr__(self) -> str:
        return f"<{self._complaint}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise TypeError(self._complaint)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(self._complaint)


def _all_that_travel(namespace: dict[str, Any], world_size: int) -> dict[str, Any]:
    """For code that looks a global up by a name that it computes."""
    sent = {}
    for name, value in list(namespace.items()):
        if name.isidentifier() and not name.startswith("__"):
            error = why_it_cannot_travel(value, world_size)
            complaint = f"The global {name!r} cannot travel to the ranks: {error}"
            sent[name] = _LeftBehind(complaint) if error else value
    return sent


class Namespace:
    """Made in the test process from a test's or fixture's function, and sent with it."""

    def __init__(self, fn: Callable[..., Any], world_size: int) -> None:
        self._fn = fn
        names, mentioned = globals_of(fn), _mentioned(fn)
        self.imports_hypothesis = "hypothesis" in mentioned
        looks_up = mentioned & _LOOK_UPS or mentioned >= {"modules", "__name__"}
        module = sys.modules.get(names.get("__name__", ""))
        is_copied = module is None or travels_by_value(module) if looks_up else False
        self._others = _all_that_travel(names, world_size) if is_copied else {}
        self._modules = {alias: v.__name__ for alias, v in names.items() if type(v) is ModuleType}
        self._borrowed = [
            (module, name, alias)
            for module, name, alias in _from_imports(
                names.get("__file__") or "", names.get("__package__")
            )
            if _has_identity(value := names.get(alias, 0))
            and getattr(sys.modules.get(module), name, 0) is value
            and not travels_by_value(sys.modules[module])
        ]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Imports as the job is loaded: later, an import could use up the test's random numbers."""
        vars(self).update(state)
        (names := globals_of(self._fn)).update(self._others)
        for module, name, alias in self._borrowed:
            if alias in names:
                names[alias] = getattr(import_module(module), name, names[alias])

    def publish(self, monkeypatch: pytest.MonkeyPatch) -> None:
        """In a rank: lets pickle and monkeypatch find the test's module by its name."""
        modules: dict[str, Any] = sys.modules
        name = (names := globals_of(self._fn)).get("__name__")
        if not name or getattr(modules.get(name), "__dict__", None) is names:
            return
        for alias, module in self._modules.items():  # for whoever types at a debugger's prompt
            if module in modules:
                names.setdefault(alias, modules[module])
        monkeypatch.setitem(modules, name, _ModuleView(names))
        while name := name.rpartition(".")[0]:  # importlib mode makes up the packages too
            with suppress(ImportError):
                import_module(name)
            if name not in modules:
                monkeypatch.setitem(modules, name, SimpleNamespace(__path__=[]))
