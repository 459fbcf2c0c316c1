"""The caller's handle on one rank's process."""

import codecs
import os
import select
import signal
import socket
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from mpcpack.runtime.processes.channel import Channel
from mpcpack.runtime.processes.console import Console, Stream
from mpcpack.runtime.processes.failures import describe_exit
from mpcpack.runtime.processes.forking import fork_rank

STACK_SIGNAL = signal.SIGUSR2
_SOCKET_BUFFER = 1 << 22
_STACK_ENDS = (b" in <module>\n", b"...\n")  # the outermost frame, or a sign that there are more
_MOST_READS = 16  # a rank that prints without end must not keep the supervisor from its deadline


class Worker:
    def __init__(self, rank: int, name: str, shared: Sequence[int]) -> None:
        self.rank = rank
        self.pid: int | None = None
        self.exit_code: int | None = None
        self.gone, self.ending = False, ""
        with ExitStack() as theirs, ExitStack() as ours:
            passed = []

            def connect() -> socket.socket:
                near, far = socket.socketpair()
                near.settimeout(None)  # whatever default the program has set
                far.settimeout(None)
                far.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
                passed.append(theirs.enter_context(far).fileno())
                return ours.enter_context(near)

            def pipe() -> int:
                near, far = os.pipe()
                ours.callback(os.close, near)
                theirs.callback(os.close, far)
                os.set_blocking(near, False)
                passed.append(far)
                return near

            self.status = connect()
            self.channel = Channel(connect())
            self.probe = Channel(connect())
            self.outputs: dict[Stream, int] = {"stdout": pipe(), "stderr": pipe()}
            self.stacks = pipe()
            fork_rank(name, [*passed, *shared])
            # Closing the status socket has the rank killed, so a forgotten worker ends too.
            self.release = weakref.finalize(self, ours.pop_all().close)
            self.release.atexit = False  # the program's own exit handlers may still need it
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {stream: decoder("replace") for stream in self.outputs}

    def read_status(self) -> None:
        """Takes the fork server's next word on this rank: its pid, and later its exit code."""
        try:
            news, _ = Channel(self.status).receive()
        except EOFError:
            news = None
        if self.pid is None and isinstance(news, int):
            self.pid = news
        elif isinstance(news, str):
            self.gone, self.ending = True, f"could not start:\n{news}"
        else:
            self.gone, self.ending, self.exit_code = True, describe_exit(news), news

    def forward_output(self, stream: Stream, console: Console) -> bool:
        """Passes on what the rank has written. False once the stream has ended."""
        for _ in range(_MOST_READS):
            try:
                data = os.read(self.outputs[stream], 1 << 16)
            except BlockingIOError:
                break
            if not data:
                return False
            console.write(self.rank, stream, self._decoders[stream].decode(data))
        return True

    def read_stacks(self, deadline: float = 0) -> str:
        """What faulthandler has written: at a crash, or after `request_stack`."""
        text, poll = b"", select.poll()
        poll.register(self.stacks, select.POLLIN)
        # It writes a word at a time.
        while not text.endswith(_STACK_ENDS) and poll.poll(
            1000 * max(0, deadline - time.monotonic())
        ):
            if not (data := os.read(self.stacks, 1 << 16)):
                break
            text += data
        return text.decode(errors="replace")

    def request_stack(self) -> None:
        if self.pid is not None and not self.gone:
            with suppress(ProcessLookupError):
                os.kill(self.pid, STACK_SIGNAL)

    def dismiss(self) -> None:
        with suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)

    def kill(self) -> None:
        with suppress(OSError):
            self.status.shutdown(socket.SHUT_WR)
