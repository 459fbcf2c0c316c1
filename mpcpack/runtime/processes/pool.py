"""A set of warm processes that have joined each other, and the path of one job through them."""

import itertools
import os
import secrets
import socket
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from mpcpack.errors import PartyError, RangeError
from mpcpack.runtime import environment
from mpcpack.runtime.messages import Job, Seat
from mpcpack.runtime.options import Options
from mpcpack.runtime.processes.console import Console, Stream
from mpcpack.runtime.processes.failures import Failure
from mpcpack.runtime.processes.supervisor import Shipments, Supervisor
from mpcpack.runtime.shipping.calls import ship_call, unpack_reply
from mpcpack.wire.conditions import StepOptions
from mpcpack.wire.cost import Cost, Ledger, add_up
from mpcpack.wire.records import Event, Span
from mpcpack.wire.transports.shm import create_memory

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 600.0  # the fork server's import on a cold network disk is the slow part


class Shape(NamedTuple):
    """What cannot change between the jobs of one set of processes."""

    world_size: int
    has_dealer: bool
    transport: str


def shape_of(options: Options, config: dict[str, Any] | None = None) -> Shape:
    config = config or options.crypten_config()
    return Shape(options.world_size, config["mpc"]["provider"] == "TTP", options.transport)


@dataclass
class Outcome:
    """What the parties of a job gave back, in rank order."""

    results: list[Any] = field(default_factory=list)
    ledgers: list[Ledger] = field(default_factory=list)
    transcript: tuple[tuple[Event, ...], ...] = ()
    timelines: dict[int, list[Span]] = field(default_factory=dict)

    @cached_property
    def cost(self) -> Cost:
        return add_up(self.ledgers)


class _Withheld(Console):
    """Gloo and the store chatter while they connect. That is of interest only if they fail."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[tuple[int, Stream, str]] = []

    def show(self, rank: int, stream: Stream, text: str) -> None:
        self._held.append((rank, stream, text))

    def release(self) -> None:
        for output in self._held:
            super().show(*output)


class Pool:
    """Starts processes when a job needs them, and replaces them after any failure."""

    def __init__(self) -> None:
        self.shape: Shape | None = None
        self.failures: list[Failure] = []  # every rank's, after a job that failed
        self.outlive_failures = False  # if all ranks have come to the job's end, and in step
        self.supervisor = Supervisor()
        self._jobs = itertools.count(1)
        self.lock = threading.RLock()  # for callers that share the pool between threads
        _pools.add(self)

    def __del__(self) -> None:
        self.supervisor.release()

    def start(self, shape: Shape) -> None:
        """Makes sure that processes of this shape are running on this machine."""
        if self.shape == shape:
            if self.supervisor.all_alive():
                return
            self.kill()
        self.close()
        environment.working_folder()  # without one, torch would not even import
        processes = shape.world_size + shape.has_dealer
        with ExitStack() as cleanup:
            # Rank 0 gets the bound socket itself: no other interface, and no race for the port.
            listener = cleanup.enter_context(socket.create_server((_LOOPBACK, 0)))
            shared = []
            if shape.transport == "shm" and (memory := create_memory(processes)) is not None:
                shared.append(memory)
                cleanup.callback(os.close, memory)
            address = _LOOPBACK, listener.getsockname()[1]
            seats = [Seat(rank, *shape, *address, _START_SECONDS) for rank in range(processes)]
            descriptors = [[*shared, listener.fileno()], *[shared] * (processes - 1)]
            self.supervisor, withheld = self._new_supervisor(), _Withheld()
            try:
                self.supervisor.seat(seats, descriptors, withheld)
            except BaseException:
                self.kill()
                withheld.release()
                raise
        self.shape = shape

    def _new_supervisor(self) -> Supervisor:
        return Supervisor()

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        options: Options,
        console: Console | None = None,
    ) -> Outcome:
        """Runs `fn` on every rank, on this machine."""
        __tracebackhide__ = True
        self.failures = []
        shipped = ship_call(fn, args, kwargs, range(options.world_size), options.world_size)
        config = options.crypten_config()
        self.start(shape_of(options, config))
        return self.run_shipped(dict(enumerate(shipped)), options, config, console or Console())

    def run_shipped(
        self, shipments: Shipments, options: Options, config: dict[str, Any], console: Console
    ) -> Outcome:
        __tracebackhide__ = True
        supervisor, is_local = self.supervisor, options.transport != "tls"
        wire = options.checks, options.network, options.faults, options.record, options.timeline
        steps = StepOptions(*wire, None if is_local else config["mpc"]["provider"])
        seed = secrets.randbits(128) if options.seed is None and is_local else options.seed
        around = environment.capture(max(1, len(shipments)))
        job = Job(next(self._jobs), seed, config, around, steps, options.is_watched)
        try:
            replies = supervisor.run(job, shipments, console, options.timeout)
        except BaseException as error:
            self.failures = list(supervisor.failures)
            was_raised = type(error) in (PartyError, RangeError)
            if not (self.outlive_failures and was_raised and supervisor.is_idle()):
                self.kill()
            raise
        spoilt = not options.checks and supervisor.left_messages()  # the next job would read them
        if is_local and (spoilt or not all(note.reusable for note, _ in replies.values())):
            self.close()
        return _outcome(replies, shipments)

    def close(self) -> None:
        try:
            self.supervisor.dismiss()
        finally:
            self.kill()

    def kill(self) -> None:
        ending, self.supervisor, self.shape = self.supervisor, Supervisor(), None
        ending.kill()


def _disown_pools() -> None:
    """A forked copy of the caller would take the caller's replies, so it starts its own ranks."""
    for pool in list(_pools):
        pool.supervisor.release()
        pool.supervisor, pool.shape, pool.lock = Supervisor(), None, threading.RLock()


_pools: weakref.WeakSet[Pool] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_pools)


def _outcome(replies: dict[int, tuple[Any, Any]], shipments: Shipments) -> Outcome:
    outcome = Outcome()
    for rank, shipment in shipments.items():
        returned, body = replies.pop(rank)
        try:
            result = unpack_reply(body, shipment.classes)
        except Exception as error:
            raise PartyError(f"rank {rank}'s result could not be loaded: {error}", rank) from error
        if returned.events is not None:
            result, values = result
            events = zip(returned.events, values, strict=True)
            outcome.transcript += (tuple(replace(event, value=value) for event, value in events),)
        if returned.timeline is not None:
            outcome.timelines[rank] = returned.timeline
        for fault in returned.unused_faults:
            steps = returned.ledger.rounds + returned.ledger.setup_rounds
            message = f"{fault} never struck: rank {rank} took {steps} steps"
            warnings.warn(message, RuntimeWarning, stacklevel=5)
        outcome.results.append(result)
        outcome.ledgers.append(returned.ledger)
    return outcome
