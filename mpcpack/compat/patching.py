"""The list of patches, and the one way to wrap a piece of CrypTen for a while."""

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, get_args

from mpcpack.errors import MpcpackError

Apply = Callable[[], None]
Method = Callable[..., Any]
Wrap = Callable[[Any], Any]  # from what stands there now to what takes its place
Stage = Literal["speed-up", "under the repairs", "repair", "front", "over the repairs"]

TESTED_CRYPTEN = "0.4.1"
TESTED_TORCH = ("2.9", "2.13", "2.16")


class RepairError(MpcpackError, ImportError):
    """CrypTen cannot be made to work with the installed torch."""


@dataclass(frozen=True)
class Patch:
    name: str
    stage: Stage
    reason: str
    apply: Apply

    @property
    def kind(self) -> str:
        return "speed-up" if self.stage == "speed-up" else "repair"


_registered: list[Patch] = []
_active: list[Patch] = []
_skipped: list[tuple[Patch, str]] = []
_replaced: list[tuple[Any, str, Any]] = []
_INHERITED = object()


def _register(stage: Stage, apply: Apply) -> Apply:
    reason = (apply.__doc__ or "").strip().split("\n")[0]
    _registered.append(Patch(apply.__name__.replace("_", "-"), stage, reason, apply))
    return apply


def repair(apply: Apply) -> Apply:
    """Registers a repair under its function's name; the docstring's first line is the reason."""
    return _register("repair", apply)


def speed_up(apply: Apply) -> Apply:
    """Registers a patch that changes no share and no result. MPCPACK_NO_SPEEDUPS=1 skips it."""
    return _register("speed-up", apply)


def seam(stage: Stage) -> Callable[[Apply], Apply]:
    """Registers a repair that must go in before all the others, or after them."""
    return lambda apply: _register(stage, apply)


def replace(owner: Any, name: str, wrap: Wrap) -> None:
    """Replaces a module's function or a class's method with `wrap(original)`, for good."""
    _replaced.append((owner, name, _install(owner, name, wrap)))


def _install(owner: Any, name: str, wrap: Wrap) -> Any:
    previous = vars(owner).get(name, _INHERITED)
    original = inspect.getattr_static(owner, name)
    if isinstance(original, staticmethod | classmethod):
        setattr(owner, name, type(original)(wrap(original.__func__)))
    else:
        setattr(owner, name, wrap(original))
    return previous


def _restore(owner: Any, name: str, previous: Any) -> None:
    if previous is _INHERITED:
        delattr(owner, name)
    else:
        setattr(owner, name, previous)


def repair_error(name: str, reason: str, error: Exception) -> RepairError:
    torch_version = getattr(sys.modules.get("torch"), "__version__", "(not importable)")
    return RepairError(
        f"mpcpack's repair {name!r} does not work with torch {torch_version}: "
        f"{type(error).__name__}: {error}\n"
        f"  Why CrypTen needs it: {reason}\n"
        f"mpcpack is tested with CrypTen {TESTED_CRYPTEN} and torch {', '.join(TESTED_TORCH)}. "
        f"Upgrade mpcpack, or run: pip install crypten=={TESTED_CRYPTEN} "
        f"'torch=={TESTED_TORCH[-1]}.*'"
    )


def _apply(patch: Patch) -> None:
    _replaced.clear()
    try:
        patch.apply()
    except Exception as error:
        if patch.kind == "repair":
            raise repair_error(patch.name, patch.reason, error) from error
        while _replaced:
            _restore(*_replaced.pop())
        _skipped.append((patch, f"{type(error).__name__}: {error}"))
    else:
        _active.append(patch)


def apply_patches() -> None:
    """Speed-ups go first: they stand in for CrypTen's own code, which the repairs then wrap."""
    _active.clear()
    _skipped.clear()
    skip_speed_ups = os.environ.get("MPCPACK_NO_SPEEDUPS", "") not in ("", "0")
    for patch in sorted(_registered, key=lambda patch: get_args(Stage).index(patch.stage)):
        if patch.kind == "repair" or not skip_speed_ups:
            _apply(patch)


def active_patches() -> tuple[Patch, ...]:
    return tuple(_active)


def skipped_patches() -> tuple[tuple[Patch, str], ...]:
    """The speed-ups that could not be applied here, each with the cause."""
    return tuple(_skipped)


@contextmanager
def intercept(owner: Any, name: str, wrap: Wrap) -> Iterator[None]:
    """Replaces a module's function or a class's method with `wrap(original)` inside the block."""
    previous = _install(owner, name, wrap)
    try:
        yield
    finally:
        _restore(owner, name, previous)
