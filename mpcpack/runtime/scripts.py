"""Runs an unchanged script or module as a job."""

import atexit
import codecs
import os
import runpy
import sys
import threading
import tokenize
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from mpcpack.compat.starting import without_parties_of_its_own
from mpcpack.errors import PartyError, PartyTimeout
from mpcpack.runtime.identity import current_party
from mpcpack.runtime.processes.failures import Failure

_NOT_SOURCE = (".pyz", ".pyc", ".zip")
_TIMED_OUT = 124  # as the timeout command has it


@dataclass(frozen=True)
class Script:
    target: str
    arguments: tuple[str, ...]
    is_module: bool

    def check(self) -> None:
        """Raises ValueError, before any process starts, for what no rank could run."""
        if self.is_module:
            top = self.target.partition(".")[0]
            if not (top and (PathFinder.find_spec(top, [os.getcwd()]) or find_spec(top))):
                raise ValueError(f"There is no module named {self.target!r}.")
            return
        path = Path(self.target)
        if path.is_dir():
            if not (path / "__main__.py").is_file():
                raise ValueError(f"{path} is a folder without a __main__.py, not a script.")
            return
        if not path.exists():
            raise ValueError(f"There is no script {self.target}. For a module, pass -m.")
        if path.suffix == ".ipynb":
            raise ValueError(f"{path} is a notebook. Call mpcpack.launch() in one of its cells.")
        if path.suffix in _NOT_SOURCE:
            return
        if path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise ValueError(
                f"{path} is saved as UTF-16, which Python cannot run. Save it as UTF-8."
            )
        try:
            with tokenize.open(path) as source:
                source.read()
        except (SyntaxError, UnicodeDecodeError):
            raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None

    def __call__(self) -> None:
        sys.argv = [self.target, *self.arguments]
        main = sys.modules["__main__"] = ModuleType("__main__")
        # As Python does after the script's own exit handlers. It closes the script's open files.
        atexit.register(vars(main).clear)
        with without_parties_of_its_own() if current_party().world_size > 1 else nullcontext():
            try:
                self._execute(main)
            except SystemExit as stop:
                if stop.code not in (None, 0):
                    raise
            threading._shutdown()  # type: ignore[attr-defined]  # Python's own wait for threads

    def _execute(self, main: ModuleType) -> None:
        if self.is_module:
            sys.path[0] = os.getcwd()
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
            return
        path = Path(os.path.abspath(self.target))
        sys.path[0] = str(path.resolve().parent)
        if path.is_dir() or path.suffix in _NOT_SOURCE:
            runpy.run_path(str(path), run_name="__main__")
        else:
            main.__file__ = str(path)
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))


def exit_code(error: PartyError, failures: list[Failure]) -> int:
    """The code that the failed rank would have ended with, had it run alone."""
    if isinstance(error, PartyTimeout):
        return _TIMED_OUT
    if isinstance(error.__cause__, SystemExit) and isinstance(error.__cause__.code, int):
        return error.__cause__.code % 256 or 1
    for failure in failures:
        if failure.rank == error.rank and failure.exit_code:
            return failure.exit_code if failure.exit_code > 0 else 128 - failure.exit_code
    return 1
