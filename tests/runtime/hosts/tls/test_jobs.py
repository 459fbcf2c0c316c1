"""Whole jobs on a roster. Threads stand for hosts here; tests/hosts uses real networks."""

import os
import select
import signal
import socket
import threading
from contextlib import ExitStack, suppress

import crypten
import crypten.communicator as comm
import psutil
import pytest
import torch
import torch.distributed as dist

from mpcpack import DesyncError, PartyError, PartyTimeout, current_party
from mpcpack.runtime.hosts import meeting
from mpcpack.runtime.hosts.tls import mesh
from mpcpack.wire import allowance
from mpcpack.wire.transports import tls

PAIR = ("alice", "bob")


def product():
    mine = torch.tensor([6.0, 7.0][current_party().rank])
    x, y = (crypten.cryptensor(mine, src=src) for src in (0, 1))
    return round((x * y).get_plain_text().item(), 2)


@pytest.fixture
def pair(sides):
    """Runs Alice and Bob without a dealer."""
    roster = sides.write_roster("pair.toml", dealer=None)
    return lambda fn, **own: sides.run(fn, PAIR, **{"roster": roster, "provider": "TFP", **own})


def test_a_job_is_safe_by_default_and_can_follow_another_on_the_same_ports(sides):
    def job():
        listening = [c for c in psutil.Process().net_connections() if c.status == "LISTEN"]
        return product(), crypten.cfg.mpc.engine, crypten.cfg.mpc.provider, listening

    roster = sides.write_roster("names.toml", host="localhost")
    assert sides.run(job, roster=roster) == [(42, "native", "TTP", [])] * 2 + [None]
    assert sides.run(product, ("carol", "bob", "alice"), engine="crypten") == [None, 42, 42]


def test_a_program_cannot_make_rank_0_the_dealer(sides):
    config = sides.folder / "config.yaml"
    config.write_text("encoder.precision_bits: 20")

    def job():
        crypten.init(config)
        crypten.cfg.load_config(config)
        kept = product(), crypten.cfg.mpc.provider
        crypten.cfg.mpc.provider = "TFP"
        with pytest.raises(RuntimeError, match="changed the provider to 'TFP'"):
            product()
        return kept

    assert sides.run(job, checks=False) == [(42, "TTP"), (42, "TTP"), None]


def test_large_messages_objects_and_overtaking_work_as_on_gloo(pair):
    def job():
        own, rank = comm.get(), current_party().rank
        tls.RENEWAL_RECORDS = 100
        allowance.EARLY_BYTES = 1000  # so that only what a step expects gets through
        mine, theirs = torch.full((300_000,), rank), torch.zeros(300_000, dtype=torch.long)
        requests = [own.irecv(theirs, 1 - rank), own.isend(mine, 1 - rank)]
        total = own.all_reduce(torch.tensor(1))
        for request in requests:
            request.wait()
        text = own.broadcast_obj("x" * 100_000 if rank else None, 1)
        return int(total), int(theirs.sum()), int(own.all_reduce(mine).sum()), len(text)

    assert pair(job) == [(2, 300_000, 300_000, 100_000), (2, 0, 300_000, 100_000)]


def test_torch_distributed_is_refused(pair):
    def job():
        x, refusals = torch.ones(1), []
        for call in (
            lambda: dist.all_reduce(x),
            lambda: dist.broadcast(x, 0, group=comm.get().main_group),
            lambda: dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1),
        ):
            try:
                call()
            except RuntimeError as error:
                refusals.append(str(error).partition(" is refused")[0])
        return refusals

    calls = ("all_reduce", "broadcast", "init_process_group")
    assert pair(job) == [[f"torch.distributed.{call}" for call in calls]] * 2


@pytest.mark.parametrize(
    ("bob", "difference"),
    [
        ({"config": {"encoder.precision_bits": 20}}, "config encoder.precision_bits: "),
        ({"engine": "crypten"}, "crypten on bob"),
        ({"fn": lambda: product()}, "--allow-different-programs"),
        ({"allow_different_programs": True}, "program: "),
        ({"roster": "swapped.toml"}, "roster: name of rank 0: "),
    ],
)
def test_a_difference_is_named_on_every_host(sides, monkeypatch, bob, difference):
    monkeypatch.setattr(meeting, "_LINGER_SECONDS", 60)
    monkeypatch.chdir(sides.folder)
    sides.write_roster("swapped.toml", ("bob", "alice"))
    for error in sides.run(product, bob=bob):
        assert "mismatch" in str(error)
        assert difference in str(error)


def test_programs_may_differ_if_all_say_so_and_one_host_may_be_unreachable(sides):
    allowed = {"allow_different_programs": True}
    bob = {"fn": lambda: -product(), "listen": f"127.0.0.1:{sides.reserve_port()}", **allowed}
    assert sides.run(product, alice=allowed, bob=bob) == [42, -42, None]


