"""What one supervisor knows of the parties on other hosts, and what it tells them.

A host's state is JSON. It holds counts while all goes well. The lines that a party ran leave its
host only once the parties are out of step, and an exception's message never does.
"""

import json
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from mpcpack.errors import DesyncError, PartyError
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.messages import News
from mpcpack.runtime.processes.supervisor import ElsewhereOutOfStep
from mpcpack.runtime.processes.worker import Worker
from mpcpack.wire.checks.status import Operand, Progress, Report, Step, Subject
from mpcpack.wire.cost import Ledger
from mpcpack.wire.sites import Site

SILENCE_SECONDS = 10.0
_REPORT_SECONDS = 1.5
_PAUSE_SECONDS = 0.02


class Hosts:
    def __init__(self, relay: Worker, world_size: int, processes: int) -> None:
        self._relay = relay
        self._world_size = world_size
        self._state: dict[str, Any] = {}
        self._others: dict[int, dict[str, Any]] = {
            rank: {} for rank in range(processes) if rank != relay.rank
        }
        self._silences: Mapping[int, float] = {}
        self._asked_at: float | None = None
        self._master_lost = False

    def exchange(self, progress: Mapping[int, Progress]) -> dict[int, Progress]:
        if self._relay.rank in progress:
            self._state["progress"] = progress[self._relay.rank]
        self._refresh(_PAUSE_SECONDS)
        self._raise_failure()
        return self._read("progress", _progress)

    def compare(self, reports: Mapping[int, Report]) -> dict[int, Report]:
        own = reports.get(self._relay.rank)
        self._state["report"] = own and _without_paths(own)
        parties = [rank for rank in range(self._world_size) if rank != self._relay.rank]
        self._until(lambda: all("report" in self._others[rank] for rank in parties))
        files = (
            {os.path.basename(step.site.file): step.site.file for step in own.steps} if own else {}
        )
        return self._read("report", lambda data: _report(data, files))

    def announce_return(self, ledger: Ledger) -> None:
        self._state["ledger"] = vars(replace(ledger, entries={}))

    def all_returned(self) -> bool:
        return all("ledger" in state for state in self._others.values())

    def ledgers(self) -> dict[int, Ledger]:
        ledgers = self._read("ledger", lambda data: Ledger(**data))
        return {rank: ledger for rank, ledger in ledgers.items() if rank < self._world_size}

    def announce_failure(self, rank: int, what: str) -> None:
        self._state.setdefault("failure", [rank, what])

    def explain_lost_link(self, peer: int) -> PartyError:
        """The peer may have left over another's failure, so the hosts get a moment to say so."""
        self._until(lambda: bool(self._others[peer].keys() & {"failure", "report"}))
        if "report" in self._others[peer]:
            return DesyncError(f"the parties went separate ways; rank {peer} has the details", peer)
        return self._announced_failure() or self._failed(peer, "died, or its connection broke")

    def _raise_failure(self) -> None:
        if failure := self._announced_failure():
            raise failure
        if any("report" in state for state in self._others.values()):
            raise ElsewhereOutOfStep
        if self.all_returned():
            return  # and so they may be gone, and the store with them
        overdue = self._asked_at is not None and time.monotonic() - self._asked_at > SILENCE_SECONDS
        if self._master_lost or overdue:
            raise self._failed(0, "cannot be reached any more: it died, or the link to it is cut")
        for rank, silence in self._silences.items():
            if silence > SILENCE_SECONDS and not self._others[rank].get("left"):
                what = f"has been silent for {SILENCE_SECONDS:g} s: it died, or its link is cut"
                raise self._failed(rank, what)

    def leave(self) -> None:
        """Posts the last state. Rank 0 holds the store, so it stays until the others have it."""
        self._state["left"] = True
        failed = "failure" in self._state or "report" in self._state
        for _ in range(2):  # an answer may be due to the state before this one
            self._refresh(_REPORT_SECONDS / 2)
        if self._relay.rank == 0:
            blamed = self._state.get("failure", [None])[0]
            self._until(
                lambda: all(
                    own.get("left") or rank == blamed for rank, own in self._others.items()
                ),
                _REPORT_SECONDS if failed else SILENCE_SECONDS,
            )

    def _announced_failure(self) -> PartyError | None:
        announced = self._read("failure", lambda data: (int(data[0]), str(data[1])))
        return next((self._failed(*failure) for failure in announced.values()), None)

    def _failed(self, rank: int, what: str) -> PartyError:
        self.announce_failure(rank, what)
        return PartyError(f"{party_name(rank, self._world_size)} {what}", rank)

    def _until(self, done: Callable[[], bool], seconds: float = _REPORT_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        self._refresh(_PAUSE_SECONDS)
        while not (done() or self._master_lost) and time.monotonic() < deadline:
            time.sleep(_PAUSE_SECONDS)  # the store cannot notify, only be asked
            self._refresh(_PAUSE_SECONDS)

    def _refresh(self, patience: float) -> None:
        """Sends this host's state unless an answer is due, and takes the answer if it comes."""
        if self._master_lost:
            return
        try:
            if self._asked_at is None:
                self._relay.channel.send(self._state)
                self._asked_at = time.monotonic()
            if not self._relay.channel.readable(patience):
                return
            news: News = self._relay.channel.receive()[0]
        except (EOFError, OSError):
            news = News({}, {}, master_lost=True)
        self._asked_at, self._master_lost = None, news.master_lost
        if not news.master_lost:
            self._silences = news.silences
            self._others = {rank: json.loads(text) for rank, text in news.states.items()}

    def _read(self, key: str, parse: Callable[[Any], Any]) -> dict[int, Any]:
        parsed = {}
        for rank, state in self._others.items():
            try:
                if state.get(key) is not None:
                    parsed[rank] = parse(state[key])
            except (TypeError, ValueError, LookupError) as error:
                raise self._failed(rank, f"sent a malformed {key}") from error
        return parsed


def _without_paths(report: Report) -> Report:
    def short(item: Any) -> Any:
        return item._replace(site=Site(os.path.basename(item.site.file), item.site.line))

    return report._replace(
        steps=tuple(map(short, report.steps)), operands=tuple(map(short, report.operands))
    )


def _progress(data: Any) -> Progress:
    finished, waiting, sent, received, unread, collectives, history = data
    needs = tuple((int(peer), str(counter), int(count)) for peer, counter, count in waiting)
    return Progress(
        finished, needs, tuple(sent), tuple(received), tuple(unread), collectives, history
    )


def _report(data: Any, own_files: Mapping[str, str]) -> Report:
    def site(file: str, line: int) -> Site:
        # The source is shown only from a file of that name that this party itself ran.
        return Site(own_files.get(file, f"<elsewhere>/{os.path.basename(file)}"), int(line))

    progress, steps, operands, mismatch, dropped = data
    return Report(
        _progress(progress),
        tuple(
            Step(n, c, label, site(*at), Subject(*about), by)
            for n, c, label, at, about, by in steps
        ),
        tuple(Operand(number, op, digest, site(*at)) for number, op, digest, at in operands),
        mismatch and tuple(mismatch),
        dropped,
    )
