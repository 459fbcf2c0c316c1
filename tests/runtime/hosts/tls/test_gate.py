"""Who is turned away at a party's port, and what the doctor finds there."""

import asyncio
import json
import random
import socket
import ssl
import struct
from contextlib import ExitStack, suppress
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from mpcpack import DesyncError, PartyError, PartyTimeout, current_party
from mpcpack.cli import main
from mpcpack.runtime.hosts import peers
from mpcpack.runtime.hosts.meeting import Meeting
from mpcpack.runtime.hosts.supervising import HostSupervisor
from mpcpack.runtime.hosts.tls import gate, keys, links
from mpcpack.runtime.hosts.tls.roster import Address, load_roster
from mpcpack.runtime.processes.failures import Activity
from mpcpack.wire.checks.status import out_of_step


def own_rank():
    return current_party().rank


def private_key(path):
    return serialization.load_pem_private_key(path.read_bytes(), None)


def call(sides, name=None, *, newest=ssl.TLSVersion.TLSv1_3, over=None):
    """A TLS client at Alice's port, with that member's certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.maximum_version = newest
    if name is not None:
        context.load_cert_chain(sides.folder / f"{name}.crt", sides.key(name))
    return context.wrap_socket(over or sides.connect("alice"))


def heard_by(sides, name=None, **options):
    with suppress(OSError), call(sides, name, **options) as connection:
        return connection.recv(100)
    return b""


@pytest.fixture
def alice(sides):
    """Alice's side of the meeting, without a job."""
    roster = load_roster(sides.roster, sides.key("alice"))
    with links.listen(roster.own.address) as listener:
        hosts = Meeting(roster, listener, roster.facts())
        yield hosts
        hosts.mesh.close()


def test_strangers_hear_nothing_are_logged_and_do_not_stop_the_job(
    sides, caplog, monkeypatch, wait_until
):
    monkeypatch.setattr(gate, "MOST_UNPROVEN", 20)
    monkeypatch.setattr(gate, "HANDSHAKE_SECONDS", 600)  # the job cannot be waiting these out
    first = sides.start("alice", own_rank)
    assert wait_until(lambda: sides.listens("alice"))
    assert heard_by(sides) == heard_by(sides, "mallory") == b""
    assert heard_by(sides, "bob", newest=ssl.TLSVersion.TLSv1_2) == b""
    sides.connect("alice").sendall(b"GET / HTTP/1.1\r\n\r\n")
    for stalled in range(120):
        sides.connect("alice").sendall(b"\x16\x03\x01"[: stalled % 4])
    assert sides.run(own_rank, ("bob", "carol")) == [1, None]
    assert first.result() == 0
    for reason in ("no certificate", "not the one in the roster", "unsupported protocol", "http"):
        assert reason in caplog.text
    assert "in all: too many connections had not finished the handshake" in caplog.text
    assert len(caplog.records) < 40


def test_a_member_gets_through_in_the_midst_of_a_flood_from_its_own_address(sides, monkeypatch):
    monkeypatch.setattr(gate, "MOST_UNPROVEN", 20)
    roster = load_roster(sides.roster, sides.key("alice"))

    def flood(count):
        for _ in range(count):
            sides.connect("alice").sendall(b"\x16")

    with links.listen(roster.own.address) as listener:
        flood(40)
        bob = sides.connect("alice")
        flood(5)
        hosts = Meeting(roster, listener, {})  # so that it finds all of them waiting
        try:
            assert heard_by(sides, "carol")
            assert heard_by(sides, "bob", over=bob)
        finally:
            hosts.mesh.close()


def test_a_stalled_handshake_is_ended(sides, alice, caplog, monkeypatch):
    monkeypatch.setattr(gate, "HANDSHAKE_SECONDS", 0.1)
    assert sides.connect("alice").recv(1) == b""
    assert "did not finish the handshake in time" in caplog.text


def test_a_certificate_that_expires_after_the_start_is_turned_away(sides, caplog, request):
    old = keys.certify(private_key(sides.key("bob")), datetime.now(UTC) - timedelta(4000))
    (sides.folder / "bob.crt").write_bytes(old)
    request.getfixturevalue("alice")
    assert heard_by(sides, "bob") == b""
    assert "certificate has expired" in caplog.text


def test_a_member_cannot_sign_a_certificate_for_another(sides, caplog, request):
    def certify(name, signer):
        subject, issuer = (x509.Name.from_rfc4514_string(f"CN={one}") for one in (name, signer))
        now, key = datetime.now(UTC), private_key(sides.key(name)).public_key()
        certificate = (
            x509.CertificateBuilder(issuer, subject, key, 1, now - timedelta(1), now + timedelta(1))
            .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
            .sign(private_key(sides.key(signer)), hashes.SHA256())
        )
        (sides.folder / f"{name}.crt").write_bytes(
            certificate.public_bytes(serialization.Encoding.PEM)
        )

    certify("carol", signer="carol")
    certify("mallory", signer="carol")
    request.getfixturevalue("alice")
    assert heard_by(sides, "carol") != b""
    assert heard_by(sides, "mallory") == b""
    assert "not the one in the roster" in caplog.text


def test_a_member_at_anothers_address_is_not_taken_for_it(sides, alice, wait_until):
    carol = load_roster(sides.roster, sides.key("carol"))

    async def pose_as_bob():
        with links.listen(carol.members[1].address) as listener:
            door = gate.Gate(carol, gate.CONTROL, {}, print)
            door.start(door.accept(listener))
            problems = alice.mesh.gate.problems
            await asyncio.to_thread(wait_until, lambda: "certificate" in problems.get(1, ""))
            await door.close()
            return problems[1], door.hellos

    assert asyncio.run(pose_as_bob()) == ("its certificate is not the one in the roster", {})
    assert alice.mesh.peers == {}


