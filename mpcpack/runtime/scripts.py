"""Runs an unchanged script or module as a job."""

import codecs
import os
import runpy
import sys
import tokenize
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from mpcpack.errors import PartyError, PartyTimeout
from mpcpack.runtime.failures import Failure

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
        if path.suffix in (".pyz", ".pyc", ".zip"):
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
        try:
            if self.is_module:
                sys.path[0] = os.getcwd()
                runpy.run_module(self.target, run_name="__main__", alter_sys=True)
            else:
                sys.path[0] = os.path.dirname(os.path.realpath(self.target))
                runpy.run_path(os.path.abspath(self.target), run_name="__main__")
        except SystemExit as stop:
            if stop.code not in (None, 0):
                raise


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
