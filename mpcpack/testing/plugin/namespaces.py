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
from types import ModuleType, SimpleNamespace
from typing import Any

import pytest

from mpcpack.runtime.shipping.importable import travels_by_value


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


class Namespace:
    """Made in the test process from a test's function, and sent with it."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        names = self._names
        self._modules = {alias: v.__name__ for alias, v in names.items() if type(v) is ModuleType}
        self._borrowed = [
            (module, name, alias)
            for module, name, alias in _from_imports(
                names.get("__file__") or "", names.get("__package__")
            )
            if _has_identity(value := names.get(alias, 0))
            and getattr(sys.modules.get(module), name, 0) is value
            and module in sys.modules
            and not travels_by_value(sys.modules[module])
        ]

    @property
    def _names(self) -> dict[str, Any]:
        return getattr(inspect.unwrap(self._fn), "__globals__", {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Imports as the job is loaded: later, an import could use up the test's random numbers."""
        vars(self).update(state)
        for module, name, alias in self._borrowed:
            if alias in self._names:
                self._names[alias] = getattr(import_module(module), name, self._names[alias])

    def publish(self, monkeypatch: pytest.MonkeyPatch) -> None:
        """In a rank: lets pickle and monkeypatch find the test's module by its name."""
        modules: dict[str, Any] = sys.modules
        names, name = self._names, self._names.get("__name__")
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
