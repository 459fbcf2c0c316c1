"""Guesses from the source text whether there are MPC tests, before anything is imported.

A right guess lets the fork server import torch while the tests do. A wrong one costs only time.
"""

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatch
from glob import glob
from itertools import islice
from pathlib import Path

import pytest

_MARKED = rb"mark\.mpc\b|mpcpack\.testing\b[^#]{0,200}MultiProcessTestCase"
_ASKS_FOR_FIXTURE = rb"def \w+\([^)]*\bpart(?:y|ies)\b"
_EARLY_ENTRIES = 200  # every run pays for this look, so it is a short one
_STARTED = pytest.StashKey[bool]()


def _has_mpc_tests(path: str | Path) -> bool:
    try:
        source = Path(path).read_bytes()
    except OSError:
        return False
    if b"mpc" not in source and b"crypten" not in source:
        return False
    imports = b"import crypten" in source or b"mpcpack" in source
    return bool(re.search(_MARKED, source) or (imports and re.search(_ASKS_FOR_FIXTURE, source)))


def _entries(config: pytest.Config, arguments: list[str]) -> Iterator[str | None]:
    """The path of each test file that the arguments lead to, and None for each other entry."""
    here = config.invocation_params.dir
    roots = [here / argument.partition("::")[0] for argument in arguments]
    if not roots and here == config.rootpath:
        found = (glob(each, root_dir=here, recursive=True) for each in config.getini("testpaths"))
        roots = [here / path for paths in found for path in paths]
    patterns, unwanted = config.getini("python_files"), config.getini("norecursedirs")
    for root in roots or [here]:
        if os.path.isfile(root):
            yield str(root)
        for folder, folders, files in os.walk(root):
            yield None
            if "pyvenv.cfg" in files:
                folders[:], files = [], []
            folders[:] = [name for name in folders if not any(fnmatch(name, p) for p in unwanted)]
            for name in files:
                is_test = name.endswith(".py") and any(fnmatch(name, p) for p in patterns)
                yield os.path.join(folder, name) if is_test else None


def expects_mpc_tests(config: pytest.Config) -> bool:
    paths = _entries(config, config.getoption("file_or_dir") or [])
    return any(map(_has_mpc_tests, filter(None, paths)))


def _start_server(config: pytest.Config) -> None:
    from mpcpack.runtime.processes.forking import start_fork_server

    config.stash[_STARTED] = True
    start_fork_server()


def _runs_tests(options: object) -> bool:
    listing = "collectonly showfixtures show_fixtures_per_test setuponly setupplan markers help"
    return not any(getattr(options, name, None) for name in (*listing.split(), "version"))


def start_server_for_arguments(config: pytest.Config) -> None:
    """Runs before the first conftest, which may well import torch."""
    options = config.known_args_namespace
    distributes = getattr(options, "numprocesses", None) or getattr(options, "tx", None)
    if _runs_tests(options) and (not distributes or "PYTEST_XDIST_WORKER" in os.environ):
        paths = islice(_entries(config, options.file_or_dir), _EARLY_ENTRIES)
        if any(map(_has_mpc_tests, filter(None, paths))):
            _start_server(config)


def start_server_for_module(module: pytest.Module) -> None:
    config = module.config
    if _STARTED not in config.stash and _runs_tests(config.option) and _has_mpc_tests(module.path):
        _start_server(config)
