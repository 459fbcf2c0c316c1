"""The fork server: imports torch and CrypTen once, runs nothing, and forks a process for each rank.

Forking from the caller hangs once it has run a parallel torch operation. multiprocess's own fork
server runs the caller's script again, and leaves a socket file behind when it is killed.

Each rank has a status socket. On it the server sends the rank's pid and then its exit code, and
when the caller's end closes, the server kills the rank. So nothing outlives the caller.

This file runs as a script, and imports other packages only once it has the caller's `sys.path`.
"""

import fcntl
import gc
import os
import selectors
import signal
import socket
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

_MOST_DESCRIPTORS = 16


def main(control_descriptor: int, lifeline: int, preload: str) -> NoReturn:
    # Nothing reads from the caller during the long import. SIGIO ends it if the caller goes.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGIO, lambda *_: os._exit(0))  # by default, some systems ignore it
    with selectors.PollSelector() as selector:
        selector.register(lifeline, selectors.EVENT_READ)
        if selector.select(0):  # it went before the signal was set up
            os._exit(0)
    gc.disable()
    try:
        from mpcpack.runtime.rank import loop  # noqa: F401

        if preload:
            __import__(preload)
        import_failure = None
    except BaseException:
        import_failure = traceback.format_exc()
    gc.freeze()  # a rank's collector then leaves these pages shared
    gc.enable()
    os.close(lifeline)
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    try:
        _Server(socket.socket(fileno=control_descriptor), import_failure).serve()
    finally:
        os._exit(0)


class _Server:
    def __init__(self, control: socket.socket, import_failure: str | None) -> None:
        self._control, self._forking = control, import_module("multiprocess").get_context("fork")
        self._import_failure = import_failure
        self._ranks: dict[socket.socket, Any] = {}
        self._signals, self._signal_writer = socket.socketpair()
        self._signal_writer.setblocking(False)
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._selector = selectors.PollSelector()
        self._selector.register(control, selectors.EVENT_READ, self._start_rank)
        self._selector.register(self._signals, selectors.EVENT_READ, self._report_exits)

    def serve(self) -> None:
        try:
            while True:
                key, _ = self._selector.select()[0]
                key.data(key.fileobj)
        finally:
            for process in self._ranks.values():
                _kill_group(process)
            for process in self._ranks.values():
                process.join()

    def _start_rank(self, control: socket.socket) -> None:
        from mpcpack.runtime.processes.forking import NAME_BYTES

        name, descriptors, _, _ = socket.recv_fds(control, NAME_BYTES, _MOST_DESCRIPTORS)
        if not name:
            raise EOFError
        status, passed = socket.socket(fileno=descriptors[0]), descriptors[1:]
        process = self._forking.Process(
            target=self._become_rank, args=(passed,), name=name.decode().rstrip()
        )
        self._ranks[status] = process
        try:
            if self._import_failure is not None:
                raise ImportError(self._import_failure)
            process.start()
        except (ImportError, OSError) as error:
            _tell(status, str(error)[-8000:])
            del self._ranks[status]
            status.close()
        else:
            with suppress(OSError):
                os.setpgid(process.pid, process.pid)
            _tell(status, process.pid)
            self._selector.register(status, selectors.EVENT_READ, self._kill_rank)
        for descriptor in passed:
            os.close(descriptor)

    def _kill_rank(self, status: socket.socket) -> None:
        self._selector.unregister(status)
        _kill_group(self._ranks[status])

    def _report_exits(self, signals: socket.socket) -> None:
        signals.recv(4096)
        for status, process in list(self._ranks.items()):
            if process.exitcode is not None:
                _kill_group(process)  # whatever the rank itself started
                _tell(status, process.exitcode)
                with suppress(KeyError):
                    self._selector.unregister(status)
                del self._ranks[status]
                status.close()
                process.close()

    def _become_rank(self, descriptors: list[int]) -> None:
        from mpcpack import _system
        from mpcpack.runtime.rank import loop

        os.setpgid(0, 0)
        _system.end_with_parent(self._forking.parent_process())
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for connection in (self._control, self._signals, self._signal_writer, *self._ranks):
            connection.close()
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        loop.main(*descriptors)


def _kill_group(process: Any) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _tell(status: socket.socket, news: int | str) -> None:
    from mpcpack.runtime.processes.channel import Channel

    with suppress(OSError):
        Channel(status).send(news)


if __name__ == "__main__":
    sys.path[:] = sys.argv[4:]
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
