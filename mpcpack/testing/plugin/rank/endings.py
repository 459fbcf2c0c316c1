"""Tells the test process how a test, or one of its subtests, ended on this rank."""

import sys
import unittest
from bdb import BdbQuit
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from mpcpack.runtime.rank import uplink
from mpcpack.testing.plugin import tracebacks
from mpcpack.testing.plugin.messages import Ending, Subtest
from mpcpack.testing.plugin.rank import relaying
from mpcpack.testing.plugin.tracebacks import SourceLine, Style
from mpcpack.wire.transports.interface import LinkLost

_OUTCOMES: dict[Any, Any] = {
    pytest.skip.Exception: "skipped",
    unittest.SkipTest: "skipped",
    pytest.xfail.Exception: "xfailed",
    pytest.exit.Exception: "exit",
}


def _kind_of(error: BaseException) -> Any:
    rejection = getattr(sys.modules.get("hypothesis.errors"), "UnsatisfiedAssumption", None)
    kinds = {**_OUTCOMES, rejection: "rejected"}
    return next((kinds[cls] for cls in type(error).__mro__ if cls in kinds), "failed")


def report(
    error: BaseException, style: Style, fallback: SourceLine, subtest: Subtest | None = None
) -> bool:
    """Returns whether the error is a failure, and not a skip or the like."""
    if isinstance(error, BdbQuit):
        sys.settrace(None)
    raised = pytest.ExceptionInfo.from_exception(error)
    place, kind = tracebacks.place_of(raised, fallback), _kind_of(error)
    if kind != "failed":
        code = getattr(error, "returncode", None)
        relaying.ask(Ending(kind, raised.typename, str(error), place, code, subtest))
        return False
    longrepr = tracebacks.draw(raised, style, place)
    live = error.__traceback__ if uplink.is_inline() else None
    ending = Ending(kind, raised.typename, raised.exconly(True), place, longrepr, subtest, live)
    if relaying.ask(ending) and (trace := error.__traceback__):
        uplink.post_mortem(tracebacks.users_traceback(trace) or trace)
    return True


class Subtests:
    """pytest's `subtests` fixture."""

    def __init__(self, style: Style, place: SourceLine) -> None:
        self._style, self._place = style, place
        self._seen: Counter[Any] = Counter()

    @contextmanager
    def test(self, msg: str | None = None, **kwargs: Any) -> Iterator[None]:
        described = msg, tuple((name, repr(value)) for name, value in kwargs.items())
        self._seen[described] += 1
        subtest = Subtest(*described, self._seen[described])
        try:
            yield
        except (pytest.exit.Exception, BdbQuit, LinkLost):
            raise
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            if _kind_of(error) == "rejected":
                raise
            report(error, self._style, self._place, subtest)
        else:
            relaying.tell(subtest)
