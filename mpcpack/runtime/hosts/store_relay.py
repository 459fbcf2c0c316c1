"""The process that keeps one host in touch with the others, through the master's TCPStore.

Calls on the store block for good when a link is cut, and log noisily when it breaks. In a process
of their own they can do both, and the supervisor needs no torch. What it reads is JSON.
"""

import itertools
import json
import socket
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mpcpack.errors import PartyError, PartyTimeout
from mpcpack.runtime.hosts import admission
from mpcpack.runtime.messages import Introduction, Joined, News
from mpcpack.runtime.processes.channel import Channel

_BEAT_SECONDS = 0.1
_LINGER_SECONDS = 2.0
_STORE_TIMEOUT = timedelta(seconds=10)
_GENERATION = "mpcpack/generation"
_ENDS_WITH_JOB = "mpcpack/this store ends with its job"


def keep_in_touch(channel: Channel, introduction: Introduction, listener: int | None) -> None:
    relay = _StoreRelay(introduction, listener)
    try:
        channel.send(relay.join(channel))
    except PartyError as error:
        relay.leave_unjoined()
        channel.send(error)
        return
    try:
        relay.relay(channel)
    except dist.DistError:
        channel.send(News({}, {}, master_lost=True))


class _StoreRelay:
    def __init__(self, introduction: Introduction, listener: int | None) -> None:
        self._address = introduction.master_addr, introduction.master_port
        self._introduction = introduction
        self._own = introduction.entry
        self._listener = listener
        self._store: Any = None
        self._log: list[admission.Entry] = []

    def join(self, channel: Channel) -> Joined:
        channel.send(None)  # the join timeout starts here, after the imports
        seconds = self._introduction.join_timeout
        deadline = time.monotonic() + seconds
        while True:
            try:
                self._connect(deadline)
                return self._meet(deadline)
            except dist.DistError as error:  # perhaps the master's last job was only just ending
                self._store = None
                if time.monotonic() > deadline or self._listener is not None:
                    raise self._unreachable(str(error).partition("\n")[0]) from None
                time.sleep(_BEAT_SECONDS)

    def _unreachable(self, reason: object) -> PartyTimeout:
        host, port = self._address
        return PartyTimeout(
            f"unreachable master: rank 0 did not answer at {host}:{port} within "
            f"{self._introduction.join_timeout:g} s ({reason}). Check that it is running with "
            "the same address and port, and that no firewall is in the way.",
            0,
        )

    def _connect(self, deadline: float) -> None:
        # The store's own retries overrun their timeout, so wait for the port first.
        while self._listener is None:
            try:
                socket.create_connection(
                    self._address, max(deadline - time.monotonic(), 0.5)
                ).close()
                break
            except OSError as error:
                if time.monotonic() > deadline:
                    raise self._unreachable(error.strerror or error) from None
                time.sleep(_BEAT_SECONDS)
        self._root = dist.TCPStore(
            *self._address,
            is_master=self._listener is not None,
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=self._listener,
        )
        if self._listener is not None:
            self._root.set(_ENDS_WITH_JOB, "1")

    def _meet(self, deadline: float) -> Joined:
        """torchrun's store outlives jobs and restarts, so each attempt has a generation of its own.

        Whoever finds that its rank has used the present one opens the next, and all who still wait
        follow. torchrun's count of restarts is no guide: each agent has its own.
        """
        found = int(self._root.compare_set(_GENERATION, "", "0"))
        self._turn_to(found)
        if self._is_used_up():
            self._root.compare_set(_GENERATION, str(found), str(found + 1))
        generation = None
        while True:
            if generation != (present := int(self._root.get(_GENERATION))):
                self._turn_to(generation := present)
                self._store.append("log", json.dumps(self._own) + "\n")
            self._read_log()
            complete = admission.everyone_has_come(self._log, self._own)
            if complete and len(alive := self._confirmed()) == self._introduction.processes:
                return Joined(self._prefix)
            if time.monotonic() <= deadline:
                time.sleep(_BEAT_SECONDS / 2)
            elif complete:
                raise admission.missing(alive, self._introduction.join_timeout)
            else:
                gave_up = {"gave_up_after": self._introduction.join_timeout}
                self._store.append("log", json.dumps(gave_up) + "\n")

    def _turn_to(self, generation: int) -> None:
        self._prefix = f"mpcpack/{generation}"
        self._store = dist.PrefixStore(self._prefix, self._root)

    def _read_log(self) -> None:
        lines = self._store.get("log").splitlines() if self._store.check(["log"]) else []
        self._log = [json.loads(line) for line in lines]

    def _is_used_up(self) -> bool:
        rank = self._own["rank"]
        if self._root.check([_ENDS_WITH_JOB]):  # where a second of one rank is a duplicate
            return self._store.check([f"left/{rank}"])
        self._read_log()
        return any("gave_up_after" in entry or entry["rank"] == rank for entry in self._log)

    def _confirmed(self) -> list[admission.Entry]:
        """Those who have seen the whole log. One that was killed as it waited never does."""
        entries = self._log[: self._introduction.processes]
        if self._root.check([_ENDS_WITH_JOB]):
            return entries
        self._store.set(f"ready/{self._own['rank']}", "1")
        return [entry for entry in entries if self._store.check([f"ready/{entry['rank']}"])]

    def leave_unjoined(self) -> None:
        """The store's host stays until those who came have read why the job is off."""
        if self._store is None:
            return
        deadline = time.monotonic() + _LINGER_SECONDS
        came = sum("id" in entry for entry in self._log)
        try:
            self._store.add("turned away", 1)
            while self._listener is not None and time.monotonic() < deadline:
                if self._store.add("turned away", 0) >= came:
                    return
                time.sleep(_BEAT_SECONDS / 2)
        except dist.DistError:
            pass

    def relay(self, channel: Channel) -> None:
        """Posts this host's state with a heartbeat, and answers each new state with the others'."""
        rank, processes = self._own["rank"], self._introduction.processes
        keys = [f"state/{peer}" for peer in range(processes)]
        for key in keys:
            self._store.compare_set(key, "", "0 {}")
        heard = {peer: (b"", time.monotonic()) for peer in range(processes) if peer != rank}
        state: dict[str, Any] = {}
        for beats in itertools.count(1):
            if asked := channel.readable(_BEAT_SECONDS):
                state, _ = channel.receive()
            posted = self._store.multi_get(keys)  # before leaving, after which the store may go
            if state.get("left"):
                self._store.set(f"left/{rank}", "1")
            self._store.set(keys[rank], f"{beats} {json.dumps(state)}")
            now = time.monotonic()
            for peer, (before, _) in heard.items():
                if posted[peer] != before:
                    heard[peer] = posted[peer], now
            if asked:
                states = {peer: text.partition(b" ")[2] for peer, (text, _) in heard.items()}
                channel.send(News(states, {peer: now - then for peer, (_, then) in heard.items()}))
