"""Watches a pool's processes through one job, until all have returned or the cause is known.

                 ┌── channel: Returned, Failed, Notice, Prompt ──┐
                 ├── probe:   Answer (from a thread in the rank) ┤
    one wait  <──┼── stdout and stderr ──────────────────────────┼── each rank
                 └── status:  pid, exit code <── fork server ────┘

The wait also wakes a few times a second to probe the ranks, since ranks that wait for each other
cannot say so themselves. After a first failure the others get a moment to fail or come to rest,
so that the error can name the cause and not its echo.
"""

import math
import selectors
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mpcpack.errors import PartyError
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.messages import Answer, Failed, Job, Notice, Prompt, Returned, Seat, Word
from mpcpack.runtime.processes import failures
from mpcpack.runtime.processes.channel import Channel, Message
from mpcpack.runtime.processes.console import Console, Stream
from mpcpack.runtime.processes.failures import Activity, Failure
from mpcpack.runtime.processes.worker import Worker
from mpcpack.runtime.ranges.referee import Referee, Sightings
from mpcpack.runtime.shipping.calls import Shipment, unpack_reply
from mpcpack.wire.checks.diagnosis import explain
from mpcpack.wire.checks.status import Progress, Report, out_of_step, stuck_ranks

_PROBE_SECONDS = 0.2
QUICK_PROBE_SECONDS = 0.01
SETTLE_SECONDS = 0.4
_SETTLE_SECONDS_AFTER_DEATH = 0.05
_PATIENT_SECONDS = 5.0  # on a busy machine, word of a death or a rank's report may take long
_STACK_SECONDS = 1.4  # after a timeout, when a rank may well be stopped
_ANSWER_SECONDS = 0.7  # or hold the GIL
# A death is noticed a little after it happens, and may already have broken a peer's connection.
_DEATH_LAG = 0.1
_EXIT_SECONDS = 5.0

Shipments = Mapping[int, Shipment]  # by rank; the dealer gets none