def test_those_who_wait_give_up_together_and_name_who_is_missing(sides, monkeypatch, caplog):
    monkeypatch.setattr(meeting, "_QUIET_SECONDS", 0)
    for error in sides.run(product, ("alice", "carol"), alice={"join_timeout": 2}):
        assert (type(error), error.rank) == (PartyTimeout, 1)
        assert f"rank 1 (bob) at 127.0.0.1:{sides.ports['bob']}: connection refused" in str(error)
    assert caplog.text.count("waiting up to 2 s for rank 1 (bob)") == 1


def test_an_exceptions_message_stays_on_its_host(sides):
    def job():
        if current_party().rank == 1:
            raise ValueError(f"salary {40_000 + 2}")
        comm.get().barrier()

    errors = sides.run(job)
    assert [error.rank for error in errors] == [1, 1, 1]
    assert ["40002" in str(error) for error in errors] == [False, True, False]
    assert "rank 1 (bob) raised ValueError" in str(errors[0])


def test_all_name_the_rank_that_was_killed(sides):
    def job():
        if current_party().rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.get().barrier()

    assert [error.rank for error in sides.run(job)] == [1, 1, 1]


def test_all_name_the_rank_that_is_frozen_while_its_launcher_lives(sides, time_is_up):
    pids = sides.folder / "pids"
    pids.mkdir()
    time_is_up(
        lambda: any(psutil.Process(int(p.name)).status() == "stopped" for p in pids.iterdir())
    )

    def job():
        if current_party().rank == 1:
            (pids / str(os.getpid())).touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        comm.get().barrier()

    for error in sides.run(job):
        assert (type(error), error.rank) == (PartyTimeout, 1)
        assert "rank 1 (bob) does not answer" in str(error)
        assert "rank 0 (alice) was waiting" in str(error)


@pytest.mark.parametrize(
    "other_call", [lambda: None, lambda: comm.get().all_reduce(torch.ones(100_000))]
)
def test_step_checks_name_each_ranks_line(pair, other_call):
    def job():
        x = crypten.cryptensor(torch.ones(2))
        return other_call() if current_party().rank else x.get_plain_text()

    for error in pair(job):
        assert isinstance(error, DesyncError)
        assert "rank 0  all_reduce int64[2]" in str(error)
        assert "test_jobs.py:" in str(error)


def test_without_checks_a_message_that_is_too_large_is_still_refused(pair):
    def job():
        comm.get().broadcast(torch.ones(1000 if current_party().rank else 2), 1)

    assert "4,000 bytes where at most 8 were expected" in str(pair(job, checks=False)[0])


class Router:
    """Forwards each roster port to another, as NAT does, and may tamper with what passes."""

    def __init__(self, sides, cleanup):
        self.tamper = lambda data: data
        self.is_cut = lambda: False
        self.listen = {}
        self._routes, self._partners, self._cleanup = {}, {}, cleanup
        for name in PAIR:
            inner = sides.reserve_port()
            outer = cleanup.enter_context(socket.create_server(("127.0.0.1", sides.ports[name])))
            self._routes[outer], self.listen[name] = inner, {"listen": f"127.0.0.1:{inner}"}
        self._stop = threading.Event()

    def __enter__(self):
        self._thread = threading.Thread(target=self._forward)
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._stop.set()
        self._thread.join()

    def _forward(self):
        while not (self._stop.is_set() or self.is_cut()):
            for end in select.select([*self._routes, *self._partners], [], [], 0.05)[0]:
                if end in self._routes:
                    near, far = map(self._cleanup.enter_context, (end.accept()[0], socket.socket()))
                    if far.connect_ex(("127.0.0.1", self._routes[end])):
                        near.close()
                    else:
                        self._partners |= {near: far, far: near}
                    continue
                with suppress(OSError):
                    if data := end.recv(1 << 20):
                        self._partners[end].sendall(self.tamper(data))
                        continue
                with suppress(OSError):
                    self._partners.pop(end).shutdown(socket.SHUT_WR)


@pytest.fixture
def router(sides):
    with ExitStack() as cleanup, Router(sides, cleanup) as forwarding:
        yield forwarding


def endless(started):
    comm.get().barrier()
    started.touch()
    while True:
        comm.get().all_reduce(torch.ones(1000))


@pytest.mark.parametrize("link", ["data", "control"])
def test_an_altered_byte_ends_the_job_and_names_the_link(sides, pair, router, link):
    started, altered = sides.folder / "started", []

    def flip_one_bit(data):
        if altered or not started.exists() or (len(data) > 4000) != (link == "data"):
            return data
        altered.append(data)
        return data[:-1] + bytes([data[-1] ^ 1])

    router.tamper = flip_one_bit
    for error in pair(lambda: endless(started), **router.listen):
        assert "bytes were altered on its link with" in str(error)
        assert "alice" in str(error)
        assert "bob" in str(error)


@pytest.mark.slow
def test_a_cut_link_ends_both_sides(sides, pair, router):
    started = sides.folder / "started"
    router.is_cut = started.exists
    errors = pair(lambda: endless(started), **router.listen)
    assert [(type(error), error.rank) for error in errors] == [(PartyError, 1), (PartyError, 0)]
    assert all(f"silent for {mesh.SILENCE_SECONDS:g} s" in str(error) for error in errors)
