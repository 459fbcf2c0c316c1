"""The life of a rank's process: join the others, then run one job after another."""

import atexit
import copyreg
import faulthandler
import gc
import io
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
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
from mpcpack.compat import standing_in
from mpcpack.compat.parties import registered
from mpcpack.protocols import providers
from mpcpack.protocols.with_dealer import service as dealer
from mpcpack.runtime import environment
from mpcpack.runtime.hosts.tls.data_links import RosterSeat, open_mailbox
from mpcpack.runtime.identity import Party, posing_as
from mpcpack.runtime.messages import Answer, Failed, Job, Returned, Seat, Word
from mpcpack.runtime.processes.channel import Channel
from mpcpack.runtime.processes.worker import STACK_SIGNAL
from mpcpack.runtime.ranges.watcher import watching_job
from mpcpack.runtime.rank import relay, seeding, uplink
from mpcpack.runtime.shipping.calls import known_by_name, open_call, pack_reply
from mpcpack.torch_ops import methods  # noqa: F401  (so that no job waits for the import)
from mpcpack.wire.checks import fingerprints
from mpcpack.wire.communicator import PartyCommunicator
from mpcpack.wire.conditions import StepOptions
from mpcpack.wire.mailbox import Background, Mailbox
from mpcpack.wire.raw_calls import NO_GROUP, refusing_raw_calls, routing_raw_calls
from mpcpack.wire.sites import tracking_layers
from mpcpack.wire.steps import OutOfStep, Steps, refuse_between_hosts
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
    uplink.connect(supervisor)
    role = ExitStack()  # never left, since a script's exit handlers may still use CrypTen
    with suppress(EOFError, BrokenPipeError):
        seat, _ = supervisor.receive()
        try:
            rank = _join(supervisor, seat, list(shared), role)
        except Exception as error:
            uplink.send(*_failure(error, "could not join the others: ", None))
            supervisor.receive()
        else:
            Background(rank.answer_probes, prober)
            rank.live()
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


def _set_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)


TORCH_SETTINGS: dict[Callable[[], Any], Callable[[Any], object]] = {
    torch.get_num_threads: torch.set_num_threads,
    torch.is_grad_enabled: torch.set_grad_enabled,
    torch.get_default_dtype: torch.set_default_dtype,
    torch.get_default_device: _set_device,
    torch.is_anomaly_enabled: torch.set_anomaly_enabled,
    torch.are_deterministic_algorithms_enabled: torch.use_deterministic_algorithms,
}
_TORCH_DEFAULTS = True, torch.float32, torch.device("cpu"), False, False  # of all but the threads


def set_torch(*values: object) -> None:
    """Some are slow to set, so only after a change."""
    for (read, write), value in zip(TORCH_SETTINGS.items(), values, strict=True):
        if read() != value:
            write(value)


def _join(supervisor: Channel, seat: Seat, shared: list[int], role: ExitStack) -> "Rank":
    os.environ.update(environment.rank_variables(seat))
    if isinstance(seat, RosterSeat):
        rank = Rank(supervisor, seat, open_mailbox(seat, shared.pop()))
        role.enter_context(standing_in.without_debugging_aids(refuse_between_hosts))
        role.enter_context(rank.acting(_ONLY_TLS, routes=seat.roster.secret_file is not None))
    else:
        rank = Rank(supervisor, seat, _link_by_gloo(seat, shared), dist.group.WORLD or NO_GROUP)
        role.enter_context(rank.acting(None))
    return rank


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
    links: dict[int, Transport] = {peer: GlooTransport(whole, peer) for peer in seat.peers}
    if seat.transport == "shm" and shared:  # not every system has memory files
        for peer, overflow in links.items():
            links[peer] = ShmTransport(shared[0], seat.rank, peer, seat.processes, overflow)
    return Mailbox(links)


