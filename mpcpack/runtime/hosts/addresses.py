"""Where a host of a cluster listens."""

import ipaddress
import socket

from mpcpack import _system
from mpcpack.runtime.hosts.tls.links import is_loopback_alias
from mpcpack.runtime.hosts.tls.roster import Address


def address_of(interface: str) -> str:
    """IPv4 if it has that. An address that holds on one link only is of no use to the others."""
    names = [name for _, name in socket.if_nameindex()]
    if interface not in names:
        listed = ", ".join(names)
        raise ValueError(f"This host has no network interface {interface!r}, only {listed}.")
    for family in (socket.AF_INET, socket.AF_INET6):
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            for packed, name in _system.interface_addresses(probe):
                address = ipaddress.ip_address(packed)
                if name == interface and not (address.version == 6 and address.is_link_local):
                    return str(address)
    raise ValueError(f"The network interface {interface!r} has no address that others can call.")


def address_towards(master: Address) -> str:
    """This host's address on its route to the master. Raises OSError if there is none yet."""
    found = socket.getaddrinfo(*master, type=socket.SOCK_DGRAM)
    family, kind, _, _, address = min(found, key=lambda one: one[0] != socket.AF_INET)
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # chooses a route and sends nothing
        return str(probe.getsockname()[0])


def on_masters_host(master: Address) -> str:
    """Many systems know their own name as loopback, while the other hosts know it better."""
    local = address_towards(master)
    if is_loopback_alias(master.host, local):
        return "::" if ":" in local else "0.0.0.0"
    return master.host
