"""Parties that start apart. Threads stand for hosts here; tests/hosts uses real networks."""

import os
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import crypten
import crypten.communicator as comm
import pytest
import torch
from click.testing import CliRunner

from mpcpack import DesyncError, PartyError, PartyTimeout, current_party, launch, run_party
from mpcpack.cli import main
from mpcpack.runtime.hosts import schedulers


def product(mine):
    x, y = (crypten.cryptensor(torch.tensor(mine), src=src) for src in (0, 1))
    return (x * y).get_plain_text().item()


@pytest.fixture
def hosts(free_port):
    """Runs each (rank, world size, options) side by side, and gives results or errors."""

    def run(fn, *parties, args=()):
        def one(party):
            rank, world_size, options = party
            options = {"timeout": 60, **options}
            time.sleep(options.pop("delay", 0))
            try:
                return run_party(fn, rank, world_size, "127.0.0.1", free_port, args, **options)
            except PartyError as error:
                return error

        with ThreadPoolExecutor(len(parties)) as pool:
            return list(pool.map(one, parties))

    return run


def test_parties_join_in_any_order_and_again_on_the_same_port(hosts):
    def twice(fn, *parties):
        return [hosts(fn, *parties), hosts(fn, *parties)]

    def job():
        return product([6.0, 7.0][current_party().rank])

    assert twice(job, (0, 2, {"delay": 0.3}), (1, 2, {})) == [pytest.approx([42, 42], abs=0.01)] * 2


def test_a_seed_gives_the_shares_of_a_local_run(hosts):
    def shares():
        x = crypten.cryptensor(torch.rand(2))
        return (x * x).share.tolist()

    options = {"seed": 3, "provider": "TTP"}
    *apart, _ = hosts(shares, *((rank, 3, options) for rank in range(4)))
    assert apart == launch(shares, world_size=3, **options)


def test_the_dealer_is_one_more_rank(hosts):
    results = hosts(product, *((rank, 2, {"provider": "TTP"}) for rank in (2, 1, 0)), args=(3.0,))
    assert results == [None, pytest.approx(9, abs=0.01), pytest.approx(9, abs=0.01)]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ((2, 3, {}), "world size: "),
        ((1, 2, {"provider": "TTP"}), "provider: "),
        ((1, 2, {"config": {"encoder.precision_bits": 20}}), "20 on rank 1"),
    ],
)
def test_a_mismatch_is_named_on_both_sides(hosts, other, message):
    for error in hosts(print, (0, 2, {}), other):
        assert "mismatch" in str(error)
        assert message in str(error)


def test_a_missing_rank_and_dealer_are_named(hosts):
    options = {"provider": "TTP", "join_timeout": 1.5}
    for error in hosts(print, (0, 3, options), (2, 3, options)):
        assert isinstance(error, PartyTimeout)
        assert "rank 1 and the dealer did not join" in str(error)


def test_a_duplicate_rank_is_named(hosts):
    for error in hosts(print, (0, 3, {}), (1, 3, {}), (1, 3, {})):
        assert "rank 1 was started twice" in str(error)


def test_parties_meet_again_in_torchruns_store_whatever_was_left_in_it(
    hosts, free_port, monkeypatch
):
    listener = socket.create_server(("127.0.0.1", free_port)).detach()
    agent = torch.distributed.TCPStore(
        "127.0.0.1", free_port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_PORT", str(free_port))
    (gave_up,) = hosts(print, (1, 2, {"join_timeout": 0.2}))
    assert isinstance(gave_up, PartyTimeout)
    assert hosts(lambda: 1, (0, 2, {}), (1, 2, {})) == [1, 1]

    # As if rank 1 had been killed while it waited, so that rank 0 finds a full log.
    log = agent.get(f"mpcpack/{int(agent.get('mpcpack/generation'))}/log")
    (killed,) = (line for line in log.splitlines(keepends=True) if b'"rank": 1' in line)
    agent.set(f"mpcpack/{agent.add('mpcpack/generation', 1)}/log", killed)
    assert hosts(lambda: 2, (0, 2, {}), (1, 2, {"delay": 0.5})) == [2, 2]


def test_an_unreachable_master_is_named(hosts, free_port):
    (error,) = hosts(print, (1, 2, {"join_timeout": 0.5}))
    assert f"did not answer at 127.0.0.1:{free_port}" in str(error)


def test_an_exceptions_message_stays_on_its_host(hosts):
    def job():
        if current_party().rank == 1:
            raise ValueError(f"salary {40_000 + 2}")
        comm.get().barrier()

    theirs, own = hosts(job, (0, 2, {}), (1, 2, {}))
    assert (theirs.rank, own.rank) == (1, 1)
    assert "raised ValueError" in str(theirs)
    assert ("40002" in str(theirs), "40002" in str(own)) == (False, True)


def test_all_hosts_name_the_rank_that_was_killed(hosts):
    def job():
        if current_party().rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        comm.get().barrier()

    assert [error.rank for error in hosts(job, *((rank, 3, {}) for rank in range(3)))] == [2, 2, 2]


@pytest.mark.parametrize("other_call", [lambda: comm.get().barrier(), lambda: None])
def test_step_checks_work_across_hosts(hosts, other_call):
    def job():
        x = crypten.cryptensor(torch.ones(2))
        return other_call() if current_party().rank else x.get_plain_text()

    for error in hosts(job, (0, 2, {}), (1, 2, {})):
        assert isinstance(error, DesyncError)
        assert "rank 0  all_reduce int64[2]  test_joining.py:" in str(error)


@pytest.mark.parametrize(
    ("place", "options", "message"),
    [
        ((2, 2, "127.0.0.1", 1), {}, "rank must be"),
        ((0, 2, "127.0.0.1", 0), {}, "master_port"),
        ((0, 2, "127.0.0.1", 1), {"interface": "nope0"}, "no network interface"),
        ((0, 2, "127.0.0.1", 1), {"transport": "shm"}, "gloo"),
    ],
)
def test_a_place_that_cannot_be_is_refused(place, options, message):
    with pytest.raises(ValueError, match=message):
        run_party(print, *place, **options)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("gpu[03-05,09]-ib,cpu7", "gpu03-ib"), ("r[1,2]n[07-08]", "r1n07")],
)
def test_the_master_is_slurms_first_node(monkeypatch, nodes, first):
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    assert schedulers.first_slurm_host() == first


@pytest.mark.parametrize("seed", [[], ["--seed", "1"]])
def test_the_command_says_what_a_cluster_does_not_hide(free_port, seed):
    flags = f"--dealer -n 1 --master-addr 127.0.0.1 --master-port {free_port} --join-timeout 0.1"
    said = CliRunner().invoke(main, ["party", *flags.split(), *seed]).stderr
    assert (said.count("the links are in the clear"), said.count("a seed is set")) == (
        1,
        bool(seed),
    )