class Rank:
    _leaving: tuple[type[BaseException], ...] = ()  # these end more than the job

    def __init__(
        self, channel: Channel, seat: Seat, mailbox: Mailbox, group: object = NO_GROUP
    ) -> None:
        self._channel, self._seat, self._mailbox = channel, seat, mailbox
        self._communicator = PartyCommunicator(seat.rank, seat.world_size, seat.has_dealer, group)
        self._running = 0, Steps(mailbox, seat.rank, seat.world_size, StepOptions())
        self._communicator.begin_job(self._running[1])
        self._lineage: ExitStack | None = None
        self._jobs = 0

    @contextmanager
    def acting(self, refusal: str | None, *, routes: bool = True) -> Iterator[None]:
        """Makes this process the party. Without a process group, `refusal` says why not."""
        seat, communicator = self._seat, self._communicator
        with ExitStack() as stack:
            if refusal is not None:
                stack.enter_context(refusing_raw_calls(refusal))
            if routes:
                stack.enter_context(routing_raw_calls(communicator, not seat.all_local))
            party = Party(seat.rank, seat.world_size)
            with (
                standing_in.communicating_through(communicator),
                tracking_layers(),
                posing_as(party),
            ):
                yield

    def live(self) -> None:
        uplink.send(Word.READY)
        while True:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
            self.serve(*self._channel.receive())

    def serve(self, job: Job | Word, call: Any) -> None:
        if not isinstance(job, Job):
            self._channel.send((self._mailbox.sent, self._mailbox.received))
            relay.serve(self._channel, self._mailbox.links)
        steps = Steps(self._mailbox, self._seat.rank, self._seat.world_size, job.steps)
        self._running, pid = (job.number, steps), os.getpid()
        try:
            reply = self._run(job, call, steps)
        except BaseException as error:
            if os.getpid() != pid or isinstance(error, self._leaving):
                raise  # a process that the job forked may be exiting
            if not uplink.is_inline():
                sys.settrace(None)  # a debugger that was told to quit would raise again
            # Staying alive keeps the connections open, so that no other rank fails for it.
            uplink.send(*_failure(error, self._stage, steps))
        else:
            uplink.send(*reply)

    def answer_probes(self, prober: Channel) -> None:
        while True:
            in_detail, _ = prober.receive()
            number, steps = self._running
            prober.send(Answer(number, steps.report() if in_detail else steps.progress()))

    def _run(self, job: Job, call: Any, steps: Steps) -> tuple[Returned, list[Any]]:
        seat, mailbox = self._seat, self._mailbox
        self._stage, uplink.callers_classes = "could not start the job: ", []
        self._reset(job, steps)
        result = None
        if seat.rank == seat.world_size:
            self._stage = "raised "
            keys, _ = seeding.agree_keys(mailbox, seat, job.seed)
            dealer.serve_requests(mailbox, [keys.pairs[rank] for rank in range(seat.world_size)])
        else:
            self._stage = "could not load the function or its arguments: "
            (fn, args, kwargs, entries), uplink.callers_classes = open_call(call)
            self._seed(job, steps)  # after the imports that loading did, which may draw numbers
            self._stage = "raised "
            if seat.has_dealer and seat.all_local:
                steps.wake_dealer = partial(uplink.send, Word.DEALER_NEEDED)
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
        reusable = self._communicator.main_group in (NO_GROUP, dist.group.WORLD)
        records = steps.ledger, events, steps.timeline, steps.pending_faults
        return Returned(steps.progress(), *records, reusable), body

    def _dismiss_dealer(self, steps: Steps) -> None:
        if self._seat.has_dealer and steps.rank == 0 and steps.wake_dealer is None:
            dealer.dismiss_dealer(self._mailbox, steps.world_size)

    def _reset(self, job: Job, steps: Steps) -> None:
        environment.adopt(job.environment, self._seat)
        set_torch(job.environment.threads, *_TORCH_DEFAULTS)
        standing_in.reset_crypten(job.config)
        self._communicator.begin_job(steps)
        crypten.init()  # the last job may have called uninit
        self._jobs += 1  # not job.number, in which the hosts of one job may differ
        fingerprints.begin_job(self._jobs)
        self._track_lineage(job.steps.checks)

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
            standing_in.set_dealer_client(dealer.MissingDealer(self._communicator))
        else:
            standing_in.set_dealer_client(dealer.DealerClient(steps, with_dealer))


def _failure(error: BaseException, stage: str, steps: Steps | None) -> tuple[Failed, list[Any]]:
    now = time.monotonic()
    progress = steps.progress()._replace(finished=True, waiting=()) if steps else None
    if steps and steps.out_of_step:
        return Failed("out of step", now, "", [], progress), []
    walk = traceback.walk_tb(error.__traceback__)
    frames = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in walk]
    if isinstance(error, LinkLost):
        return Failed(
            "link lost", now, f"stopped because {error}", frames, progress, error.peer
        ), []
    what = "".join(traceback.format_exception_only(error)).strip()
    summary = stage + what
    if isinstance(error, SystemExit):
        summary = f"called sys.exit({'' if error.code is None else repr(error.code)})"
    return Failed("raised", now, summary, frames, progress), _packed(error, what)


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
