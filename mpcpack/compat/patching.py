"""The list of patches, and the one way to wrap a piece of CrypTen for a while."""

import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, Literal, TypeVar, get_args

from mpcpack.errors import MpcpackError

Method = Callable[..., Any]
Function = TypeVar("Function", bound=Method)
Wrap = Callable[[Any], Any]  # from what stands there now to what takes its place
Undo = Callable[[], None]
Stage = Literal["speed-up", "under the repairs", "repair", "front", "over the repairs"]

TESTED_CRYPTEN = "0.4.1"
TESTED_TORCH = ("2.9", "2.13", "2.16")


class RepairError(MpcpackError, ImportError):
    """CrypTen cannot be made to work with the installed torch."""


@dataclass(frozen=True)
class Patch:
    """Changes that are made, stage by stage, once CrypTen has been imported.

    An owner is a class or a module, its name as "module:Class", or a tuple of those. A speed-up
    changes no share and no result, and MPCPACK_NO_SPEEDUPS=1 skips it.
    """

    name: str
    reason: str
    stage: Stage = "repair"
    changes: list[Callable[[], Undo | None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        _registered.append(self)

    @property
    def kind(self) -> str:
        return "speed-up" if self.stage == "speed-up" else "repair"

    def around(self, owner: Any, *names: str) -> Callable[[Function], Function]:
        """The function takes the place of each, and gets the original before its arguments."""
        return lambda function: self._replace(owner, names, partial(wrapping, function), function)

    def instead(self, owner: Any, *names: str) -> Callable[[Function], Function]:
        return lambda function: self._replace(owner, names, lambda _: function, function)

    def sets(self, owner: Any, **attributes: Any) -> None:
        for each in owner if isinstance(owner, tuple) else [owner]:
            self.changes.extend(partial(_set, each, *item) for item in attributes.items())

    def runs(self, change: Function) -> Function:
        self.changes.append(change)
        return change

    def _replace(
        self, owner: Any, names: tuple[str, ...], wrap: Wrap, result: Function
    ) -> Function:
        for each in owner if isinstance(owner, tuple) else [owner]:
            self.changes.extend(partial(replace, each, name, wrap) for name in names)
        return result


_registered: list[Patch] = []
_active: list[Patch] = []
_skipped: list[tuple[Patch, str]] = []


def wrapping(function: Method, original: Method) -> Method:
    """Passes for `original`, and calls `function(original, ...)`."""

    @wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return function(original, *args, **kwargs)

    return patched


def _resolved(owner: Any) -> Any:
    return pkgutil.resolve_name(owner) if isinstance(owner, str) else owner


def _set(owner: Any, name: str, value: Any) -> Undo:
    own = vars(owner := _resolved(owner))
    undo = (
        partial(setattr, owner, name, own[name]) if name in own else partial(delattr, owner, name)
    )
    setattr(owner, name, value)
    return undo


def replace(owner: Any, name: str, wrap: Wrap) -> Undo:
    """Replaces a module's function or a class's method with `wrap(original)`."""
    original = inspect.getattr_static(_resolved(owner), name)
    if isinstance(original, staticmethod | classmethod):
        return _set(owner, name, type(original)(wrap(original.__func__)))
    return _set(owner, name, wrap(original))


@contextmanager
def replacing(owner: Any, /, **replacements: Any) -> Iterator[None]:
    """Inside the block. A static or class method stays one."""
    with ExitStack() as undo:
        for name, new in replacements.items():
            undo.callback(replace(owner, name, partial(lambda new, _: new, new)))
        yield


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
    try:
        with ExitStack() as done:
            for change in patch.changes:
                if undo := change():
                    done.callback(undo)
            done.pop_all()
    except Exception as error:
        if patch.kind == "repair":
            raise repair_error(patch.name, patch.reason, error) from error
        _skipped.append((patch, f"{type(error).__name__}: {error}"))
    else:
        _active.append(patch)


def wants_speed_ups() -> bool:
    return os.environ.get("MPCPACK_NO_SPEEDUPS", "") in ("", "0")


def apply_patches() -> None:
    """Speed-ups go first: they stand in for CrypTen's own code, which the repairs then wrap."""
    _active.clear()
    _skipped.clear()
    for patch in sorted(_registered, key=lambda patch: get_args(Stage).index(patch.stage)):
        if patch.kind == "repair" or wants_speed_ups():
            _apply(patch)


def active_patches() -> tuple[Patch, ...]:
    return tuple(_active)


def skipped_patches() -> tuple[tuple[Patch, str], ...]:
    """The speed-ups that could not be applied here, each with the cause."""
    return tuple(_skipped)
