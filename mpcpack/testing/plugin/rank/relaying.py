"""Passes a rank's logs, warnings and failed comparisons to the test process as they happen.

What a rank has sent is safe there, even if the rank then crashes or is killed.
"""

import logging
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any

import pytest

# Rewritten assertions read two variables here, and pytest has no public way to set them.
from _pytest.assertion import util as assertions

from mpcpack.runtime.rank import uplink
from mpcpack.testing.plugin.messages import Comparison, Logged, Orders, Warned
from mpcpack.testing.plugin.rank_coverage import measuring_coverage

_PLAIN = (str, int, float, bool, type(None))
_lock = threading.RLock()  # the test's own threads log too
_rank_pid = 0


def tell(notice: Any) -> None:
    if os.getpid() == _rank_pid:  # a process that the test forked must keep off the channel
        with _lock:
            uplink.send_notice(notice)


def ask(question: Any) -> Any:
    if os.getpid() != _rank_pid:
        return None
    with _lock:
        return uplink.ask(question)


class _LogRelay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        self.format(record)  # fills in `message` and `exc_text`
        fields = {name: value for name, value in vars(record).items() if type(value) in _PLAIN}
        tell(Logged({**fields, "msg": record.message, "args": None, "exc_info": None}))


def _show_warning(message: Any, category: Any, file: str, line: int, *rest: Any) -> None:
    tell(Warned(str(message), category, file, line))


def _explain(op: str, left: object, right: object) -> str | None:
    try:
        return ask(Comparison(op, left, right))
    except Exception:  # a share, or anything else that cannot travel, gets the short explanation
        return None


@contextmanager
def relaying(orders: Orders) -> Iterator[None]:
    global _rank_pid
    _rank_pid = os.getpid()
    with ExitStack() as cleanup:
        cleanup.enter_context(warnings.catch_warnings())
        warnings.filters[:] = orders.warning_filters  # type: ignore[index]
        warnings.showwarning = _show_warning  # type: ignore[assignment]
        if uplink.is_inline():  # pytest sees the rest for itself
            yield
            return

        if orders.coverage is not None:
            cleanup.enter_context(measuring_coverage(orders.coverage))
        for name, level in orders.log_levels.items():
            if (logger := logging.getLogger(name)).level != level:
                cleanup.callback(logger.setLevel, logger.level)
                logger.setLevel(level)
        logging.root.addHandler(handler := _LogRelay())
        cleanup.callback(logging.root.removeHandler, handler)

        monkeypatch = cleanup.enter_context(pytest.MonkeyPatch.context())
        config = SimpleNamespace(get_verbosity=lambda kind=None: orders.verbosity)
        monkeypatch.setattr(assertions, "_config", config, raising=False)
        monkeypatch.setattr(assertions, "_reprcompare", _explain, raising=False)
        yield
