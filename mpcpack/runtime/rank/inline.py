"""A rank that runs its jobs in its caller's process, and puts everything back after each."""

import copyreg
import os
import random
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import cloudpickle
import numpy.random
import torch

from mpcpack.compat.parties import restoring_crypten
from mpcpack.compat.standing_in import standing_alone
from mpcpack.runtime import environment
from mpcpack.runtime.identity import Party, posing_as
from mpcpack.runtime.messages import Seat
from mpcpack.runtime.processes.channel import Channel
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.rank import loop, uplink
from mpcpack.runtime.rank.relay import RelayedTransport, in_background
from mpcpack.wire.mailbox import Mailbox
from mpcpack.wire.raw_calls import refusing_raw_calls, routing_raw_calls
from mpcpack.wire.steps import make_current

Exceptions = tuple[type[BaseException], ...]
_NO_GROUP = (
    "on the inline rank, which has no process group. Use crypten.communicator.get(), or run "
    "this test without --mpc-inline-rank"
)


class InlineRank(loop.Rank):
    """`link` leads to the process that has the seat. `for_supervisor` replaces its channels."""

    def __init__(self, seat: Seat, link: Channel, leaving: Exceptions) -> None:
        self._leaving = leaving
        pairs = [socket.socketpair() for _ in range(2)]
        self._sockets = [end for pair in pairs for end in pair]
        for end in self._sockets:
            end.settimeout(None)
        (channel, prober), self.for_supervisor = zip(*(map(Channel, p) for p in pairs), strict=True)
        super().__init__(channel)
        counts, _ = link.receive()  # of the messages with which the process joined
        self._relayed = RelayedTransport(link, seat.peers)
        mailbox = Mailbox(self._relayed, seat.processes)
        mailbox.sent, mailbox.received = counts
        self._take_seat(seat, mailbox)
        make_current(None)
        self._prober = in_background(self.answer_probes, prober)
        self._classes: dict[str, type] = {}

    def run_next_job(self, console: Console) -> None:
        with self.in_role(console):
            try:
                job, call = self._channel.receive()
            except EOFError:  # the job failed before this rank had got it
                return
            pid = os.getpid()
            try:
                reply = self._run(job, call)
            except self._leaving:
                raise
            except BaseException as error:
                if os.getpid() != pid:
                    os._exit(1)  # a process that the job forked must not go on as the caller
                with suppress(OSError):  # the supervisor has given up already
                    self._report(error)
            else:
                with suppress(OSError):
                    uplink.send(*reply)

    @contextmanager
    def in_role(self, console: Console) -> Iterator[None]:
        seat, communicator = self._seat, self._communicator
        with ExitStack() as stack:
            _restore_libraries(stack)
            for context in (
                environment.restoring(),
                restoring_crypten(),
                standing_alone(communicator, 0),
                self._communicating(),
                refusing_raw_calls(_NO_GROUP),
                routing_raw_calls(communicator),
                posing_as(Party(seat.rank, seat.world_size)),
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
            make_current(self._running[1] if self._running else None)
            yield

    def disconnect(self) -> None:
        """From any thread. Ends the relay, and whatever wait the rank is in."""
        self._relayed.close()
        for end in self._sockets:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self._prober.join()

    def release(self) -> None:
        for end in self._sockets:
            end.close()


def _restore_libraries(stack: ExitStack) -> None:
    """Whatever a job begins by resetting or seeding."""
    settings: list[tuple[Any, Any]] = [
        (random.setstate, random.getstate()),
        (numpy.random.set_state, numpy.random.get_state()),
        (torch.set_rng_state, torch.get_rng_state()),
        (torch.set_num_threads, torch.get_num_threads()),
        (torch.set_grad_enabled, torch.is_grad_enabled()),
        (torch.set_default_dtype, torch.get_default_dtype()),
        (torch.set_anomaly_enabled, torch.is_anomaly_enabled()),
    ]
    for restore, value in settings:
        stack.callback(restore, value)
    # These two are slow to set, so only after a change.
    for read, restore in (
        (torch.get_default_device, torch.set_default_device),
        (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    ):
        stack.callback(_restore_if_changed, read, restore, read())


def _restore_if_changed(read: Any, restore: Any, before: object) -> None:
    if read() != before:
        restore(before)
