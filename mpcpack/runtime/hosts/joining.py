"""Runs one rank of a job whose other ranks are on other hosts."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

from mpcpack.errors import DesyncError, PartyError, PartyTimeout, explaining
from mpcpack.runtime.hosts import addresses
from mpcpack.runtime.hosts.cluster import Cluster
from mpcpack.runtime.hosts.common_secret import CommonSecret
from mpcpack.runtime.hosts.facts import agreed_facts
from mpcpack.runtime.hosts.meeting import Meeting
from mpcpack.runtime.hosts.peers import Hosts
from mpcpack.runtime.hosts.program import ANY_PROGRAM, program_digests
from mpcpack.runtime.hosts.schedulers import JOIN_SECONDS
from mpcpack.runtime.hosts.supervising import HostSupervisor
from mpcpack.runtime.hosts.tls import keys, links
from mpcpack.runtime.hosts.tls.data_links import RosterSeat
from mpcpack.runtime.hosts.tls.roster import Address, Roster, load_roster, parse_address
from mpcpack.runtime.options import OPTION_NAMES, Options, parse_options, refuse_unknown
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.processes.failures import first_failure
from mpcpack.runtime.processes.forking import start_fork_server
from mpcpack.runtime.processes.pool import Outcome, Pool, shape_of
from mpcpack.runtime.shipping.calls import require_callable, ship_call
from mpcpack.wire.conditions import is_count, is_number
from mpcpack.wire.transports.interface import LinkDamaged

File = str | os.PathLike[str]
Call = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]

_NOT_ON_A_ROSTER = {
    "seed": "A seed is refused with a roster: whoever knows it knows every mask.",
    "transport": "A roster's links are TLS, so transport cannot be chosen.",
    "world_size": "The roster gives the world size, so world_size cannot be passed.",
}


@dataclass(frozen=True)
class Membership:
    """One host's place on a roster."""

    rank: int
    master: Address  # there is none, so the rank's variables name its own host
    roster: Roster
    listen: Address
    join_timeout: float
    allow_different_programs: bool

    def meet(self, facts: Mapping[str, object], program: object, cleanup: ExitStack) -> Meeting:
        roster, digests = self.roster, {}
        if self.rank < roster.world_size:
            digests = ANY_PROGRAM if self.allow_different_programs else program_digests(program)
        try:
            listener = cleanup.enter_context(links.listen(self.listen))
        except OSError as error:
            why = links.why_not_listening(self.listen, error)
            raise PartyError(f"{roster.title(self.rank)} {why}", self.rank) from None
        return Meeting(roster, listener, {**roster.facts(), **facts}, digests)


def parse_membership(
    file: File, key: File, listen: str | None, given: Mapping[str, Any]
) -> tuple[Membership, Options]:
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() & _NOT_ON_A_ROSTER.keys():
        raise ValueError(_NOT_ON_A_ROSTER[name])
    different = given.get("allow_different_programs", False)
    if not isinstance(different, bool):
        raise TypeError(f"allow_different_programs must be True or False, not {different!r}")
    roster = load_roster(file, key)
    for rank, member in enumerate(roster.members):
        if problem := keys.unfit(member.certificate):
            raise ValueError(f"The certificate of {roster.title(rank)} {problem}.")
    options, seconds = _parse_options(roster.world_size, given, "allow_different_programs")
    if options.provider and (options.provider == "TTP") != roster.has_dealer:
        raise ValueError(
            f"The roster has a dealer, {roster.members[-1].name}, and the {options.provider} "
            "provider has none. Leave out the provider, or take the dealer off the roster."
            if roster.has_dealer
            else "The roster has no dealer, which the TTP provider needs. Add a [dealer]."
        )
    options = _with_provider(options, roster.has_dealer, "add a [dealer] to the roster")
    local = local_address(roster, listen)
    return Membership(roster.rank, roster.own.address, roster, local, seconds, different), options


