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
from typing import Any, Protocol

from mpcpack.errors import PartyError
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.messages import DealerNeeded, Failed, Job, Notice, Probe, Prompt, Returned
from mpcpack.runtime.processes import failures
from mpcpack.runtime.processes.console import Console, Stream
from mpcpack.runtime.processes.failures import Activity, Failure
from mpcpack.runtime.processes.worker import Worker
from mpcpack.runtime.ranges.referee import Referee, Sightings
from mpcpack.runtime.shipping.calls import unpack_reply
from mpcpack.wire.checks.diagnosis import explain
from mpcpack.wire.checks.status import Progress, Report, out_of_step, stuck_ranks

_PROBE_SECONDS = 0.2
_SETTLING_PROBE_SECONDS = 0.01
_SETTLE_SECONDS = 0.4
_SETTLE_SECONDS_AFTER_DEATH = 0.05
_CAUSE_SECONDS = 5.0  # on a busy machine, word of a death comes well after its connections close
_ANSWER_SECONDS = 0.7  # after a timeout, when a rank may well be stopped
# A death is noticed a little after it happens, and may already have broken a peer's connection.
_DEATH_LAG = 0.1


class OtherHosts(Protocol):
    """The ranks that other supervisors watch."""

    def exchange(self, progress: Mapping[int, Progress]) -> Mapping[int, Progress]:
        """Returns their latest progress without waiting, and raises if one of them has failed."""

    def compare(self, reports: Mapping[int, Report]) -> Mapping[int, Report]:
        """Declares the parties out of step, and returns the reports that the others then give."""

    def time_out(self, seconds: float, own: Mapping[int, Activity]) -> Mapping[int, Activity]:
        """Declares the time to be up, and returns what the others' ranks were doing."""

    def all_returned(self) -> bool: ...

    @property
    def title(self) -> Callable[[int], str]: ...


class ElsewhereOutOfStep(Exception):
    """Another host has found the parties out of step."""


class ElsewhereTimedOut(Exception):
    """Another host's time is up. The argument is its timeout."""


