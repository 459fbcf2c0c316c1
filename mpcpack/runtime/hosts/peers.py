"""What one supervisor knows of the parties on other hosts, and what it tells them.

A host's state is JSON. It holds counts while all goes well. The lines that a party ran leave its
host only once the parties are out of step, and an exception's message never does.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import index
from typing import Any

from mpcpack.errors import DesyncError, PartyError
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.processes.supervisor import ElsewhereOutOfStep
from mpcpack.wire.checks.status import Operand, Progress, Report, Step, Subject
from mpcpack.wire.cost import Ledger
from mpcpack.wire.sites import Site

SILENCE_SECONDS = 10.0
SILENT = f"has been silent for {SILENCE_SECONDS:g} s: it died, or its link is cut"
REPORT_SECONDS = 1.5
PAUSE_SECONDS = 0.02


class Hosts(ABC):
    """A subclass carries the states between the hosts."""

    def __init__(self, rank: int, world_size: int, processes: int) -> None:
        self.rank = rank
        self._world_size, self._processes = world_size, processes
        self._state: dict[str, Any] = {}
        self._others: dict[int, dict[str, Any]] = {
            peer: {} for peer in range(processes) if peer != rank
        }

    @abstractmethod
    def leave(self) -> None:
        """Posts the last state."""

    @abstractmethod
    def _refresh(self, patience: float) -> None:
        """Posts this host's state, and takes the others' latest."""

    @abstractmethod
    def _raise_if_lost(self) -> None: ...

    @abstractmethod
    def _may_hear_from(self, peer: int) -> bool: ...

    def title(self, rank: int) -> str:
        return party_name(rank, self._world_size)

    def exchange(self, progress: Mapping[int, Progress]) -> dict[int, Progress]:
        if self.rank in progress:
            self._state["progress"] = progress[self.rank]
        self._refresh(PAUSE_SECONDS)
        if failure := self._announced_failure():
            raise failure
        if any("report" in state for state in self._others.values()):
            raise ElsewhereOutOfStep
        self._raise_if_lost()
        return self._read("progress", self._progress)

    def compare(self, reports: Mapping[int, Report]) -> dict[int, Report]:
        own = reports.get(self.rank)
        self._state["report"] = own and _without_paths(own)
        self._until_each(range(self._world_size), lambda state: "report" in state)
        files = (
            {os.path.basename(step.site.file): step.site.file for step in own.steps} if own else {}
        )
        return self._read("report", lambda data: self._report(data, files))

    def announce_return(self, ledger: Ledger) -> None:
        self._state["ledger"] = vars(replace(ledger, entries={}))

    def all_returned(self) -> bool:
        return all("ledger" in state for state in self._others.values())

    def ledgers(self) -> dict[int, Ledger]:
        ledgers = self._read("ledger", _ledger)
        return {rank: ledger for rank, ledger in ledgers.items() if rank < self._world_size}

    def announce_failure(self, rank: int, what: str) -> None:
        self._state.setdefault("failure", [rank, what])

    def explain_lost_link(self, peer: int) -> PartyError:
        """The peer may have left over another's failure, so the hosts get a moment to say so."""
        self._until_each([peer], lambda state: bool(state.keys() & {"failure", "report"}))
        if "report" in self._others[peer]:
            return DesyncError(f"the parties went separate ways; rank {peer} has the details", peer)
        return self._announced_failure() or self._gone(peer)

    def damaged_link(self, peer: int) -> PartyError:
        what = f"found that bytes were altered on its link with {self.title(peer)}"
        return self._failed(self.rank, f"{what}: a network fault, or an attack")

    def _gone(self, peer: int) -> PartyError:
        return self._failed(peer, "died, or its connection broke")

    def _announced_failure(self) -> PartyError | None:
        announced = self._read("failure", lambda data: (self._rank(data[0]), printable(data[1])))
        return next((self._failed(*failure) for failure in announced.values()), None)

    def _failed(self, rank: int, what: str) -> PartyError:
        self.announce_failure(rank, what)
        return PartyError(f"{self.title(rank)} {what}", rank)

    def _until_each(
        self,
        ranks: Iterable[int],
        done: Callable[[dict[str, Any]], object],
        seconds: float = REPORT_SECONDS,
    ) -> None:
        deadline, peers = time.monotonic() + seconds, set(ranks) - {self.rank}
        self._refresh(PAUSE_SECONDS)
        while time.monotonic() < deadline and any(
            self._may_hear_from(peer) and not done(self._others[peer]) for peer in peers
        ):
            time.sleep(PAUSE_SECONDS)  # the store cannot notify, only be asked
            self._refresh(PAUSE_SECONDS)

    def _read(self, key: str, parse: Callable[[Any], Any]) -> dict[int, Any]:
        parsed = {}
        for rank, state in self._others.items():
            try:
                if state.get(key) is not None:
                    parsed[rank] = parse(state[key])
            except (TypeError, ValueError, LookupError) as error:
                raise self._failed(rank, f"sent a malformed {key}") from error
        return parsed

    def _rank(self, value: Any) -> int:
        return range(self._processes).index(value)

    def _progress(self, data: Any) -> Progress:
        finished, waiting, sent, received, unread, collectives, history = data
        if not len(sent) == len(received) == self._processes:
            raise ValueError("not one count for each process")
        needs = tuple(
            (self._rank(peer), {"sent": "sent", "received": "received"}[counter], index(count))
            for peer, counter, count in waiting
        )
        sent, received, unread = (tuple(map(index, counts)) for counts in (sent, received, unread))
        return Progress(
            bool(finished), needs, sent, received, unread, index(collectives), index(history)
        )

    def _report(self, data: Any, own_files: Mapping[str, str]) -> Report:
        def site(file: str, line: int) -> Site:
            # The source is shown only from a file of that name that this party itself ran.
            elsewhere = f"<elsewhere>/{os.path.basename(printable(file))}"
            return Site(own_files.get(file, elsewhere), index(line))

        def step(number: int, place: int, label: str, at: Any, about: Any, by: str) -> Step:
            subject = Subject(*map(index, about))
            return Step(
                index(number), index(place), printable(label), site(*at), subject, printable(by)
            )

        progress, steps, operands, mismatch, dropped = data
        return Report(
            self._progress(progress),
            tuple(step(*one) for one in steps),
            tuple(
                Operand(index(number), printable(op), index(digest), site(*at))
                for number, op, digest, at in operands
            ),
            (self._rank(mismatch[0]), index(mismatch[1])) if mismatch and steps else None,
            dropped,
        )


def printable(value: object) -> str:
    """Another host's text, with nothing in it that a terminal would act on."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(value)[:500])


def _ledger(data: Any) -> Ledger:
    counts: Any = {name: index(count) for name, count in dict(data).items() if name != "entries"}
    return Ledger(**counts)


def _without_paths(report: Report) -> Report:
    def short(item: Any) -> Any:
        return item._replace(site=Site(os.path.basename(item.site.file), item.site.line))

    return report._replace(
        steps=tuple(map(short, report.steps)), operands=tuple(map(short, report.operands))
    )
