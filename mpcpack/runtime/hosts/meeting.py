"""Waits for the other members of a roster, and compares what they came with."""

import socket
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations

from mpcpack.errors import PartyError, PartyTimeout
from mpcpack.runtime.hosts.facts import differences, mismatch
from mpcpack.runtime.hosts.peers import Hosts
from mpcpack.runtime.hosts.program import MAIN
from mpcpack.runtime.hosts.tls.mesh import Mesh, Peer
from mpcpack.runtime.hosts.tls.roster import Roster, log
from mpcpack.wire.transports.interface import LinkDamaged

_LINGER_SECONDS = 5.0  # after a mismatch, so that those who are still starting learn of it too
_LOOK_SECONDS = 0.1
_QUIET_SECONDS = 5.0
_SAME_PROGRAM = (
    "Run the same program. If the programs are meant to differ, every party passes "
    "--allow-different-programs (allow_different_programs=True)."
)


def waiting(mesh: Mesh, seconds: float, absent: Callable[[], str] = str) -> Iterator[None]:
    """Yields whenever there may be news. A long wait is explained once, by who is `absent`."""
    started, is_quiet = time.monotonic(), True
    yield
    while (waited := time.monotonic() - started) < seconds:
        if is_quiet and waited > _QUIET_SECONDS and (names := absent()):
            is_quiet = False
            log.warning("mpcpack: waiting up to %g s for %s.", seconds, names)
        mesh.wait_for_news(_LOOK_SECONDS)
        yield


class Meeting(Hosts):
    def __init__(
        self,
        roster: Roster,
        listener: socket.socket,
        facts: Mapping[str, object],
        program: Mapping[str, str] | None = None,
    ) -> None:
        """The digests of the `program` go to the parties alone."""
        super().__init__(roster, Mesh(roster, listener, facts, for_parties=program))
        self.listener = listener
        self._facts = {**facts, **(program or {})}

    def dialled(self) -> list[int]:
        """The peers that this host's call reached. The rest reached it."""
        return [rank for rank, peer in self.mesh.peers.items() if peer.link.dialled]

    def wait_for_all(self, seconds: float) -> None:
        """Returns once all have links with all, and agree."""
        for _ in waiting(self.mesh, seconds, lambda: " and ".join(map(self.title, self._absent()))):
            missing = self._absent()
            if error := self._mismatch():
                for _ in waiting(self.mesh, min(seconds, _LINGER_SECONDS)):
                    if not self._absent():
                        break
                raise error
            self.tell("missing", missing)
            for end in (self.mesh.gate.damage, *self.ended.values()):
                if isinstance(end, LinkDamaged):
                    raise self.damaged_link(end.peer)
            if not missing and all(one.get("missing") == [] for one in self.others.values()):
                return self.mesh.begin()
            if failure := self.announced_failure():
                raise failure
            if gave_up := self.read("gave up after", lambda after: float(repr(after))):
                seconds = min(gave_up.values())
                break
        self.tell("gave up after", seconds)
        raise self._missing(missing, seconds)

    def _present(self) -> dict[int, Peer]:
        """A peer that vanishes may come again. One that left has had its say."""
        peers = self.mesh.peers.items()
        return {rank: peer for rank, peer in peers if not peer.ended or peer.state.get("left")}

    def _absent(self) -> list[int]:
        return sorted(self.others.keys() - self._present())

    def _mismatch(self) -> PartyError | None:
        peers = self._present()
        came = {self.rank: self._facts, **{r: one.link.hello["facts"] for r, one in peers.items()}}
        for (first, ours), (second, theirs) in combinations(came.items(), 2):
            # The dealer has no program, and a party may have modules that only it imports.
            alone = {fact for fact in ours.keys() ^ theirs.keys() if fact.startswith(MAIN)}
            ours, theirs = ({k: v for k, v in f.items() if k not in alone} for f in (ours, theirs))
            names = [self.roster.members[rank].name for rank in (first, second)]
            if found := differences(names[0], ours, names[1], theirs):
                if not all(line.lstrip().startswith(MAIN) for line in found):
                    return mismatch(found, second, "Start them all alike, with the same roster.")
                self.tell("programs differ", True)
                return mismatch(found, second, _SAME_PROGRAM)
        if self.rank == self.roster.world_size:
            for rank in (rank for rank, peer in peers.items() if "programs differ" in peer.state):
                return mismatch([f"  {MAIN}: not the same on all parties"], rank, _SAME_PROGRAM)
        return None

    def _missing(self, missing: list[int], seconds: float) -> PartyTimeout:
        roster, lines = self.roster, []
        for rank in missing:
            problem = self.mesh.gate.problems.get(rank, "it does not answer")
            lines.append(f"  {self.title(rank)} at {roster.members[rank].address}: {problem}")
        if not missing:
            lacked = self.read("missing", lambda ranks: list(map(self._rank, ranks)))
            pairs = [(rank, other) for rank, others in lacked.items() for other in others]
            lines = [f"  {self.title(one)} has no link with {self.title(to)}" for one, to in pairs]
            missing = sorted({other for _, other in pairs}) or roster.peers
        names = " and ".join(map(self.title, missing))
        title = f"missing party: {names} did not join within {seconds:g} s."
        hint = "`mpcpack doctor --roster FILE --key FILE` checks the links without starting a job."
        if roster.secret_file is not None:
            hint = (
                "Each host must reach the others on any TCP port. Check firewalls and --interface."
            )
        return PartyTimeout("\n".join([title, *lines, hint]), missing[0])
