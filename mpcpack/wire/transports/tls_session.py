"""One TLS connection, with the standard library's TLS kept apart from the socket.

An SSLSocket cannot be read in one thread while another writes, and it makes three system calls
for each 16 kB.
"""

import socket
import ssl
import threading
from typing import Any

_RECORD_BYTES = 1 << 14


class Session:
    """Whoever holds it moves the encrypted bytes to and from `socket`."""

    def __init__(self, connection: socket.socket, context: ssl.SSLContext) -> None:
        self.socket = connection
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        self._tls = context.wrap_bio(self._incoming, self._outgoing, is_server)
        self._lock = threading.Lock()
        self.records = 0  # sent under this session's key

    def shake_hands(self) -> bytes | None:
        """Goes as far as what was fed allows. At the end it returns the peer's certificate."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return None
        return self._tls.getpeercert(binary_form=True)

    def encrypt(self, data: Any = b"") -> bytes:
        """What to send for `data`, after any handshake message or alert that is due."""
        with self._lock:
            if len(data):
                self._tls.write(data)
                self.records += -(-len(data) // _RECORD_BYTES)
            return self._outgoing.read()

    def feed(self, received: Any) -> None:
        if not len(received):
            raise EOFError
        with self._lock:
            self._incoming.write(received)

    def hand_over(self, successor: "Session") -> None:
        """Passes on what was fed beyond the last record that was read."""
        with self._lock:
            successor._incoming.write(self._incoming.read())

    def decrypt_into(self, target: memoryview) -> int:
        """Fills `target` as far as what was fed allows, and returns how far that is."""
        filled, size = 0, len(target)
        read: Any = self._tls.read  # its stub does not know that it takes a buffer
        with self._lock:
            try:
                while filled < size:
                    count = read(min(size - filled, _RECORD_BYTES), target[filled:])
                    if not count:
                        raise EOFError
                    filled += count
            except ssl.SSLWantReadError:
                pass
        return filled
