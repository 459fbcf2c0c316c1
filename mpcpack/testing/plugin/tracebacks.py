"""Failures as pytest shows them, with the user's frames and none of the harness's."""

import contextlib
import os
from types import TracebackType
from typing import Any, NamedTuple

import pytest

import mpcpack

_HARNESS = (os.path.dirname(mpcpack.__file__) + os.sep, contextlib.__file__)

Raised = pytest.ExceptionInfo[BaseException]
SourceLine = tuple[str, int]


class Style(NamedTuple):
    """What --tb, --full-trace and --showlocals ask for."""

    name: Any
    full: bool
    showlocals: bool
    truncate_locals: bool
    abspath: bool


def style_of(config: pytest.Config) -> Style:
    return Style(
        name=config.getoption("tbstyle", "auto"),
        full=config.getoption("fulltrace", False),
        showlocals=config.getoption("showlocals", False),
        truncate_locals=config.get_verbosity() <= 1,
        abspath=os.path.realpath(".") != os.path.realpath(config.invocation_params.dir),
    )


def start_of(item: pytest.Item) -> SourceLine:
    return str(item.path), (item.location[1] or 0) + 1


def _is_harness(trace: TracebackType) -> bool:
    frame = trace.tb_frame
    return "__unittest" in frame.f_globals or frame.f_code.co_filename.startswith(_HARNESS)


def _users_entries(raised: Raised) -> Any:
    def is_users(entry: Any) -> bool:
        return not ("__unittest" in entry.frame.f_globals or str(entry.path).startswith(_HARNESS))

    return raised.traceback.filter(is_users).filter(raised)


def place_of(raised: Raised, fallback: SourceLine) -> SourceLine:
    entries = _users_entries(raised)
    return (str(entries[-1].path), entries[-1].lineno + 1) if entries else fallback


def message_only(raised: Raised, place: SourceLine) -> Any:
    """For a crash, a timeout or a limit: the message has the user's lines, the frames do not."""
    longrepr: Any = raised.getrepr(style="value", tbfilter=False, chain=False)
    message = f"{raised.typename}: {raised.value}"
    longrepr.reprtraceback.reprentries[-1].lines = [f"E   {line}" for line in message.splitlines()]
    if longrepr.reprcrash is not None:
        longrepr.reprcrash.path, longrepr.reprcrash.lineno = place
        longrepr.reprcrash.message = message
    return longrepr


def draw(raised: Raised, style: Style, place: SourceLine) -> Any:
    """Call this in the rank: only there do the frames still have their variables."""

    def shown(each: Raised) -> Any:
        entries = _users_entries(each)
        if style.name == "auto":
            entries[1:-1] = [entry.with_repr_style("short") for entry in entries[1:-1]]
        return entries

    untraced = isinstance(raised.value, pytest.fail.Exception) and not raised.value.pytrace
    if not style.full and (untraced or not _users_entries(raised)):
        return message_only(raised, place)
    longrepr = raised.getrepr(
        style="long" if style.full or style.name == "auto" else style.name,
        tbfilter=False if style.full else shown,
        funcargs=True,
        showlocals=style.showlocals,
        truncate_locals=style.truncate_locals,
        abspath=style.abspath,
    )
    if longrepr.reprcrash is not None:
        longrepr.reprcrash.path, longrepr.reprcrash.lineno = place
    return longrepr


def users_traceback(trace: TracebackType | None) -> TracebackType | None:
    """A copy from the user's first frame to their last, for a debugger to open at their line."""
    chain = []
    while trace is not None:
        chain.append(trace)
        trace = trace.tb_next
    for each in reversed(chain):
        if not (_is_harness(each) or each.tb_frame.f_locals.get("__tracebackhide__")):
            trace = TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return trace
