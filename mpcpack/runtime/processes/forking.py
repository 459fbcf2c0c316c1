"""The caller's handle on its fork server, which starts on first use and ends with the caller."""

import atexit
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence

from mpcpack.compat.starting import refuse_parties_in_script

# These take effect before a rank sees its first job, so a change needs a server of its own.
_IMPORT_TIME_VARIABLES = ("MPCPACK_NO_SPEEDUPS", "CUDA_VISIBLE_DEVICES")
_DEFAULT_VARIABLES = {
    # One hash seed gives sets of strings the same order on every rank, host and replay.
    "PYTHONHASHSEED": "0",
    # Protocols make and drop large tensors all the time; huge pages spare most of the faults.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_SERVER = os.path.join(os.path.dirname(__file__), "fork_server.py")
NAME_BYTES = 64  # a fixed size keeps the requests on the control socket apart
away_from_debuggers = False  # for servers that start from now on


class _ForkServer:
    def __init__(self) -> None:
        self.control, theirs = socket.socketpair()
        lifeline, self._lifeline = os.pipe()
        descriptors = [theirs.fileno(), lifeline]
        optimize = ["-O"] * sys.flags.optimize
        # A test session's ranks all need pytest, which takes longer to import than they to start.
        preload = "pytest" if "pytest" in sys.modules else ""
        arguments = map(str, [*descriptors, preload, *sys.path])
        # An IDE's debugger takes over each child that it knows for Python, and all that it forks.
        shell = ["/bin/sh", "-c", 'exec "$@"', "sh"] if away_from_debuggers else []
        try:
            self.process = subprocess.Popen(
                [*shell, sys.executable, *optimize, _SERVER, *arguments],
                env={**_DEFAULT_VARIABLES, **os.environ},
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C reaches the caller alone, which ends the ranks
            )
        finally:
            theirs.close()
            os.close(lifeline)

    def disconnect(self) -> None:
        self.control.close()
        os.close(self._lifeline)


_servers: dict[tuple[str | None, ...], _ForkServer] = {}
_lock = threading.Lock()


def start_fork_server() -> _ForkServer:
    """Returns at once. Calling it early lets the server import while the caller does."""
    key = tuple(map(os.environ.get, _IMPORT_TIME_VARIABLES))
    with _lock:
        if key in _servers and _servers[key].process.poll() is not None:
            _servers.pop(key).disconnect()
        if key not in _servers:
            _servers[key] = _ForkServer()
        return _servers[key]


def fork_rank(name: str, descriptors: Sequence[int]) -> None:
    """Asks for a process. The first descriptor is its status socket; `loop.main` gets the rest."""
    refuse_parties_in_script()
    request = name.encode().ljust(NAME_BYTES)
    socket.send_fds(start_fork_server().control, [request], descriptors)


@atexit.register
def _stop_servers() -> None:
    while _servers:
        _, server = _servers.popitem()
        server.disconnect()
        server.process.wait()


def _forget_servers() -> None:
    """A forked copy of the caller must not keep the caller's server alive."""
    global _lock
    _lock = threading.Lock()
    while _servers:
        _, server = _servers.popitem()
        server.disconnect()
        server.process.poll()  # marks it as no child of this process


os.register_at_fork(after_in_child=_forget_servers)
