"""Repairs CrypTen when it is imported, whatever was imported before it.

`mpcpack_hook.pth` loads this module at every Python start-up, so it imports only `sys`. It stands
outside the package so that start-up does not import mpcpack either. PYTEST_DONT_REWRITE
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _RepairingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        from mpcpack import compat

        with compat.repairing():
            self._loader.exec_module(module)


class _CrypTenFinder:
    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "crypten":
            return None
        for finder in sys.meta_path:
            if finder is cls or not hasattr(finder, "find_spec"):
                continue
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None and spec.loader is not None:
                spec.loader = _RepairingLoader(spec.loader)
                return spec
        return None


def install() -> None:
    if _CrypTenFinder not in sys.meta_path:
        sys.meta_path.insert(0, _CrypTenFinder)
