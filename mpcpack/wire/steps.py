"""The one point that every message between parties passes: one call on the communicator is a step.

A step is checked, counted, delayed, damaged and recorded here, whichever transport carries it.
"""

import os
import signal
import struct
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from xxhash import xxh64_intdigest, xxh128_digest

from mpcpack._scopes import holding
from mpcpack.compat.fast.config import setting
from mpcpack.wire.allowance import Oversize
from mpcpack.wire.checks import equality, fingerprints
from mpcpack.wire.checks.status import Progress, Report, Step
from mpcpack.wire.conditions import Fault, StepOptions
from mpcpack.wire.cost import Ledger
from mpcpack.wire.mailbox import COLLECTIVE, DIRECT, SERVICE, Mailbox
from mpcpack.wire.records import Event, Span
from mpcpack.wire.sites import UNKNOWN_SITE, Site, current_layer, user_site
from mpcpack.wire.tensors import from_bytes, to_bytes
from mpcpack.wire.transports.interface import Bytes

_KEPT_STEPS = 1024
_SUBJECT = struct.Struct("<QQq")
_DIRECT_HEADER = struct.Struct("<cQ")  # lane, the sender's step; what is expected follows
_NO_SUBJECT = 0, 0, 0

_current: "Steps | None" = None


class OutOfStep(BaseException):
    """Ends a rank's job for its supervisor to explain. `except Exception` must not swallow it."""


