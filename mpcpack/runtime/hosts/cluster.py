"""The hosts of a cluster work out their roster.

The secret gives every certificate. For the addresses, each host listens on a port that the kernel
picks, and tells rank 0's directory at the master address. It lists who came, in order,
and every host draws its own conclusion from that list.
"""

import errno
import ipaddress
import json
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from mpcpack.errors import PartyError, PartyTimeout
from mpcpack.runtime.hosts import addresses, schedulers
from mpcpack.runtime.hosts.common_secret import NOWHERE, CommonSecret
from mpcpack.runtime.hosts.facts import differences, mismatch
from mpcpack.runtime.hosts.meeting import Meeting, waiting
from mpcpack.runtime.hosts.tls import links
from mpcpack.runtime.hosts.tls.gate import ENQUIRY
from mpcpack.runtime.hosts.tls.mesh import Mesh
from mpcpack.runtime.hosts.tls.roster import Address
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.options import MAX_WORLD_SIZE

_LOOK_SECONDS = 0.1
_LINGER_SECONDS = 1.5  # the others ask four times a second, and so learn why the job is off

Entry = dict[str, Any]  # what a host tells the directory


@dataclass(frozen=True)
class Cluster:
    """One host's place in a cluster."""

    rank: int
    world_size: int
    has_dealer: bool
    master: Address
    secret: CommonSecret
    interface_address: str | None
    join_timeout: float

    def meet(self, facts: Mapping[str, object], program: object, cleanup: ExitStack) -> Meeting:
        """The hosts of a cluster do not compare their programs."""
        listener, address = self._listen()
        cleanup.enter_context(listener)
        own = {"rank": self.rank, "facts": facts, "host": socket.gethostname(), "address": address}
        own = json.loads(json.dumps(own))  # as the others will see it
        came = self._ask(own) if self.rank else self._collect(own, self._open_directory(cleanup))
        listed = [entry["address"] for _, entry in sorted(_latest(came).items())]
        found = [Address(host or self.master.host, port) for host, port in listed]
        return Meeting(self.secret.roster(self.rank, self.world_size, found), listener, facts)

    def _listen(self) -> tuple[socket.socket, Address]:
        """The address has no host if that is the master's, which each host knows in its own way."""
        deadline = time.monotonic() + self.join_timeout
        while True:
            try:
                host = local = self.interface_address or addresses.address_towards(self.master)
                is_masters = self.rank == 0 or ipaddress.ip_address(local).is_loopback
                if is_masters and not self.interface_address:
                    host, local = "", addresses.on_masters_host(self.master)
                break
            except OSError as error:  # a scheduler may not have registered the name yet
                if time.monotonic() > deadline:
                    raise self._unreachable(links.explain(error)) from None
                time.sleep(_LOOK_SECONDS)
        listener = self._bind(Address(local, 0))
        return listener, Address(host, listener.getsockname()[1])

    def _bind(self, address: Address) -> socket.socket:
        try:
            return links.listen(address)
        except OSError as error:
            hint = "Rank 0 must run on the host that has the master address."
            if error.errno == errno.EADDRINUSE:
                hint = "Is this a duplicate rank 0? If not, choose another master port."
            where = Address(address.host, address.port or self.master.port)
            what = f"cannot listen at {where} ({links.explain(error)}). {hint}"
            raise PartyError(f"{self._names([self.rank])} {what}", self.rank) from None

    def _open_directory(self, cleanup: ExitStack) -> Mesh:
        host, under_agent = addresses.on_masters_host(self.master), self._under_agent()
        address = Address(host, 0 if under_agent else self.master.port)
        listener = cleanup.enter_context(self._bind(address))
        if under_agent:
            schedulers.Agent(self.master).post_port(listener.getsockname()[1])
        # A host with a wrong world size must get in, to be told so.
        anyone = self.secret.roster(0, self.world_size, [NOWHERE] * (MAX_WORLD_SIZE + 1))
        return cleanup.enter_context(closing(Mesh(anyone, listener, {}, ENQUIRY, dial=[])))

    def _collect(self, own: Entry, directory: Mesh) -> list[Entry]:
        gate, came = directory.gate, [own]
        for _ in self._waiting(directory, came):
            for entry in [hello["facts"] for hello in gate.hellos.copy().values()]:
                # Without an address it is another job's host, which had this port from an old list.
                if "address" in entry and entry not in _latest(came).values():
                    came.append(entry)
            gate.facts = {"came": came.copy()}
            if error := self._fault_in(came):
                time.sleep(_LINGER_SECONDS)
                raise error
            if not self._absent(came):
                return came
        raise self._missing(came, gate.distrusted)

    def _ask(self, own: Entry) -> list[Entry]:
        places = [NOWHERE] * (self.world_size + self.has_dealer)
        roster = self.secret.roster(self.rank, self.world_size, places)
        agent, under_agent = schedulers.Agent(self.master), self._under_agent()
        came: list[Entry] = []
        with closing(Mesh(roster, None, own, ENQUIRY, dial=[0])) as mesh:
            gate = mesh.gate
            for _ in self._waiting(mesh, came):
                # A host that torchrun did not start can tell the agent's store only by its silence.
                under_agent |= gate.problems.get(0) == links.SLOW_HANDSHAKE and not gate.hellos
                if port := agent.posted_port() if under_agent else self.master.port:
                    gate.addresses[0] = Address(self.master.host, port)
                if gate.distrusted:
                    raise PartyError(
                        f"rank 0 at {self.master} has another secret. Copy that host's file, "
                        f"which it names, to {self.secret.file} here, or pass it as --secret.",
                        self.rank,
                    )
                came[:] = gate.hellos.get(0, {}).get("facts", {}).get("came", came)
                # A rank's next attempt may come while the list with its last is still up.
                is_taken = own not in came and self.rank in _latest(came)
                if not is_taken and (
                    error := self._fault_in(came if own in came else [*came, own])
                ):
                    raise error
                if own in came and not self._absent(came):
                    return came
        if is_taken:
            raise PartyError(
                f"duplicate rank: the job at {self.master} has begun without this process. Was "
                f"{self._names([self.rank])} started twice?",
                self.rank,
            )
        if came:
            raise self._missing([*came, own], set())
        raise self._unreachable(gate.problems.get(0, "it has not come"))

    def _waiting(self, mesh: Mesh, came: list[Entry]) -> Iterator[None]:
        return waiting(mesh, self.join_timeout, lambda: self._names(self._absent(came)))

    def _under_agent(self) -> bool:
        return schedulers.agent_holds(self.master.port)

    def _names(self, ranks: list[int]) -> str:
        return " and ".join(party_name(rank, self.world_size) for rank in ranks)

    def _absent(self, came: list[Entry]) -> list[int]:
        everyone = range(self.world_size + self.has_dealer)
        return [rank for rank in everyone if rank not in _latest(came)] if came else [0]

    def _fault_in(self, came: list[Entry]) -> PartyError | None:
        for place, entry in enumerate(came):
            rank, facts = entry["rank"], entry["facts"]
            name = party_name(rank, facts["world size"])
            if found := differences("rank 0", came[0]["facts"], name, facts):
                advice = "Start them all alike. With a dealer, every party passes --provider TTP."
                return mismatch(found, rank, advice)
            if entry in came[:place]:  # so it had not died when the other one came
                return PartyError(
                    f"duplicate rank: {name} was started twice, on {entry['host']} and on "
                    f"{_latest(came[:place])[rank]['host']}. Give each party a rank of its own.",
                    rank,
                )
        return None

    def _missing(self, came: list[Entry], distrusted: set[str]) -> PartyTimeout:
        absent = self._absent(came) or [0]
        text = f"missing party: {self._names(absent)} did not join within {self.join_timeout:g} s."
        if self.world_size in absent:
            text += f" The dealer is one more process, of rank {self.world_size}."
        if distrusted:
            text += f" {min(distrusted)} was turned away: {links.other_secret(self.secret.file)}."
        return PartyTimeout(text, absent[0])

    def _unreachable(self, reason: str) -> PartyTimeout:
        return PartyTimeout(
            f"unreachable master: rank 0 did not answer at {self.master} within "
            f"{self.join_timeout:g} s ({reason}). Check that it is running with the same address "
            "and port, and that no firewall is in the way.",
            0,
        )


def _latest(came: list[Entry]) -> dict[int, Entry]:
    return {entry["rank"]: entry for entry in came}
