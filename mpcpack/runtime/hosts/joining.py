"""Runs one rank of a job whose other ranks are on other hosts."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from mpcpack.errors import DesyncError, PartyError, PartyTimeout
from mpcpack.runtime.hosts import addresses
from mpcpack.runtime.hosts.cluster import Cluster
from mpcpack.runtime.hosts.common_secret import CommonSecret
from mpcpack.runtime.hosts.facts import agreed_facts
from mpcpack.runtime.hosts.meeting import Meeting
from mpcpack.runtime.hosts.peers import Hosts
from mpcpack.runtime.hosts.program import ANY_PROGRAM, program_digests
from mpcpack.runtime.hosts.schedulers import JOIN_SECONDS
from mpcpack.runtime.hosts.tls import keys, links
from mpcpack.runtime.hosts.tls.data_links import RosterSeat
from mpcpack.runtime.hosts.tls.roster import Address, Roster, load_roster, parse_address
from mpcpack.runtime.options import OPTION_NAMES, Options, parse_options, refuse_unknown
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.processes.failures import first_failure
from mpcpack.runtime.processes.forking import start_fork_server
from mpcpack.runtime.processes.pool import Outcome, Pool, shape_of
from mpcpack.runtime.shipping.calls import ship_call
from mpcpack.wire.conditions import is_count, is_number
from mpcpack.wire.cost import Ledger
from mpcpack.wire.transports.interface import LinkDamaged

File = str | os.PathLike[str]

_NOT_ON_A_ROSTER = {
    "seed": "A seed is refused with a roster: whoever knows it knows every mask.",
    "transport": "A roster's links are TLS, so transport cannot be chosen.",
    "world_size": "The roster gives the world size, so world_size cannot be passed.",
}


@dataclass(frozen=True)
class Membership:
    """One host's place on a roster."""

    roster: Roster
    listen: Address
    join_timeout: float
    allow_different_programs: bool

    @property
    def rank(self) -> int:
        return self.roster.rank

    def meet(self, facts: Mapping[str, object], program: object, cleanup: ExitStack) -> Meeting:
        roster, digests = self.roster, {}
        if self.rank < roster.world_size:
            digests = ANY_PROGRAM if self.allow_different_programs else program_digests(program)
        try:
            listener = cleanup.enter_context(links.listen(self.listen))
        except OSError as error:
            why = links.why_not_listening(self.listen, error)
            raise PartyError(f"{roster.title(self.rank)} {why}", self.rank) from None
        meeting = Meeting(roster, listener, {**roster.facts(), **facts}, digests)
        cleanup.enter_context(closing(meeting)).wait_for_all(self.join_timeout)
        return meeting


def parse_membership(
    file: File, key: File, listen: str | None, given: Mapping[str, Any]
) -> tuple[Membership, Options]:
    refuse_unknown(given, (*OPTION_NAMES, "join_timeout", "allow_different_programs"))
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() & _NOT_ON_A_ROSTER.keys():
        raise ValueError(_NOT_ON_A_ROSTER[name])
    seconds = given.pop("join_timeout", None)
    different = given.pop("allow_different_programs", False)
    if not isinstance(different, bool):
        raise TypeError(f"allow_different_programs must be True or False, not {different!r}")
    roster = load_roster(file, key)
    for rank, member in enumerate(roster.members):
        if problem := keys.unfit(member.certificate):
            raise ValueError(f"The certificate of {roster.title(rank)} {problem}.")
    options = _parse_options(roster.world_size, given)
    if options.provider and (options.provider == "TTP") != roster.has_dealer:
        raise ValueError(
            f"The roster has a dealer, {roster.members[-1].name}, and the {options.provider} "
            "provider has none. Leave out the provider, or take the dealer off the roster."
            if roster.has_dealer
            else "The roster has no dealer, which the TTP provider needs. Add a [dealer]."
        )
    options = _with_provider(options, roster.has_dealer, "add a [dealer] to the roster")
    address = local_address(roster, listen)
    return Membership(roster, address, _join_timeout(seconds, options), different), options


def parse_cluster(
    rank: int, world_size: int, master_addr: str, master_port: int | str, given: Mapping[str, Any]
) -> tuple[Cluster, Options]:
    refuse_unknown(given, (*OPTION_NAMES, "interface", "join_timeout", "secret"))
    given = dict(given)
    interface, seconds, secret = (
        given.pop(n, None) for n in ("interface", "join_timeout", "secret")
    )
    options = _parse_options(world_size, given)
    if options.transport != "gloo":
        raise ValueError('Parties that start apart talk over TLS; transport="shm" needs launch().')
    # Only on one machine does the native engine get a dealer unasked.
    has_dealer = shape_of(replace(options, engine="crypten")).has_dealer
    if not (is_count(rank) and rank < world_size + has_dealer):
        raise ValueError(
            f"rank must be from 0 to {world_size - 1}, or {world_size} for the dealer of the TTP "
            f"provider, not {rank!r}"
        )
    if not (isinstance(master_addr, str) and master_addr):
        raise ValueError(f"master_addr must be a host name or an address, not {master_addr!r}")
    if not (str(master_port).isdigit() and 0 < int(master_port) < 65536):
        raise ValueError(f"master_port must be from 1 to 65535, not {master_port!r}")
    if not isinstance(secret, str | os.PathLike | None):
        raise TypeError(f"secret must be the path of a file, not {type(secret).__name__}")
    host = master_addr.strip().removeprefix("[").removesuffix("]")  # as IPv6 is often written
    master = Address(host, int(master_port))
    how = 'start one more host with --dealer and pass --provider TTP (provider="TTP")'
    options = _with_provider(options, has_dealer, how)
    seconds = _join_timeout(seconds, options)
    interface = interface or os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    local = addresses.address_of(interface) if interface else None
    common = CommonSecret(secret)
    return Cluster(rank, options.world_size, has_dealer, master, common, local, seconds), options


