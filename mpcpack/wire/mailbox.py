"""Sorts a transport's messages into lanes, and knows what this process is waiting for."""

import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait

from mpcpack.wire.status import Need
from mpcpack.wire.transport import Bytes, Transport

# A header's first byte. A direct message may overtake a collective one, as it can in gloo.
COLLECTIVE, DIRECT, SERVICE = b"c", b"d", b"s"

Message = tuple[bytes, Bytes]


class Mailbox:
    def __init__(self, transport: Transport, processes: int) -> None:
        self._transport = transport
        self._early: defaultdict[tuple[int, bytes], deque[Message]] = defaultdict(deque)
        self._fetching: dict[int, Future[Message]] = {}
        self.sent = [0] * processes
        self.received = [0] * processes
        self.waiting: tuple[Need, ...] = ()  # any one of these ends the wait

    def unread(self) -> list[int]:
        """The peers with a message that has arrived and that nobody has asked for."""
        return [peer for (peer, _), messages in list(self._early.items()) if messages]

    def send(self, peer: int, header: bytes, parts: Sequence[Bytes]) -> None:
        self.sent[peer] += 1
        self._transport.send(peer, header, parts)

    def settle(self, peer: int) -> None:
        if backlog := self._transport.backlog(peer):
            self.waiting = ((peer, "received", backlog),)
            self._transport.settle(peer)
            self.waiting = ()

    def receive(self, peer: int, lane: bytes) -> Message:
        if early := self._early.get((peer, lane)):
            return early.popleft()
        while True:
            message = self._next(peer)
            if message[0].startswith(lane):
                return message
            self._early[peer, message[0][:1]].append(message)

    def first_sender(self, peers: Sequence[int], lane: bytes) -> int:
        """Waits until one of the peers has a message in the lane."""
        while True:
            for peer in peers:
                if self._early.get((peer, lane)):
                    return peer
            # A transport waits for one peer at a time, so each gets a thread.
            for peer in set(peers) - set(self._fetching):
                self._fetching[peer] = Future()
                arguments = (peer, self._fetching[peer])
                threading.Thread(target=self._fetch, args=arguments, daemon=True).start()
            self.waiting = tuple((peer, "sent", self.received[peer] + 1) for peer in peers)
            wait([self._fetching[peer] for peer in peers], return_when=FIRST_COMPLETED)
            for peer in [peer for peer in peers if self._fetching[peer].done()]:
                message = self._next(peer)
                self._early[peer, message[0][:1]].append(message)

    def _next(self, peer: int) -> Message:
        self.waiting = ((peer, "sent", self.received[peer] + 1),)
        if peer in self._fetching:
            message = self._fetching.pop(peer).result()
        else:
            message = self._transport.receive(peer)
        self.waiting = ()
        self.received[peer] += 1
        return message

    def _fetch(self, peer: int, future: "Future[Message]") -> None:
        try:
            future.set_result(self._transport.receive(peer))
        except Exception as error:
            future.set_exception(error)
