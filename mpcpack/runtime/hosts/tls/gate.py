"""Makes one link with each peer, and turns everyone else away.

Both ends of a pair dial, so it is enough that one can reach the other. After the handshake each
sends a hello. The end with the lower certificate then picks the first connection that got so far.

No connection waits for another. Those still to prove themselves are limited in number and time,
and a newcomer displaces an old one from the busiest source, a silent one first.
"""

import asyncio
import itertools
import json
import secrets
import socket
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import Any

from mpcpack.runtime.hosts.tls import links
from mpcpack.runtime.hosts.tls.links import Link, Refused, is_damage, tls_context
from mpcpack.runtime.hosts.tls.roster import Address, Roster, log
from mpcpack.wire.transports.interface import LinkDamaged

PROTOCOL = 2
CONTROL, DATA, ENQUIRY = "control", "data", "enquiry"  # an enquiry ends after the hellos
HANDSHAKE_SECONDS = 10.0
MOST_UNPROVEN = 256
_CONNECT_SECONDS = 3.0
_REDIAL_SECONDS = 0.25
_IDLE_SECONDS = 0.02  # once all have come, strangers get little of the processor
_LOGGED_EACH = 5
_FAILURES = (OSError, EOFError, Refused)


class Gate:
    def __init__(
        self,
        roster: Roster,
        purpose: str,
        facts: Mapping[str, Any],
        on_change: Callable[[], object],
        for_parties: Mapping[str, Any] | None = None,
    ) -> None:
        self.facts, self._for_parties = facts, for_parties or {}
        self.addresses = [member.address for member in roster.members]  # port 0 if not yet known
        self.distrusted: set[str] = set()  # a few hosts that had another secret
        self.links: dict[int, Link] = {}
        self.hellos: dict[int, dict[str, Any]] = {}  # the last of each peer, whatever it came for
        self.problems: dict[int, str] = {}  # why the last call to each peer failed
        self.reached: set[int] = set()  # those at whose address something took a call
        self.damage: LinkDamaged | None = None
        self._roster, self._on_change = roster, on_change
        identity = secrets.token_hex(8)
        self._hello = {"protocol": PROTOCOL, "purpose": purpose, "id": identity}
        self._context = tls_context(roster, roster.peers, as_server=True)
        self._tasks: set[asyncio.Task[None]] = set()
        self._unproven: dict[Link, tuple[Address, asyncio.Task[None]]] = {}
        self._refusals: Counter[str] = Counter()

    def start(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Runs `work` until the gate closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def dial(self, peers: Iterable[int], seconds: float | None = None) -> None:
        """Calls each of the peers whenever there is no link with it."""
        for peer in peers:
            self.start(self._keep_dialling(peer, seconds or HANDSHAKE_SECONDS))

    def retire(self) -> None:
        """Whoever calls from now on is a peer's next job, which will call again."""
        self._hello = {**self._hello, "purpose": ENQUIRY}

    async def accept(self, listener: socket.socket) -> None:
        while True:
            complete = len(self.links) == len(self._roster.peers)
            await asyncio.sleep(_IDLE_SECONDS if complete else 0)
            try:
                connection, source = listener.accept()
            except BlockingIOError:
                await _readable(listener)  # asyncio's own accept loses a connection if cancelled
                continue
            except OSError:  # out of descriptors, or the caller has gone again
                self._displace()
                await asyncio.sleep(_IDLE_SECONDS)
                continue
            if len(self._unproven) >= MOST_UNPROVEN:
                self._displace()
            try:
                connection.setblocking(False)
                link = Link(connection, self._context, dialled=False)
            except OSError:
                connection.close()
                continue
            self._unproven[link] = Address(*source[:2]), self.start(self._answer(link))

    async def close(self) -> None:
        """Ends all but the links that were made."""
        unproven = list(self._unproven)
        for link in unproven:
            self._turn_away(link, "it had not finished the handshake")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for link in unproven:
            link.close()
        for reason, count in self._refusals.items():
            if count > _LOGGED_EACH:
                log.warning("mpcpack: turned away %d connections in all: %s", count, reason)

    def _displace(self) -> None:
        sources = Counter(source.host for source, _ in self._unproven.values())
        if sources:
            busiest = sources.most_common(1)[0][0]
            theirs = [link for link, (at, _) in self._unproven.items() if at.host == busiest]
            # The newest are silent only because they have not been read yet.
            link = min(theirs[: len(theirs) // 2 + 1], key=lambda link: link.has_spoken)
            self._unproven[link][1].cancel()
            self._turn_away(link, "too many connections had not finished the handshake")

    def _turn_away(self, link: Link, reason: str) -> None:
        source, _ = self._unproven.pop(link)
        count = self._refusals[reason] = self._refusals[reason] + 1
        if count <= _LOGGED_EACH:
            log.warning("mpcpack: turned away %s: %s", source, reason)
        elif str(count).rstrip("0") == "1":  # at each power of ten, so a flood fills no disk
            log.warning("mpcpack: turned away %d connections so far: %s", count, reason)

    async def _answer(self, link: Link) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await self._admit(link, self._roster.peers)
        except _FAILURES as error:
            if link in self._unproven:
                self._turn_away(link, self._explain(error, self._unproven[link][0]))
        finally:
            self._unproven.pop(link, None)
            self._close_unless_kept(link)

    async def _keep_dialling(self, peer: int, seconds: float) -> None:
        context = tls_context(self._roster, [peer], as_server=False)
        for attempt in itertools.count():
            if peer not in self.links and self.addresses[peer].port:
                link = None
                try:
                    link = Link(await self._connect(peer, attempt), context, dialled=True)
                    self.reached.add(peer)
                    async with asyncio.timeout(seconds):
                        await self._admit(link, [peer])
                except _FAILURES as error:
                    reason = self._explain(error, self.addresses[peer])
                    self._note_problem(peer, reason, worth_a_line=link is not None)
                finally:
                    if link is not None:
                        self._close_unless_kept(link)
            await asyncio.sleep(_REDIAL_SECONDS if self.addresses[peer].port else _IDLE_SECONDS)

    async def _connect(self, peer: int, attempt: int) -> socket.socket:
        loop = asyncio.get_running_loop()
        found = await loop.getaddrinfo(*self.addresses[peer], type=socket.SOCK_STREAM)
        family, _, _, _, address = found[attempt % len(found)]
        connection = socket.socket(family)
        try:
            connection.setblocking(False)
            async with asyncio.timeout(_CONNECT_SECONDS):
                await loop.sock_connect(connection, address)
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise Refused("it does not answer; a firewall may be in the way") from None
            raise
        return connection

    def _explain(self, error: BaseException, other: Address) -> str:
        if not (self._roster.secret_file and links.is_distrust(error)):
            return links.explain(error)
        if len(self.distrusted) < _LOGGED_EACH:
            self.distrusted.add(other.host)
        return links.other_secret(self._roster.secret_file)

    def _note_problem(self, peer: int, reason: str, *, worth_a_line: bool) -> None:
        is_news = peer not in self.links and reason != self.problems.get(peer)
        if worth_a_line and is_news and self._hello["purpose"] != ENQUIRY:
            title = self._roster.title(peer)
            log.warning("mpcpack: no link with %s at %s: %s", title, self.addresses[peer], reason)
        self.problems[peer] = reason

    def _close_unless_kept(self, link: Link) -> None:
        if link not in self.links.values():
            link.close()

    async def _admit(self, link: Link, expected: list[int]) -> None:
        certificate, members = await link.shake_hands(), self._roster.members
        # Trust alone is not enough: a listed certificate may be one that can sign others.
        peer = next((rank for rank in expected if members[rank].certificate == certificate), None)
        if peer is None:
            raise Refused("its certificate is not the one in the roster")
        try:
            if await self._greet(link, peer) and await self._choose(link, peer):
                self.links[peer] = link
        except OSError as error:
            if not is_damage(error):
                raise
            self.damage = LinkDamaged(peer)
        self._unproven.pop(link, None)
        self._on_change()

    async def _greet(self, link: Link, peer: int) -> bool:
        """Swaps hellos, and says whether both ends have come for a link of the same kind."""
        own = self._hello
        joined = self.links[peer].hello.get("id") if peer in self.links else None
        facts = {**self.facts, **(self._for_parties if peer < self._roster.world_size else {})}
        await link.send(json.dumps({**own, "facts": facts, "joined": joined}).encode())
        hello = link.hello = await link.receive() or {}
        if hello.get("protocol") != PROTOCOL or not isinstance(hello.get("facts"), dict):
            raise Refused("it runs a release of mpcpack that joins in another way")
        self.hellos[peer] = hello
        if own["purpose"] == ENQUIRY or hello.get("purpose") != own["purpose"]:
            self.problems[peer] = "it answered, but not to join this job"
            return False
        if joined not in (None, hello.get("id")):
            raise Refused(f"{self._roster.title(peer)} has joined already, and was started twice")
        if hello.get("joined") not in (None, own["id"]):
            raise Refused(
                "another process has joined it with this key; was this one started twice?"
            )
        return True

    async def _choose(self, link: Link, peer: int) -> bool:
        if self._roster.own.certificate > self._roster.members[peer].certificate:
            try:
                await link.receive()
            except (EOFError, ConnectionResetError):
                return False  # it chose another
            return peer not in self.links
        if peer in self.links:
            return False
        await link.send()  # four bytes after the hello never wait, so no other is chosen meanwhile
        return True


async def _readable(listener: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(listener)
