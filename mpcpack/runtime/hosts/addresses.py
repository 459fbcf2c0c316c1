"""Where a party listens, and through which network interface it reaches the others."""

import errno
import os
import socket
from contextlib import suppress
from typing import Any

from mpcpack import _system
from mpcpack.errors import PartyError


def listen_as_master(host: str, port: int) -> socket.socket:
    """TCPStore would listen on every interface, so it is handed a socket bound to this one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        hint = "Rank 0 must run on the host that has the master address."
        if error.errno == errno.EADDRINUSE:
            hint = "Is this a duplicate rank 0? If not, choose another master port."
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise PartyError(f"rank 0 cannot listen at {host}:{port} ({reason}). {hint}", 0) from None


def check_interface(name: str) -> None:
    names = [name for _, name in socket.if_nameindex()]
    if name not in names:
        raise ValueError(f"This host has no network interface {name!r}, only {', '.join(names)}.")


def interface_towards(host: str, port: int) -> str | None:
    """The interface of the route to the master. Gloo's own guess is often loopback."""
    found: list[Any] = []
    with suppress(OSError):
        found = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    for family, kind, _, _, address in sorted(found, key=lambda one: one[0] != socket.AF_INET):
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(address)  # chooses a route and sends nothing
            own = socket.inet_pton(family, probe.getsockname()[0].partition("%")[0])
            return dict(_system.interface_addresses(probe)).get(own)
    return None
