"""A connection to one member of the roster: its handshake, and notes in JSON."""

import asyncio
import errno
import json
import os
import socket
import ssl
import struct
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from mpcpack.runtime.hosts.tls import keys
from mpcpack.runtime.hosts.tls.roster import Address, Roster, log
from mpcpack.wire.transports.tls_session import Session

MOST_NOTE_BYTES = 8 << 20
SLOW_HANDSHAKE = "it did not finish the handshake in time"
_UNKNOWN_SIGNER = (18, 19, 20, 21)  # among OpenSSL's X509_V_ERR codes
_LENGTH = struct.Struct("<I")
_READ_BYTES = 1 << 16
_KEEPALIVE_SECONDS = 30  # routers forget a connection that is idle while a party computes


class Refused(Exception):
    """The other end is not who it should be, or does not speak as it should."""


def listen(address: Address) -> socket.socket:
    """Binds the first of the name's addresses that this host has. Callers try them in turn."""
    found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    while True:
        family, _, _, _, local = found.pop(0)
        try:
            listener = socket.create_server(
                local, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address.host == "::"
            )
        except OSError as error:
            if not found or error.errno == errno.EADDRINUSE:
                raise
        else:
            listener.setblocking(False)
            _warn_of_loopback(address, str(local[0]))
            return listener


def is_loopback_alias(name: str, resolved: str) -> bool:
    """Many systems resolve their own name to loopback."""
    is_number = ":" in name or name.replace(".", "").isdigit()
    return ip_address(resolved).is_loopback and not is_number and name != "localhost"


def _warn_of_loopback(address: Address, bound: str) -> None:
    if is_loopback_alias(address.host, bound):
        log.warning(
            "mpcpack: %s is %s here, where no other host can call it. Pass --listen 0.0.0.0:%d.",
            *(address.host, bound, address.port),
        )


def why_not_listening(address: Address, error: OSError) -> str:
    hint = f"Behind NAT, give the local address, as in --listen 0.0.0.0:{address.port}."
    if error.errno == errno.EADDRINUSE:
        hint = "Is this party running already?"
    return f"cannot listen at {address}: {explain(error)}. {hint}"


def tls_context(roster: Roster, trusted: Iterable[int], *, as_server: bool) -> ssl.SSLContext:
    """TLS 1.3 that shows this host's certificate, and trusts those of some ranks and no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if as_server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False  # the certificate itself is compared, which says more
    context.verify_mode = ssl.CERT_REQUIRED
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # whoever signed it
    if as_server:
        context.num_tickets = 0
    keys.present(context, roster.key, roster.own.certificate)
    for rank in trusted:
        context.load_verify_locations(cadata=roster.members[rank].certificate)
    return context


class Link:
    def __init__(self, connection: socket.socket, context: ssl.SSLContext, dialled: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_SECONDS)
        self.session = Session(connection, context)
        self.dialled = dialled
        self.has_spoken = False
        self.hello: dict[str, Any] = {}
        self._loop = asyncio.get_running_loop()

    async def shake_hands(self) -> bytes:
        """Returns the certificate whose key the other end has proved to hold."""
        while True:
            certificate = self.session.shake_hands()
            await self._loop.sock_sendall(self.session.socket, self.session.encrypt())
            if certificate is not None:
                return certificate
            await self._take_more()

    async def send(self, note: bytes = b"") -> None:
        data = self.session.encrypt(_LENGTH.pack(len(note)) + note)
        await self._loop.sock_sendall(self.session.socket, data)

    async def receive(self) -> dict[str, Any] | None:
        """The next note, or None for an empty one."""
        (size,) = _LENGTH.unpack(await self._read(_LENGTH.size))
        if size > MOST_NOTE_BYTES:
            raise Refused(f"it sent a note of {size:,} bytes, above the limit")
        if not size:
            return None
        text = await self._read(size)
        with suppress(ValueError, RecursionError):
            if isinstance(note := json.loads(text), dict):
                return note
        raise Refused("it sent a malformed note")

    def close(self, after: object = None) -> None:
        with suppress(OSError):
            if alert := self.session.encrypt():  # tells the other end why
                self.session.socket.send(alert)
        self.session.socket.close()

    async def _read(self, size: int) -> bytearray:
        content = bytearray(size)
        rest = memoryview(content)
        while rest := rest[self.session.decrypt_into(rest) :]:
            await self._take_more()
        return content

    async def _take_more(self) -> None:
        await asyncio.sleep(0)  # a peer that never pauses must not keep the loop to itself
        self.session.feed(await self._loop.sock_recv(self.session.socket, _READ_BYTES))
        self.has_spoken = True


def is_damage(error: BaseException) -> bool:
    """For an error after the handshake, when a client may still hear that it was not accepted."""
    return isinstance(error, ssl.SSLError) and not _is_rejection(error)


def _is_rejection(error: ssl.SSLError) -> bool:
    reason = error.reason or ""
    return "ALERT" in reason and ("CERTIFICATE" in reason or "UNKNOWN_CA" in reason)


def is_distrust(error: BaseException) -> bool:
    """Whether either end did not know the other's certificate."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return error.verify_code in _UNKNOWN_SIGNER
    return isinstance(error, ssl.SSLError) and _is_rejection(error)


def other_secret(file: Path) -> str:
    return f"it has another secret. If it belongs to this job, copy {file} to it"


def explain(error: BaseException) -> str:
    """Why a connection came to nothing, in words that hold nothing of the other end's choosing."""
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in _UNKNOWN_SIGNER:
            return "its certificate is not the one in the roster"
        return f"TLS refuses what it showed: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        reason = (error.reason or "").lower().replace("_", " ")
        if _is_rejection(error):
            return f"it does not accept this host's certificate ({reason}); compare the rosters"
        if "did not return a certificate" in reason:
            return "it showed no certificate"
        return f"the TLS 1.3 handshake failed ({reason})"
    if isinstance(error, TimeoutError):
        return SLOW_HANDSHAKE
    if isinstance(error, EOFError | ConnectionResetError | BrokenPipeError):
        return "it closed the connection"
    if isinstance(error, socket.gaierror):
        return f"the host name cannot be resolved ({error.strerror})"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error)
