"""The control links of one host: its state goes to every peer, and theirs come back.

They run in a thread of the caller, so heartbeats go on whatever the rank or the supervisor does.
"""

import asyncio
import json
import socket
import threading
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mpcpack.runtime.hosts.tls.gate import CONTROL, Gate
from mpcpack.runtime.hosts.tls.links import Link, Refused, is_damage
from mpcpack.runtime.hosts.tls.roster import Roster
from mpcpack.wire.transports.interface import LinkDamaged

SILENCE_SECONDS = 10.0
_BEAT_SECONDS = 0.5
_PARTING_SECONDS = 1.5


@dataclass
class Peer:
    link: Link
    state: dict[str, Any] = field(default_factory=dict)
    ended: BaseException | None = None  # what ended the link; a TimeoutError for silence
    wake: asyncio.Event = field(default_factory=asyncio.Event)  # for the task that sends to it


class Mesh:
    """Its methods are for the caller's thread, and its coroutines for its own."""

    def __init__(
        self,
        roster: Roster,
        listener: socket.socket | None,
        facts: Mapping[str, Any],
        purpose: str = CONTROL,
        *,
        dial: list[int] | None = None,
        for_parties: Mapping[str, Any] | None = None,
    ) -> None:
        self.peers: dict[int, Peer] = {}
        self.gate = Gate(roster, purpose, facts, self._follow_new_links, for_parties)
        self._roster, self._listener = roster, listener
        self._begun = self._closing = False
        self._states = b"", b""  # for the parties, and for the dealer
        self._news = threading.Event()
        self._followers: list[asyncio.Task[None]] = []
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._accept(roster.peers if dial is None else dial))

    def post(self, for_parties: Mapping[str, Any], for_dealer: Mapping[str, Any]) -> None:
        states = json.dumps(for_parties).encode(), json.dumps(for_dealer).encode()
        if states != self._states:
            self._states = states
            self._loop.call_soon_threadsafe(self._wake_senders)

    def wait_for_news(self, seconds: float) -> None:
        self._news.wait(seconds)
        self._news.clear()

    def begin(self) -> None:
        """From here on no link is made anew, and the port is the rank's until `take_port`."""
        self._call(self._begin())

    def take_port(self) -> None:
        self._call(self._accept([]))

    def close(self) -> None:
        """Gives the peers a moment to take the last state."""
        try:
            self._call(self._close())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _accept(self, dial: list[int]) -> None:
        if self._listener is not None:
            self._accepting = self.gate.start(self.gate.accept(self._listener))
        self.gate.dial(dial)

    async def _begin(self) -> None:
        self._begun = True
        self._accepting.cancel()
        await asyncio.wait([self._accepting])

    async def _close(self) -> None:
        self._closing = True
        self._wake_senders()
        if self._followers:
            await asyncio.wait(self._followers, timeout=_PARTING_SECONDS)
        await self.gate.close()

    def _wake_senders(self) -> None:
        for peer in self.peers.values():
            peer.wake.set()

    def _follow_new_links(self) -> None:
        for rank, link in self.gate.links.items():
            if rank not in self.peers or self.peers[rank].link is not link:
                self.peers = {**self.peers, rank: Peer(link)}
                self._followers.append(self.gate.start(self._follow(rank, self.peers[rank])))
                # Not in the task's own `finally`, which an early or second cancellation skips.
                self._followers[-1].add_done_callback(link.close)
        self._news.set()

    async def _follow(self, rank: int, peer: Peer) -> None:
        sender = self.gate.start(self._send_states(peer, rank == self._roster.world_size))
        try:
            while True:
                async with asyncio.timeout(SILENCE_SECONDS):
                    state = await peer.link.receive()
                if state is not None:
                    peer.state = state
                    self._news.set()
                await asyncio.sleep(0)
        except (OSError, EOFError, Refused) as error:
            peer.ended = LinkDamaged(rank) if is_damage(error) else error
            if not self._begun:  # it may come again
                del self.gate.links[rank]
            self._news.set()
        finally:
            sender.cancel()
            await asyncio.wait([sender])

    async def _send_states(self, peer: Peer, to_dealer: bool) -> None:
        """The dealer's heartbeats keep their own time: not even when a count changed is told."""
        sent, beat = b"", 0.0
        with suppress(OSError):  # the reader finds out why
            while not (self._closing and sent == self._states[to_dealer]):
                peer.wake.clear()
                state = self._states[to_dealer]
                if state != sent or self._loop.time() >= beat:
                    await peer.link.send(b"" if state == sent else state)
                    sent, beat = state, self._loop.time() + _BEAT_SECONDS
                if not self._closing:
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(beat):
                            await peer.wake.wait()
            # Closing with unread heartbeats would reset the connection, and could lose that state.
            peer.link.session.socket.shutdown(socket.SHUT_WR)
