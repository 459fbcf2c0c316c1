"""Which members of a roster this host can reach and verify, without joining their job."""

import errno
import time
from contextlib import ExitStack, closing
from typing import NamedTuple

from mpcpack.runtime.hosts.facts import differences
from mpcpack.runtime.hosts.tls import keys, links
from mpcpack.runtime.hosts.tls.gate import ENQUIRY, Gate
from mpcpack.runtime.hosts.tls.mesh import Mesh
from mpcpack.runtime.hosts.tls.roster import Address, Roster


class Finding(NamedTuple):
    sound: bool
    text: str


def examine(roster: Roster, address: Address, seconds: float) -> dict[int, Finding]:
    """A finding for each rank. A peer answers while it runs `mpcpack party`, or this."""
    with ExitStack() as cleanup:
        try:
            listener = cleanup.enter_context(links.listen(address))
            own = Finding(True, f"this host, listening at {address}")
        except OSError as error:  # a port in use is no fault if this host's party has it
            listener, in_use = None, error.errno == errno.EADDRINUSE
            own = Finding(in_use, f"this host {links.why_not_listening(address, error)}")
        mesh = cleanup.enter_context(closing(Mesh(roster, listener, roster.facts(), ENQUIRY)))
        gate, deadline = mesh.gate, time.monotonic() + seconds
        while len(gate.hellos) < len(roster.peers) and (left := deadline - time.monotonic()) > 0:
            mesh.wait_for_news(left)
    findings = {roster.rank: own, **{peer: _finding(roster, gate, peer) for peer in roster.peers}}
    for rank, member in enumerate(roster.members):
        if problem := keys.unfit(member.certificate):
            findings[rank] = Finding(False, f"not verified: its certificate {problem}")
    return findings


def _finding(roster: Roster, gate: Gate, peer: int) -> Finding:
    member = roster.members[peer]
    if peer not in gate.hellos:
        verdict = "reached, but not verified" if peer in gate.reached else "not reached"
        return Finding(False, f"{verdict}: {gate.problems.get(peer, 'it does not answer')}")
    facts = gate.hellos[peer]["facts"]
    theirs = {fact: value for fact, value in facts.items() if fact.startswith("roster")}
    if theirs and (found := differences("this host", roster.facts(), member.name, theirs)):
        return Finding(False, "\n".join(["reached and verified, but its roster differs:", *found]))
    return Finding(True, "reached and verified")
