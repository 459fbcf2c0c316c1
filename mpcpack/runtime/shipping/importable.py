"""Whether a rank can find its own copy of a module or an object, and where."""

import inspect
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import ModuleType
from typing import Any

from mpcpack.compat.job_pickling import is_installed


@lru_cache(maxsize=1024)
def _rank_finds(name: str, origin: str | None, path: tuple[str, ...]) -> bool:
    """Whether importing `name` from `path`, without pytest's hook, gives the file `origin`."""
    parent = name.rpartition(".")[0]
    search = getattr(sys.modules.get(parent), "__path__", []) if parent else None
    if parent and (parent not in sys.modules or travels_by_value(sys.modules[parent])):
        return False
    for finder in sys.meta_path:
        if not type(finder).__module__.startswith("_pytest") and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, search)
            if spec is not None:
                return spec.origin == origin
    return False


def travels_by_value(module: ModuleType) -> bool:
    """Whether a rank that imported this module would get something else, or run a launch again."""
    file, spec = vars(module).get("__file__"), vars(module).get("__spec__")
    name = vars(module).get("__name__", "")
    if name.partition(".")[0] in ("mpcpack", "__main__") or sys.modules.get(name) is not module:
        return False  # cloudpickle sends __main__ and unlisted modules by value anyway
    if not file or is_installed(file):
        return False
    if spec is None or getattr(spec, "_initializing", False):
        return True
    if type(spec.loader).__module__.startswith("_pytest") and not hasattr(module, "__path__"):
        return True  # a test module: only this copy has rewritten assertions
    return not _rank_finds(name, spec.origin, tuple(sys.path))


def _holders(target: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(target, ModuleType):
        yield (target.__name__,)
    elif inspect.isclass(target):
        if "<locals>" not in target.__qualname__:
            yield (target.__module__, *target.__qualname__.split("."))
    else:
        for name, module in list(sys.modules.items()):
            if isinstance(module, ModuleType):
                yield from (
                    (name, key) for key, held in list(vars(module).items()) if held is target
                )


def import_path(target: Any) -> tuple[str, ...] | None:
    """Where a rank finds its own copy of `target`. None if it only ever gets ours."""
    for path in _holders(target):
        module = sys.modules.get(path[0])
        if module is not None and path[0] != "__main__" and not travels_by_value(module):
            return path
    return None
