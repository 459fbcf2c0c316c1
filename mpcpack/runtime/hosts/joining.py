"""Runs one rank of a job whose other ranks are on other hosts."""

import os
import secrets
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from mpcpack.errors import DesyncError, PartyError, PartyTimeout
from mpcpack.runtime.hosts import addresses
from mpcpack.runtime.hosts.admission import agreed_facts
from mpcpack.runtime.hosts.peers import SILENCE_SECONDS, Hosts
from mpcpack.runtime.hosts.store_hosts import StoreHosts
from mpcpack.runtime.messages import Introduction, Joined, Seat
from mpcpack.runtime.options import OPTION_NAMES, Options, parse_options, refuse_unknown
from mpcpack.runtime.processes.console import Console
from mpcpack.runtime.processes.failures import first_failure
from mpcpack.runtime.processes.pool import Outcome, Pool, shape_of
from mpcpack.runtime.processes.worker import Worker
from mpcpack.runtime.shipping.calls import Shipment, ship_call
from mpcpack.wire.conditions import is_count, is_number
from mpcpack.wire.cost import Ledger
from mpcpack.wire.transports.tls_session import LinkDamaged

JOIN_SECONDS = 120.0


@dataclass(frozen=True)
class Rendezvous:
    """This party's rank, and how it finds the others."""

    rank: int
    master_addr: str
    master_port: int
    interface: str | None
    join_timeout: float


def parse_place(
    rank: int, world_size: int, master_addr: str, master_port: int | str, given: Mapping[str, Any]
) -> tuple[Rendezvous, Options]:
    refuse_unknown(given, (*OPTION_NAMES, "interface", "join_timeout"))
    given = dict(given)
    interface, join_timeout = given.pop("interface", None), given.pop("join_timeout", None)
    options = parse_options(world_size, given)
    if options.transport != "gloo":
        raise ValueError('Parties that start apart talk over gloo; transport="shm" needs launch().')
    if not (is_count(rank) and rank < world_size + shape_of(options).has_dealer):
        raise ValueError(
            f"rank must be from 0 to {world_size - 1}, or {world_size} for the dealer of the TTP "
            f"provider, not {rank!r}"
        )
    if not (isinstance(master_addr, str) and master_addr):
        raise ValueError(f"master_addr must be a host name or an address, not {master_addr!r}")
    if not (str(master_port).isdigit() and 0 < int(master_port) < 65536):
        raise ValueError(f"master_port must be from 1 to 65535, not {master_port!r}")
    join_timeout = parse_join_timeout(join_timeout, options)
    if interface is not None:
        addresses.check_interface(interface)
    host = master_addr.removeprefix("[").removesuffix("]")  # as an IPv6 address is often written
    return Rendezvous(rank, host, int(master_port), interface, join_timeout), options


def parse_join_timeout(seconds: Any, options: Options) -> float:
    if seconds is None:
        return min(JOIN_SECONDS, options.timeout or JOIN_SECONDS)
    if not (is_number(seconds) and 0 < seconds < 1e8):
        raise ValueError(f"join_timeout must be seconds above 0, not {seconds!r}")
    return seconds


def join_job(
    pool: Pool,
    call: tuple[Callable[..., Any], Sequence[Any], dict[str, Any]],
    place: Rendezvous,
    options: Options,
    console: Console | None = None,
    *,
    timeline: bool = False,
) -> Outcome:
    """The outcome has this rank's result, and every party's totals."""
    __tracebackhide__ = True
    rank, world_size = place.rank, options.world_size
    config = options.crypten_config()
    shipments = {rank: ship_call(*call, [rank], world_size)[0]} if rank < world_size else {}
    with ExitStack() as cleanup:
        relay = _start_relay(place, options, config)
        cleanup.callback(relay.release)
        cleanup.callback(relay.kill_and_wait)
        seat = _take_seat(relay, place, options, config)
        hosts = StoreHosts(relay, world_size, seat.processes)
        connect = partial(_connect, pool, seat, hosts)
        return run_among(hosts, pool, connect, shipments, options, config, console, timeline)


