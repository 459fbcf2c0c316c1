"""Parties on three hosts: network namespaces joined by a bridge in a fourth, all made here."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

LAUNCHERS = Path(__file__).parents[2] / "launchers"
DEMO = LAUNCHERS / "logistic_regression.py"
MASTER = "192.0.2.1"  # reserved for documentation, and routed only inside the namespaces
ENDLESS = """
import itertools, crypten, torch
x = crypten.cryptensor(torch.ones(4))
for step in itertools.count():
    (x * x).get_plain_text()
    if step == 10:
        print("running")
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


class Cluster:
    def __init__(self, cleanup):
        self._cleanup = cleanup
        self._switch, *self._hosts = (f"mpcpack-{os.getpid()}-{name}" for name in "s012")
        for namespace in (self._switch, *self._hosts):
            ip("netns", "add", namespace)
            cleanup.callback(ip, "netns", "delete", namespace)
        ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")
        for number, host in enumerate(self._hosts):
            port = f"port{number}"
            ip(
                "-n",
                self._switch,
                "link",
                "add",
                port,
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                host,
            )
            ip("-n", self._switch, "link", "set", port, "master", "bridge0", "up")
            ip("-n", host, "address", "add", f"192.0.2.{number + 1}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                ip("-n", host, "link", "set", interface, "up")

    def start(self, host, *command):
        process = subprocess.Popen(
            ["ip", "netns", "exec", self._hosts[host], *map(str, command)],
            env={**os.environ, "PYTHON": sys.executable},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def party(self, host, *arguments):
        return self.start(
            host, sys.executable, "-m", "mpcpack", "party", "--master-addr", MASTER, *arguments
        )

    def cut(self, host):
        """Takes the port off the bridge. The host's link stays up, and its packets vanish."""
        ip("-n", self._switch, "link", "set", f"port{host}", "nomaster")


@pytest.fixture
def cluster():
    if shutil.which("ip") is None:
        pytest.skip("network namespaces need iproute2's ip command")
    with ExitStack() as cleanup:
        try:
            made = Cluster(cleanup)
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        yield made


def finish(processes, seconds=300):
    return [(process.communicate(timeout=seconds)[0], process.returncode) for process in processes]


def assert_trained(processes):
    outputs = finish(processes)
    for output, code in outputs:
        assert code == 0, output
        encrypted, plain = map(float, re.findall(r"accuracy.* ([\d.]+)%", output))
        assert abs(encrypted - plain) <= 2 < 90 < plain
    return [output for output, _ in outputs]


@pytest.fixture
def endless(cluster, tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    parties = [
        cluster.party(rank, "--rank", rank, "-n", 3, tmp_path / "endless.py") for rank in range(3)
    ]
    for party in parties:
        assert any("running" in line for line in party.stdout)
    return parties


def test_the_demo_by_hand_with_the_master_last(cluster):
    parties = [cluster.party(rank, "--rank", rank, "-n", 3, "--cost", DEMO) for rank in (2, 1, 0)]
    totals = {re.search(r"[\d,]+ rounds, [\d,]+ bytes", out)[0] for out in assert_trained(parties)}
    assert len(totals) == 1


def test_the_demo_under_torchrun(cluster):
    assert_trained(
        [cluster.start(rank, LAUNCHERS / "torchrun.sh", rank, 3, MASTER, DEMO) for rank in range(3)]
    )


def test_the_demo_with_a_dealer_on_a_host_of_its_own(cluster):
    dealer = cluster.party(2, "--dealer", "-n", 2, "--interface", "eth0")
    assert_trained(
        [cluster.party(rank, "--rank", rank, "-n", 2, "--provider", "TTP", DEMO) for rank in (0, 1)]
    )
    assert finish([dealer]) == [("", 0)]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_peer_is_named_by_the_others(endless, victim):
    endless.pop(victim).kill()
    for output, code in finish(endless, 60):
        assert code == 1
        assert f"PartyError: rank {victim} " in output


def test_a_cut_link_ends_every_party(cluster, endless):
    cluster.cut(2)
    outputs = finish(endless, 60)
    assert [code for _, code in outputs] == [1, 1, 1]
    assert all("PartyError: rank 2 has been silent" in output for output, _ in outputs[:2])
    assert "PartyError: rank 0 cannot be reached" in outputs[2][0]
