"""What one supervisor knows of the other hosts, and what it tells them.

A host's state is JSON. It holds counts while all goes well. The lines that a party ran leave its
host only once the parties are out of step, and an exception's message never does. The dealer is
told only whether each party is still there.
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import index
from typing import Any

from mpcpack.errors import DesyncError, PartyError
from mpcpack.runtime.hosts.facts import printable
from mpcpack.runtime.hosts.tls.links import Refused
from mpcpack.runtime.hosts.tls.mesh import SILENCE_SECONDS, Mesh
from mpcpack.runtime.hosts.tls.roster import Roster
from mpcpack.runtime.processes.failures import Activity
from mpcpack.runtime.processes.supervisor import ElsewhereOutOfStep, ElsewhereTimedOut
from mpcpack.wire.checks.status import Progress, Report, Step, Subject
from mpcpack.wire.cost import Ledger
from mpcpack.wire.sites import Site
from mpcpack.wire.transports.interface import LinkDamaged

_SILENT = f"has been silent for {SILENCE_SECONDS:g} s: it died, or its link is cut"
_DIED = "died, or its connection broke"
_ALTERED = "found that bytes were altered on its link with"
_WITHHELD = "failed; the parties have the details"
_REPORT_SECONDS = 5.0
_FOR_THE_DEALER_TOO = {"missing", "gave up after", "programs differ", "timed out", "left"}

State = dict[str, Any]


class Hosts:
    def __init__(self, roster: Roster, mesh: Mesh) -> None:
        self.roster, self.mesh, self.rank, self.title = roster, mesh, roster.rank, roster.title
        self._world_size, self._processes = roster.world_size, len(roster.members)
        self._state: State = {}
        self._others: dict[int, State] = {peer: {} for peer in roster.peers}
        self._ended: dict[int, BaseException] = {}

    def close(self) -> None:
        self._state["left"] = True
        self.mesh.gate.retire()
        self._refresh()
        self.mesh.close()

    def exchange(self, progress: Mapping[int, Progress]) -> dict[int, Progress]:
        if self.rank in progress:
            self._state["progress"] = progress[self.rank]
        self._refresh()
        for seconds, _ in self._read("timed out", _timed_out).values():
            raise ElsewhereTimedOut(seconds)
        if failure := self._announced_failure():
            raise failure
        for rank, state in self._others.items():
            if "report" in state:
                raise ElsewhereOutOfStep if self.rank < self._world_size else self._desync(rank)
        for rank in self._ended:
            if not {"left", "ledger"} <= self._others[rank].keys():
                raise self._gone(rank)
        return self._read("progress", self._progress)

    def compare(self, reports: Mapping[int, Report]) -> dict[int, Report]:
        own = reports.get(self.rank)
        self._state["report"] = own and _for_peers(own)
        self._until_each(range(self._world_size), lambda state: "report" in state)
        steps = own.steps if own else ()
        files = {os.path.basename(step.site.file): step.site.file for step in steps}
        return self._read("report", lambda data: self._report(data, files))

    def time_out(self, seconds: float, own: Mapping[int, Activity]) -> dict[int, Activity]:
        self._state["timed out"] = seconds, own[self.rank].value
        self._until_each(self._others, lambda state: state.keys() & {"timed out", "failure"})
        told = {rank: did for rank, (_, did) in self._read("timed out", _timed_out).items()}
        for rank in self._others.keys() - told.keys():
            told[rank] = Activity.RETURNED if "ledger" in self._others[rank] else Activity.STOPPED
        return told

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
        self._until_each([peer], lambda state: state.keys() & {"failure", "report"})
        if "report" in self._others[peer]:
            return self._desync(peer)
        return self._announced_failure() or self._gone(peer)

    def damaged_link(self, peer: int) -> PartyError:
        what = f"{_ALTERED} {self.title(peer)}: a network fault, or an attack"
        return self._failed(self.rank, what)

    def _refresh(self) -> None:
        """Posts this host's state, and takes the others' latest."""
        self.mesh.post(self._state, _for_the_dealer(self._state))
        peers = self.mesh.peers
        # Ends before states, since a peer's last state comes before its end.
        self._ended = {rank: peer.ended for rank, peer in peers.items() if peer.ended is not None}
        self._others.update({rank: peer.state for rank, peer in peers.items()})

    def _desync(self, peer: int) -> DesyncError:
        self._state.setdefault("report", None)
        return DesyncError(f"the parties went separate ways; rank {peer} has the details", peer)

    def _gone(self, peer: int) -> PartyError:
        match self._ended.get(peer):
            case LinkDamaged():
                return self.damaged_link(peer)
            case Refused() as refusal:
                return self._failed(peer, str(refusal).removeprefix("it "))
            case TimeoutError():
                return self._failed(peer, _SILENT)
        return self._failed(peer, _DIED)

    def _announced_failure(self) -> PartyError | None:
        announced = self._read("failure", self._failure)
        if not announced:
            return None
        rank, what = next(iter(announced.values()))
        if what == _WITHHELD and self.rank < self._world_size:  # the dealer's echo came first
            self._until_each([rank], lambda state: "failure" in state)
            _, what = self._read("failure", self._failure).get(rank, (rank, what))
        return self._failed(rank, what)

    def _failed(self, rank: int, what: str) -> PartyError:
        self.announce_failure(rank, what)
        return PartyError(f"{self.title(rank)} {what}", rank)

    def _until_each(self, ranks: Iterable[int], done: Callable[[State], object]) -> None:
        deadline, peers = time.monotonic() + _REPORT_SECONDS, set(ranks) - {self.rank}
        self._refresh()
        while (left := deadline - time.monotonic()) > 0 and any(
            peer not in self._ended and not done(self._others[peer]) for peer in peers
        ):
            self.mesh.wait_for_news(left)
            self._refresh()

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

    def _failure(self, data: Any) -> tuple[int, str]:
        return self._rank(data[0]), printable(data[1])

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
        def step(number: int, place: int, label: str, at: Any, precision: int, by: str) -> Step:
            file, line = at
            # The source is shown only from a file of that name that this party itself ran.
            elsewhere = f"<elsewhere>/{os.path.basename(printable(file))}"
            site = Site(own_files.get(file, elsewhere), index(line))
            subject = Subject(precision=index(precision))
            return Step(index(number), index(place), printable(label), site, subject, printable(by))

        progress, steps, mismatch, dropped, unequal = data
        unfit = (self._rank(mismatch[0]), index(mismatch[1])) if mismatch and steps else None
        read = tuple(step(*one) for one in steps)
        return Report(self._progress(progress), read, (), unfit, dropped, bool(unequal))


def _timed_out(data: Any) -> tuple[float, Activity]:
    return float(repr(data[0])), Activity(data[1])


def _ledger(data: Any) -> Ledger:
    counts: Any = {name: index(count) for name, count in dict(data).items() if name != "entries"}
    return Ledger(**counts)


def _for_peers(report: Report) -> list[object]:
    """No path, and no operand's digest: a peer could try values against one."""
    steps = [
        (number, place, label, (os.path.basename(site.file), site.line), subject.precision, by)
        for number, place, label, site, subject, by in report.steps
    ]
    return [report.progress, steps, report.mismatch, report.dropped, report.unequal]


def _for_the_dealer(state: State) -> State:
    """Counts of messages, and the type of an exception, may follow from what the parties opened."""
    told = {key: state[key] if key in _FOR_THE_DEALER_TOO else None for key in state}
    told.pop("progress", None)
    if "failure" in state:
        rank, what = state["failure"]
        told["failure"] = rank, what if what.startswith((_SILENT, _DIED, _ALTERED)) else _WITHHELD
    return told
