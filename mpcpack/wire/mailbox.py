"""Sorts a transport's messages into lanes, and knows what this process is waiting for."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from mpcpack.wire.allowance import Allowance
from mpcpack.wire.checks.status import Need
from mpcpack.wire.transports.interface import Bytes, Transport

# A header's first byte. A direct message may overtake a collective one, as it can in gloo.
COLLECTIVE, DIRECT, SERVICE = b"c", b"d", b"s"

Message = tuple[bytes, Bytes]


class Mailbox:
    def __init__(
        self, transport: Transport, processes: int, allowance: Allowance | None = None
    ) -> None:
        self.transport = transport
        self.allowance = allowance or Allowance()  # binds only a transport that was given it too
        self._early: defaultdict[tuple[int, bytes], deque[Message]] = defaultdict(deque)
        self._fetching: dict[int, Future[Message]] = {}
        # Open irecvs by peer. They take their messages while this rank waits for anything else.
        self.expected: Counter[int] = Counter()
        self.sent = [0] * processes
        self.received = [0] * processes
        self.waiting: tuple[Need, ...] = ()  # any one of these ends the wait

    def unread(self) -> list[int]:
        """The peers with a message that has arrived and that nobody has asked for."""
        return [peer for (peer, _), messages in list(self._early.items()) if messages]

    def send(self, peer: int, header: bytes, parts: Sequence[Bytes]) -> None:
        self.sent[peer] += 1
        self.transport.send(peer, header, parts)

    def settle(self, peer: int) -> None:
        if backlog := self.transport.backlog(peer):
            need = (peer, "received", backlog)
            if self.expected:
                settled = _in_thread(self.transport.settle, peer)
                while not settled.done():
                    self._take_fetched(set(), [settled], [need])
                settled.result()
            else:
                self.waiting = (need,)
                self.transport.settle(peer)
            self.waiting = ()

    def receive(self, peer: int, lane: bytes, size: int | None = None) -> Message:
        """The peer's next message in the lane. `size` is the most bytes that its body may have."""
        if size is not None and not self._early.get((peer, lane)):
            self.allowance.due = peer, lane, size
        try:
            if self.expected:
                self.first_sender([peer], lane)
            if early := self._early.get((peer, lane)):
                self.allowance.release(peer, *early[0])
                return early.popleft()
            while True:
                message = self._next(peer)
                if message[0].startswith(lane):
                    return message
                self._keep(peer, message)
        finally:
            self.allowance.due = None

    def first_sender(self, peers: Sequence[int], lane: bytes) -> int:
        """Waits until one of the peers has a message in the lane."""
        while True:
            for peer in peers:
                if self._early.get((peer, lane)):
                    return peer
            self._take_fetched(set(peers), [], [])

    def _take_fetched(
        self, peers: set[int], others: "list[Future[Any]]", needs: list[Need]
    ) -> None:
        """Waits for one of `others`, or for a message from `peers` or for an open irecv.

        A transport waits for one peer at a time, so each gets a thread.
        """
        peers |= {
            peer for peer, count in self.expected.items() if count > len(self._early[peer, DIRECT])
        }
        for peer in peers - set(self._fetching):
            self._fetching[peer] = _in_thread(self.transport.receive, peer)
        self.waiting = (*needs, *((peer, "sent", self.received[peer] + 1) for peer in peers))
        wait([*others, *(self._fetching[peer] for peer in peers)], return_when=FIRST_COMPLETED)
        self.waiting = ()
        for peer in [peer for peer in peers if self._fetching[peer].done()]:
            self._keep(peer, self._next(peer))

    def _keep(self, peer: int, message: Message) -> None:
        self.allowance.hold(peer, *message)
        self._early[peer, message[0][:1]].append(message)

    def _next(self, peer: int) -> Message:
        self.waiting = ((peer, "sent", self.received[peer] + 1),)
        if peer in self._fetching:
            message = self._fetching.pop(peer).result()
        else:
            message = self.transport.receive(peer)
        self.waiting = ()
        self.received[peer] += 1
        return message


def _in_thread(call: Callable[[int], Any], peer: int) -> "Future[Any]":
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call(peer))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
