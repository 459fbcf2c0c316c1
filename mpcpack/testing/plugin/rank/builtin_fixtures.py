"""pytest's own fixtures as a rank has them. Each acts on that rank alone."""

import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest

from mpcpack.testing.plugin.messages import Property
from mpcpack.testing.plugin.rank.relaying import set_level, tell

CAPTURES = frozenset({"capsys", "capfd", "capsysbinary", "capfdbinary", "capteesys"})
_LOG_FORMAT = "%(levelname)-8s %(name)s:%(filename)s:%(lineno)d %(message)s"


def monkeypatch() -> Iterator[pytest.MonkeyPatch]:
    with pytest.MonkeyPatch.context() as patches:
        yield patches


def recwarn() -> Iterator[pytest.WarningsRecorder]:
    with pytest.WarningsRecorder(_ispytest=True) as recorder:
        warnings.simplefilter("default")
        yield recorder


def record_property() -> Any:
    return lambda name, value: tell(Property(name, value))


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


class Captured(NamedTuple):
    out: Any
    err: Any


class Capture:
    """capsys, capfd and their binary forms."""

    def __init__(self, name: str, files: list[Any]) -> None:
        self._binary, self._descriptors = name.endswith("binary"), name.startswith("capfd")
        self._files = files
        self._redirections = ExitStack()

    def start(self) -> None:
        _flush()
        undo = self._redirections
        patches = undo.enter_context(pytest.MonkeyPatch.context())
        for number, name, file in zip((1, 2), ("stdout", "stderr"), self._files, strict=True):
            if self._descriptors:
                undo.callback(os.close, original := os.dup(number))
                undo.callback(os.dup2, original, number)
                os.dup2(file.fileno(), number)
            raw = io.FileIO(file.fileno(), "w", closefd=False)
            patches.setattr(sys, name, io.TextIOWrapper(raw, "utf-8", "replace", "", False, True))

    def stop(self) -> None:
        _flush()
        self._redirections.close()

    def take(self) -> Iterator[bytes]:
        _flush()
        for file in self._files:
            file.seek(0)
            yield file.read()
            file.seek(0)
            file.truncate()

    def readouterr(self) -> Captured:
        return Captured(
            *(data if self._binary else data.decode(errors="replace") for data in self.take())
        )

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self.stop()
        try:
            yield
        finally:
            self.start()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None:
            stream.flush()


def capture(name: str) -> Iterator[Capture]:
    with tempfile.TemporaryFile(buffering=0) as out, tempfile.TemporaryFile(buffering=0) as err:
        fixture = Capture(name, [out, err])
        fixture.start()
        try:
            yield fixture
        finally:
            fixture.stop()
            unread = fixture.readouterr()
            for stream, data in zip((sys.stdout, sys.stderr), unread, strict=True):
                stream.write(data if isinstance(data, str) else data.decode(errors="replace"))


class _Recorder(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(_LOG_FORMAT))
        self.records: list[logging.LogRecord] = []
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)
        self.lines.append(f"{self.format(record)}\n")


class LogCapture:
    """caplog."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self.handler = _Recorder()
        self.records = self.handler.records

    @property
    def text(self) -> str:
        return "".join(self.handler.lines)

    @property
    def messages(self) -> list[str]:
        return [record.getMessage() for record in self.records]

    @property
    def record_tuples(self) -> list[tuple[str, int, str]]:
        return [(record.name, record.levelno, record.getMessage()) for record in self.records]

    def get_records(self, when: str) -> list[logging.LogRecord]:
        return self.records if when == "call" else []

    def clear(self) -> None:
        self.records.clear()
        self.handler.lines.clear()

    def set_level(self, level: int | str, logger: str | None = None) -> None:
        self._cleanup.enter_context(self.at_level(level, logger))

    @contextmanager
    def at_level(self, level: int | str, logger: str | None = None) -> Iterator[None]:
        with ExitStack() as undo:
            set_level(logging.getLogger(logger), level, undo)
            undo.callback(self.handler.setLevel, self.handler.level)
            self.handler.setLevel(level)
            undo.callback(logging.disable, disabled := logging.root.manager.disable)
            logging.disable(min(disabled, max(self.handler.level - 1, logging.NOTSET)))
            yield

    @contextmanager
    def filtering(self, filter_: logging.Filter) -> Iterator[None]:
        self.handler.addFilter(filter_)
        try:
            yield
        finally:
            self.handler.removeFilter(filter_)


def caplog() -> Iterator[LogCapture]:
    with ExitStack() as cleanup:
        fixture = LogCapture(cleanup)
        logging.root.addHandler(fixture.handler)
        cleanup.callback(logging.root.removeHandler, fixture.handler)
        yield fixture