def parse_cluster(
    rank: int, world_size: int, master_addr: str, master_port: int | str, given: Mapping[str, Any]
) -> tuple[Cluster, Options]:
    options, seconds = _parse_options(world_size, given, "interface", "secret")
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
    if not isinstance(secret := given.get("secret"), str | os.PathLike | None):
        raise TypeError(f"secret must be the path of a file, not {type(secret).__name__}")
    host = master_addr.strip().removeprefix("[").removesuffix("]")  # as IPv6 is often written
    master = Address(host, int(master_port))
    how = 'start one more host with --dealer and pass --provider TTP (provider="TTP")'
    options = _with_provider(options, has_dealer, how)
    interface = given.get("interface") or os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    local = addresses.address_of(interface) if interface else None
    common = CommonSecret(secret)
    return Cluster(rank, options.world_size, has_dealer, master, common, local, seconds), options


def _parse_options(world_size: int, given: Mapping[str, Any], *own: str) -> tuple[Options, float]:
    """The job's options and the join timeout. The caller reads its `own` options."""
    refuse_unknown(given, (*OPTION_NAMES, "join_timeout", *own))
    options = parse_options(world_size, {n: given[n] for n in OPTION_NAMES if n in given})
    for mode in ("debug_mode", "validation_mode"):
        if options.crypten_config()["debug"][mode]:
            raise ValueError(f"debug.{mode} is refused between hosts: it opens secrets to all.")
    if (seconds := given.get("join_timeout")) is None:
        seconds = min(JOIN_SECONDS, options.timeout or JOIN_SECONDS)
    if not (is_number(seconds) and 0 < seconds < 1e8):
        raise ValueError(f"join_timeout must be seconds above 0, not {seconds!r}")
    return options, float(seconds)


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


def local_address(roster: Roster, listen: str | None) -> Address:
    with explaining("listen: ", ValueError):
        return roster.own.address if listen is None else parse_address(listen)


def own_result(place: Membership | Cluster, options: Options, call: Call) -> Any:
    __tracebackhide__ = True
    if place.rank < options.world_size:
        require_callable(call[0])
    return next(iter(join_job(place, Pool(), call, options, Console()).results), None)


def join_job(
    place: Membership | Cluster, pool: Pool, call: Call, options: Options, console: Console
) -> Outcome:
    """The outcome has this rank's result and, except on the dealer, every party's totals."""
    __tracebackhide__ = True
    rank, size, options = place.rank, options.world_size, replace(options, transport="tls")
    start_fork_server()
    config, facts = options.crypten_config(), agreed_facts(options)
    shipments = {rank: ship_call(*call, [rank], size)[0]} if rank < size else {}
    with closing(pool), ExitStack() as cleanup:
        hosts = cleanup.enter_context(closing(place.meet(facts, call[0], cleanup)))
        hosts.wait_for_all(place.join_timeout)
        try:
            _connect(pool, hosts, place.master, place.join_timeout, console)
            outcome = pool.run_shipped(shipments, options, config, console)
        except DesyncError:
            raise
        except BaseException as error:
            pool.kill()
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
    pool.supervisor = HostSupervisor(hosts)
    try:
        pool.supervisor.seat([seat], [[hosts.listener.fileno()]], console)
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
        hosts.failed(rank if error.rank is None else error.rank, "timed out")
    elif not pool.failures:
        hosts.failed(rank, f"stopped with {type(error).__name__}")
    elif (first := first_failure(pool.failures)).report.kind == "died":
        hosts.failed(rank, first.report.summary.partition(":\n")[0])
    elif isinstance(first.error, LinkDamaged):
        raise hosts.damaged_link(first.error.peer) from None
    elif first.report.lost_peer is None:
        hosts.failed(rank, f"raised {type(first.error).__name__}; its host has the details")
    else:
        raise hosts.explain_lost_link(first.report.lost_peer) from None
