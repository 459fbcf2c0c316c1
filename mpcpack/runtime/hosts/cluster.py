"""The hosts of a cluster work out their roster.

The secret gives every certificate. For the addresses, each host listens on a port that the kernel
picks, and tells rank 0's directory at the master address. Once all have, they read the list there.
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
from mpcpack.runtime.hosts.meeting import Meeting
from mpcpack.runtime.hosts.tls import links
from mpcpack.runtime.hosts.tls.gate import ENQUIRY
from mpcpack.runtime.hosts.tls.mesh import Mesh
from mpcpack.runtime.hosts.tls.roster import Address, log
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.options import MAX_WORLD_SIZE

_LOOK_SECONDS = 0.1
_QUIET_SECONDS = 5.0
_LINGER_SECONDS = 1.5  # the others ask four times a second, and so learn why the job is off

Entry = dict[str, Any]  # what a host tells the directory, or the directory a host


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

    def meet(self, facts: Mapping[str, object], cleanup: ExitStack) -> Meeting:
        deadline = time.monotonic() + self.join_timeout
        listener, address = self._listen(deadline)
        cleanup.enter_context(listener)
        own = {"facts": facts, "host": socket.gethostname(), "address": address}
        own = json.loads(json.dumps(own))  # as the others will see it
        directory = self._open_directory(cleanup) if self.rank == 0 else None
        listed = self._collect(directory, own, deadline) if directory else self._ask(own, deadline)
        found = [Address(host or self.master.host, port) for host, port in listed]
        roster = self.secret.roster(self.rank, self.world_size, found)
        meeting = cleanup.enter_context(closing(Meeting(roster, listener, facts)))
        meeting.wait_for_all(self.join_timeout)
        if directory:
            directory.gate.facts = {"begun": True}  # whoever asks now may be a host's next job
        return meeting

    def _listen(self, deadline: float) -> tuple[socket.socket, Address]:
        """The address has no host if that is the master's, which each host knows in its own way."""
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
            raise PartyError(f"{self._name(self.rank)} {what}", self.rank) from None

    def _open_directory(self, cleanup: ExitStack) -> Mesh:
        host, under_agent = addresses.on_masters_host(self.master), self._under_agent()
        address = Address(host, 0 if under_agent else self.master.port)
        listener = cleanup.enter_context(self._bind(address))
        if under_agent:
            schedulers.Agent(self.master).post_port(listener.getsockname()[1])
        # A host with a wrong world size must get in, to be told so.
        anyone = self.secret.roster(0, self.world_size, [NOWHERE] * (MAX_WORLD_SIZE + 1))
        return cleanup.enter_context(closing(Mesh(anyone, listener, {}, ENQUIRY, dial=[])))

    def _collect(self, directory: Mesh, own: Entry, deadline: float) -> list[Address]:
        gate, entries, replaced = directory.gate, {0: own}, []
        try:
            for _ in self._waiting(directory, deadline, entries):
                for rank, hello in gate.hellos.copy().items():
                    if "address" not in (entry := hello["facts"]):
                        continue  # another job's host, which had this port from an old list
                    self._refuse_mismatch(own, rank, entry)
                    if entry in replaced:  # so it had not died when the other one came
                        raise PartyError(
                            f"duplicate rank: {self._name(rank)} was started twice, on "
                            f"{entry['host']} and on {entries[rank]['host']}. Give each party a "
                            "rank of its own.",
                            rank,
                        )
                    if entries.get(rank, entry) != entry:
                        replaced.append(entries[rank])
                    entries[rank] = entry
                gate.facts = {"facts": own["facts"], "present": list(entries)}
                if not self._absent(entries):
                    listed = [entry["address"] for _, entry in sorted(entries.items())]
                    gate.facts = {**gate.facts, "addresses": listed}
                    return listed
            raise self._missing(entries, gate.distrusted)
        except PartyError as error:
            heard = [(rank, hello["facts"]) for rank, hello in gate.hellos.copy().items()]
            gate.facts = {
                "off": [str(error), error.rank, isinstance(error, PartyTimeout)],
                "ranks": [rank for rank, _ in heard],
                "told": [*entries.values(), *replaced, *(entry for _, entry in heard)],
            }
            time.sleep(_LINGER_SECONDS if gate.hellos else 0)
            raise

    def _ask(self, own: Entry, deadline: float) -> list[Address]:
        places = [NOWHERE] * (self.world_size + self.has_dealer)
        roster = self.secret.roster(self.rank, self.world_size, places)
        agent, under_agent = schedulers.Agent(self.master), self._under_agent()
        present: dict[int, None] = {}
        with closing(Mesh(roster, None, own, ENQUIRY, dial=[0])) as enquirer:
            gate, answer = enquirer.gate, {}
            for _ in self._waiting(enquirer, deadline, present):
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
                answer = gate.hellos.get(0, {}).get("facts", {})
                # A rank's next attempt may come while the verdict on its last is still up.
                if "off" in answer and (own in answer["told"] or self.rank not in answer["ranks"]):
                    message, rank, is_timeout = answer["off"]
                    raise (PartyTimeout if is_timeout else PartyError)(message, rank)
                if "facts" in answer:
                    self._refuse_mismatch(answer, self.rank, own)
                    present |= dict.fromkeys([self.rank, *answer["present"]])
                if "addresses" in answer:
                    return list(answer["addresses"])
        if "begun" in answer:
            raise PartyError(
                f"duplicate rank: the job at {self.master} has begun without this process. Was "
                f"{self._name(self.rank)} started twice?",
                self.rank,
            )
        if present:
            raise self._missing(present, set())
        raise self._unreachable(gate.problems.get(0, "it has not come"))

    def _waiting(
        self, mesh: Mesh, deadline: float, present: Mapping[int, object]
    ) -> Iterator[None]:
        quiet_until = time.monotonic() + _QUIET_SECONDS
        while (now := time.monotonic()) < deadline:
            yield
            if now > quiet_until:
                quiet_until = deadline
                names = " and ".join(map(self._name, self._absent(present) if present else [0]))
                log.warning("mpcpack: waiting up to %g s for %s.", self.join_timeout, names)
            mesh.wait_for_news(_LOOK_SECONDS)

    def _under_agent(self) -> bool:
        return schedulers.agent_holds(self.master.port)

    def _name(self, rank: int) -> str:
        return party_name(rank, self.world_size)

    def _absent(self, present: Mapping[int, object]) -> list[int]:
        return [rank for rank in range(self.world_size + self.has_dealer) if rank not in present]

    def _refuse_mismatch(self, first: Entry, rank: int, other: Entry) -> None:
        name = party_name(rank, other["facts"]["world size"])
        if found := differences("rank 0", first["facts"], name, other["facts"]):
            advice = "Start them all alike. With a dealer, every party passes --provider TTP."
            raise mismatch(found, rank, advice)

    def _missing(self, present: Mapping[int, object], distrusted: set[str]) -> PartyTimeout:
        absent = self._absent(present) or [0]
        names = " and ".join(map(self._name, absent))
        text = f"missing party: {names} did not join within {self.join_timeout:g} s."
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
