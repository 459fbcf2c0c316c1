"""What a shared fixture changed in its rank that the next job would reset."""

import inspect
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import crypten
import torch
from crypten.config import cfg

from mpcpack.compat.parties import config_snapshot
from mpcpack.compat.settings import flatten
from mpcpack.testing.plugin.rank.namespaces import globals_of

_MODES: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "folder": (os.getcwd, os.chdir),
    "path": (lambda: list(sys.path), lambda path: sys.path.__setitem__(slice(None), path)),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "torch's grad": (torch.is_grad_enabled, torch.set_grad_enabled),
    "CrypTen's grad": (lambda: crypten.CrypTensor.AUTOGRAD_ENABLED, crypten.set_grad_enabled),
}


def _settings() -> dict[tuple[str, str], Any]:
    return {
        **{("mode", name): read() for name, (read, _) in _MODES.items()},
        **{("variable", name): value for name, value in os.environ.items()},
        **{("config", name): value for name, value in flatten(config_snapshot())},
    }


def _change(kind: str, name: str, value: Any) -> None:
    if kind == "mode":
        _MODES[name][1](value)
    elif kind == "config":
        setattr(cfg, name, value)
    elif value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


def _rebound(before: dict[str, Any], after: Any) -> dict[str, Any]:
    return {name: one for name, one in after.items() if before.get(name, before) is not one}


class SideEffects:
    """Notes the changes of its block to settings, to the fixture's globals and to `cls`."""

    def __init__(self, function: Callable[..., Any], cls: type | None) -> None:
        self._namespace = globals_of(function)
        self._class = cls
        self._class_names = partial(vars, cls) if cls else dict

    def __enter__(self) -> "SideEffects":
        self._before = _settings(), dict(self._namespace), dict(self._class_names())
        return self

    def __exit__(self, *exception: object) -> None:
        (before, names, attributes), after = self._before, _settings()
        both = {key: (before.get(key), after.get(key)) for key in {**before, **after}}
        self._changed = {key: (old, new) for key, (old, new) in both.items() if old != new}
        self._globals = _rebound(names, self._namespace)
        self._attributes = _rebound(attributes, self._class_names())

    def repeat(self) -> None:
        present = _settings() if self._changed else {}
        for key, (old, new) in self._changed.items():
            if present.get(key) == old:  # or else a narrower fixture has had the last word
                _change(*key, new)
        module = sys.modules.get(self._namespace.get("__name__", ""))
        if module is not None and not inspect.ismodule(module):  # this job's copy of it
            vars(module).update(self._globals)
        for name, value in self._attributes.items():
            setattr(self._class, name, value)
