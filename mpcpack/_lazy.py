"""Package attributes that load on first use, since most of them import torch."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_names(package: str, names_by_module: dict[str, str]) -> Callable[[str], Any]:
    """Makes a package's `__getattr__` from a table of submodule to space-separated names."""
    modules = {name: module for module, names in names_by_module.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(import_module(f".{modules[name]}", package), name)
        setattr(sys.modules[package], name, value)
        return value

    return load
