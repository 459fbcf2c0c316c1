"""A pool of which one rank may run in the caller's own thread, under the caller's debugger.

caller's thread:  the inline rank ──> its relay process ──> the other ranks
another thread:   the supervisor, which sees the inline rank as one more worker
"""

import time
from collections.abc import Sequence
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

    def __init__(self, workers: Sequence[Worker], seat: Seat, inline: InlineRank) -> None:
        self._rank, self._inline = seat.rank, inline
        self._questions: dict[Worker, Any] = {}
        super().__init__(workers, seat.world_size)

    def run(
        self, job: Job, shipments: Shipments, console: Console, timeout: float | None
    ) -> dict[int, Message]:
        """The timeout does not hold, since someone may be stepping through the inline rank."""
        __tracebackhide__ = True
        replies = Background(self._supervise, job, shipments, console)
        try:
            self._inline.run_next_job(console)
            replies.thread.join()
        except BaseException:
            for worker in self._workers:
                worker.kill()
            replies.thread.join()
            raise
        return replies.result()

    def _supervise(self, job: Job, shipments: Shipments, console: Console) -> dict[int, Message]:
        try:
            return super().run(job, shipments, console, None)
        finally:
            if self._rank not in self._settled():
                self._inline.disconnect()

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
        self.inline: InlineRank | None = None

    def _disown(self) -> None:
        self.inline = None
        super()._disown()

    def seat(self, seats: Sequence[Seat], *args: Any, **kwargs: Any) -> None:
        super().seat(seats, *args, **kwargs)
        if self.inline_rank is not None:
            worker, seat = self._workers[self.inline_rank], seats[self.inline_rank]
            self.inline = InlineRank(seat, worker.channel, self._leaving)
            worker.channel, worker.probe = self.inline.for_supervisor
            self._supervisor = _InlineSupervisor(self._workers, seat, self.inline)

    def close(self) -> None:
        if self.inline is not None:
            self.inline.disconnect()
        super().close()

    def kill(self) -> None:
        inline, self.inline = self.inline, None
        if inline is not None:
            inline.disconnect()
        try:
            super().kill()
        finally:
            if inline is not None:
                inline.release()
