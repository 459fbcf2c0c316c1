"""Messages over a TLS connection between each pair of processes.

A frame is the header's length in two bytes, the body's in eight, the header and the body. Small
frames go straight to the socket. Each link has a thread for large ones and for what the socket
will not take, so sending never waits, and two ends that both send cannot block each other.

A key may seal only so many records (RFC 8446, 5.5), and the ssl module cannot update one. So in
good time a sender makes a new session for its direction, with the handshake in frames of the old
one, and then moves over.
"""

import socket
import ssl
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpcpack.wire.allowance import Allowance
from mpcpack.wire.transports.interface import Bytes, LinkDamaged, LinkLost, Message
from mpcpack.wire.transports.tls_session import Session

PREFIX = struct.Struct("<HQ")
_SMALL_BYTES = 1 << 16  # as under gloo, so that the same programs go on without their receiver
_UNSENT_FRAMES = 64
_CHUNK_BYTES = 1 << 18  # fits the processor's cache

# If a TLS record's length is altered upwards, its reader waits for bytes that may never come. So
# a link that falls idle sends more than any record can hold, in frames that have no header.
_FILLER = PREFIX.pack(0, 0) * 1700
_IDLE_SECONDS = 1.0

_TO_SERVER, _TO_CLIENT, _MOVE_OVER = range(2**64 - 3, 2**64)  # in place of a body's length
RENEWAL_RECORDS = 1 << 20  # AES-GCM's limit is 2^24.5

NewSession = Callable[[int, bool], Session]  # for this peer, and as the server or not


class FrameReader:
    def __init__(
        self, session: Session, peer: int, allowance: Allowance, writer: "TlsTransport"
    ) -> None:
        self._session = self._successor = session
        self._peer, self._allowance, self._writer = peer, allowance, writer
        self._received = memoryview(bytearray(_CHUNK_BYTES))
        self._prefix = memoryview(bytearray(PREFIX.size))
        self._frames: deque[Message] = deque()
        self._reading = threading.Lock()
        self._failure: Exception | None = None

    def receive(self) -> Message:
        with self._reading:
            while not self._frames:
                self._read()
            return self._frames.popleft()

    def read_ahead(self) -> None:
        """Finds the peer's half of the handshake, unless a thread that is reading will."""
        if self._reading.acquire(blocking=False):
            try:
                while self._writer.is_overdue():
                    self._allowance.check(self._peer, b"", sum(len(b) for _, b in self._frames))
                    self._read()
            finally:
                self._reading.release()

    def _read(self) -> None:
        """After one error the place in the stream is lost, so every later call repeats it."""
        if self._failure is None:
            try:
                return self._next_frame()
            except ssl.SSLError:
                self._failure = LinkDamaged(self._peer)
            except (OSError, EOFError):
                self._failure = LinkLost(self._peer)
            except Exception as error:
                self._failure = error
        raise self._failure

    def _next_frame(self) -> None:
        header_size, size = PREFIX.unpack(self._fill(self._prefix))
        header = bytes(self._fill(memoryview(bytearray(header_size))))
        if size == _TO_SERVER:
            if self._successor is self._session:
                self._successor = self._writer.renew(self._peer, True)
            self._successor.feed(header)
            self._writer.shake_hands(self._successor, _TO_CLIENT)
        elif size == _TO_CLIENT:
            self._writer.take_answer(header)
        elif size == _MOVE_OVER:
            self._session.hand_over(self._successor)
            self._session = self._successor
        elif header_size or size:
            self._allowance.check(self._peer, header, size)
            body = np.empty(size, dtype=np.uint8)
            self._fill(body.data)
            self._frames.append((header, body))

    def _fill(self, target: memoryview) -> memoryview:
        session, received = self._session, self._received
        filled = session.decrypt_into(target)
        while filled < len(target):
            session.feed(received[: session.socket.recv_into(received)])
            filled += session.decrypt_into(target[filled:])
        return target


