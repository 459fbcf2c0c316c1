"""The list of patches, and the one way to wrap a piece of CrypTen for a while."""

import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

Apply = Callable[[], None]


@dataclass(frozen=True)
class Patch:
    name: str
    kind: Literal["repair", "speed-up"]
    reason: str
    apply: Apply


_registered: list[Patch] = []
_active: list[Patch] = []


def _register(kind: Literal["repair", "speed-up"], apply: Apply) -> Apply:
    reason = (apply.__doc__ or "").strip().split("\n")[0]
    _registered.append(Patch(apply.__name__.replace("_", "-"), kind, reason, apply))
    return apply


def repair(apply: Apply) -> Apply:
    """Registers a repair under its function's name; the docstring's first line is the reason."""
    return _register("repair", apply)


def speed_up(apply: Apply) -> Apply:
    """Registers a patch that changes no share and no result. MPCPACK_NO_SPEEDUPS=1 skips it."""
    return _register("speed-up", apply)


def apply_patches() -> None:
    skip_speed_ups = os.environ.get("MPCPACK_NO_SPEEDUPS", "") not in ("", "0")
    for patch in _registered:
        if patch.kind == "repair" or not skip_speed_ups:
            patch.apply()
            _active.append(patch)


def active_patches() -> tuple[Patch, ...]:
    return tuple(_active)


@contextmanager
def intercept(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces a module's function or a class's method with `wrap(original)` inside the block."""
    inherited = name not in vars(owner)
    original = inspect.getattr_static(owner, name)
    if isinstance(original, staticmethod | classmethod):
        setattr(owner, name, type(original)(wrap(original.__func__)))
    else:
        setattr(owner, name, wrap(original))
    try:
        yield
    finally:
        if inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
