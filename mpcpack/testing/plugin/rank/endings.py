"""Tells the test process how a test, or one of its subtests, ended on this rank."""

import os
import sys
import unittest
from bdb import BdbQuit
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any, NamedTuple

import pytest

from mpcpack.runtime.identity import current_party
from mpcpack.runtime.rank import uplink
from mpcpack.testing.plugin import tracebacks
from mpcpack.testing.plugin.rank.relaying import tell
from mpcpack.wire.transports.interface import LinkLost


class Subtest(NamedTuple):
    """One `with subtests.test(...)`."""

    message: str | None
    parameters: tuple[tuple[str, str], ...]  # each name with its value's repr
    occurrence: int  # among those that are described alike


class Ending(NamedTuple):
    """The test, or a subtest, did not come to its end on this rank."""

    rank: int
    kind: str  # "failed", or one of `ways_out`
    raised: str  # the exception's type
    text: str
    place: tracebacks.SourceLine
    detail: Any  # the traceback as pytest formats it, or the exit code
    live: TracebackType | None  # from the inline rank, whose frames pytest can debug


def ways_out() -> dict[str, Any]:
    """The exceptions that end a test without failing it. Each outranks those after it."""
    return {
        "exit": pytest.exit.Exception,
        "rejected": getattr(sys.modules.get("hypothesis.errors"), "UnsatisfiedAssumption", ()),
        "xfailed": pytest.xfail.Exception,
        "skipped": pytest.skip.Exception,
    }


def _kind_of(error: BaseException) -> str:
    kinds = [*ways_out().items(), ("skipped", unittest.SkipTest)]
    return next((kind for kind, cls in kinds if isinstance(error, cls)), "failed")


class Reporter:
    """Made in the test process, with --tb, --full-trace and --showlocals. It is `subtests` too."""

    def __init__(self, item: pytest.Item) -> None:
        config = item.config
        self._start, self._seen = tracebacks.start_of(item), Counter[Any]()
        is_full = config.getoption("fulltrace", False)
        self._style = "full" if is_full else config.getoption("tbstyle", "auto")
        self._options = {
            "showlocals": config.getoption("showlocals", False),
            "truncate_locals": config.get_verbosity() <= 1,
            "abspath": os.path.realpath(".") != os.path.realpath(config.invocation_params.dir),
        }

    def report(self, error: BaseException, subtest: Subtest | None = None) -> bool:
        """Returns whether the error is a failure, and not a skip or the like."""
        if isinstance(error, BdbQuit):
            sys.settrace(None)
        raised, trace = pytest.ExceptionInfo.from_exception(error), error.__traceback__
        place, live = tracebacks.place_of(raised, self._start), None
        text, detail = str(error), getattr(error, "returncode", None)
        if (kind := _kind_of(error)) == "failed":
            text, live = raised.exconly(True), trace if uplink.is_inline() else None
            detail = tracebacks.draw(raised, place, self._style, **self._options)
        ending = Ending(current_party().rank, kind, raised.typename, text, place, detail, live)
        if tell("end", subtest, ending, waits=True) and trace:
            uplink.post_mortem(tracebacks.users_traceback(trace) or trace)
        return kind == "failed"

    @contextmanager
    def test(self, msg: str | None = None, **kwargs: Any) -> Iterator[None]:
        described = msg, tuple((name, repr(value)) for name, value in kwargs.items())
        self._seen[described] += 1
        subtest = Subtest(*described, self._seen[described])
        try:
            yield
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            if isinstance(error, BdbQuit | LinkLost) or _kind_of(error) in ("exit", "rejected"):
                raise
            self.report(error, subtest)
        else:
            tell("end", subtest)
