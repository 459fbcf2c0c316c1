"""Parties on three hosts: network namespaces joined by a bridge in a fourth, all made here."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from mpcpack.runtime.hosts.tls import keys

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
MARKER = b"a marker that only the job knows"
MARKED_DEMO = f"""
import crypten, runpy
assert crypten.communicator.get().broadcast_obj({MARKER!r}, 0) == {MARKER!r}
runpy.run_path({str(DEMO)!r}, run_name="__main__")
"""
CLASSIFY = """
from pretrained import infer
from resnet_photograph import load_model, load_photograph
logits, seconds, _ = infer(load_model, load_photograph)
if logits is not None:
    print(f"{seconds:.0f} s, class {int(logits.argmax())}")
"""
NAMES = ("alice", "bob", "carol")
FIREWALL = """
table inet firewall {{ chain input {{
    type filter hook input priority 0; policy drop
    ct state established accept
    meta l4proto ipv6-icmp accept
    tcp dport {port} accept
}}
}}
"""


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True)


class Cluster:
    def __init__(self, cleanup, folder):
        self._cleanup, self._folder = cleanup, folder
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
            ip("-n", host, "address", "add", f"2001:db8::{number + 1}/64", "dev", "eth0", "nodad")
            for interface in ("lo", "eth0"):
                ip("-n", host, "link", "set", interface, "up")

    def start(self, host, *command, **variables):
        """The hosts share a config folder, as with a home folder on a network disk."""
        variables |= {"PYTHON": sys.executable, "XDG_CONFIG_HOME": self._folder / "config"}
        process = subprocess.Popen(
            ["ip", "netns", "exec", self._hosts[host], *map(str, command)],
            env=os.environ | {name: str(value) for name, value in variables.items()},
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

    def write_roster(self, address="192.0.2.{}", *, with_dealer=True):
        """Alice, Bob and the dealer Carol, each behind a firewall that opens one port."""
        folder, tables = self._folder, []
        for host, table in enumerate(["[party]", "[party]", "dealer"][: 2 + with_dealer]):
            name = NAMES[host]
            keys.generate(str(folder / name))
            tables.append(
                f'[{table}]\nname = "{name}"\ncertificate = "{name}.crt"\n'
                f'address = "{address.format(host + 1)}:{7001 + host}"\n'
            )
            ip("netns", "exec", self._hosts[host], "nft", FIREWALL.format(port=7001 + host))
        (folder / "roster.toml").write_text("\n".join(tables))

    def member(self, host, command, *arguments, under=()):
        files = (
            "--roster",
            self._folder / "roster.toml",
            "--key",
            self._folder / f"{NAMES[host]}.key",
        )
        return self.start(
            host, sys.executable, *under, "-m", "mpcpack", command, *files, *arguments
        )

    @contextmanager
    def capturing(self, path):
        """Writes all that crosses the bridge to a file."""
        command = ["tcpdump", "-i", "bridge0", "--immediate-mode", "-B", "65536", "-U", "-w", "-"]
        with (
            path.open("wb") as file,
            subprocess.Popen(
                ["ip", "netns", "exec", self._switch, *command], stdout=file, stderr=subprocess.PIPE
            ) as tcpdump,
        ):
            try:
                assert any(b"listening on" in line for line in tcpdump.stderr)
                yield
            finally:
                tcpdump.terminate()
                tcpdump.communicate()

    def drop_addresses(self, family):
        for host in self._hosts:
            ip("-n", host, family, "address", "flush", "dev", "eth0")

    def cut(self, host):
        """Takes the port off the bridge. The host's link stays up, and its packets vanish."""
        ip("-n", self._switch, "link", "set", f"port{host}", "nomaster")


@pytest.fixture
def cluster(tmp_path):
    if not all(map(shutil.which, ("ip", "nft", "tcpdump"))):
        pytest.skip("these tests need iproute2, nftables and tcpdump")
    with ExitStack() as cleanup:
        try:
            made = Cluster(cleanup, tmp_path)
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
    flags = "-n", 3, "--provider", "TFP", tmp_path / "endless.py"
    parties = [cluster.party(rank, "--rank", rank, *flags) for rank in range(3)]
    for party in parties:
        assert any("running" in line for line in party.stdout)
    return parties


