"""The supervisor of one host's rank, which also minds what the other hosts say of theirs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mpcpack.errors import PartyError
from mpcpack.runtime.hosts import peers
from mpcpack.runtime.processes import failures
from mpcpack.runtime.processes.channel import Message
from mpcpack.runtime.processes.failures import Activity
from mpcpack.runtime.processes.supervisor import QUICK_PROBE_SECONDS, SETTLE_SECONDS, Supervisor
from mpcpack.wire.checks.diagnosis import explain
from mpcpack.wire.checks.status import Progress


class HostSupervisor(Supervisor):
    def __init__(self, hosts: peers.Hosts) -> None:
        super().__init__()
        self._hosts, self._rank = hosts, hosts.rank

    def run(self, *job: Any) -> dict[int, Message]:
        """Keeps checking after the rank here has returned, until the others have too."""
        replies, hosts = super().run(*job), self._hosts
        hosts.tell("ledger", vars(replace(replies[self._rank][0].ledger, entries={})))
        self._wait(lambda: len(hosts.told("ledger")) == len(hosts.others), QUICK_PROBE_SECONDS)
        return replies

    def _check(self, elsewhere: Mapping[int, Progress] | None = None) -> None:
        hosts = self._hosts
        hosts.tell("progress", self._progress.get(self._rank))
        for seconds, _ in hosts.read("timed out", peers.timed_out).values():
            raise self._timeout_error(seconds)
        if failure := hosts.announced_failure():
            raise failure
        for rank in hosts.told("report"):
            if self._rank == hosts.roster.world_size:
                raise hosts.desync(rank)
            self._wait_until(self._settled, SETTLE_SECONDS)  # the rank here may find it too
            raise self._desync_error()
        for rank in hosts.ended.keys() - (hosts.told("left") & hosts.told("ledger")):
            raise hosts.gone(rank)
        super()._check(hosts.read("progress", hosts.progress))

    def _desync_error(self) -> PartyError:
        reports = self._gather_reports(self._parties)
        return explain(
            {**self._hosts.compare(reports.get(self._rank)), **reports}, between_hosts=True
        )

    def _timeout_error(self, seconds: float) -> PartyError:
        hosts, doing = self._hosts, self._activities()
        hosts.tell("timed out", (seconds, doing[self._rank][0].value))
        hosts.until_each_tells(hosts.others, "timed out", "failure")
        said, returned = hosts.read("timed out", peers.timed_out), hosts.told("ledger")
        for rank in hosts.others:
            silent = Activity.RETURNED if rank in returned else Activity.STOPPED
            doing[rank] = said[rank][1] if rank in said else silent, []
        return failures.timeout_error(seconds, doing, hosts.title)