def run_among(
    hosts: Hosts,
    pool: Pool,
    connect: Callable[[], None],
    shipments: dict[int, Shipment],
    options: Options,
    config: dict[str, Any],
    console: Console | None,
    timeline: bool,
) -> Outcome:
    """Runs the job once the hosts have met. `connect` starts the rank, and links it to the rest."""
    __tracebackhide__ = True
    with ExitStack() as cleanup:
        cleanup.callback(pool.close)
        cleanup.callback(hosts.leave)
        try:
            connect()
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


def _start_relay(place: Rendezvous, options: Options, config: dict[str, Any]) -> Worker:
    entry = {
        "rank": place.rank,
        "id": secrets.token_hex(8),
        "host": socket.gethostname(),
        "facts": agreed_facts(options, config),
    }
    shape = shape_of(options, config)
    address = place.master_addr, place.master_port
    # Under torchrun its agent already serves a store at the master address.
    by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and (
        os.environ.get("MASTER_PORT") == str(place.master_port)
    )
    with ExitStack() as cleanup:
        shared = []
        if place.rank == 0 and not by_torchrun:
            shared.append(cleanup.enter_context(addresses.listen_as_master(*address)).fileno())
        relay = Worker(place.rank, "relay", shared)
    processes = shape.world_size + shape.has_dealer
    relay.channel.send(Introduction(entry, processes, *address, place.join_timeout))
    return relay


def _take_seat(relay: Worker, place: Rendezvous, options: Options, config: dict[str, Any]) -> Seat:
    address = place.master_addr, place.master_port
    try:
        relay.channel.receive()
        # The relay keeps to the join timeout itself, unless the master falls silent on it.
        if not relay.channel.readable(place.join_timeout + SILENCE_SECONDS / 2):
            raise PartyTimeout("unreachable master: {}:{} does not answer".format(*address), 0)
        answer: Joined | PartyError = relay.channel.receive()[0]
    except EOFError:
        relay.kill_and_wait()
        reason = relay.start_failure or "does another program answer at {}:{}?".format(*address)
        raise PartyError(f"rank {place.rank} could not join: {reason}", place.rank) from None
    if isinstance(answer, PartyError):
        raise answer
    interface = (
        place.interface
        or os.environ.get("GLOO_SOCKET_IFNAME")
        or addresses.interface_towards(*address)
    )
    shape = shape_of(options, config)
    return Seat(place.rank, *shape, *address, interface, False, place.join_timeout, answer.prefix)


def _connect(pool: Pool, seat: Seat, hosts: Hosts) -> None:
    started = time.monotonic()
    try:
        pool.seat([seat], [[]], hosts)
    except PartyTimeout:
        raise PartyTimeout(
            f"the parties met, but could not connect to each other within "
            f"{time.monotonic() - started:.0f} s on interface {seat.interface}. Each must reach "
            "every other on any TCP port; check the firewall, or choose another interface.",
            seat.rank,
        ) from None


def _share_failure(error: BaseException, pool: Pool, hosts: Hosts) -> None:
    """Tells the others what kind of failure it was, or learns from them what broke the link."""
    rank = hosts.rank
    if not pool.failures:
        what = (
            "timed out"
            if isinstance(error, PartyTimeout)
            else f"stopped with {type(error).__name__}"
        )
        hosts.announce_failure(rank, what)
        return
    first = first_failure(pool.failures)
    if first.report.kind == "died":
        hosts.announce_failure(rank, first.report.summary.partition(":\n")[0])
    elif isinstance(first.error, LinkDamaged):
        raise hosts.damaged_link(first.error.peer) from None
    elif first.report.lost_peer is None:
        hosts.announce_failure(
            rank, f"raised {type(first.error).__name__}; its host has the details"
        )
    else:
        raise hosts.explain_lost_link(first.report.lost_peer) from None
