"""The submodules that a function may reach, which cloudpickle imports where the function lands."""

import sys
from collections.abc import Iterable
from types import CodeType, ModuleType

from cloudpickle import cloudpickle

from mpcpack.compat.patching import replace, speed_up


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


@speed_up
def submodule_search() -> None:
    """To send a function that names torch, cloudpickle goes through thousands of modules."""
    replace(cloudpickle, "_find_imported_submodules", lambda _: named_in)