class Supervisor:
    def __init__(self) -> None:
        self.workers: list[Worker] = []
        self._world_size = 0
        self._selector = selectors.PollSelector()
        self._unanswered: set[int] = set()
        self._begin(None, {}, Console(), None)

    def _begin(
        self, job: Job | None, shipments: Shipments, console: Console, timeout: float | None
    ) -> None:
        self._job, self._shipments, self._console = job, shipments, console
        self._timeout = timeout or math.inf
        self._deadline = time.monotonic() + self._timeout
        self._replies: dict[int, Message] = {}
        self._progress: dict[int, Progress] = {}
        self._reports: dict[int, Report] = {}
        self._referee = Referee(self._world_size)
        self._busy: set[int] = set()  # the ranks that were given work
        self.failures: list[Failure] = []

    def seat(self, seats: list[Seat], shared: list[list[int]], console: Console) -> None:
        """Starts a process for each seat, and waits until it has joined the others."""
        self._world_size = seats[0].world_size
        self._begin(None, {}, console, seats[0].join_timeout)
        for seat, descriptors in zip(seats, shared, strict=True):
            worker = Worker(seat.rank, self._title(seat.rank), descriptors)
            self.workers.append(worker)
            self._watch(worker.status, self._on_status, worker)
            self._listen_to(worker)
            for stream, descriptor in worker.outputs.items():
                self._watch(descriptor, self._on_output, worker, stream)
            self._start(worker, seat)
        self._wait(self._all_settled)

    def run(
        self, job: Job, shipments: Shipments, console: Console, timeout: float | None
    ) -> dict[int, Message]:
        """Each rank's reply. A dealer beside parties gets the job only once it is needed."""
        self._begin(job, shipments, console, timeout)
        for worker in self.workers:
            if worker.rank in shipments:
                self._start(worker, job, [shipments[worker.rank].pickled])
            elif not shipments:
                self._start(worker, job)
        self._wait(self._all_settled)
        return self._replies

    def all_alive(self) -> bool:
        self._handle_events(0)
        return not any(worker.gone for worker in self.workers)

    def is_idle(self) -> bool:
        """After a failure: whether every process is through with the job, and could run another."""
        if any(failure.report.kind != "raised" for failure in self.failures):
            return False
        if self._busy - self._settled() == {self._world_size}:  # the dealer was just dismissed
            self._wait_until(self._all_settled, SETTLE_SECONDS)
        return self._all_settled() and self.all_alive() and not self.left_messages()

    def left_messages(self) -> bool:
        return out_of_step(self._progress)

    def dismiss(self) -> None:
        """Lets the processes end in good order, for a while."""
        for worker in self.workers:
            worker.dismiss()
        self._wait_for_exits()

    def kill(self) -> None:
        try:
            for worker in self.workers:
                worker.kill()
            # Without a pid the fork server is still importing, and there is nothing to wait for.
            if any(worker.pid for worker in self.workers):
                self._wait_for_exits()
        finally:
            self.release()

    def release(self) -> None:
        """Closes this process's ends of the connections, and no other's."""
        for worker in self.workers:
            worker.release()

    def _title(self, rank: int) -> str:
        return party_name(rank, self._world_size)

    def _wait_for_exits(self) -> None:
        self._wait_until(lambda: all(worker.gone for worker in self.workers), _EXIT_SECONDS)
        self._handle_events(0)
        self._console.flush()

    def _wait(self, done: Callable[[], bool], interval: float = _PROBE_SECONDS) -> None:
        next_probe = time.monotonic() + interval
        try:
            while not (self.failures or done()):
                if (now := time.monotonic()) >= self._deadline:
                    raise self._timeout_error(self._timeout)
                if now >= next_probe:
                    self._check()
                    self._probe()
                    next_probe = now + interval
                self._handle_events(min(next_probe, self._deadline) - now)
            if self.failures:
                raise self._failure_error()
            self._check()
        except PartyError:
            self._referee.conclude()  # an overflow is the likely cause of whatever followed
            raise
        else:
            self._referee.conclude()
        finally:
            self._handle_events(0)
            self._console.flush()

    def _wait_until(self, done: Callable[[], object], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            self._handle_events(left)

    @property
    def _parties(self) -> set[int]:
        return self._busy - {self._world_size}

    def _settled(self) -> set[int]:
        return {*self._replies, *(failure.rank for failure in self.failures)}

    def _all_settled(self) -> bool:
        return self._busy <= self._settled()

    def _watch(self, source: Any, handle: Callable[..., bool], *args: Any) -> None:
        """`handle` returns False once the source has ended."""
        self._selector.register(source, selectors.EVENT_READ, partial(handle, *args))

    def _listen_to(self, worker: Worker) -> None:
        self._watch(worker.channel.socket, self._read, worker, worker.channel, self._on_message)
        self._watch(worker.probe.socket, self._read, worker, worker.probe, self._on_answer)

    def _handle_events(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if not key.data():
                self._selector.unregister(key.fileobj)
        for rank, ruling in self._referee.rulings(self._settled()):
            self.workers[rank].channel.post(ruling)

    def _start(self, worker: Worker, work: Seat | Job | None, body: Sequence[Any] = ()) -> None:
        self._busy.add(worker.rank)
        worker.channel.post(work, body)

    def _on_output(self, worker: Worker, stream: Stream) -> bool:
        return worker.forward_output(stream, self._console)

    def _on_status(self, worker: Worker) -> bool:
        worker.read_status()
        if worker.gone:
            self._read(worker, worker.channel, self._on_message)  # its last words come first
            if worker.rank not in self._settled():
                frames = failures.parse_stack(worker.read_stacks())
                report = Failed("died", time.monotonic() - _DEATH_LAG, worker.ending, frames)
                self.failures.append(Failure(worker.rank, report, exit_code=worker.exit_code))
        return not worker.gone

    def _read(self, worker: Worker, channel: Channel, handle: Callable[..., None]) -> bool:
        try:
            while (message := channel.receive_ready()) is not None:
                handle(worker, *message)
        except EOFError:
            return False  # the fork server is about to say how it ended
        return True

    def _on_message(self, worker: Worker, note: object, body: Any) -> None:
        match note:
            case Notice(asks=True):
                self._answer(worker, body)
            case Notice():
                self._console.notice(worker.rank, self._unpack(worker, body))
            case Sightings():
                self._referee.take(worker.rank, note)
            case Word.DEALER_NEEDED:
                self._start(self.workers[-1], self._job)
            case Prompt():
                self._debug(worker, note)
            case Failed():
                try:
                    error = self._unpack(worker, body)
                except Exception:
                    error = RuntimeError(note.summary.removeprefix("raised "))
                self.failures.append(Failure(worker.rank, note, error))
            case _:
                self._replies[worker.rank] = note, body
        if isinstance(note, Returned | Failed):
            self._note_progress(worker.rank, note.progress)

    def _unpack(self, worker: Worker, body: Any) -> Any:
        shipment = self._shipments.get(worker.rank)
        return unpack_reply(body, shipment.classes if shipment else [])

    def _answer(self, worker: Worker, body: Any) -> None:
        try:
            question = self._unpack(worker, body)
        except Exception:  # it holds an object that only the rank can load
            worker.channel.post(None)
        else:
            worker.channel.post(self._console.answer(worker.rank, question))

    def _debug(self, worker: Worker, prompt: Prompt) -> None:
        """Serves one rank's debugger until it goes on. That time does not count."""
        started = time.monotonic()
        with self._console.debugging(worker.rank):
            while True:
                for stream in worker.outputs:
                    worker.forward_output(stream, self._console)
                self._console.flush()
                if not prompt.asks:
                    break
                worker.channel.post(self._console.prompt(worker.rank, prompt.text))
                prompt, _ = worker.channel.receive()
            if prompt.text:
                self._console.show(worker.rank, "stdout", prompt.text)
        self._deadline += time.monotonic() - started

    def _probe(self, *, in_detail: bool = False) -> None:
        for worker in self.workers:
            # A rank that cannot answer must not be asked until its socket is full.
            if self._job and (in_detail or worker.rank not in self._unanswered):
                self._unanswered.add(worker.rank)
                with suppress(OSError):
                    worker.probe.send(in_detail)

    def _on_answer(self, worker: Worker, answer: Answer, body: Any) -> None:
        self._unanswered.discard(worker.rank)
        if self._job and answer.job == self._job.number:
            if isinstance(answer.status, Report):
                self._reports[worker.rank] = answer.status
            else:
                self._note_progress(worker.rank, answer.status)

    def _note_progress(self, rank: int, progress: Progress | None) -> None:
        # The dealer only ever waits for rank 0, and a last word outranks a late answer.
        has_finished = rank in self._progress and self._progress[rank].finished
        if progress and rank < self._world_size and not has_finished:
            self._progress[rank] = progress

    def _check(self, elsewhere: Mapping[int, Progress] | None = None) -> None:
        progress = {**(elsewhere or {}), **self._progress}
        if self._job and self._job.steps.checks and out_of_step(progress):
            raise self._desync_error()

    def _gather_reports(
        self, ranks: set[int], seconds: float = _PATIENT_SECONDS
    ) -> dict[int, Report]:
        self._probe(in_detail=True)
        self._wait_until(lambda: ranks <= self._reports.keys(), seconds)
        return {rank: report for rank, report in self._reports.items() if rank in ranks}

    def _desync_error(self) -> PartyError:
        return explain(self._gather_reports(self._parties))

    def _has_cause(self) -> bool:
        """False while there are only broken connections, to a rank here that has yet to report."""
        silent = {worker.rank for worker in self.workers} - self._settled()
        lost = {failure.report.lost_peer for failure in self.failures}
        return None in lost or not lost & silent

    def _failure_error(self) -> PartyError:
        self._wait_until(self._has_cause, _PATIENT_SECONDS)
        died = self.failures[0].report.kind == "died"
        deadline = time.monotonic() + (_SETTLE_SECONDS_AFTER_DEATH if died else SETTLE_SECONDS)
        settled = self._settled()
        self._progress = {rank: own for rank, own in self._progress.items() if rank in settled}

        def at_rest() -> bool:
            if all(failure.report.kind == "link lost" for failure in self.failures):
                return False  # the cause is still to come
            return self._parties <= self._settled() | stuck_ranks(self._progress)

        while not at_rest() and time.monotonic() < deadline:
            self._probe()
            self._wait_until(at_rest, QUICK_PROBE_SECONDS)
        if failures.first_failure(self.failures).report.kind == "out of step":
            return self._desync_error()
        return failures.party_error(self.failures, self._world_size)

    def _activities(self) -> dict[int, failures.Doing]:
        running = [worker for worker in self.workers if worker.rank not in self._replies]
        for worker in running:
            worker.request_stack()
        deadline = time.monotonic() + _STACK_SECONDS
        stacks = {one.rank: failures.parse_stack(one.read_stacks(deadline)) for one in running}
        reports = self._gather_reports({r for r in self._parties if stacks.get(r)}, _ANSWER_SECONDS)
        found: dict[int, failures.Doing] = dict.fromkeys(self._replies, (Activity.RETURNED, []))
        for rank, stack in stacks.items():
            if not stack or rank == self._world_size:
                found[rank] = Activity.WAITING if stack else Activity.STOPPED, []
            else:
                waits = rank in reports and reports[rank].progress.waiting
                found[rank] = Activity.WAITING if waits else Activity.RUNNING, stack
        return found

    def _timeout_error(self, seconds: float) -> PartyError:
        return failures.timeout_error(seconds, self._activities(), self._title)
