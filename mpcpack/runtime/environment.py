"""Carries the caller's environment, folder, import path and logging to a rank, job by job."""

import importlib
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from mpcpack import _system
from mpcpack.runtime.messages import Environment, LogHandler, Seat

_adopted: tuple[Environment, Seat] | None = None


def _environment() -> dict[bytes, bytes]:
    # Copying through os.environ's own methods would be a third of an empty job's time.
    raw = getattr(os.environb, "_data", os.environb)
    return dict(raw)


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise FileNotFoundError(
            "The working folder has been deleted, so the ranks have nowhere to start. "
            "Change to another with os.chdir()."
        ) from None


def capture(sharers: int) -> Environment:
    """The caller's environment, with its threads shared out among `sharers` ranks."""
    threads = _system.usable_cores()
    if (torch := sys.modules.get("torch")) is not None:
        threads = min(threads, torch.get_num_threads())
    elif os.environ.get("OMP_NUM_THREADS", "").isdigit():
        threads = min(threads, int(os.environ["OMP_NUM_THREADS"]))
    directory = working_folder()
    path, argv = [str(entry) for entry in sys.path], list(sys.argv)
    logs = logging.getLogger().level, _log_handlers()
    blocked = [name for name in _blocked(len(sys.modules)) if sys.modules.get(name, 0) is None]
    threads = max(1, threads // sharers)
    return Environment(
        _environment(), directory, path, argv, *logs, threads, blocked, shows_progress()
    )


@lru_cache(maxsize=1)
def _blocked(module_count: int) -> list[str]:
    """The modules that the program has set to None, which keeps them from being imported."""
    return [name for name, module in list(sys.modules.items()) if module is None]


def shows_progress() -> bool:
    """Whether a progress bar on stderr would reach a terminal, and be alone there."""
    if _adopted is not None:
        environment, seat = _adopted
        return environment.has_terminal and (seat.rank == 0 or not seat.all_local)
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # replaced or closed
        return False


def _log_handlers() -> list[LogHandler]:
    """The root logger's handlers of the kinds that `logging.basicConfig` makes."""
    described = []
    for handler in logging.getLogger().handlers:
        if type(handler) is logging.FileHandler:
            target = handler.baseFilename
        elif type(handler) is logging.StreamHandler:
            target = "stdout" if handler.stream in (sys.stdout, sys.__stdout__) else "stderr"
        else:
            continue
        formatter = handler.formatter
        formats = (formatter._fmt, formatter.datefmt) if formatter else (None, None)
        described.append((target, handler.level, *formats))
    return described


def _replace_log_handlers(described: list[LogHandler]) -> None:
    root = logging.getLogger()
    for old in root.handlers[:]:
        root.removeHandler(old)
        old.close()
    for target, level, text, dates in described:
        handler: logging.Handler
        if target in ("stdout", "stderr"):
            handler = logging.StreamHandler(getattr(sys, target))
        else:
            handler = logging.FileHandler(target, encoding="utf-8")
        style: Any = "%" if text is None or "%(" in text else "{" if "{" in text else "$"
        handler.setLevel(level)
        handler.setFormatter(logging.Formatter(text, dates, style, validate=False))
        root.addHandler(handler)


def rank_variables(seat: Seat) -> dict[str, str]:
    variables = {
        "RANK": str(seat.rank),
        "WORLD_SIZE": str(seat.world_size),
        "RENDEZVOUS": "env://",
        "MASTER_ADDR": seat.master_addr,
        "MASTER_PORT": str(seat.master_port),
        "DISTRIBUTED_BACKEND": "gloo",
    }
    if seat.all_local:
        variables["GLOO_SOCKET_IFNAME"] = _system.loopback_interface()
    return variables


@contextmanager
def restoring() -> Iterator[None]:
    """Around a job that runs in its caller's process."""
    global _adopted
    before, adopted = capture(1), _adopted
    try:
        yield
    finally:
        _apply(before, {})
        _adopted = adopted


def adopt(environment: Environment, seat: Seat) -> None:
    global _adopted
    for name in _adopted[0].blocked_modules if _adopted else ():
        if sys.modules.get(name, 0) is None:
            del sys.modules[name]
    for name in environment.blocked_modules:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    _adopted = environment, seat
    _apply(environment, rank_variables(seat))


def _apply(environment: Environment, variables: dict[str, str]) -> None:
    own = {name.encode(): value.encode() for name, value in variables.items()}
    wanted, present = {**environment.environment, **own}, _environment()
    if wanted != present:
        for variable in present.keys() - wanted.keys():
            del os.environb[variable]
        os.environb.update(wanted.items() - present.items())
    os.chdir(environment.directory)
    if sys.path != environment.path:
        sys.path[:] = environment.path
        importlib.invalidate_caches()
    sys.argv = environment.argv
    if logging.getLogger().level != environment.log_level:
        logging.getLogger().setLevel(environment.log_level)
    if _log_handlers() != environment.log_handlers:
        _replace_log_handlers(environment.log_handlers)
