"""Exceptions in a rank that nothing can catch become warnings, as they do in pytest's process."""

import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest


@contextmanager
def warning_of_uncaught_exceptions(place: tuple[str, int]) -> Iterator[None]:
    """Warns after the block, in its thread, where a filter of "error" can fail the test."""
    __tracebackhide__ = True
    uncaught: list[Warning] = []

    def in_thread(args: Any) -> None:
        text = f"Exception in thread {getattr(args.thread, 'name', '<unknown>')}{_traceback(args)}"
        uncaught.append(pytest.PytestUnhandledThreadExceptionWarning(text))

    def unraisable(args: Any) -> None:
        text = f"{args.err_msg or 'Exception ignored in'}: {args.object!r}{_traceback(args)}"
        uncaught.append(pytest.PytestUnraisableExceptionWarning(text))

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(threading, "excepthook", in_thread)
        patches.setattr(sys, "unraisablehook", unraisable)
        try:
            yield
        except BaseException:
            for warning in uncaught:  # often the cause of the failure, which they must not replace
                print(warning, file=sys.stderr)
            raise
    for warning in uncaught:
        warnings.warn_explicit(warning, None, *place)


def _traceback(args: Any) -> str:
    lines = traceback.format_exception(args.exc_type, args.exc_value, args.exc_traceback)
    return "\n\n" + "".join(lines)
