"""The test process's end of a job: it gathers what the ranks print, log, warn and ask."""

import logging
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import pytest
from _pytest.assertion import util as assertions  # see relaying.py

from mpcpack._scopes import holding
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.processes.console import Console, Stream
from mpcpack.testing.plugin import controller
from mpcpack.testing.plugin.rank.endings import Ending, Subtest

_QUIT = ("q", "quit", "exit")
_CAPTURES = frozenset({"capsys", "capfd", "capsysbinary", "capfdbinary", "capteesys"})


class Listener(Console):
    """`in_test_process` is for a test that runs here, whose capsys and caplog hear the ranks."""

    def __init__(
        self,
        item: pytest.Function,
        world_size: int,
        example: "controller.examples.ExampleRun | None",
        when: str,
        in_test_process: bool,
    ) -> None:
        super().__init__()
        self._example, self._when = example, when
        self._item, self._config, self._world_size = item, item.config, world_size
        asked = set(item.fixturenames) if in_test_process else set()
        self._passes_output, self._passes_logs = bool(asked & _CAPTURES), "caplog" in asked
        self._capture = self._config.getoption("capture", "no")
        self._sections: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._warnings: dict[int, list[tuple[Any, ...]]] = defaultdict(list)
        self._handlers = list(logging.root.handlers)  # without those that an inline rank adds
        self._failed_inline = False
        self._debugging = False
        self._post_mortem: Ending | None = None
        self.endings: dict[Any, list[Ending]] = defaultdict(list)  # by Subtest, and None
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

    def answer(self, rank: int, question: Callable[["Listener"], Any]) -> Any:
        """Makes the call that a rank gave to `relaying.tell`."""
        return question(self)

    def notice(self, rank: int, value: Any) -> None:
        value(self)

    def warn(self, rank: int, *warning: Any) -> None:
        if not any(warning in own for other, own in self._warnings.items() if other != rank):
            self._warnings[rank].append(warning)

    def record_property(self, rank: int, name: str, value: Any) -> None:
        if (name, value) not in self._item.user_properties:
            self._item.user_properties.append((name, value))

    def explain(self, rank: int, op: str, left: Any, right: Any) -> str | None:
        """How pytest explains that this comparison in an assertion is false."""
        explain = getattr(assertions, "_reprcompare", None)
        return explain(op, left, right) if explain else None

    def for_example(self, rank: int, method: str, *arguments: Any) -> Any:
        return getattr(self._example, method)(rank, *arguments)

    def log(self, rank: int, fields: dict[str, Any]) -> None:
        record, handlers = logging.makeLogRecord(fields), self._handlers
        if not self._passes_logs:
            plugin = self._config.pluginmanager.get_plugin("logging-plugin")
            formatter = plugin.formatter if plugin else logging.Formatter()
            self._sections[rank, "log"].append(f"{formatter.format(record)}\n")
            record.msg = f"[{party_name(rank, self._world_size)}] {record.msg}"
            handlers = [each for each in handlers if type(each).__name__ != "LogCaptureHandler"]
        for handler in handlers:  # such as those of --log-file and --log-cli-level
            if record.levelno >= handler.level:
                handler.handle(record)

    def end(self, rank: int, subtest: Subtest | None, *endings: Ending) -> bool:
        """Returns whether the rank's debugger should open. A subtest that passed has no ending."""
        self.endings[subtest] += endings
        for ending in endings:
            self._failed_inline |= ending.live is not None  # pytest's own debugger opens on that
            if ending.kind == "failed" and not self._failed_inline and self._wants_post_mortem():
                self._post_mortem, self.opened_debugger = ending, True
                return True
        return False

    def _wants_post_mortem(self) -> bool:
        expected = self._item.get_closest_marker("xfail") is not None
        done = self.opened_debugger or self.quit_debugger or self._when != "call"
        shrinking = self._example is not None and not self._example.is_final
        return self._config.getoption("usepdb", False) and not (expected or done or shrinking)

    @contextmanager
    def debugging(self, rank: int) -> Iterator[None]:
        with self._uncaptured(stdin=True), holding(self, _debugging=True):
            if self._post_mortem is not None:
                writer = self._config.get_terminal_writer()
                writer.line()
                writer.sep(">", f"traceback on rank {rank}")
                self._post_mortem.detail.toterminal(writer)
                writer.sep(">", f"entering PDB on rank {rank}")
                self._post_mortem = None
            yield
            sys.stdout.flush()

    def prompt(self, rank: int, text: str) -> str | None:
        line = None if self.quit_debugger else super().prompt(rank, text)
        self.quit_debugger |= line is not None and line.strip() in _QUIT
        return line

    def show_warnings(self) -> None:
        """They are not filtered again, since the ranks had the same filters."""
        for text, category, file, line in chain.from_iterable(self._warnings.values()):
            try:
                message = category(text)
            except TypeError:  # its constructor takes more than a text
                message = text
            warnings.showwarning(message, category, file, line)

    def add_sections(self) -> None:
        order = ("stdout", "stderr", "log")
        for rank, kind in sorted(self._sections, key=lambda key: (key[0], order.index(key[1]))):
            title = f"{kind} {party_name(rank, self._world_size)}"
            self._item.add_report_section(self._when, title, "".join(self._sections[rank, kind]))
