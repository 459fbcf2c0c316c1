"""The queue between a caller and one of its own processes: a pickled note, and a raw body.

A socket of its own for each rank needs no lock, so a rank that dies while writing blocks nobody.
"""

import mmap
import pickle
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mpcpack import _system
from mpcpack.wire.mailbox import Background

_SIZES = struct.Struct("<QQ")
_JOIN_BELOW = 1 << 16
_MAP_FROM = 1 << 21

Message = tuple[Any, Any]


def _allocate(size: int) -> Any:
    if size < _MAP_FROM:
        return bytearray(size)
    # Unlike a bytearray this is not cleared first, and huge pages halve the cost of filling it.
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    _system.prefer_huge_pages(memory)
    return memory


def _chunks(note: object, body: Sequence[Any]) -> list[Any]:
    pickled = pickle.dumps(note, pickle.HIGHEST_PROTOCOL)
    size = sum(map(len, body))
    chunks = [_SIZES.pack(len(pickled), size) + pickled, *body]
    return [b"".join(chunks)] if size < _JOIN_BELOW else chunks


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._expect_sizes()

    def send(self, note: object, body: Sequence[Any] = ()) -> None:
        self._send_all(_chunks(note, body))

    def post(self, note: object, body: Sequence[Any] = ()) -> None:
        """Never waits, for a reader that may have been stopped. It must answer before the next."""
        first, *rest = _chunks(note, body)
        self.socket.setblocking(False)
        with suppress(OSError):  # there is no room; or the reader is gone, as its exit will tell
            first = first[self.socket.send(first, _system.NO_SIGPIPE) :]
        self.socket.setblocking(True)
        if first or rest:
            Background(self._send_all, [first, *rest])

    def _send_all(self, chunks: list[Any]) -> None:
        for chunk in chunks:
            self.socket.sendall(chunk, _system.NO_SIGPIPE)

    def receive(self) -> Message:
        """Waits for a whole message. Raises EOFError once the other end is gone."""
        message = self._read(socket.MSG_WAITALL)
        assert message is not None
        return message

    def receive_ready(self) -> Message | None:
        """Takes what has arrived, and returns a message only if that completes one."""
        return self._read(socket.MSG_DONTWAIT)

    def _expect_sizes(self) -> None:
        self._parts: list[Any] = [bytearray(_SIZES.size)]
        self._unfilled = [memoryview(self._parts[0])]

    def _read(self, flags: int) -> Message | None:
        while self._unfilled:
            try:
                count = self.socket.recv_into(self._unfilled[0], 0, flags)
            except BlockingIOError:
                return None
            except ConnectionResetError:
                count = 0
            if not count:
                raise EOFError
            self._unfilled[0] = self._unfilled[0][count:]
            if not self._unfilled[0]:
                del self._unfilled[0]
            if not self._unfilled and len(self._parts) == 1:
                self._parts = list(map(_allocate, _SIZES.unpack(self._parts[0])))
                self._unfilled = [memoryview(part) for part in self._parts if len(part)]
        note, body = self._parts
        self._expect_sizes()
        return pickle.loads(note), body
