"""Both ends of the link by which a rank in its caller's process reaches the others.

The caller opens no gloo group of its own. A process takes the rank's seat as usual, and passes its
messages on. So the caller keeps whatever group it has, and Ctrl-C can end a wait for a message.
"""

import os
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

import numpy as np

from mpcpack.runtime.processes.channel import Channel
from mpcpack.wire.mailbox import Background
from mpcpack.wire.transports.interface import Bytes, LinkLost, Message, Transport


def serve(channel: Channel, links: Mapping[int, Transport]) -> NoReturn:
    """Each link has a thread for either direction. The supervisor sees to one that is lost."""
    sending = threading.Lock()
    outgoing = {peer: SimpleQueue[Message | None]() for peer in links}

    def pass_in(peer: int) -> None:
        while True:
            header, body = links[peer].receive()
            with sending:
                channel.send((peer, header), [body])

    def pass_out(peer: int) -> None:
        while message := outgoing[peer].get():
            links[peer].send(message[0], [message[1]])
            if links[peer].backlog():
                links[peer].settle()

    for peer in links:
        Background(pass_in, peer)
        Background(pass_out, peer)
    sort_by_peer(channel, outgoing)
    os._exit(0)  # the threads are inside the transport for good


def sort_by_peer(channel: Channel, queues: Mapping[int, SimpleQueue[Message | None]]) -> None:
    """Until the channel ends, and then each queue gets None."""
    with suppress(EOFError, OSError):
        while True:
            (peer, header), body = channel.receive()
            queues[peer].put((header, np.frombuffer(body, np.uint8)))
    for queue in queues.values():
        queue.put(None)


class RelayedTransport(Transport):
    def __init__(self, channel: Channel, peer: int, arrived: SimpleQueue[Message | None]) -> None:
        self._channel, self._peer, self._arrived = channel, peer, arrived

    def send(self, header: bytes, parts: Sequence[Bytes]) -> None:
        try:
            self._channel.send((self._peer, header), parts)
        except OSError as error:
            raise LinkLost(self._peer) from error

    def receive(self) -> Message:
        if (message := self._arrived.get()) is None:
            self._arrived.put(None)
            raise LinkLost(self._peer)
        return message
