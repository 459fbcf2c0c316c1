"""Runs one member's part of a job between organisations."""

import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from mpcpack.errors import PartyError, PartyTimeout
from mpcpack.runtime.hosts.admission import agreed_facts
from mpcpack.runtime.hosts.joining import parse_join_timeout, run_among
from mpcpack.runtime.hosts.tls import keys, links
from mpcpack.runtime.hosts.tls.data_links import RosterSeat
from mpcpack.runtime.hosts.tls.hosts import ANY_PROGRAM, RosterHosts
from mpcpack.runtime.hosts.tls.program import MAIN, program_digests
from mpcpack.runtime.hosts.tls.roster import Address, Roster, load_roster, parse_address
from mpcpack.runtime.options import OPTION_NAMES, Options, parse_options, refuse_unknown
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.processes.forking import start_fork_server
from mpcpack.runtime.processes.pool import Outcome, Pool
from mpcpack.runtime.shipping.calls import ship_call

File = str | os.PathLike[str]

_REFUSED = {
    "seed": "A seed is refused with a roster: whoever knows it knows every mask.",
    "transport": "A roster's links are TLS, so transport cannot be chosen.",
    "world_size": "The roster gives the world size, so world_size cannot be passed.",
}


@dataclass(frozen=True)
class Membership:
    roster: Roster
    listen: Address
    join_timeout: float
    allow_different_programs: bool


def parse_membership(
    file: File, key: File, listen: str | None, given: Mapping[str, Any]
) -> tuple[Membership, Options]:
    refuse_unknown(given, (*OPTION_NAMES, "join_timeout", "allow_different_programs"))
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() & _REFUSED.keys():
        raise ValueError(_REFUSED[name])
    join_timeout = given.pop("join_timeout", None)
    different = given.pop("allow_different_programs", False)
    if not isinstance(different, bool):
        raise TypeError(f"allow_different_programs must be True or False, not {different!r}")
    roster = load_roster(file, key)
    for rank, member in enumerate(roster.members):
        if problem := keys.out_of_date(member.certificate):
            raise ValueError(
                f"The certificate of {roster.title(rank)} {problem}. Check this host's clock; if "
                f"it is right, {member.name} must run `mpcpack keygen` again."
            )
    options = parse_options(roster.world_size, {"engine": "native", **given})
    options = _with_provider(options, roster)
    address = local_address(roster, listen)
    return Membership(
        roster, address, parse_join_timeout(join_timeout, options), different
    ), options


def _with_provider(options: Options, roster: Roster) -> Options:
    if not roster.has_dealer:
        if options.provider != "TFP":
            raise ValueError(
                "The roster has no dealer. Add a [dealer]; or, if rank 0 may learn every secret, "
                'pass --provider TFP (provider="TFP") on every host.'
            )
        return options
    if options.provider == "TFP":
        raise ValueError(
            f"The roster has a dealer, {roster.members[-1].name}, and the TFP provider has none. "
            "Leave out the provider, or take the dealer off the roster."
        )
    return replace(options, provider="TTP")  # over a config file too: CrypTen's own says TFP


def local_address(roster: Roster, listen: str | None) -> Address:
    try:
        return roster.own.address if listen is None else parse_address(listen)
    except ValueError as error:
        raise ValueError(f"listen: {error}") from None


def _listen(address: Address, roster: Roster) -> socket.socket:
    try:
        return links.listen(address)
    except OSError as error:
        why = links.why_not_listening(address, error)
        raise PartyError(f"{roster.title(roster.rank)} {why}", roster.rank) from None


def join_roster(
    pool: Pool,
    call: tuple[Callable[..., Any], Sequence[Any], dict[str, Any]],
    membership: Membership,
    options: Options,
    console: Console | None = None,
    *,
    timeline: bool = False,
) -> Outcome:
    """The outcome has this rank's result, and every party's totals."""
    __tracebackhide__ = True
    roster = membership.roster
    rank, world_size = roster.rank, roster.world_size
    start_fork_server()
    config = options.crypten_config()
    facts = {**roster.facts(), **agreed_facts(options, config)}
    shipments = {}
    if rank < world_size:
        shipments[rank] = ship_call(*call, [rank], world_size)[0]
        different = membership.allow_different_programs
        facts |= {MAIN: ANY_PROGRAM} if different else program_digests(call[0])
    with ExitStack() as cleanup:
        listener = cleanup.enter_context(_listen(membership.listen, roster))
        hosts = RosterHosts(roster, listener, facts)
        cleanup.callback(hosts.mesh.close)
        try:
            dials = hosts.meet(membership.join_timeout)
        except PartyError:
            hosts.leave()
            raise
        place = rank, world_size, roster.has_dealer, "tls", *roster.own.address, None, False
        seat = RosterSeat(*place, membership.join_timeout, roster=roster, dials=dials)

        def connect() -> None:
            try:
                pool.seat([seat], [[listener.fileno()]], hosts, console or Console())
            except PartyTimeout:
                raise PartyTimeout(
                    "the parties met, but their second connections did not get through within "
                    f"{seat.join_timeout:g} s. Each pair needs two at a time.",
                    rank,
                ) from None
            hosts.mesh.take_port()

        return run_among(hosts, pool, connect, shipments, options, config, console, timeline)
