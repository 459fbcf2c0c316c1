"""The life of a rank's process: join the others, then run one job after another."""

import atexit
import copyreg
import faulthandler
import gc
import io
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import crypten
import torch
import torch.distributed as dist
from tblib import pickling_support

from mpcpack._system import patient_threads
from mpcpack.compat.parties import (
    communicating_through,
    registered,
    reset_crypten,
    set_dealer_client,
    without_debugging_aids,
)
from mpcpack.protocols import providers
from mpcpack.protocols.with_dealer import service as dealer
from mpcpack.runtime import environment
from mpcpack.runtime.hosts.tls.data_links import RosterSeat, open_mailbox
from mpcpack.runtime.identity import Party, become
from mpcpack.runtime.messages import Answer, DealerNeeded, Failed, Job, Ready, Relay, Returned, Seat
from mpcpack.runtime.processes.channel import Channel
from mpcpack.runtime.processes.worker import STACK_SIGNAL
from mpcpack.runtime.ranges.watcher import watching_job
from mpcpack.runtime.rank import relay, seeding, uplink
from mpcpack.runtime.shipping.calls import known_by_name, open_call, pack_reply
from mpcpack.torch_ops import methods  # noqa: F401  (so that no job waits for the import)
from mpcpack.wire.checks import fingerprints
from mpcpack.wire.communicator import PartyCommunicator
from mpcpack.wire.mailbox import Mailbox
from mpcpack.wire.raw_calls import NO_GROUP, refusing_raw_calls, routing_raw_calls
from mpcpack.wire.sites import tracking_layers
from mpcpack.wire.steps import OutOfStep, StepOptions, Steps, refuse_between_hosts
from mpcpack.wire.transports.gloo import GlooTransport
from mpcpack.wire.transports.interface import LinkLost, Transport
from mpcpack.wire.transports.shm import ShmTransport

# The supervisor keeps time. A gloo timeout would only close the group on a slow peer.
_GLOO_TIMEOUT = timedelta(days=365)
_SENT_FRAMES = 100
_ONLY_TLS = (
    "between hosts, since torch's own links are in the clear. Use "
    "crypten.communicator.get(), whose messages go through TLS"
)


def main(channel: int, probe: int, stdout: int, stderr: int, stacks: int, *shared: int) -> None:
    _redirect(stdout, stderr)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stacks, all_threads=False)
    atexit._clear()  # the fork server's handlers are not this process's to run
    supervisor, prober = (Channel(socket.socket(fileno=end)) for end in (channel, probe))
    with suppress(EOFError, BrokenPipeError):
        seat, _ = supervisor.receive()
        uplink.connect(supervisor)
        rank = Rank(supervisor)
        threading.Thread(target=rank.answer_probes, args=(prober,), daemon=True).start()
        rank.live(seat, list(shared))
    # multiprocess ends with os._exit, and a script counts on its handlers and open files.
    atexit._run_exitfuncs()
    gc.collect()


