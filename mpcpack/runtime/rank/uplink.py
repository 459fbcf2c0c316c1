"""A rank's line to its supervisor while a job runs: notices, and a debugger's prompt."""

import io
import pdb
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from mpcpack.runtime.identity import current_party
from mpcpack.runtime.messages import Notice, Prompt
from mpcpack.runtime.processes.channel import Channel
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.shipping.calls import pack_reply

_channel: Channel
_console: Console | None = None  # in an inline rank, which has it at hand
callers_classes: list[type] = []


def connect(channel: Channel) -> None:
    global _channel
    _channel = channel
    sys.breakpointhook = pdb.set_trace = set_trace


@contextmanager
def within_caller(channel: Channel, console: Console) -> Iterator[None]:
    """For an inline rank. The debuggers stay those of its process."""
    global _channel, _console
    _channel, _console = channel, console
    try:
        yield
    finally:
        _console = None


def is_inline() -> bool:
    return _console is not None


def send(note: object, body: Any = ()) -> None:
    """Sends a message after all that the rank has printed, so the caller sees both in order."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        if stream is not None and not getattr(stream, "closed", False):
            stream.flush()
    _channel.send(note, body)


def send_notice(value: Any) -> None:
    """Hands a value to the `notice` method of the job's console, even if the job then fails."""
    if _console is not None:
        _console.notice(current_party().rank, value)
    else:
        send(Notice(), pack_reply(value, callers_classes))


def ask(question: Any) -> Any:
    """Returns what the `answer` method of the job's console makes of the question."""
    if _console is not None:
        return _console.answer(current_party().rank, question)
    send(Notice(asks=True), pack_reply(question, callers_classes))
    return _channel.receive()[0]


class _Terminal(io.StringIO):
    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        send(Prompt(self.take(), asks=True))
        line, _ = _channel.receive()
        return "" if line is None else line + "\n"


class _Debugger(pdb.Pdb):
    def __init__(self) -> None:
        self._terminal = _Terminal()
        super().__init__(stdin=self._terminal, stdout=self._terminal, nosigint=True)
        self.prompt = f"(Pdb rank {current_party().rank}) "

    def interaction(self, frame: Any, traceback: Any) -> None:
        try:
            super().interaction(frame, traceback)
        finally:
            send(Prompt(self._terminal.take(), asks=False))


def set_trace(*args: Any, header: str | None = None, **kwargs: Any) -> None:
    debugger = _Debugger()
    if header is not None:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))


def step_through(fn: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _Debugger().runcall(fn, *args, **kwargs)


def post_mortem(traceback: TracebackType) -> None:
    debugger = _Debugger()
    debugger.reset()
    debugger.interaction(None, traceback)
