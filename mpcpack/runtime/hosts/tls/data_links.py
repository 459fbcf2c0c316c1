"""The rank's side: it borrows the host's port, and opens a link with every other rank."""

import asyncio
import socket
from dataclasses import dataclass

from mpcpack.runtime.hosts.tls.gate import DATA, Gate
from mpcpack.runtime.hosts.tls.links import tls_context
from mpcpack.runtime.hosts.tls.roster import Roster
from mpcpack.runtime.messages import Seat
from mpcpack.wire.allowance import Allowance
from mpcpack.wire.mailbox import Mailbox
from mpcpack.wire.transports.tls import TlsTransport
from mpcpack.wire.transports.tls_session import Session


@dataclass(frozen=True, kw_only=True)
class RosterSeat(Seat):
    roster: Roster
    dials: list[int]  # the peers that this host's call reached; the rest call it


def open_mailbox(seat: RosterSeat, descriptor: int) -> Mailbox:
    """The supervisor keeps the time, and hears if a peer is lost meanwhile."""
    with socket.socket(fileno=descriptor) as listener:
        listener.setblocking(False)
        sessions = asyncio.run(_open(seat, listener))
    allowance = Allowance()

    def renew(peer: int, as_server: bool) -> Session:
        return Session(sessions[peer].socket, tls_context(seat.roster, [peer], as_server=as_server))

    links = {peer: TlsTransport(one, peer, allowance, renew) for peer, one in sessions.items()}
    return Mailbox(links, allowance)


async def _open(seat: RosterSeat, listener: socket.socket) -> dict[int, Session]:
    changed = asyncio.Event()
    gate = Gate(seat.roster, DATA, {}, changed.set)
    gate.start(gate.accept(listener))
    gate.dial(seat.dials, seat.join_timeout)  # a call waits until that peer's rank has started
    try:
        while len(gate.links) < len(seat.roster.peers):
            await changed.wait()
            changed.clear()
            if gate.damage is not None:
                raise gate.damage
    finally:
        await gate.close()
    return {peer: link.session for peer, link in gate.links.items()}