def test_a_cluster_needs_no_set_up_and_the_network_sees_nothing(cluster, tmp_path):
    """Each host is told its place as Slurm tells it, and the last is the dealer."""
    script, capture = tmp_path / "marked.py", tmp_path / "capture"
    script.write_text(MARKED_DEMO)
    command = sys.executable, "-m", "mpcpack", "party", "-n", 2, "--provider", "TTP", "--cost"
    in_the_clear = f"""
import socket
socket.socket(type=socket.SOCK_DGRAM).sendto(b"a marker sent in the clear", ({MASTER!r}, 9))
"""
    with cluster.capturing(capture):
        finish([cluster.start(1, sys.executable, "-c", in_the_clear)])
        dealer, *parties = (
            cluster.start(rank, *command, script, SLURM_PROCID=rank, SLURM_STEP_NODELIST=MASTER)
            for rank in (2, 1, 0)
        )
        outputs = assert_trained(parties)
        assert finish([dealer])[0][1] == 0
    (sent,) = {re.search(r"[\d,]+ rounds, ([\d,]+) bytes", output)[1] for output in outputs}
    captured = capture.read_bytes()
    assert len(captured) > int(sent.replace(",", "")) > 0
    assert b"a marker sent in the clear" in captured
    assert not any(word in captured for word in (MARKER, b"progress", b"precision_bits"))


def test_a_stranger_cannot_join_a_cluster(cluster, tmp_path):
    script = tmp_path / "meet.py"
    script.write_text(f"import crypten; print(crypten.comm.get().broadcast_obj({MARKER!r}, 0))")
    first = cluster.party(0, "--rank", 0, "-n", 2, script)
    stranger = cluster.party(2, "--rank", 1, "-n", 2, "--secret", tmp_path / "guess", script)
    ((output, code),) = finish([stranger])
    assert (code, MARKER.decode() in output) == (1, False)
    assert f"has another secret. Copy that host's file, which it names, to {tmp_path}" in output
    outputs = finish([first, cluster.party(1, "--rank", 1, "-n", 2, "--interface", "eth0", script)])
    assert [(code, MARKER.decode() in output) for output, code in outputs] == [(0, True)] * 2
    assert re.search(f"turned away 192.0.2.3.*copy {tmp_path}/config/mpcpack/secret", outputs[0][0])


def test_the_demo_under_torchrun_with_a_dealer_started_by_hand(cluster):
    dealer = cluster.party(2, "--dealer", "-n", 2)
    flags = 2, MASTER, "--provider", "TTP", DEMO
    assert_trained(
        [cluster.start(rank, LAUNCHERS / "torchrun.sh", rank, *flags) for rank in (0, 1)]
    )
    assert finish([dealer])[0][1] == 0


def test_two_organisations_train_the_demo_with_no_dealer_and_no_flag(cluster):
    cluster.write_roster(with_dealer=False)
    for output in assert_trained(
        [cluster.member(host, "party", "--cost", DEMO) for host in (0, 1)]
    ):
        assert "dealer" not in output


