"""The test process's end of a job: it gathers what the ranks print, log, warn and ask."""

import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pytest
from _pytest.assertion import util as assertions  # see relaying.py

from mpcpack.runtime.identity import party_name
from mpcpack.runtime.processes.console import Console, Stream
from mpcpack.testing.plugin.controller.examples import ExampleRun
from mpcpack.testing.plugin.messages import (
    Comparison,
    Draw,
    Ending,
    Logged,
    Noted,
    Observed,
    Property,
    Subtest,
    Warned,
)

_QUIT = ("q", "quit", "exit")

_CAPTURES = frozenset({"capsys", "capfd", "capsysbinary", "capfdbinary", "capteesys"})


class Listener(Console):
    """`in_test_process` is for a test that runs here, whose capsys and caplog hear the ranks."""

    def __init__(
        self,
        item: pytest.Function,
        world_size: int,
        example: ExampleRun | None,
        *,
        when: str = "call",
        in_test_process: bool = False,
    ) -> None:
        super().__init__()
        self._example, self._when = example, when
        self._item, self._config, self._world_size = item, item.config, world_size
        asked = set(item.fixturenames) if in_test_process else set()
        self._passes_output, self._passes_logs = bool(asked & _CAPTURES), "caplog" in asked
        self._capture = self._config.getoption("capture", "no")
        self._sections: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._warned: dict[Warned, int] = {}  # by the first rank to say so
        self._warnings: list[Warned] = []
        self._handlers = list(logging.root.handlers)  # without those that an inline rank adds
        self._failed_inline = False
        self._debugging = False
        self._post_mortem: Ending | None = None
        self.endings: dict[int, list[Ending]] = {}
        self.subtests: dict[Subtest, dict[int, list[Ending]]] = {}
        self.opened_debugger = False
        self.quit_debugger = False

    def show(self, rank: int, stream: Stream, text: str) -> None:
        if self._debugging or self._passes_output:
            super().show(rank, stream, text)
            return
        if self._capture != "no":
            self._sections[rank, stream].append(text)
        if self._capture in ("no", "tee-sys"):
            name = party_name(rank, self._world_size)
            lines = "".join(f"[{name}] {line}\n" for line in text.splitlines())
            with self._uncaptured():
                super().show(rank, stream, lines)

    @contextmanager
    def _uncaptured(self, *, stdin: bool = False) -> Iterator[None]:
        manager = self._config.pluginmanager.get_plugin("capturemanager")
        if manager is not None:
            manager.suspend(in_=stdin)
        try:
            yield
        finally:
            if manager is not None:
                manager.resume()

    def notice(self, rank: int, value: Any) -> None:
        if isinstance(value, Logged):
            self._log(rank, logging.makeLogRecord(value.record))
        elif isinstance(value, Warned):
            if self._warned.setdefault(value, rank) == rank:
                self._warnings.append(value)
        elif isinstance(value, Property) and tuple(value) not in self._item.user_properties:
            self._item.user_properties.append((value.name, value.value))
        elif isinstance(value, Subtest):
            self.subtests.setdefault(value, {})
        elif isinstance(value, Noted | Observed) and self._example is not None:
            self._example.hear(rank, value)

    @cached_property
    def _formatter(self) -> logging.Formatter:
        config = self._config
        if not config.pluginmanager.has_plugin("logging"):
            return logging.Formatter()
        names = ("log_format", "log_date_format")
        return logging.Formatter(*(config.getoption(name) or config.getini(name) for name in names))

    def _log(self, rank: int, record: logging.LogRecord) -> None:
        if not self._passes_logs:
            self._sections[rank, "log"].append(f"{self._formatter.format(record)}\n")
            record.msg = f"[{party_name(rank, self._world_size)}] {record.msg}"
        for handler in self._handlers:  # such as those of --log-file and --log-cli-level
            captures = type(handler).__name__ == "LogCaptureHandler"
            if record.levelno >= handler.level and (self._passes_logs or not captures):
                handler.handle(record)

    def answer(self, rank: int, question: Any) -> Any:
        if isinstance(question, Comparison):
            explain = getattr(assertions, "_reprcompare", None)
            return explain(*question) if explain else None
        if isinstance(question, Draw):
            return self._example and self._example.draw(question)
        part = question.subtest
        endings = self.endings if part is None else self.subtests.setdefault(part, {})
        endings.setdefault(rank, []).append(question)
        self._failed_inline |= question.live is not None  # pytest's own debugger opens on that
        if question.kind != "failed" or self._failed_inline or not self._wants_post_mortem():
            return False
        self._post_mortem, self.opened_debugger = question, True
        return True

    def _wants_post_mortem(self) -> bool:
        expected = self._item.get_closest_marker("xfail") is not None
        done = self.opened_debugger or self.quit_debugger or self._when != "call"
        shrinking = self._example is not None and not self._example.is_final
        return self._config.getoption("usepdb", False) and not (expected or done or shrinking)

    @contextmanager
    def debugging(self, rank: int) -> Iterator[None]:
        with self._uncaptured(stdin=True):
            if self._post_mortem is not None:
                writer = self._config.get_terminal_writer()
                writer.line()
                writer.sep(">", f"traceback on rank {rank}")
                self._post_mortem.detail.toterminal(writer)
                writer.sep(">", f"entering PDB on rank {rank}")
                self._post_mortem = None
            self._debugging = True
            try:
                yield
            finally:
                self._debugging = False
                sys.stdout.flush()

    def prompt(self, rank: int, text: str) -> str | None:
        line = None if self.quit_debugger else super().prompt(rank, text)
        self.quit_debugger |= line is not None and line.strip() in _QUIT
        return line

    def show_warnings(self) -> None:
        for warned in self._warnings:
            _warn(warned)

    def add_sections(self) -> None:
        order = ("stdout", "stderr", "log")
        for rank, kind in sorted(self._sections, key=lambda key: (key[0], order.index(key[1]))):
            title = f"{kind} {party_name(rank, self._world_size)}"
            self._item.add_report_section(self._when, title, "".join(self._sections[rank, kind]))


def _warn(warned: Warned) -> None:
    """Shows a warning without filtering it again; the rank had the same filters."""
    message: Warning | str
    try:
        message = warned.category(warned.text)
    except TypeError:
        message = warned.text
    warnings.showwarning(message, warned.category, warned.file, warned.line)
