"""What one supervisor knows of the other hosts, and what it tells them.

A host's state is JSON. It holds counts while all goes well. The lines that a party ran leave its
host only once the parties are out of step, and an exception's message never does. The dealer is
told only whether each party is still there.
"""

import os
import time
from collections.abc import Callable, Iterable, Mapping
from operator import index
from typing import Any

from mpcpack.errors import DesyncError, PartyError
from mpcpack.runtime.hosts.facts import printable
from mpcpack.runtime.hosts.tls.links import Refused
from mpcpack.runtime.hosts.tls.mesh import SILENCE_SECONDS, Mesh
from mpcpack.runtime.hosts.tls.roster import Roster
from mpcpack.runtime.processes.failures import Activity
from mpcpack.wire.checks.status import Progress, Report, Step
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
        self._state: State = {}
        self.others: dict[int, State] = {peer: {} for peer in roster.peers}
        self.ended: dict[int, BaseException] = {}

    def close(self) -> None:
        self.mesh.gate.retire()
        self.tell("left", True)
        self.mesh.close()

    def tell(self, key: str, value: object) -> None:
        """Posts this host's state with that in it, and takes the others' latest."""
        self._state[key] = value
        self.mesh.post(self._state, _for_the_dealer(self._state))
        self._refresh()

    def told(self, key: str) -> set[int]:
        return {rank for rank, state in self.others.items() if key in state}

    def read(self, key: str, parse: Callable[[Any], Any]) -> dict[int, Any]:
        parsed = {}
        for rank, state in self.others.items():
            try:
                if state.get(key) is not None:
                    parsed[rank] = parse(state[key])
            except (TypeError, ValueError, LookupError) as error:
                raise self.failed(rank, f"sent a malformed {key}") from error
        return parsed

    def until_each_tells(self, ranks: Iterable[int], *keys: str) -> None:
        """Waits a while for any of the keys from each of these ranks, or for its end."""
        deadline, silent = time.monotonic() + _REPORT_SECONDS, set(ranks) - {self.rank}
        while True:
            self._refresh()
            silent.difference_update(self.ended, *map(self.told, keys))
            if not silent or (left := deadline - time.monotonic()) <= 0:
                return
            self.mesh.wait_for_news(left)

    def compare(self, own: Report | None) -> dict[int, Report]:
        """Declares the parties out of step, and returns the reports that the others then give."""
        self.tell("report", own and _for_peers(own))
        self.until_each_tells(range(self.roster.world_size), "report")
        steps = own.steps if own else ()
        files = {os.path.basename(step.site.file): step.site.file for step in steps}
        return self.read("report", lambda data: self._report(data, files))

    def ledgers(self) -> dict[int, Ledger]:
        ledgers = self.read("ledger", _ledger)
        return {rank: ledger for rank, ledger in ledgers.items() if rank < self.roster.world_size}

    def failed(self, rank: int, what: str) -> PartyError:
        """Tells the others, unless they have been told of an earlier failure."""
        self.tell("failure", self._state.get("failure", [rank, what]))
        return PartyError(f"{self.title(rank)} {what}", rank)

    def explain_lost_link(self, peer: int) -> PartyError:
        """The peer may have left over another's failure, so the hosts get a moment to say so."""
        self.until_each_tells([peer], "failure", "report")
        if peer in self.told("report"):
            return self.desync(peer)
        return self.announced_failure() or self.gone(peer)

    def damaged_link(self, peer: int) -> PartyError:
        what = f"{_ALTERED} {self.title(peer)}: a network fault, or an attack"
        return self.failed(self.rank, what)

    def desync(self, peer: int) -> DesyncError:
        self.tell("report", self._state.get("report"))
        return DesyncError(f"the parties went separate ways; rank {peer} has the details", peer)

    def gone(self, peer: int) -> PartyError:
        match self.ended.get(peer):
            case LinkDamaged():
                return self.damaged_link(peer)
            case Refused() as refusal:
                return self.failed(peer, str(refusal).removeprefix("it "))
            case TimeoutError():
                return self.failed(peer, _SILENT)
        return self.failed(peer, _DIED)

    def announced_failure(self) -> PartyError | None:
        for rank, what in self.read("failure", self._failure).values():
            if what == _WITHHELD and self.rank < self.roster.world_size:  # the dealer's echo
                self.until_each_tells([rank], "failure")
                return self.failed(*self.read("failure", self._failure).get(rank, (rank, what)))
            return self.failed(rank, what)
        return None

    def _refresh(self) -> None:
        peers = self.mesh.peers
        # Ends before states, since a peer's last state comes before its end.
        self.ended = {rank: peer.ended for rank, peer in peers.items() if peer.ended is not None}
        self.others.update({rank: peer.state for rank, peer in peers.items()})

    def _rank(self, value: Any) -> int:
        return range(len(self.roster.members)).index(value)

    def _failure(self, data: Any) -> tuple[int, str]:
        return self._rank(data[0]), printable(data[1])

    def progress(self, data: Any) -> Progress:
        finished, waiting, sent, received, unread, collectives, history = data
        if not len(sent) == len(received) == len(self.roster.members):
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
            checked = index(number), index(place), printable(label), site, printable(by)
            return Step(*checked, precision=index(precision))

        progress, steps, mismatch, dropped, unequal = data
        unfit = (self._rank(mismatch[0]), index(mismatch[1])) if mismatch and steps else None
        read = tuple(step(*one) for one in steps)
        return Report(self.progress(progress), read, (), unfit, dropped, bool(unequal))


def timed_out(data: Any) -> tuple[float, Activity]:
    return float(repr(data[0])), Activity(data[1])


def _ledger(data: Any) -> Ledger:
    counts: Any = {name: index(count) for name, count in dict(data).items() if name != "entries"}
    return Ledger(**counts)


def _for_peers(report: Report) -> list[object]:
    """No path, and no operand's digest: a peer could try values against one."""
    steps = [
        (number, place, label, (os.path.basename(site.file), site.line), precision, by)
        for number, place, label, site, by, _, _, precision in report.steps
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