def _redirect(stdout: int, stderr: int) -> None:
    for name, number, descriptor in (("stdout", 1, stdout), ("stderr", 2, stderr)):
        os.dup2(descriptor, number)
        os.close(descriptor)
        binary = io.BufferedWriter(io.FileIO(number, "w", closefd=False))
        stream = io.TextIOWrapper(binary, "utf-8", "backslashreplace", line_buffering=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _reset_torch() -> None:
    torch.set_grad_enabled(True)
    torch.set_default_dtype(torch.float32)
    torch.set_anomaly_enabled(False)
    if torch.get_default_device().type != "cpu":
        torch.set_default_device(None)
    if torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(False)


def _link_by_gloo(seat: Seat, shared: list[int]) -> Mailbox:
    store = dist.TCPStore(
        seat.master_addr,
        seat.master_port,
        is_master=seat.rank == 0,
        timeout=timedelta(seconds=seat.join_timeout),
        wait_for_workers=False,
        master_listen_fd=shared.pop() if seat.rank == 0 else None,
    )
    # The dealer is in the transport's group alone, so that no raw call of a program waits for it.
    with patient_threads():
        for_wire = dist.PrefixStore("wire", store)
        whole = dist.ProcessGroupGloo(for_wire, seat.rank, seat.processes, _GLOO_TIMEOUT)
        if seat.rank < seat.world_size:
            dist.init_process_group(
                "gloo",
                store=dist.PrefixStore("gloo", store),
                rank=seat.rank,
                world_size=seat.world_size,
                timeout=_GLOO_TIMEOUT,
            )
    transport: Transport = GlooTransport(whole, seat.peers)
    if seat.transport == "shm" and shared:  # not every system has memory files
        transport = ShmTransport(shared.pop(), seat.rank, seat.peers, transport)
    return Mailbox(transport, seat.processes)


class Rank:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._patches = ExitStack()
        self._lineage: ExitStack | None = None
        self._running: tuple[int, Steps] | None = None
        self._stage = ""
        self._jobs = 0

    def live(self, seat: Seat, shared: list[int]) -> None:
        try:
            self._join(seat, shared)
        except Exception as error:
            self._stage = "could not join the others: "
            self._report(error)
        else:
            uplink.send(Ready())
        while True:
            job, call = self._channel.receive()
            if isinstance(job, Relay):
                relay.serve(self._channel, self._mailbox, seat.peers)
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            pid = os.getpid()
            try:
                reply = self._run(job, call)
            except BaseException as error:
                if os.getpid() != pid:
                    raise  # a process that the job forked is exiting
                sys.settrace(None)  # a debugger that was told to quit would raise again
                # Staying alive keeps the connections open, so that no other rank fails for it.
                self._report(error)
            else:
                uplink.send(*reply)
                del call, reply

    def answer_probes(self, prober: Channel) -> None:
        with suppress(EOFError, OSError):
            while True:
                probe, _ = prober.receive()
                number, steps = self._running or (None, None)
                if steps is None or number != probe.job:
                    prober.send(Answer(probe.job, None))
                else:
                    prober.send(
                        Answer(probe.job, steps.report() if probe.in_detail else steps.progress())
                    )

    def _join(self, seat: Seat, shared: list[int]) -> None:
        os.environ.update(environment.rank_variables(seat))
        if isinstance(seat, RosterSeat):
            self._take_seat(seat, open_mailbox(seat, shared.pop()))
            self._patches.enter_context(without_debugging_aids(refuse_between_hosts))
            self._patches.enter_context(refusing_raw_calls(_ONLY_TLS))
        else:
            self._take_seat(seat, _link_by_gloo(seat, shared), dist.group.WORLD or NO_GROUP)
        self._patches.enter_context(self._communicating())
        if not isinstance(seat, RosterSeat) or seat.roster.secret_file:
            routing = routing_raw_calls(self._communicator, as_default_group=not seat.all_local)
            self._patches.enter_context(routing)
        become(Party(seat.rank, seat.world_size))

    def _take_seat(self, seat: Seat, mailbox: Mailbox, group: object = NO_GROUP) -> None:
        self._seat, self._mailbox = seat, mailbox
        self._communicator = PartyCommunicator(seat.rank, seat.world_size, seat.has_dealer, group)
        self._communicator.begin_job(Steps(mailbox, seat.rank, seat.world_size, StepOptions()))

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        with communicating_through(self._communicator), tracking_layers():
            yield

    def _run(self, job: Job, call: Any) -> tuple[Returned, list[Any]]:
        seat, mailbox = self._seat, self._mailbox
        wire = job.checks, job.network, job.faults, job.record, job.timeline
        settings = StepOptions(*wire, not seat.all_local, job.config["mpc"]["provider"])
        steps = Steps(mailbox, seat.rank, seat.world_size, settings)
        self._running = job.number, steps
        self._stage, uplink.callers_classes = "could not start the job: ", []
        self._reset(job, steps)
        result = None
        if seat.rank == seat.world_size:
            self._stage = ""
            keys, _ = seeding.agree_keys(mailbox, seat, job.seed)
            dealer.serve_requests(mailbox, [keys.pairs[rank] for rank in range(seat.world_size)])
        else:
            self._stage = "could not load the function or its arguments: "
            (fn, args, kwargs, entries), uplink.callers_classes = open_call(call)
            self._seed(job, steps)  # after the imports that loading did, which may draw numbers
            self._stage = ""
            if seat.has_dealer and seat.all_local:
                steps.wake_dealer = partial(uplink.send, DealerNeeded())
            try:
                with (
                    known_by_name(uplink.callers_classes),
                    registered(entries),
                    providers.in_job(steps),
                    watching_job(self._channel, steps, job.check_overflow),
                ):
                    result = fn(*args, **kwargs)
            except Exception:
                if seat.all_local:  # it may serve again
                    with suppress(LinkLost):
                        self._dismiss_dealer(steps)
                raise
            if steps.out_of_step:
                raise OutOfStep
            steps.finish()
            self._dismiss_dealer(steps)

        self._stage = "could not send its result: "
        events, values = None, None
        if steps.transcript is not None:
            events = [replace(event, value=None) for event in steps.transcript]
            values = [event.value for event in steps.transcript]
        body = pack_reply(result if events is None else [result, values], uplink.callers_classes)
        steps.finished = True
        faults = steps.pending_faults
        reusable = self._communicator.main_group in (NO_GROUP, dist.group.WORLD)
        return Returned(
            steps.progress(), steps.ledger, events, steps.timeline, faults, reusable
        ), body

    def _dismiss_dealer(self, steps: Steps) -> None:
        if self._seat.has_dealer and steps.rank == 0 and steps.wake_dealer is None:
            dealer.dismiss_dealer(self._mailbox, steps.world_size)

    def _reset(self, job: Job, steps: Steps) -> None:
        environment.adopt(job.environment, self._seat)
        if torch.get_num_threads() != job.environment.threads:
            torch.set_num_threads(job.environment.threads)
        _reset_torch()
        reset_crypten(job.config)
        self._communicator.begin_job(steps)
        crypten.init()  # the last job may have called uninit
        self._jobs += 1  # not job.number, in which the hosts of one job may differ
        fingerprints.begin_job(self._jobs)
        self._track_lineage(job.checks)

    def _track_lineage(self, wanted: bool) -> None:
        if wanted and self._lineage is None:
            self._lineage = ExitStack()
            self._lineage.enter_context(fingerprints.tracking())
        elif not wanted and self._lineage is not None:
            self._lineage.close()
            self._lineage = None

    def _seed(self, job: Job, steps: Steps) -> None:
        keys, common = seeding.agree_keys(self._mailbox, self._seat, job.seed)
        seeding.seed_party(keys, common, alike=job.seed is not None)
        with_dealer = keys.pairs.get(keys.world_size)
        if with_dealer is None:
            set_dealer_client(dealer.MissingDealer(self._communicator))
        else:
            set_dealer_client(dealer.DealerClient(steps, with_dealer))

    def _report(self, error: BaseException) -> None:
        now = time.monotonic()
        progress = None
        if self._running is not None:
            _, steps = self._running
            progress = steps.progress()._replace(finished=True, waiting=())
            if steps.out_of_step:
                uplink.send(Failed("out of step", now, "", [], progress))
                return
        walk = traceback.walk_tb(error.__traceback__)
        frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk]
        if isinstance(error, LinkLost):
            summary = f"stopped because {error}"
            uplink.send(Failed("link lost", now, summary, frames, progress, error.peer))
            return
        what = "".join(traceback.format_exception_only(error)).strip()
        if isinstance(error, SystemExit):
            summary = f"called sys.exit({'' if error.code is None else repr(error.code)})"
        else:
            summary = f"{self._stage or 'raised '}{what}"
        uplink.send(Failed("raised", now, summary, frames, progress), _packed(error, what))


def _packed(error: BaseException, what: str) -> list[Any]:
    """The exception with its traceback, or a stand-in for one that cannot be pickled."""
    trace = error.__traceback__
    while trace and trace.tb_next and trace.tb_frame.f_code.co_filename == __file__:
        trace = trace.tb_next
    # Pickling recurses once for each frame, so a RecursionError's would be too many.
    for _ in list(traceback.walk_tb(trace))[_SENT_FRAMES:]:
        trace = trace and trace.tb_next

    def pack(candidate: BaseException) -> list[Any]:
        pickling_support.install(candidate.with_traceback(trace))
        if type(candidate).__module__ == "builtins":
            # tblib skips the constructor, which is where SystemExit and others set their fields.
            copyreg.pickle(
                type(candidate), partial(pickling_support.pickle_exception, builtin_reducers=())
            )
        return pack_reply(candidate, uplink.callers_classes)

    with suppress(Exception):
        return pack(error)
    with suppress(Exception):
        return pack(type(error)(str(error)))
    return pack(RuntimeError(what))
