"""Failures as pytest shows them, with the user's frames and none of the harness's."""

import contextlib
import os
from types import FrameType, TracebackType
from typing import Any

import pytest

import mpcpack

_HARNESS = (os.path.dirname(mpcpack.__file__) + os.sep, contextlib.__file__)

Raised = pytest.ExceptionInfo[BaseException]
SourceLine = tuple[str, int]


def start_of(item: pytest.Item) -> SourceLine:
    return str(item.path), (item.location[1] or 0) + 1


def _is_users(frame: FrameType) -> bool:
    return not ("__unittest" in frame.f_globals or frame.f_code.co_filename.startswith(_HARNESS))


def _users_entries(raised: Raised) -> Any:
    return raised.traceback.filter(lambda entry: _is_users(entry.frame.raw)).filter(raised)


def place_of(raised: Raised, fallback: SourceLine) -> SourceLine:
    entries = _users_entries(raised)
    return (str(entries[-1].path), entries[-1].lineno + 1) if entries else fallback


def users_traceback(trace: TracebackType | None) -> TracebackType | None:
    """A copy with the user's frames alone, for a debugger to open at their line."""
    kept, copy = [], None
    while trace is not None:
        if _is_users(trace.tb_frame) and not trace.tb_frame.f_locals.get("__tracebackhide__"):
            kept.append(trace)
        trace = trace.tb_next
    for each in reversed(kept):
        copy = TracebackType(copy, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return copy


def draw(raised: Raised, place: SourceLine, style: Any = "value", **options: Any) -> Any:
    """Only in the rank do the frames still have their variables.

    The default style is for a crash, a timeout or a limit, whose message has the user's lines.
    """

    def shown(each: Raised) -> Any:
        entries = _users_entries(each)
        if style == "auto":
            entries[1:-1] = [entry.with_repr_style("short") for entry in entries[1:-1]]
        return entries

    longrepr: Any
    untraced = isinstance(raised.value, pytest.fail.Exception) and not raised.value.pytrace
    if style == "value" or (style != "full" and (untraced or not _users_entries(raised))):
        longrepr = raised.getrepr(style="value", tbfilter=False, chain=False)
        message = f"{raised.typename}: {raised.value}"
        longrepr.reprtraceback.reprentries[-1].lines = [f"E   {x}" for x in message.splitlines()]
        if longrepr.reprcrash is not None:
            longrepr.reprcrash.message = message
    else:
        layout: Any = "long" if style in ("auto", "full") else style
        tbfilter = False if style == "full" else shown
        longrepr = raised.getrepr(style=layout, tbfilter=tbfilter, funcargs=True, **options)
    if longrepr.reprcrash is not None:
        longrepr.reprcrash.path, longrepr.reprcrash.lineno = place
    return longrepr
