"""The other hosts of a cluster, as the relay process reads them from the master's store."""

import json
import time
from collections.abc import Mapping

from mpcpack.runtime.hosts.peers import REPORT_SECONDS, SILENCE_SECONDS, SILENT, Hosts
from mpcpack.runtime.messages import News
from mpcpack.runtime.processes.worker import Worker


class StoreHosts(Hosts):
    def __init__(self, relay: Worker, world_size: int, processes: int) -> None:
        super().__init__(relay.rank, world_size, processes)
        self._relay = relay
        self._silences: Mapping[int, float] = {}
        self._asked_at: float | None = None
        self._master_lost = False

    def leave(self) -> None:
        """Rank 0 holds the store, so it stays until the others have its last state."""
        self._state["left"] = True
        failed = "failure" in self._state or "report" in self._state
        for _ in range(2):  # an answer may be due to the state before this one
            self._refresh(REPORT_SECONDS / 2)
        if self.rank == 0:
            self._until_each(
                self._others.keys() - self._state.get("failure", [])[:1],
                lambda state: state.get("left"),
                REPORT_SECONDS if failed else SILENCE_SECONDS,
            )

    def _may_hear_from(self, peer: int) -> bool:
        return not self._master_lost

    def _raise_if_lost(self) -> None:
        if self.all_returned():
            return  # and so they may be gone, and the store with them
        overdue = self._asked_at is not None and time.monotonic() - self._asked_at > SILENCE_SECONDS
        if self._master_lost or overdue:
            raise self._failed(0, "cannot be reached any more: it died, or the link to it is cut")
        for rank, silence in self._silences.items():
            if silence > SILENCE_SECONDS and not self._others[rank].get("left"):
                raise self._failed(rank, SILENT)

    def _refresh(self, patience: float) -> None:
        """Sends this host's state unless an answer is due, and takes the answer if it comes."""
        if self._master_lost:
            return
        try:
            if self._asked_at is None:
                self._relay.channel.send(self._state)
                self._asked_at = time.monotonic()
            if not self._relay.channel.readable(patience):
                return
            news: News = self._relay.channel.receive()[0]
        except (EOFError, OSError):
            news = News({}, {}, master_lost=True)
        self._asked_at, self._master_lost = None, news.master_lost
        if not news.master_lost:
            self._silences = news.silences
            self._others = {rank: json.loads(text) for rank, text in news.states.items()}
