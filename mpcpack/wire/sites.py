"""Finds the user's line and the model layer behind an operation deep inside CrypTen."""

import linecache
import os
import sys
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from importlib.util import find_spec
from types import FrameType
from typing import Any, NamedTuple

from mpcpack.compat.stubs import observing


class Site(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()


UNKNOWN_SITE = Site("<unknown>", 0)


@cache
def _library_folders() -> tuple[str, ...]:
    names = ("mpcpack", "crypten", "torch", "multiprocess", "_pytest", "pluggy")
    specs = filter(None, map(find_spec, names))
    return tuple(os.path.dirname(spec.origin or "") + os.sep for spec in specs)


@cache
def is_library_file(file: str) -> bool:
    """Whether a frame in this file is machinery, not the user's own code."""
    if file.startswith((*_library_folders(), "<frozen ")):
        return True
    return file.startswith(sysconfig.get_path("stdlib") + os.sep) and "-packages" not in file


def user_site(frame: FrameType | None = None) -> Site:
    """The innermost line of user code at or above `frame`, by default the caller's."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        if not is_library_file(frame.f_code.co_filename):
            return Site(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return UNKNOWN_SITE


# Each running module, its dotted name, and its children's names once it has called one.
_running: list[tuple[Any, str, dict[int, str]]] = []


def current_layer() -> str | None:
    """The dotted name of the `crypten.nn` layer that is running, inside `tracking_layers`."""
    return _running[-1][1] if _running else None


def _layer_name(module: Any) -> str:
    if not _running:
        return type(module).__name__
    parent, parents_name, children = _running[-1]
    if not children:
        children.update((id(child), name) for name, child in reversed(parent._modules.items()))
    name = children.get(id(module))
    if name is None:  # held by a ModuleList or ModuleDict, which are never called themselves
        nested = (name for name, child in parent.named_modules() if child is module)
        name = next(nested, None) or type(module).__name__
    return name if len(_running) == 1 else f"{parents_name}.{name}"


def _track(call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _running and _running[-1][0] is module:  # tracking is nested
        return call(module, *args, **kwargs)
    _running.append((module, _layer_name(module), {}))
    try:
        return call(module, *args, **kwargs)
    finally:
        _running.pop()


def tracking_layers() -> AbstractContextManager[None]:
    import crypten

    return observing("layers", [(crypten.nn.Module, "__call__", _track)])
