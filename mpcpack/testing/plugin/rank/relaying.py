"""Passes a rank's logs, warnings and failed comparisons to the test process as they happen.

Each message is a call of a method of the job's `Listener`. What a rank has sent is safe there, even
if the rank then crashes or is killed.
"""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import methodcaller
from types import SimpleNamespace
from typing import Any

import pytest

# Rewritten assertions read two variables here, and pytest has no public way to set them.
from _pytest.assertion import util as assertions

from mpcpack.runtime.identity import current_party
from mpcpack.runtime.rank import uplink
from mpcpack.testing.plugin.rank.coverage import coverage_settings, measuring_coverage

_PLAIN = (str, int, float, bool, type(None))
_lock = threading.RLock()  # the test's own threads log too
_rank_pid = 0


def is_the_rank() -> bool:
    """False in a process that the test forked, which must keep off the channel."""
    return os.getpid() == _rank_pid


def tell(method: str, *arguments: Any, waits: bool = False) -> Any:
    """Calls a method of the job's `Listener` with this rank. With `waits`, gives the result."""
    if not is_the_rank():
        return None
    call = methodcaller(method, current_party().rank, *arguments)
    with _lock:
        return uplink.ask(call) if waits else uplink.send_notice(call)


class _LogRelay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        self.format(record)  # fills in `message` and `exc_text`
        fields = {name: value for name, value in vars(record).items() if type(value) in _PLAIN}
        tell("log", {**fields, "msg": record.message, "args": None, "exc_info": None})


def _show_warning(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
    tell("warn", str(message), category, file, line)


def _explain(op: str, left: object, right: object) -> str | None:
    try:
        return tell("explain", op, left, right, waits=True)
    except Exception:  # a share, or anything else that cannot travel, gets the short explanation
        return None


class Relay:
    """Made in the test process, whose filters, levels and measurements it takes to the ranks."""

    def __init__(self, config: pytest.Config) -> None:
        loggers = list(logging.root.manager.loggerDict.items())
        self._levels = {name: level for name, one in loggers if (level := getattr(one, "level", 0))}
        self._filters = list(warnings.filters)
        self._verbosity = config.get_verbosity(pytest.Config.VERBOSITY_ASSERTIONS)
        self._folder = config.invocation_params.dir
        self._coverage = coverage_settings(self._folder)

    @contextmanager
    def relaying(self) -> Iterator[pytest.MonkeyPatch]:
        """Gives the patches that last as long as the job."""
        global _rank_pid
        _rank_pid = os.getpid()
        with warnings.catch_warnings(), ExitStack() as cleanup:
            warnings.filters[:] = self._filters  # type: ignore[index]
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            monkeypatch = cleanup.enter_context(pytest.MonkeyPatch.context())
            if not uplink.is_inline():  # or else pytest sees the rest for itself
                self._stand_in_for_pytest(cleanup, monkeypatch)
            yield monkeypatch

    def _stand_in_for_pytest(self, cleanup: ExitStack, monkeypatch: pytest.MonkeyPatch) -> None:
        if self._coverage is not None:
            cleanup.enter_context(measuring_coverage(self._coverage, self._folder))
        for name, level in self._levels.items():
            if (logger := logging.getLogger(name)).level != level:
                cleanup.callback(logger.setLevel, logger.level)
                logger.setLevel(level)
        logging.root.addHandler(handler := _LogRelay())
        cleanup.callback(logging.root.removeHandler, handler)
        config = SimpleNamespace(get_verbosity=lambda kind=None: self._verbosity)
        monkeypatch.setattr(assertions, "_config", config, raising=False)
        monkeypatch.setattr(assertions, "_reprcompare", _explain, raising=False)
        monkeypatch.setattr(pytest, "set_trace", uplink.set_trace)
