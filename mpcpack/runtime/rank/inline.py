"""A rank that runs its jobs in its caller's process, and puts everything back after each."""

import copyreg
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any
from unittest import mock

import cloudpickle

from mpcpack.compat.standing_in import restoring_crypten, standing_alone
from mpcpack.runtime import environment
from mpcpack.runtime.messages import Seat, Word
from mpcpack.runtime.processes.channel import Channel
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.random_state import drawing_from, random_state
from mpcpack.runtime.rank import loop, uplink
from mpcpack.runtime.rank.relay import RelayedTransport, sort_by_peer
from mpcpack.wire.mailbox import Background, Mailbox
from mpcpack.wire.steps import make_current

Exceptions = tuple[type[BaseException], ...]
_NO_GROUP = (
    "on the inline rank, which has no process group. Use crypten.communicator.get(), or run "
    "this test without --mpc-inline-rank"
)


class InlineRank(loop.Rank):
    """`link` leads to the process that has the seat. `for_supervisor` replaces its channels."""

    def __init__(self, seat: Seat, link: Channel, leaving: Exceptions) -> None:
        pairs = [socket.socketpair() for _ in range(2)]
        self._sockets = [end for pair in pairs for end in pair]
        for end in self._sockets:
            end.settimeout(None)
        (channel, prober), self.for_supervisor = zip(*(map(Channel, p) for p in pairs), strict=True)
        link.send(Word.RELAY)
        counts, _ = link.receive()  # of the messages with which the process joined
        arrived = {peer: SimpleQueue[Any]() for peer in seat.peers}
        links = {peer: RelayedTransport(link, peer, queue) for peer, queue in arrived.items()}
        super().__init__(channel, seat, Mailbox(links))
        self._mailbox.sent, self._mailbox.received = counts
        make_current(None)
        self._link, self._leaving = link, leaving
        self._reader = Background(sort_by_peer, link, arrived)
        self._prober = Background(self.answer_probes, prober)
        self._classes: dict[str, type] = {}

    def run_next_job(self, console: Console) -> None:
        pid = os.getpid()
        try:
            with self.in_role(console), suppress(EOFError, OSError):  # the supervisor has given up
                self.serve(*self._channel.receive())
        finally:
            if os.getpid() != pid:
                os._exit(1)  # a process that the job forked must not go on as the caller

    @contextmanager
    def in_role(self, console: Console) -> Iterator[None]:
        with ExitStack() as stack:
            # Whatever a job begins by resetting or seeding.
            stack.callback(loop.set_torch, *(read() for read in loop.TORCH_SETTINGS))
            for context in (
                drawing_from(random_state()),
                environment.restoring(),
                restoring_crypten(),
                standing_alone(self._communicator, 0),
                self.acting(_NO_GROUP),
                uplink.within_caller(self._channel, console),
                mock.patch.dict(vars(copyreg)["dispatch_table"]),
                # Or cloudpickle would write the job's copy of a class over the caller's own.
                mock.patch.object(
                    cloudpickle.cloudpickle, "_DYNAMIC_CLASS_TRACKER_BY_ID", self._classes
                ),
            ):
                stack.enter_context(context)
            stack.callback(self._track_lineage, False)
            stack.callback(make_current, None)
            make_current(self._running[1] if self._running[0] else None)
            yield

    def disconnect(self) -> None:
        """From any thread. Ends the relay, and whatever wait the rank is in."""
        for end in (self._link.socket, *self._sockets):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._reader.thread.join()
        self._prober.thread.join()

    def release(self) -> None:
        for end in self._sockets:
            end.close()
