"""pytest's own fixtures as a rank has them. Each acts on that rank alone."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import SimpleNamespace
from typing import Any

import pytest

from mpcpack.testing.plugin.rank.relaying import tell

_LOG_FORMAT = "%(levelname)-8s %(name)s:%(filename)s:%(lineno)d %(message)s"


def monkeypatch() -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patches:
        yield patches


def recwarn() -> Iterator[pytest.WarningsRecorder]:
    with pytest.WarningsRecorder(_ispytest=True) as recorder:
        warnings.simplefilter("default")
        yield recorder


def record_property() -> Any:
    return lambda name, value: tell("record_property", name, value)


class Request(SimpleNamespace):
    """The plain parts of `request`, and `addfinalizer`."""

    _SPELT = "request"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"{self._SPELT}.{name} is not available in a rank. Read it in an ordinary fixture, "
            "and ask for that fixture here."
        )


class Node(Request):
    _SPELT = "request.node"


def request(**facts: Any) -> Iterator[Request]:
    with ExitStack() as finalizers:
        yield Request(addfinalizer=finalizers.callback, **facts)


class _Capture(pytest.CaptureFixture[Any]):
    @contextmanager
    def disabled(self) -> Any:
        self._suspend()
        try:
            yield
        finally:
            self._resume()


def capture(kind: Any) -> Iterator[_Capture]:
    """capsys, capfd and their binary forms."""
    with closing(_Capture(kind, None, _ispytest=True)) as fixture:  # type: ignore[arg-type]
        fixture._start()
        yield fixture


class _LogCapture(pytest.LogCaptureFixture):  # type: ignore[misc]
    handler: Any = None

    def get_records(self, when: str) -> list[logging.LogRecord]:
        return self.records if when == "call" else []


def caplog(kind: type[logging.Handler]) -> Iterator[_LogCapture]:
    fixture = _LogCapture(None, _ispytest=True)  # type: ignore[arg-type]
    fixture.handler = kind()
    fixture.handler.setFormatter(logging.Formatter(_LOG_FORMAT))
    logging.root.addHandler(fixture.handler)
    try:
        yield fixture
    finally:
        logging.root.removeHandler(fixture.handler)
        fixture._finalize()