class Steps:
    """One rank's steps in one job."""

    def __init__(self, mailbox: Mailbox, rank: int, world_size: int, settings: StepOptions) -> None:
        make_current(self)
        self.mailbox = mailbox
        self.rank = rank
        self.world_size = world_size
        self.ledger = Ledger()
        self.transcript: list[Event] | None = [] if settings.record else None
        self.timeline: list[Span] | None = [] if settings.timeline else None
        self.pending_faults = [fault for fault in settings.faults if fault.rank == rank]
        self.others = [peer for peer in range(world_size) if peer != rank]
        self.between_hosts = settings.agreed_provider is not None
        self.on_the_record = True
        self.is_setup = False
        self.out_of_step = False
        self.finished = False
        self.seconds = 0.0
        self.wake_dealer: Callable[[], None] | None = None  # until the first request
        self._checks = settings.checks
        self._provider = settings.agreed_provider
        self._network = settings.network
        self._overslept = 0.0
        self._ordered_at: int | None = None
        self._dealt_by = 0.0  # when the dealer's answer would have crossed the pretended network
        self._number = 0
        self._direct_messages: Counter[tuple[str, int]] = Counter()
        self._history = (0, 0)  # how many collective steps, and their digest; one atomic value
        self._recent: deque[tuple[Any, ...]] = deque(maxlen=_KEPT_STEPS)
        self._mismatch: tuple[int, int] | None = None
        self._dropped: int | None = None
        self._untested = b""  # between hosts: a digest of the fingerprints not yet compared
        self._unequal = False
        self._site = UNKNOWN_SITE
        self._started = 0.0

    def collective(
        self,
        label: str,
        outgoing: Mapping[int, Sequence[Bytes]],
        sources: Sequence[int],
        size: int,
        likes: Sequence[torch.Tensor] = (),
    ) -> list[Bytes]:
        """A step of all ranks: each with all the others, or one with them. Returns the bodies.

        Every message has `size` bytes, in parts that are shaped as `likes`.
        """
        self._begin()
        header = self._checked_header(label) if self._checks else COLLECTIVE
        self._send(header, outgoing, size, likes)
        bodies = [self._take(peer, header, size) for peer in sources]
        for peer in outgoing:
            self.mailbox.settle(peer)
        messages = len(self.others) * (self.world_size if outgoing and sources else 1)
        self._end(label, size, len(outgoing), len(sources), messages)
        return bodies

    def finish(self) -> None:
        """Between hosts, fingerprints that no opening has compared are compared at the end."""
        if self.between_hosts and self._checks:
            self._begin()
            self._untested += b"end"
            self._checked_header("returned")

    def send(
        self, label: str, content: str, peer: int, tensor: torch.Tensor, *, wait: bool
    ) -> None:
        part = to_bytes(tensor)
        self._begin_direct(label)
        header = _DIRECT_HEADER.pack(DIRECT, self._number) + self._numbered(content, "to", peer)
        self._send(header, {peer: [part]}, len(part), [tensor])
        if wait:
            self.mailbox.settle(peer)
        self._end(label, len(part), 1, 0, 1)

    def receive(self, label: str, content: str, peers: list[int], size: int) -> tuple[int, Bytes]:
        """Takes the next direct message from any of `peers`."""
        self._begin_direct(label)
        peer = peers[0] if len(peers) == 1 else self.mailbox.first_sender(peers, DIRECT)
        try:
            header, body = self.mailbox.receive(peer, DIRECT, size)
        except Oversize as refused:
            if refused.header.startswith(DIRECT):
                self._check_direct(refused.header, content, peer)
            raise
        self._check_direct(header, content, peer)
        self._end(label, len(body), 0, 1, 1)
        return peer, body

    def order_from_dealer(self, request: Bytes, kind: bytes = b"") -> None:
        """Rank 0 asks for correlated randomness. It may take other steps before it collects."""
        if self.wake_dealer is not None:
            self.wake_dealer()
            self.wake_dealer = None
        self.mailbox.settle(self.world_size)
        self.mailbox.send(self.world_size, SERVICE + kind, [request])
        if self.on_the_record:
            self.ledger.dealer_requests += 1
            self.ledger.dealer_bytes += len(request)
            self._ordered_at = self.ledger.rounds
            if self._network is not None:
                self._dealt_by = time.perf_counter() + self._network.seconds(2, len(request))

    def collect_from_dealer(self, most_bytes: int) -> tuple[bytes, Bytes]:
        """The header and body of the dealer's next message."""
        started = time.perf_counter()
        self.mailbox.settle(self.world_size)
        header, body = self.mailbox.receive(self.world_size, SERVICE, most_bytes)
        if not self.on_the_record:
            return header[1:], body
        self._site = user_site()
        self.ledger.dealer_bytes += len(body)
        if self._ordered_at is not None:  # the rounds since the order hid part of its round trip
            self.ledger.dealer_rounds += max(2 - (self.ledger.rounds - self._ordered_at), 0)
            self._ordered_at = None
        if self._network is not None:
            self._dealt_by += self._network.seconds(0, len(body))
            time.sleep(max(self._dealt_by - time.perf_counter(), 0))
        if self.transcript is not None and not len(body) % 8:
            self.note("received", "dealer", self.world_size, torch.from_numpy(body.view(np.int64)))
        self._note_span("dealer", len(body), started)
        return header[1:], body

    def note(
        self, kind: str, op: str, source: int | None, value: Any, site: Site | None = None
    ) -> None:
        if self.transcript is not None and self.on_the_record:
            copy = value.detach().clone()
            self.transcript.append(Event(self._number, kind, op, source, site or self._site, copy))

    def progress(self) -> Progress:
        # Read by another thread. The wait comes first: counts that are newer than it are safe.
        finished, waiting, mailbox = self.finished, self.mailbox.waiting, self.mailbox
        counts = tuple(mailbox.sent), tuple(mailbox.received), tuple(mailbox.unread())
        return Progress(finished, waiting, *counts, *self._history)

    def report(self) -> Report:
        steps = tuple(Step(*step) for step in self._recent.copy())
        failure = self._mismatch, self._dropped, self._unequal
        return Report(self.progress(), steps, fingerprints.recent_operands(), *failure)

    def _checked_header(self, label: str) -> bytes:
        """A peer could try values against a fingerprint, so between hosts no header holds one.

        There they are put to an equality test, before the first message that has no mask.
        """
        given, provider = fingerprints.subject(), setting("mpc", "provider")
        subject = given or _NO_SUBJECT
        if self.between_hosts and given:
            self._untested = xxh128_digest(self._untested + _SUBJECT.pack(*given))
            subject = 0, 0, given[2]
        count, history = self._history
        described = _SUBJECT.pack(*subject) + (provider + label).encode()
        self._history = count, history = count + 1, xxh64_intdigest(described, history)
        self._recent.append((self._number, count, label, self._site, provider, *subject))
        header = COLLECTIVE + history.to_bytes(8, "little")
        if self._untested and not fingerprints.is_masked():
            swap = partial(self._swap, header + b"?")
            self._unequal = not equality.all_equal(self._untested, self.rank, self.others, swap)
            self._untested = b""
            if self._unequal:
                self._stop()
        return header

    def _swap(self, header: bytes, notes: dict[int, bytes]) -> dict[int, bytes]:
        if notes and self.on_the_record:
            self.ledger.check_rounds += 1
            self._delay(0)
        for peer, note in notes.items():
            self.mailbox.send(peer, header, [np.frombuffer(bytearray(note), np.uint8)])
        return {peer: self._take(peer, header, len(note)).tobytes() for peer, note in notes.items()}

    def _take(self, peer: int, header: bytes, size: int) -> Bytes:
        try:
            theirs, body = self.mailbox.receive(peer, COLLECTIVE, size)
        except Oversize as refused:
            if refused.header.startswith(COLLECTIVE) and refused.header != header:
                self._stop()
            raise
        if theirs != header:
            self._stop()
        return body

    def _refuse_unsafe_settings(self) -> None:
        if setting("debug", "debug_mode"):
            refuse_between_hosts("cfg.debug.debug_mode", "it opens secrets to every party")
        if self._provider and (provider := setting("mpc", "provider")) != self._provider:
            raise RuntimeError(
                f"The program changed the provider to {provider!r}, but the hosts agreed on "
                f"{self._provider!r}. Under TFP rank 0 can learn every secret. Leave "
                "cfg.mpc.provider alone, and choose with --provider on every host."
            )

    def _begin(self) -> None:
        if self.out_of_step:
            self._stop()
        if self.between_hosts:
            self._refuse_unsafe_settings()
        self._site = user_site()
        self._number = self.ledger.rounds + self.ledger.setup_rounds + 1
        if not self.on_the_record:
            return
        self._started = time.perf_counter()
        if self.pending_faults:
            if self._due("kill"):
                os.kill(os.getpid(), signal.SIGKILL)
            if stall := self._due("stall"):
                threading.Event().wait(stall.seconds)

    def _begin_direct(self, label: str) -> None:
        self._begin()
        if self._checks:
            self._recent.append((self._number, 0, label, self._site))

    def _check_direct(self, header: bytes, content: str, peer: int) -> None:
        if self._checks and header[_DIRECT_HEADER.size :] != self._numbered(content, "from", peer):
            self._mismatch = peer, _DIRECT_HEADER.unpack_from(header)[1]
            self._stop()

    def _numbered(self, content: str, direction: str, peer: int) -> bytes:
        """With its number in it, a message cannot pass for a lost one of the same shape."""
        self._direct_messages[direction, peer] += 1
        return f"{self._direct_messages[direction, peer]} {content}".encode()

    def _send(
        self,
        header: bytes,
        outgoing: Mapping[int, Sequence[Bytes]],
        size: int,
        likes: Sequence[torch.Tensor],
    ) -> None:
        fault = None
        if outgoing and self.on_the_record and (self._network or self.pending_faults):
            self._delay(size)
            if self._due("drop"):
                self._dropped = self._dropped or self._number
                return
            fault = self._due("corrupt") if size else None
        for peer, parts in outgoing.items():
            self.mailbox.send(peer, header, _corrupted(parts, likes, fault) if fault else parts)

    def _end(self, label: str, size: int, sent: int, received: int, messages: int) -> None:
        if not self.on_the_record:
            return
        if self.is_setup:
            self.ledger.setup_rounds += 1
            self.ledger.setup_bytes += size * sent
        else:
            self.ledger.add(self._site, current_layer(), size, sent, received, messages)
        self.seconds += time.perf_counter() - self._started
        self._note_span(label, size * sent, self._started)

    def _note_span(self, label: str, size: int, started: float) -> None:
        if self.timeline is not None:
            span = Span(label, self._site, current_layer(), size, started, time.perf_counter())
            self.timeline.append(span)

    def _delay(self, size: int) -> None:
        if self._network is None:
            return
        # A sleep runs over by about as much as a LAN's latency, so the next one makes up for it.
        seconds = self._network.seconds(1, size) - self._overslept
        started = time.perf_counter()
        time.sleep(max(seconds, 0))
        self._overslept = time.perf_counter() - started - seconds

    def _due(self, kind: str) -> Fault | None:
        for fault in self.pending_faults:
            if fault.kind == kind and fault.step <= self._number:
                self.pending_faults.remove(fault)
                return fault
        return None

    def _stop(self) -> None:
        self.out_of_step = True
        raise OutOfStep