def test_a_party_whose_certificate_is_out_of_date_in_the_others_roster_is_told(sides, alice):
    stale = sides.write_roster("stale.toml", bob="mallory")
    error = sides.start("mallory", roster=stale, join_timeout=2).result()
    assert isinstance(error, PartyTimeout)
    assert "it does not accept this host's certificate" in str(error)


def test_a_second_process_with_one_key_is_turned_away_alone(sides, caplog, wait_until):
    first = [sides.start(name, own_rank) for name in ("alice", "bob")]
    assert wait_until(lambda: sides.listens("bob"))
    assert "Is this party running already?" in str(sides.start("bob", own_rank).result())
    elsewhere = f"127.0.0.1:{sides.reserve_port()}"
    assert wait_until(lambda: b'"joined": "' in whole_hello(sides))
    twin = sides.start("bob", own_rank, listen=elsewhere, join_timeout=2).result()
    assert "started twice" in str(twin)
    assert "rank 1 (bob) has joined already" in caplog.text
    assert [one.result() for one in (*first, sides.start("carol"))] == [0, 1, None]


def test_a_peers_next_job_is_not_taken_for_a_second_process(sides, alice, caplog, wait_until):
    bob = load_roster(sides.roster, sides.key("bob"))
    with links.listen(bob.own.address) as listener, ExitStack() as cleanup:
        cleanup.callback(Meeting(bob, listener, {}).mesh.close)
        assert wait_until(lambda: alice.mesh.peers)
        alice.mesh.gate.retire()
        with call(sides, "bob") as connection:
            connection.sendall(note({"protocol": 2, "purpose": "control", "id": "2", "facts": {}}))
            while connection.recv(1 << 14):
                pass
    assert "started twice" not in caplog.text


def test_a_host_that_knows_its_own_name_as_loopback_is_told(sides, caplog, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    for host in ("localhost", "127.0.0.1", "alice.example"):
        links.listen(Address(host, sides.ports["alice"])).close()
    (line,) = caplog.messages
    assert "alice.example is 127.0.0.1 here" in line


def whole_hello(sides):
    with call(sides, "bob") as connection:
        return connection.recv(1 << 14)


def note(value):
    text = value if isinstance(value, bytes) else json.dumps(value).encode()
    return struct.pack("<I", len(text)) + text


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (struct.pack("<I", 2**32 - 1), "4,294,967,295 bytes, above the limit"),
        (note(b"[" * 100_000), "malformed note"),
        (note(b"\xff"), "malformed note"),
        (note({"protocol": 0, "facts": {}}), "joins in another way"),
    ],
    ids=["size", "depth", "encoding", "protocol"],
)
def test_a_members_malformed_hello_is_turned_away(sides, alice, caplog, wait_until, sent, reason):
    with call(sides, "bob") as connection:
        connection.sendall(sent)
        assert wait_until(lambda: reason in caplog.text)
    assert alice.mesh.peers == {}


def test_fuzzed_states_are_read_or_blamed_on_their_sender(alice, monkeypatch):
    monkeypatch.setattr(peers, "_REPORT_SECONDS", 0)
    supervisor = HostSupervisor(alice)  # with no rank to wait for
    supervisor._wait_until = lambda done, seconds: None
    supervisor._activities = lambda: {0: (Activity.RUNNING, [])}
    progress = [False, [[0, "sent", 1]], [0, 0, 0], [0, 0, 0], [0], 3, 77]
    step = [1, 1, "barrier", ["a.py", 3], 16, "TTP"]
    report = [progress, [step], [0, 1], None, False]
    sound = {"progress": progress, "ledger": {"rounds": 3}, "failure": [0, "x"], "report": report}
    sound["timed out"] = [3, "was running"]
    junk = [None, -1, 9, 1.5, float("inf"), "\x1b[2J", "__class__", [], [[]], {}, {"a": 1}]
    chance, outcomes = random.Random(0), set()

    def mutated(value):
        if not isinstance(value, list | dict) or not value or chance.random() < 0.2:
            return chance.choice(junk)
        place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy = value.copy()
        copy[place] = mutated(value[place])
        return copy

    for _ in range(1000):
        key = chance.choice(list(sound))
        alice.others = {1: {key: mutated(sound[key])}, 2: {}}
        try:
            supervisor._check()
            out_of_step(alice.read("progress", alice.progress))
            assert all(isinstance(ledger.rounds, int) for ledger in alice.ledgers().values())
            outcomes.add("read")
        except PartyError as error:
            lines = [str(error)] if type(error) is PartyError else str(error).split("\n")
            assert all(line.isprintable() for line in lines)
            outcomes.add("blamed" if "(bob) sent a malformed" in str(error) else type(error))
    assert outcomes == {"read", "blamed", PartyError, PartyTimeout, DesyncError}


def test_the_doctor_says_who_is_reached_and_verified(sides, alice):
    def doctor(roster, name):
        arguments = ["doctor", "--roster", roster, "--key", sides.key(name), "--wait", 2]
        return CliRunner().invoke(main, list(map(str, arguments)))

    report = doctor(sides.roster, "bob")
    assert report.exit_code == 1
    assert f"(alice) at 127.0.0.1:{sides.ports['alice']}: reached and verified\n" in report.output
    assert (
        f"(carol) at 127.0.0.1:{sides.ports['carol']}: not reached: connection refused"
        in report.output
    )
    report = doctor(sides.write_roster("pair.toml", dealer=None), "bob")
    assert "name of the dealer: None on this host, carol on alice" in report.output
    assert alice.mesh.peers == {}