class Supervisor:
    def __init__(self, workers: Sequence[Worker], world_size: int) -> None:
        self._workers = workers
        self._world_size = world_size
        self._selector = selectors.PollSelector()
        for worker in workers:
            self._watch(worker.status, partial(self._on_status, worker))
            self._watch(worker.channel.socket, partial(self._on_channel, worker))
            self._watch(worker.probe.socket, partial(self._on_answer, worker))
            for stream, descriptor in worker.outputs.items():
                self._watch(descriptor, partial(self._on_output, worker, stream))
        self._unanswered: set[int] = set()
        self.begin(0, Console(), {})

    def begin(self, job: int, console: Console, classes: Mapping[int, list[type]]) -> None:
        self._job, self._console, self._classes = job, console, classes
        self._replies: dict[int, tuple[Any, Any]] = {}
        self._progress: dict[int, Progress] = {}
        self._reports: dict[int, Report | None] = {}
        self._deadline = math.inf
        self._referee = Referee(self._world_size)
        self.failures: list[Failure] = []
        self.idle_dealer: tuple[Worker, Job] | None = None  # gets the job once it is needed

    def all_alive(self) -> bool:
        self._handle_events(0)
        return not any(worker.gone for worker in self._workers)

    def is_idle(self) -> bool:
        """After a failure: whether every process is through with the job, and could run another."""
        if any(failure.report.kind != "raised" for failure in self.failures):
            return False
        everyone = set(range(len(self._workers) - bool(self.idle_dealer)))
        if everyone - self._settled() == {self._world_size}:  # the dealer has just been dismissed
            self._wait_until(lambda: everyone <= self._settled(), _SETTLE_SECONDS)
        return everyone <= self._settled() and self.all_alive() and not self.left_messages()

    def send(self, worker: Worker, note: object, body: Sequence[Any] = ()) -> None:
        """Never blocks. What the rank does not take at once goes out during the next wait."""
        worker.channel.post(note, body)
        self._send_ready(worker)

    def wait(
        self, timeout: float | None, *, checks: bool = False, hosts: OtherHosts | None = None
    ) -> dict[int, tuple[Any, Any]]:
        """Each rank's reply as (note, body). After an error the processes are of no more use."""
        self._deadline = time.monotonic() + (timeout or math.inf)
        next_probe = time.monotonic() + _PROBE_SECONDS
        try:
            while self._unfinished() and not self.failures:
                now = time.monotonic()
                if timeout and now >= self._deadline:
                    raise self._timeout_error(timeout, hosts)
                if now >= next_probe:
                    self._check(checks, hosts)
                    self._probe(in_detail=False)
                    next_probe = now + _PROBE_SECONDS
                self._handle_events(min(next_probe, self._deadline) - now)
            if self.failures:
                raise self._failure_error(hosts)
            self._check(checks, hosts)
        except PartyError:
            self._referee.conclude()  # an overflow is the likely cause of whatever followed
            raise
        else:
            self._referee.conclude()
            return self._replies
        finally:
            self._handle_events(0)
            self._console.flush()

    def wait_for_hosts(self, hosts: OtherHosts, timeout: float | None, *, checks: bool) -> None:
        """Keeps checking after the rank here has returned, until the others have too."""
        self._check(checks, hosts)
        while not hosts.all_returned():
            if timeout and time.monotonic() > self._deadline:
                raise self._timeout_error(timeout, hosts)
            self._handle_events(_SETTLING_PROBE_SECONDS)
            self._check(checks, hosts)

    def wait_for_exits(self, seconds: float) -> None:
        self._wait_until(lambda: all(worker.gone for worker in self._workers), seconds)
        self._handle_events(0)
        self._console.flush()

    def left_messages(self) -> bool:
        return out_of_step(self._progress)

    def _unfinished(self) -> int:
        return len(self._workers) - len(self._replies) - bool(self.idle_dealer)

    def _watch(self, source: Any, handle: Callable[[], bool]) -> None:
        self._selector.register(source, selectors.EVENT_READ, handle)

    def _handle_events(self, timeout: float) -> None:
        for key, _ in self._selector.select(timeout):
            if not key.data():
                self._selector.unregister(key.fileobj)
        for rank, ruling in self._referee.rulings(self._settled()):
            self.send(self._workers[rank], ruling)

    def _wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not done() and (left := deadline - time.monotonic()) > 0:
            self._handle_events(left)

    def _send_ready(self, worker: Worker) -> None:
        events = selectors.EVENT_READ
        if not worker.channel.send_ready():
            events |= selectors.EVENT_WRITE
        key = self._selector.get_map().get(worker.channel.socket)
        if key is not None and key.events != events:
            self._selector.modify(key.fileobj, events, key.data)

    def _on_output(self, worker: Worker, stream: Stream) -> bool:
        return worker.forward_output(stream, self._console)

    def _on_status(self, worker: Worker) -> bool:
        worker.read_status()
        if worker.gone:
            self._on_channel(worker)  # its last words come first
            if worker.rank not in self._settled():
                self._note_death(worker)
        return not worker.gone

    def _note_death(self, worker: Worker) -> None:
        summary = failures.describe_exit(worker.exit_code)
        if worker.start_failure is not None:
            summary = f"could not start:\n{worker.start_failure}"
        frames = failures.parse_stack(worker.read_stacks())
        report = Failed("died", time.monotonic() - _DEATH_LAG, summary, frames)
        self.failures.append(Failure(worker.rank, report, exit_code=worker.exit_code))

    def _on_channel(self, worker: Worker) -> bool:
        self._send_ready(worker)
        try:
            while (message := worker.channel.receive_ready()) is not None:
                note, body = message
                if isinstance(note, Notice) and note.asks:
                    self._answer(worker, body)
                elif isinstance(note, Notice):
                    self._console.notice(worker.rank, self._unpack(worker, body))
                elif isinstance(note, Sightings):
                    self._referee.take(worker.rank, note)
                elif isinstance(note, DealerNeeded) and self.idle_dealer:
                    self.send(*self.idle_dealer)
                    self.idle_dealer = None
                elif isinstance(note, Prompt):
                    self._debug(worker, note)
                elif isinstance(note, Failed):
                    self._note_failure(worker, note, body)
                else:
                    self._replies[worker.rank] = message
                    if isinstance(note, Returned):
                        self._note_progress(worker.rank, note.progress)
                    break
        except EOFError:
            return False  # the fork server is about to say how it ended
        return True

    def _unpack(self, worker: Worker, body: Any) -> Any:
        return unpack_reply(body, self._classes.get(worker.rank, []))

    def _answer(self, worker: Worker, body: Any) -> None:
        try:
            question = self._unpack(worker, body)
        except Exception:  # it holds an object that only the rank can load
            answer = None
        else:
            answer = self._console.answer(worker.rank, question)
        self.send(worker, answer)

    def _note_failure(self, worker: Worker, report: Failed, body: Any) -> None:
        error = None
        if len(body):
            try:
                error = self._unpack(worker, body)
            except Exception:
                error = RuntimeError(report.summary.removeprefix("raised "))
        self.failures.append(Failure(worker.rank, report, error))
        if report.progress is not None:
            self._note_progress(worker.rank, report.progress)

    def _note_progress(self, rank: int, progress: Progress) -> None:
        # The dealer only ever waits for rank 0, and a last word outranks a late answer.
        if rank < self._world_size and not (
            rank in self._progress and self._progress[rank].finished
        ):
            self._progress[rank] = progress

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
                line = self._console.prompt(worker.rank, prompt.text)
                with suppress(OSError):
                    worker.channel.send(line)
                prompt, _ = worker.channel.receive()
            if prompt.text:
                self._console.show(worker.rank, "stdout", prompt.text)
        self._deadline += time.monotonic() - started

    def _probe(self, *, in_detail: bool) -> None:
        for worker in self._workers:
            # A rank that cannot answer must not be asked until its socket is full.
            if in_detail or worker.rank not in self._unanswered:
                self._unanswered.add(worker.rank)
                with suppress(OSError):
                    worker.probe.send(Probe(self._job, in_detail))

    def _on_answer(self, worker: Worker) -> bool:
        try:
            while (message := worker.probe.receive_ready()) is not None:
                self._unanswered.discard(worker.rank)
                job, status = message[0]
                if job == self._job and isinstance(status, Report):
                    self._reports[worker.rank] = status
                elif job == self._job and status is not None:
                    self._note_progress(worker.rank, status)
        except EOFError:
            return False
        return True

    def _settled(self) -> set[int]:
        return {*self._replies, *(failure.rank for failure in self.failures)}

    def _check(self, checks: bool, hosts: OtherHosts | None) -> None:
        try:
            elsewhere = hosts.exchange(self._progress) if hosts else {}
        except ElsewhereOutOfStep:
            # The rank here may be about to find the same, and its report should say so.
            self._wait_until(lambda: bool(self._settled()), _SETTLE_SECONDS)
            raise self._desync_error(hosts) from None
        except ElsewhereTimedOut as late:
            raise self._timeout_error(late.args[0], hosts) from None
        if checks and out_of_step({**elsewhere, **self._progress}):
            raise self._desync_error(hosts)

    def _gather_reports(self, seconds: float) -> dict[int, Report]:
        parties = [worker.rank for worker in self._workers if worker.rank < self._world_size]
        self._probe(in_detail=True)
        self._wait_until(lambda: all(rank in self._reports for rank in parties), seconds)
        return {rank: report for rank in parties if (report := self._reports.get(rank))}

    def _desync_error(self, hosts: OtherHosts | None) -> PartyError:
        reports = self._gather_reports(_CAUSE_SECONDS)
        elsewhere = hosts.compare(reports) if hosts else {}
        return explain({**elsewhere, **reports}, between_hosts=hosts is not None)

    def _has_cause(self) -> bool:
        """False while there are only broken connections, to a rank here that has yet to report."""
        silent = {worker.rank for worker in self._workers} - self._settled()
        reports = [failure.report for failure in self.failures]
        only_echoes = all(report.kind == "link lost" for report in reports)
        return not (only_echoes and any(report.lost_peer in silent for report in reports))

    def _failure_error(self, hosts: OtherHosts | None) -> PartyError:
        self._wait_until(self._has_cause, _CAUSE_SECONDS)
        parties = {worker.rank for worker in self._workers if worker.rank < self._world_size}
        died = self.failures[0].report.kind == "died"
        deadline = time.monotonic() + (_SETTLE_SECONDS_AFTER_DEATH if died else _SETTLE_SECONDS)
        settled = self._settled()
        self._progress = {rank: own for rank, own in self._progress.items() if rank in settled}

        def at_rest() -> bool:
            if all(failure.report.kind == "link lost" for failure in self.failures):
                return False  # the cause is still to come
            return parties <= self._settled() | stuck_ranks(self._progress)

        while not at_rest() and time.monotonic() < deadline:
            self._probe(in_detail=False)
            self._wait_until(at_rest, _SETTLING_PROBE_SECONDS)
        if failures.first_failure(self.failures).report.kind == "out of step":
            return self._desync_error(hosts)
        return failures.party_error(self.failures, self._world_size)

    def _timeout_error(self, seconds: float, hosts: OtherHosts | None) -> PartyError:
        reports = self._gather_reports(_ANSWER_SECONDS)
        running = [worker for worker in self._workers if worker.rank not in self._replies]
        for worker in running:
            worker.request_stack()
        deadline = time.monotonic() + _ANSWER_SECONDS
        activities = dict.fromkeys(self._replies, Activity.RETURNED)
        stacks = {}
        for worker in running:
            rank, dump = worker.rank, worker.read_stacks(max(0.0, deadline - time.monotonic()))
            if not dump:
                activities[rank] = Activity.STOPPED
            elif rank == self._world_size:
                activities[rank] = Activity.WAITING
            else:
                waits = rank in reports and reports[rank].progress.waiting
                activities[rank] = Activity.WAITING if waits else Activity.RUNNING
                stacks[rank] = failures.parse_stack(dump)
        if hosts is not None:
            activities |= hosts.time_out(seconds, activities)
        title = hosts.title if hosts else partial(party_name, world_size=self._world_size)
        return failures.timeout_error(seconds, activities, stacks, title)