def _parse_options(world_size: int, given: Mapping[str, Any]) -> Options:
    options = parse_options(world_size, given)
    for mode in ("debug_mode", "validation_mode"):
        if options.crypten_config()["debug"][mode]:
            raise ValueError(f"debug.{mode} is refused between hosts: it opens secrets to all.")
    return options


def _with_provider(options: Options, has_dealer: bool, how_to_get_one: str) -> Options:
    """A config cannot make rank 0 the dealer: CrypTen's own file says TFP."""
    if has_dealer or options.provider:
        return replace(options, provider="TTP" if has_dealer else options.provider)
    if options.world_size == 1:
        return replace(options, provider="TFP")
    if (options.world_size, options.engine) == (2, "native"):
        return replace(options, provider="2PC")
    raise ValueError(
        "This job has no dealer, and only two parties on the native engine can do without (2PC), "
        f"not {options.world_size} on {options.engine!r}. Either {how_to_get_one}; or, if rank 0 "
        'may learn every secret, pass --provider TFP (provider="TFP") on every host.'
    )


def _join_timeout(seconds: Any, options: Options) -> float:
    if seconds is None:
        return min(JOIN_SECONDS, options.timeout or JOIN_SECONDS)
    if not (is_number(seconds) and 0 < seconds < 1e8):
        raise ValueError(f"join_timeout must be seconds above 0, not {seconds!r}")
    return float(seconds)


def local_address(roster: Roster, listen: str | None) -> Address:
    try:
        return roster.own.address if listen is None else parse_address(listen)
    except ValueError as error:
        raise ValueError(f"listen: {error}") from None


def join_job(
    pool: Pool,
    call: tuple[Callable[..., Any], Sequence[Any], dict[str, Any]],
    place: Membership | Cluster,
    options: Options,
    console: Console | None = None,
    *,
    timeline: bool = False,
) -> Outcome:
    """The outcome has this rank's result and, except on the dealer, every party's totals."""
    __tracebackhide__ = True
    rank, world_size = place.rank, options.world_size
    start_fork_server()
    config, facts = options.crypten_config(), agreed_facts(options)
    shipments = {rank: ship_call(*call, [rank], world_size)[0]} if rank < world_size else {}
    with ExitStack() as cleanup:
        cleanup.callback(pool.close)
        if isinstance(place, Cluster):
            hosts, master = place.meet(facts, cleanup), place.master
        else:
            hosts, master = place.meet(facts, call[0], cleanup), place.roster.own.address
        try:
            _connect(pool, hosts, master, place.join_timeout, console or Console())
            outcome = pool.run_shipped(
                shipments, options, config, console, timeline=timeline, hosts=hosts
            )
            hosts.announce_return(outcome.ledgers[0] if shipments else Ledger())
            pool.supervisor.wait_for_hosts(hosts, options.timeout, checks=options.checks)
        except DesyncError:
            raise
        except BaseException as error:
            _share_failure(error, pool, hosts)
            raise
    ledgers = {**hosts.ledgers(), **dict(zip(shipments, outcome.ledgers, strict=True))}
    outcome.ledgers = [ledger for _, ledger in sorted(ledgers.items())]
    return outcome


def _connect(pool: Pool, hosts: Meeting, master: Address, seconds: float, console: Console) -> None:
    """Starts the rank, and lends it the port until it has links with the others."""
    roster = hosts.roster
    place = roster.rank, roster.world_size, roster.has_dealer, "tls", *master, seconds
    seat = RosterSeat(*place, roster=roster, dials=hosts.dialled())
    try:
        pool.seat([seat], [[hosts.listener.fileno()]], hosts, console)
    except PartyTimeout:
        raise PartyTimeout(
            "the parties met, but their second connections did not get through within "
            f"{seconds:g} s. Each pair needs two at a time.",
            roster.rank,
        ) from None
    hosts.mesh.take_port()


def _share_failure(error: BaseException, pool: Pool, hosts: Hosts) -> None:
    """Tells the others what kind of failure it was, or learns from them what broke the link."""
    rank = hosts.rank
    if isinstance(error, PartyTimeout):
        hosts.announce_failure(rank if error.rank is None else error.rank, "timed out")
    elif not pool.failures:
        hosts.announce_failure(rank, f"stopped with {type(error).__name__}")
    elif (first := first_failure(pool.failures)).report.kind == "died":
        hosts.announce_failure(rank, first.report.summary.partition(":\n")[0])
    elif isinstance(first.error, LinkDamaged):
        raise hosts.damaged_link(first.error.peer) from None
    elif first.report.lost_peer is None:
        what = f"raised {type(first.error).__name__}; its host has the details"
        hosts.announce_failure(rank, what)
    else:
        raise hosts.explain_lost_link(first.report.lost_peer) from None
