"""The submodules that a function may reach, which cloudpickle imports where the function lands."""

import sys
from collections.abc import Iterable
from types import CodeType, ModuleType

from cloudpickle import cloudpickle

from mpcpack.compat.patching import Patch

_search = Patch("submodule-search", "cloudpickle scans all modules for each function.", "speed-up")


@_search.instead(cloudpickle, "_find_imported_submodules")
def named_in(code: CodeType, values: Iterable[object]) -> list[ModuleType]:
    """Follows the code's names down from each package, where cloudpickle scans every module."""
    found = []
    for value in values:
        if isinstance(value, ModuleType) and getattr(value, "__package__", None):
            paths = [value.__name__]
            for parent in paths:  # grows as it goes
                children = (f"{parent}.{name}" for name in code.co_names)
                paths.extend(child for child in children if child in sys.modules)
            found += [sys.modules[path] for path in paths[1:]]
    return found
