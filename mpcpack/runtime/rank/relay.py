"""Both ends of the link by which a rank in its caller's process reaches the others.

The caller opens no gloo group of its own. A process takes the rank's seat as usual, and passes its
messages on. So the caller keeps whatever group it has, and Ctrl-C can end a wait for a message.
"""

import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn

import numpy as np

from mpcpack.runtime.processes.channel import Channel
from mpcpack.wire.mailbox import Mailbox
from mpcpack.wire.transports.interface import Bytes, LinkLost


def in_background(work: Callable[..., object], *args: Any) -> threading.Thread:
    thread = threading.Thread(target=work, args=args, daemon=True)
    vars(thread)["pydev_do_not_trace"] = True  # an IDE's debugger then leaves it running
    thread.start()
    return thread


def serve(channel: Channel, mailbox: Mailbox, peers: Sequence[int]) -> NoReturn:
    """A transport waits for one peer at a time, so each has a thread for either direction."""
    channel.send((mailbox.sent, mailbox.received))
    transport, sending = mailbox.transport, threading.Lock()
    outgoing: dict[int, SimpleQueue[tuple[bytes, Bytes]]] = {peer: SimpleQueue() for peer in peers}

    def pass_in(peer: int) -> None:
        with suppress(OSError):  # the supervisor sees to a lost link
            while True:
                header, body = transport.receive(peer)
                with sending:
                    channel.send((peer, header), [body])

    def pass_out(peer: int) -> None:
        with suppress(OSError):
            while True:
                header, body = outgoing[peer].get()
                transport.send(peer, header, [body])
                if transport.backlog(peer):
                    transport.settle(peer)

    for peer in peers:
        in_background(pass_in, peer)
        in_background(pass_out, peer)
    with suppress(EOFError):
        while True:
            (peer, header), body = channel.receive()
            outgoing[peer].put((header, np.frombuffer(body, np.uint8)))
    os._exit(0)  # the threads are inside the transport for good


class RelayedTransport:
    def __init__(self, channel: Channel, peers: Sequence[int]) -> None:
        self._channel = channel
        self._arrived: dict[int, SimpleQueue[Any]] = {peer: SimpleQueue() for peer in peers}
        self._reader = in_background(self._read)

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                (peer, header), body = self._channel.receive()
                self._arrived[peer].put((header, np.frombuffer(body, np.uint8)))
        for messages in self._arrived.values():
            messages.put(None)

    def send(self, peer: int, header: bytes, parts: Sequence[Bytes]) -> None:
        try:
            self._channel.send((peer, header), parts)
        except OSError as error:
            raise LinkLost(peer) from error

    def receive(self, peer: int) -> tuple[bytes, Bytes]:
        if (message := self._arrived[peer].get()) is None:
            self._arrived[peer].put(None)
            raise LinkLost(peer)
        return message

    def backlog(self, peer: int) -> int:
        return 0

    def settle(self, peer: int) -> None:
        pass

    def close(self) -> None:
        with suppress(OSError):
            self._channel.socket.shutdown(socket.SHUT_RDWR)
        self._reader.join()
