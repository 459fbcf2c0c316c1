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

    def note(args: Any) -> None:
        trace = "".join(traceback.format_exception(args.exc_value))
        if isinstance(args, threading.ExceptHookArgs):
            text = f"Exception in thread {getattr(args.thread, 'name', '<unknown>')}\n\n{trace}"
            uncaught.append(pytest.PytestUnhandledThreadExceptionWarning(text))
        else:
            text = f"{args.err_msg or 'Exception ignored in'}: {args.object!r}\n\n{trace}"
            uncaught.append(pytest.PytestUnraisableExceptionWarning(text))

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(threading, "excepthook", note)
        patches.setattr(sys, "unraisablehook", note)
        try:
            yield
        except BaseException:
            for warning in uncaught:  # often the cause of the failure, which they must not replace
                print(warning, file=sys.stderr)
            raise
    for warning in uncaught:
        warnings.warn_explicit(warning, None, *place)