def _corrupted(parts: Sequence[Bytes], likes: Sequence[torch.Tensor], fault: Fault) -> list[Bytes]:
    body = np.concatenate(parts)
    if fault.change is not None:
        return [to_bytes(fault.changed(tensor)) for tensor in from_bytes(body, likes)]
    body[:8] ^= 0x55
    return [body]


def current_steps(caller: str) -> Steps:
    if _current is None:
        raise RuntimeError(
            f"{caller} works only inside a party: in a test marked @pytest.mark.mpc, or in a "
            "function given to mpcpack.launch()."
        )
    return _current


def between_hosts() -> bool:
    """Whether this is a party of a roster or a cluster, whose peers may be other people's."""
    return _current is not None and _current.between_hosts


def refuse_between_hosts(what: str, why: str) -> None:
    if between_hosts():
        raise RuntimeError(
            f"{what} is refused between hosts: {why}. Use it on one machine, with made-up data: "
            "under mpcpack.launch(), `mpcpack run` or pytest."
        )


def make_current(steps: Steps | None) -> None:
    """For a process that is a party only now and then."""
    global _current
    _current = steps


def off_the_record() -> AbstractContextManager[None]:
    """Keeps a tool's own messages out of the cost, the transcript and the count of steps."""
    return holding(_current, on_the_record=False) if _current else nullcontext()


def setting_up() -> AbstractContextManager[None]:
    """For steps that serve the whole job. The cost shows them apart, at no line."""
    return holding(_current, is_setup=True) if _current else nullcontext()