def test_two_organisations_classify_the_photograph_with_no_dealer(cluster, tmp_path, monkeypatch):
    """`make test-hosts` leaves this out, since it downloads a model and takes minutes."""
    pytest.importorskip("huggingface_hub")
    monkeypatch.syspath_prepend(LAUNCHERS)
    from resnet_photograph import load_model, load_photograph

    expected = int(load_model()[0](*load_photograph()).argmax())  # the hosts then find the download
    (tmp_path / "classify.py").write_text(CLASSIFY)
    cluster.write_roster(with_dealer=False)
    monkeypatch.setenv("PYTHONPATH", str(LAUNCHERS), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    members = [cluster.member(host, "party", "--cost", tmp_path / "classify.py") for host in (0, 1)]
    (owners, owners_code), (clients, clients_code) = finish(members, 3600)
    print(clients)
    assert (owners_code, clients_code) == (0, 0), owners + clients
    assert f"class {expected}\n" in clients


def test_on_a_roster_the_demo_runs_behind_firewalls_and_the_network_sees_nothing(cluster, tmp_path):
    script, capture = tmp_path / "marked.py", tmp_path / "capture"
    script.write_text(MARKED_DEMO)
    cluster.write_roster()
    knock = "import socket; socket.create_connection(('192.0.2.1', 29500), 1)"
    assert "timed out" in finish([cluster.start(1, sys.executable, "-c", knock)])[0][0]
    doctors = [cluster.member(host, "doctor", "--wait", 120) for host in range(3)]
    for output, code in finish(doctors):
        assert (code, output.count("reached and verified")) == (0, 2), output
    with cluster.capturing(capture):
        dealer = cluster.member(2, "party")
        torchrun = "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"
        # torchrun's agent talks to itself, and the firewall has no rule for that.
        cluster.start(1, "nft", "insert rule inet firewall input iif lo accept").wait()
        bob = cluster.member(1, "party", "--cost", script, under=torchrun)
        outputs = assert_trained([cluster.member(0, "party", "--cost", script), bob])
        assert finish([dealer])[0][1] == 0
    (sent,) = {re.search(r"[\d,]+ rounds, ([\d,]+) bytes", output)[1] for output in outputs}
    captured = capture.read_bytes()
    assert len(captured) > int(sent.replace(",", "")) > 0
    assert MARKER not in captured
    assert not any(word in captured for word in (b"alice", b"progress", b"precision_bits"))


def test_a_cluster_meets_at_an_ipv6_master(cluster, tmp_path):
    cluster.drop_addresses("-4")
    (tmp_path / "meet.py").write_text("import crypten; crypten.communicator.get().barrier()")
    flags = "-n", 2, "--master-addr", "2001:db8::1", tmp_path / "meet.py"
    for output, code in finish([cluster.party(rank, "--rank", rank, *flags) for rank in (0, 1)]):
        assert code == 0, output


def test_parties_meet_again_when_elastic_torchrun_restarts_them(cluster, tmp_path):
    """Rank 1's launcher is killed. The other agent then restarts without counting a failure."""
    (tmp_path / "once.py").write_text(
        f"""
import crypten, os, pathlib, psutil, time
failed, own = pathlib.Path({str(tmp_path / "failed")!r}), crypten.communicator.get()
first = not failed.exists()
own.barrier()
if first:
    if own.get_rank() == 1:
        failed.touch()
        psutil.Process().parent().parent().kill()
    time.sleep(600)
print("done after", os.environ["TORCHELASTIC_RESTART_COUNT"])
"""
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--max-restarts", 1]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{MASTER}:29400"]
    agents = [
        cluster.start(
            host,
            *(
                *torchrun,
                "--local-addr",
                f"192.0.2.{host + 1}",
                "--rdzv-conf",
                f"is_host={not host}",
            ),
            *("-m", "mpcpack", "party", tmp_path / "once.py"),
        )
        for host in (0, 1)
    ]
    for output, code in finish(agents):
        assert (code, "done after" in output) == (0, True), output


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
    assert "has been silent for 10 s" in outputs[2][0]


@pytest.fixture
def endless_roster(cluster, tmp_path):
    (tmp_path / "endless.py").write_text(ENDLESS)
    cluster.write_roster("[2001:db8::{}]")
    members = [cluster.member(host, "party", tmp_path / "endless.py") for host in range(3)]
    for party in members[:2]:
        assert any("running" in line for line in party.stdout)
    return members


def test_each_member_has_one_port_and_a_killed_one_is_named(cluster, endless_roster):
    listening = finish([cluster.start(host, "ss", "-Hltun") for host in range(3)])
    addresses = [[line.split()[4] for line in output.splitlines()] for output, _ in listening]
    assert addresses == [[f"[2001:db8::{host + 1}]:{7001 + host}"] for host in range(3)]
    endless_roster.pop(0).kill()
    for output, code in finish(endless_roster, 60):
        assert code == 1
        assert "PartyError: rank 0 (alice) died" in output


def test_a_cut_link_ends_every_member(cluster, endless_roster):
    cluster.cut(1)
    outputs = finish(endless_roster, 60)
    assert all(code == 1 and "has been silent for 10 s" in output for output, code in outputs)
    assert all("PartyError: rank 1 (bob)" in output for output, _ in outputs[::2])
