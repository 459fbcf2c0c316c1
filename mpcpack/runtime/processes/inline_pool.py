"""A pool of which one rank may run in the caller's own thread, under the caller's debugger.

caller's thread:  the inline rank ──> its relay process ──> the other ranks
another thread:   the supervisor, which sees the inline rank as one more worker
"""

import time
from typing import Any

from mpcpack.runtime.messages import Job, Seat
from mpcpack.runtime.processes.channel import Message
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.processes.pool import Pool
from mpcpack.runtime.processes.supervisor import Shipments, Supervisor
from mpcpack.runtime.processes.worker import Worker
from mpcpack.runtime.rank.inline import Exceptions, InlineRank
from mpcpack.wire.checks.status import stuck_ranks
from mpcpack.wire.mailbox import Background

_LOOK_SECONDS = 0.02


class _InlineSupervisor(Supervisor):
    """The others' questions wait until the inline rank has finished, or waits for those ranks.

    So a rank that fails first neither ends the job while someone steps through the inline rank,
    nor takes the debugger from it.
    """

    def __init__(self, rank: int, leaving: Exceptions) -> None:
        super().__init__()
        self._rank, self._leaving = rank, leaving
        self._questions: dict[Worker, Any] = {}
        self.inline: InlineRank | None = None

    def seat(self, seats: list[Seat], shared: list[list[int]], console: Console) -> None:
        super().seat(seats, shared, console)
        worker = self.workers[self._rank]
        self._selector.unregister(worker.channel.socket)
        self.inline = InlineRank(seats[self._rank], worker.channel, self._leaving)
        worker.channel, worker.probe = self.inline.for_supervisor
        self._listen_to(worker)

    def dismiss(self) -> None:
        self._disconnect()
        super().dismiss()

    def kill(self) -> None:
        self._disconnect()
        super().kill()

    def release(self) -> None:
        super().release()
        if self.inline is not None:
            self.inline.release()

    def _disconnect(self) -> None:
        if self.inline is not None:
            self.inline.disconnect()

    def run(
        self, job: Job, shipments: Shipments, console: Console, timeout: float | None
    ) -> dict[int, Message]:
        """The timeout does not hold, since someone may be stepping through the inline rank."""
        __tracebackhide__ = True
        assert self.inline is not None
        replies = Background(self._supervise, job, shipments, console)
        try:
            self.inline.run_next_job(console)
            replies.thread.join()
        except BaseException:
            for worker in self.workers:
                worker.kill()
            replies.thread.join()
            raise
        return replies.result()

    def _supervise(self, job: Job, shipments: Shipments, console: Console) -> dict[int, Message]:
        try:
            return super().run(job, shipments, console, None)
        finally:
            if self._rank not in self._settled():
                self._disconnect()

    def _answer(self, worker: Worker, body: Any) -> None:
        if worker.rank == self._rank:
            super()._answer(worker, body)
        else:
            self._questions[worker] = body
            self._progress.pop(worker.rank, None)  # it is from before the question

    def _handle_events(self, timeout: float) -> None:
        if self._questions and self._inline_rests():
            while self._questions:
                worker = next(iter(self._questions))
                super()._answer(worker, self._questions.pop(worker))
        elif self._questions:
            self._probe()
            time.sleep(_LOOK_SECONDS)
            timeout = 0
        super()._handle_events(timeout)

    def _inline_rests(self) -> bool:
        asking = {worker.rank for worker in self._questions}
        progress = {
            rank: own._replace(finished=True) if rank in asking else own
            for rank, own in self._progress.items()
        }
        return self._rank in self._settled() | stuck_ranks(progress)


class InlinePool(Pool):
    def __init__(self, leaving: Exceptions) -> None:
        """`leaving` are the exceptions that end the caller, and not just the inline rank's job."""
        super().__init__()
        self._leaving = leaving
        self.inline_rank: int | None = None  # of the processes that start next

    @property
    def inline(self) -> InlineRank | None:
        return getattr(self.supervisor, "inline", None)

    def _new_supervisor(self) -> Supervisor:
        rank = self.inline_rank
        return Supervisor() if rank is None else _InlineSupervisor(rank, self._leaving)
