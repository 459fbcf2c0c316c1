"""Keeps pytest from rewriting mpcpack's modules, as it does those of any package with a plugin.

That gains nothing here, and takes time in every run that cannot write pytest's bytecode cache.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder


class _Finder:
    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, path) if name.startswith("mpcpack.") else None


sys.meta_path.insert(0, _Finder)