class TlsTransport:
    def __init__(
        self, session: Session, peer: int, allowance: Allowance, renew: NewSession
    ) -> None:
        session.socket.settimeout(None)
        self._session, self._peer, self.renew = session, peer, renew
        self._reader = FrameReader(session, peer, allowance, self)
        self.receive = self._reader.receive
        self._successor: Session | None = None
        self._awaited_since: int | None = None  # the count of records when its handshake began
        self._changed = threading.Condition()
        # Each unsent frame's number and encrypted pieces. The thread leaves a frame here until it
        # is out, so whoever finds this empty may use the socket.
        self._unsent: deque[tuple[int, Iterator[bytes]]] = deque()
        self._sent = 0
        self._lent_until = 0  # the last frame that reads the caller's memory
        self._broken = False
        threading.Thread(target=self._write_behind, daemon=True).start()

    def send(self, header: bytes, parts: Sequence[Bytes]) -> None:
        if self.is_overdue():  # this end has not read for long
            self._reader.read_ahead()
        size = sum(map(len, parts))
        pieces: list[Any] = [PREFIX.pack(len(header), size) + header, *parts]
        with self._changed:
            if self._broken:
                raise LinkLost(self._peer)
            if self._session.records > RENEWAL_RECORDS and self._successor is None:
                self._successor = self.renew(self._peer, False)
                self._awaited_since = self._session.records
                self.shake_hands(self._successor, _TO_SERVER)
            self._sent += 1
            if len(pieces[0]) + size > _SMALL_BYTES:
                self._lent_until = self._sent
                rest = self._encrypted(pieces)
            elif self._unsent:
                rest = self._encrypted([b"".join(pieces)])
            elif left := self._write_now(b"".join(pieces)):
                rest = iter([left])
            else:
                return
            self._queue(rest)

    def is_overdue(self) -> bool:
        return self._awaited_since is not None and (
            self._session.records > self._awaited_since + RENEWAL_RECORDS
        )

    def shake_hands(self, successor: Session, kind: int) -> None:
        successor.shake_hands()
        note = successor.encrypt()
        self._queue(self._encrypted([PREFIX.pack(len(note), kind) + note]))

    def take_answer(self, note: bytes) -> None:
        if (successor := self._successor) is None or self._awaited_since is None:
            raise ssl.SSLError("an answer to no handshake")
        successor.feed(note)
        if successor.shake_hands() is None:
            self.shake_hands(successor, _TO_SERVER)
        else:
            self._awaited_since = None
            self._queue(self._moving_over(successor))

    def _moving_over(self, successor: Session) -> Iterator[bytes]:
        """The end of the handshake goes out with the new session's first frame."""
        yield self._session.encrypt(PREFIX.pack(0, _MOVE_OVER))
        self._session, self._successor = successor, None

    def _queue(self, pieces: Iterator[bytes]) -> None:
        with self._changed:
            self._unsent.append((self._sent, pieces))
            self._changed.notify_all()

    def backlog(self) -> int:
        if len(self._unsent) > _UNSENT_FRAMES:
            return max(self._lent_until, self._sent - _UNSENT_FRAMES // 2)
        return self._lent_until

    def settle(self) -> None:
        with self._changed:
            last, unsent = self.backlog(), self._unsent
            self._changed.wait_for(lambda: self._broken or not unsent or unsent[0][0] > last)
            self._lent_until = 0
            if unsent and unsent[0][0] <= last:
                raise LinkLost(self._peer)

    def _encrypted(self, pieces: list[Any]) -> Iterator[bytes]:
        for piece in pieces:
            for start in range(0, len(piece), _CHUNK_BYTES):
                yield self._session.encrypt(memoryview(piece)[start : start + _CHUNK_BYTES])

    def _write_now(self, frame: bytes) -> bytes:
        """Returns what the socket had no room for."""
        try:
            data = self._session.encrypt(frame)
            return data[self._session.socket.send(data, socket.MSG_DONTWAIT) :]
        except BlockingIOError:
            return data
        except OSError as error:
            raise LinkLost(self._peer) from error

    def _write_behind(self) -> None:
        seen = filled = 0
        try:
            while True:
                with self._changed:
                    while not self._changed.wait_for(lambda: self._unsent, _IDLE_SECONDS):
                        if self._session.socket.fileno() < 0:
                            return
                        if filled < seen == self._sent:
                            filled = seen
                            self._queue(self._encrypted([_FILLER]))
                        seen = self._sent
                for data in self._unsent[0][1]:
                    self._session.socket.sendall(data)
                with self._changed:
                    self._unsent.popleft()
                    self._changed.notify_all()
        except OSError:
            with self._changed:
                self._broken = True
                self._changed.notify_all()
