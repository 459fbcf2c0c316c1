"""Repairs CrypTen when it is imported, whatever was imported before it.

`mpcpack_hook.pth` loads this module at every Python start-up, so it imports only `sys`. It stands
outside the package so that start-up does not import mpcpack either. PYTEST_DONT_REWRITE
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import CodeType, FrameType, ModuleType
    from typing import Any

_LAUNCHERS = {"Parties", "compare", "launch", "run_multiprocess", "run_party"}


class _RepairingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        from mpcpack import compat

        with compat.repairing():
            self._loader.exec_module(module)


def nested_code(code: "CodeType") -> "list[CodeType]":
    """`code`, and that of every function and class inside it."""
    inner = (const for const in code.co_consts if isinstance(const, type(code)))
    return [code, *(each for const in inner for each in nested_code(const))]


def _start_fork_server_if_wanted() -> None:
    """A script that names mpcpack's launchers has their fork server import while it does.

    Otherwise it would wait for torch twice. Only speed depends on this guess.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
            names = {name for code in nested_code(frame.f_code) for name in code.co_names}
            if "mpcpack" in names and names & _LAUNCHERS and sys.platform == "linux":
                from mpcpack.runtime.processes.forking import start_fork_server

                start_fork_server()
            return
        frame = frame.f_back


class _CrypTenFinder:
    @classmethod
    def find_spec(
        cls, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name in ("torch", "crypten"):
            _start_fork_server_if_wanted()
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
