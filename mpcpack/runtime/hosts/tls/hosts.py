"""The other hosts of a roster: waiting for them, comparing what they came with, and their news."""

import math
import socket
import time
from collections.abc import Mapping
from itertools import combinations
from typing import Any

from mpcpack.errors import PartyError, PartyTimeout
from mpcpack.runtime.hosts import admission
from mpcpack.runtime.hosts.peers import SILENT, Hosts
from mpcpack.runtime.hosts.tls.links import Refused
from mpcpack.runtime.hosts.tls.mesh import Mesh, Peer
from mpcpack.runtime.hosts.tls.program import MAIN
from mpcpack.runtime.hosts.tls.roster import Roster, log
from mpcpack.wire.transports.tls_session import LinkDamaged

ANY_PROGRAM = "any (--allow-different-programs)"
_LINGER_SECONDS = 5.0  # after a mismatch, so that those who are still starting learn of it too
_LOOK_SECONDS = 0.2
_QUIET_SECONDS = 5.0


class RosterHosts(Hosts):
    def __init__(self, roster: Roster, listener: socket.socket, facts: Mapping[str, Any]) -> None:
        super().__init__(roster.rank, roster.world_size, len(roster.members))
        self._roster, self._facts = roster, facts
        self._ended: dict[int, BaseException] = {}
        self.mesh = Mesh(roster, listener, facts)

    def title(self, rank: int) -> str:
        return self._roster.title(rank)

    def meet(self, seconds: float) -> list[int]:
        """Waits until all have links with all, and agree. Returns those that this host dialled."""
        deadline, error = time.monotonic() + seconds, None
        quiet_until = time.monotonic() + _QUIET_SECONDS
        while True:
            # A peer that vanishes may come again. One that left has had its say.
            peers = {
                rank: peer
                for rank, peer in self.mesh.peers.items()
                if peer.ended is None or peer.state.get("left")
            }
            missing = [rank for rank in self._others if rank not in peers]
            if error is None and (error := self._mismatch(peers)):
                deadline = min(deadline, time.monotonic() + _LINGER_SECONDS)
            if error is not None:
                if not missing or time.monotonic() > deadline:
                    raise error
            else:
                self._state["missing"] = missing
                self._refresh(0)
                if damage := self._damage():
                    raise damage
                if not missing and all(one.get("missing") == [] for one in self._others.values()):
                    self.mesh.begin()
                    return [rank for rank, peer in peers.items() if peer.dialled]
                if failure := self._announced_failure():
                    raise failure
                gave_up = self._read("gave up after", lambda after: float(repr(after)))
                if gave_up or time.monotonic() > deadline:
                    self._state["gave up after"] = seconds = min(gave_up.values(), default=seconds)
                    raise self._missing(missing, seconds)
                if missing and time.monotonic() > quiet_until:
                    quiet_until, names = math.inf, " and ".join(map(self.title, missing))
                    log.warning("mpcpack: waiting up to %g s for %s.", seconds, names)
            self.mesh.wait_for_news(_LOOK_SECONDS)

    def leave(self) -> None:
        self._state["left"] = True
        self.mesh.gate.retire()
        self.mesh.post(self._state)

    def _refresh(self, patience: float) -> None:
        self.mesh.post(self._state)
        peers = self.mesh.peers
        # Ends before states, since a peer's last state comes before its end.
        self._ended = {rank: peer.ended for rank, peer in peers.items() if peer.ended is not None}
        self._others.update({rank: peer.state for rank, peer in peers.items()})

    def _may_hear_from(self, peer: int) -> bool:
        return peer not in self._ended

    def _raise_if_lost(self) -> None:
        for rank in self._ended:
            if not {"left", "ledger"} <= self._others[rank].keys():
                raise self._gone(rank)

    def _gone(self, peer: int) -> PartyError:
        match self._ended.get(peer):
            case LinkDamaged():
                return self.damaged_link(peer)
            case Refused() as refusal:
                return self._failed(peer, str(refusal).removeprefix("it "))
            case TimeoutError():
                return self._failed(peer, SILENT)
        return super()._gone(peer)

    def _damage(self) -> PartyError | None:
        ends = [self.mesh.gate.damage, *self._ended.values()]
        return next((self.damaged_link(e.peer) for e in ends if isinstance(e, LinkDamaged)), None)

    def _mismatch(self, peers: Mapping[int, Peer]) -> PartyError | None:
        came = {self.rank: self._facts, **{rank: peer.facts for rank, peer in peers.items()}}
        for (first, ours), (second, theirs) in combinations(came.items(), 2):
            # The dealer has no program, and a party may have modules that only it imports.
            alone = {fact for fact in ours.keys() ^ theirs.keys() if fact.startswith(MAIN)}
            ours, theirs = ({k: v for k, v in f.items() if k not in alone} for f in (ours, theirs))
            names = [self._roster.members[rank].name for rank in (first, second)]
            if found := admission.differences(names[0], ours, names[1], theirs):
                advice = "Start them all alike, with the same roster."
                if all(line.lstrip().startswith(MAIN) for line in found):
                    advice = (
                        "Run the same program. If the programs are meant to differ, every party "
                        "passes --allow-different-programs (allow_different_programs=True)."
                    )
                return admission.mismatch(found, second, advice)
        return None

    def _missing(self, missing: list[int], seconds: float) -> PartyTimeout:
        roster, lines = self._roster, []
        for rank in missing:
            problem = self.mesh.gate.problems.get(rank, "it does not answer")
            lines.append(f"  {self.title(rank)} at {roster.members[rank].address}: {problem}")
        if not missing:
            lacked = self._read("missing", lambda ranks: list(map(self._rank, ranks)))
            pairs = [(rank, other) for rank, others in lacked.items() for other in others]
            lines = [f"  {self.title(one)} has no link with {self.title(to)}" for one, to in pairs]
            missing = sorted({other for _, other in pairs}) or roster.peers
        names = " and ".join(map(self.title, missing))
        title = f"missing party: {names} did not join within {seconds:g} s."
        hint = "`mpcpack doctor --roster FILE --key FILE` checks the links without starting a job."
        return PartyTimeout("\n".join([title, *lines, hint]), missing[0])
