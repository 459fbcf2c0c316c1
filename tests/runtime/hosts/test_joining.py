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
from mpcpack.runtime.hosts import cluster, schedulers
from mpcpack.runtime.hosts.common_secret import NOWHERE, CommonSecret
from mpcpack.runtime.hosts.joining import parse_cluster
from mpcpack.runtime.hosts.tls import gate


def product(mine):
    x, y = (crypten.cryptensor(torch.tensor(mine), src=src) for src in (0, 1))
    return (x * y).get_plain_text().item()


@pytest.fixture(autouse=True)
def secret(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config" / "mpcpack" / "secret"


@pytest.fixture
def hosts(free_port):
    """Runs each (rank, world size, options) side by side, and gives results or errors."""

    def run(fn, *parties, args=()):
        def one(party):
            rank, world_size, options = party
            options = {"timeout": 60, "provider": "TFP", **options}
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


def test_torchs_common_collectives_go_through_the_links(hosts):
    def job():
        dist = torch.distributed
        x, gathered = torch.tensor([dist.get_rank() + 1.0]), [torch.zeros(1), torch.zeros(1)]
        dist.all_gather(gathered, x)
        dist.all_reduce(x, async_op=True).wait()
        dist.reduce(x, 1)
        dist.broadcast(x, src=1)
        dist.barrier()
        with pytest.raises(RuntimeError, match="refused between hosts"):
            dist.all_gather_object([None, None], 1)
        return dist.is_initialized(), dist.get_world_size(), torch.cat([*gathered, x]).tolist()

    everyone = [(rank, 2, {"provider": "TTP"}) for rank in range(3)]
    assert hosts(job, *everyone) == [(True, 2, [1, 2, 6])] * 2 + [None]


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


def test_parties_meet_again_beside_torchruns_store_and_a_dealer_by_hand_finds_them(
    hosts, free_port, monkeypatch
):
    listener = socket.create_server(("127.0.0.1", free_port)).detach()
    agent = torch.distributed.TCPStore(
        "127.0.0.1", free_port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_PORT", str(free_port))
    (gave_up,) = hosts(print, (0, 2, {"join_timeout": 0.2}))
    assert isinstance(gave_up, PartyTimeout)
    assert hosts(lambda: 1, (0, 2, {"delay": 0.3}), (1, 2, {})) == [1, 1]

    monkeypatch.setattr(cluster.Cluster, "_under_agent", lambda place: place.rank < 2)
    monkeypatch.setattr(gate, "HANDSHAKE_SECONDS", 1)
    assert hosts(lambda: 2, *((rank, 2, {"provider": "TTP"}) for rank in range(3))) == [2, 2, None]
    assert agent.num_keys() == 1


def test_hosts_that_start_at_once_make_one_secret_that_only_its_owner_reads(secret):
    with ThreadPoolExecutor(8) as pool:
        made = pool.map(lambda _: CommonSecret(None).roster(0, 1, [NOWHERE]), range(8))
        assert len({roster.own.certificate for roster in made}) == 1
    assert [path.stat().st_mode & 0o777 for path in (secret, secret.parent)] == [0o600, 0o700]
    assert list(secret.parent.iterdir()) == [secret]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_copy_of_the_secret_may_have_been_saved_anew(secret, tmp_path, encoding):
    first = CommonSecret(None).roster(0, 1, [NOWHERE])
    (tmp_path / "copy").write_bytes(f" {secret.read_text().strip()}\r\n".encode(encoding))
    assert CommonSecret(tmp_path / "copy").roster(0, 1, [NOWHERE]).members == first.members


@pytest.mark.parametrize(
    ("name", "cause"), [("short", "needs 16 or more"), ("", "directory"), ("no/file", "No such")]
)
def test_a_secret_that_cannot_serve_is_refused(tmp_path, name, cause):
    (tmp_path / "short").write_text("hunter2\n")
    with pytest.raises(ValueError, match=cause):
        run_party(print, 0, 2, "127.0.0.1", 1, secret=tmp_path / name)


def test_a_host_with_another_secret_is_turned_away_and_both_name_the_file(
    hosts, secret, tmp_path, caplog
):
    other = tmp_path / "other"
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(hosts, lambda: 0, (0, 2, {}))
        (stranger,) = hosts(lambda: 9, (1, 2, {"secret": other}))
        assert (hosts(lambda: 1, (1, 2, {})), first.result()) == ([1], [0])
    assert "has another secret. Copy that host's file" in str(stranger)
    assert str(other) in str(stranger)
    assert f"copy {secret} to it" in caplog.text


@pytest.mark.parametrize(
    ("world_size", "options", "provider"),
    [
        (2, {}, "2PC"),
        (2, {"config": {"mpc.provider": "TFP"}}, "2PC"),
        (3, {"config": {"mpc.provider": "TTP"}}, "TTP"),
        (3, {"provider": "tfp"}, "TFP"),
        (1, {}, "TFP"),
    ],
)
def test_rank_0_deals_only_if_it_is_asked_to(world_size, options, provider):
    _, chosen = parse_cluster(0, world_size, "127.0.0.1", 1, options)
    assert chosen.crypten_config()["mpc"]["provider"] == provider


@pytest.mark.parametrize(("world_size", "options"), [(3, {}), (2, {"engine": "crypten"})])
def test_a_job_that_needs_a_dealer_names_the_choices(world_size, options):
    with pytest.raises(ValueError, match=r"--dealer.*--provider TTP.*--provider TFP"):
        run_party(print, 0, world_size, "127.0.0.1", 1, **options)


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
        ((0, 2, "127.0.0.1", 1), {"transport": "shm"}, "TLS"),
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
def test_the_command_warns_of_a_seed(free_port, seed):
    flags = f"--dealer -n 1 --master-addr 127.0.0.1 --master-port {free_port} --join-timeout 0.1"
    said = CliRunner().invoke(main, ["party", *flags.split(), *seed]).stderr
    assert said.count("a seed is set") == bool(seed)
