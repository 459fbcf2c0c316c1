"""Sorts the peers' messages into lanes, and knows what this process is waiting for."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from mpcpack.wire.allowance import Allowance
from mpcpack.wire.checks.status import Need
from mpcpack.wire.transports.interface import Bytes, Message, Transport

# A header's first byte. A direct message may overtake a collective one, as it can in gloo.
COLLECTIVE, DIRECT, SERVICE = b"c", b"d", b"s"


class Mailbox:
    def __init__(self, links: Mapping[int, Transport], allowance: Allowance | None = None) -> None:
        self.links = links
        self.allowance = allowance or Allowance()  # binds only a transport that was given it too
        self._early: defaultdict[tuple[int, bytes], deque[Message]] = defaultdict(deque)
        self._fetching: dict[int, Future[Message]] = {}
        # Open irecvs by peer. They take their messages while this rank waits for anything else.
        self.expected: Counter[int] = Counter()
        self.sent = [0] * (len(links) + 1)
        self.received = self.sent.copy()
        self.waiting: tuple[Need, ...] = ()  # any one of these ends the wait

    def unread(self) -> list[int]:
        """The peers with a message that has arrived and that nobody has asked for."""
        return [peer for (peer, _), messages in list(self._early.items()) if messages]

    def send(self, peer: int, header: bytes, parts: Sequence[Bytes]) -> None:
        self.sent[peer] += 1
        self.links[peer].send(header, parts)

    def settle(self, peer: int) -> None:
        link = self.links[peer]
        if backlog := link.backlog():
            need = (peer, "received", backlog)
            if self.expected:
                settled = Background(link.settle)
                while not settled.done():
                    self._take_fetched(set(), [settled], [need])
                settled.result()
            else:
                self.waiting = (need,)
                link.settle()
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

    def _take_fetched(self, peers: set[int], others: list[Future[Any]], needs: list[Need]) -> None:
        """Waits for one of `others`, or for a message from `peers` or for an open irecv."""
        peers |= {
            peer for peer, count in self.expected.items() if count > len(self._early[peer, DIRECT])
        }
        for peer in peers - set(self._fetching):
            self._fetching[peer] = Background(self.links[peer].receive)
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
        fetching = self._fetching.pop(peer, None)
        message = fetching.result() if fetching else self.links[peer].receive()
        self.waiting = ()
        self.received[peer] += 1
        return message


class Background(Future[Any]):
    """A call in a thread of its own. An executor's would keep the process from ending."""

    def __init__(self, call: Callable[..., Any], *args: Any) -> None:
        super().__init__()
        self.thread = threading.Thread(target=self._run, args=(call, *args), daemon=True)
        vars(self.thread)["pydev_do_not_trace"] = True  # an IDE's debugger then leaves it running
        self.thread.start()

    def _run(self, call: Callable[..., Any], *args: Any) -> None:
        try:
            self.set_result(call(*args))
        except BaseException as error:
            self.set_exception(error)
