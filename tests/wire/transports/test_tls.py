"""The TLS transport and its frame reader, over a pair of local sockets."""

import random
import socket
import ssl
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from mpcpack.runtime.hosts.tls import keys
from mpcpack.wire import allowance
from mpcpack.wire.allowance import Allowance, Oversize
from mpcpack.wire.mailbox import COLLECTIVE, DIRECT, Mailbox
from mpcpack.wire.transports import tls
from mpcpack.wire.transports.interface import LinkDamaged, LinkLost
from mpcpack.wire.transports.tls import PREFIX, FrameReader, TlsTransport
from mpcpack.wire.transports.tls_session import Session


@pytest.fixture
def sessions(tmp_path):
    """Makes the two ends of a connection, past their handshake."""
    key, certificate = keys.generate(str(tmp_path / "both"))
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    for context in (server, client):
        context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
        context.load_cert_chain(certificate, key)
        context.load_verify_locations(certificate)
    server.num_tickets, own_sockets = 0, {}

    def connect(cleanup=None):
        ends = map((cleanup or at_the_end).enter_context, socket.socketpair())
        one, other = map(Session, ends, (client, server))
        own_sockets.update({1: one.socket, 0: other.socket})
        for speaker, listener in ((one, other), (other, one), (one, other)):
            speaker.shake_hands()
            listener.feed(speaker.encrypt())
        assert other.shake_hands()
        one.renew = other.renew = renew
        return one, other

    def renew(peer, as_server):
        connect.made.append(Session(own_sockets[peer], server if as_server else client))
        return connect.made[-1]

    connect.made = []
    with ExitStack() as at_the_end:
        yield connect


def mailbox(session, peer):
    limits = Allowance()
    return Mailbox({peer: TlsTransport(session, peer, limits, session.renew)}, limits)


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, dtype=np.uint8)


def test_both_ends_send_far_more_than_the_socket_holds_before_either_reads(sessions):
    sizes = [0, 1, 65_000, 3_000_000, *[20_000] * 100, 70_000, 8]

    def talk(rank, session):
        own = mailbox(session, 1 - rank)
        for number, size in enumerate(sizes):
            own.send(1 - rank, DIRECT + bytes([number]), np.array_split(noise(size, rank), 3))
        for number, size in enumerate(sizes):
            header, body = own.receive(1 - rank, DIRECT, size)
            assert header == DIRECT + bytes([number])
            assert np.array_equal(body, noise(size, 1 - rank))
        own.settle(1 - rank)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(talk, (0, 1), sessions(), timeout=120))


@pytest.mark.parametrize("senders", [(0, 1), (0,)], ids=["both ways", "one way"])
def test_no_key_seals_more_records_than_it_may(sessions, monkeypatch, senders):
    monkeypatch.setattr(tls, "RENEWAL_RECORDS", 20)
    sizes = [9, 100_000, 20_000, 0] * 50

    def talk(rank, session):
        own = mailbox(session, 1 - rank)
        for number, size in enumerate(sizes):
            if rank in senders:
                own.send(1 - rank, DIRECT, [noise(size, number)])
            if 1 - rank in senders:
                assert np.array_equal(own.receive(1 - rank, DIRECT)[1], noise(size, number))
            own.settle(1 - rank)

    first = sessions()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(talk, (0, 1), first, timeout=120))
    records = [session.records for session in (*first, *sessions.made)]
    assert sum(records) > 500
    assert max(records) < 70


def test_a_small_message_is_copied_and_a_large_one_is_lent_until_it_settles(sessions):
    one, other = sessions()
    sender, large, small = (
        TlsTransport(one, 1, Allowance(), one.renew),
        noise(5_000_000),
        noise(9),
    )
    sender.send(DIRECT, [small])
    assert sender.backlog() == 0
    sender.send(DIRECT, [large])
    sender.send(DIRECT, [small])
    small[:] = 0
    assert sender.backlog() == 2
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (sender.settle(), large.fill(0)))
        reader = FrameReader(other, 0, Allowance(), None)
        for size in (9, 5_000_000, 9):
            assert np.array_equal(reader.receive()[1], noise(size))


def test_a_peer_that_goes_ends_a_wait_to_send_and_a_wait_to_receive(sessions):
    one, other = sessions()
    own = mailbox(one, 1)
    own.send(1, DIRECT, [noise(5_000_000)])
    other.socket.close()
    with pytest.raises(LinkLost):
        own.settle(1)
    with pytest.raises(LinkLost):
        own.receive(1, DIRECT)


@pytest.mark.parametrize(
    ("lane", "size", "message"),
    [
        (COLLECTIVE, 17, "17 bytes where at most 16 were expected"),
        (COLLECTIVE, 1 << 30, "where at most 16"),
        (DIRECT, allowance.EARLY_BYTES + 1, "nothing here waits for"),
        (b"?", 2**63, "nothing here waits for"),
    ],
)
def test_a_message_that_is_too_large_gets_no_memory(sessions, lane, size, message):
    one, other = sessions()
    own = mailbox(one, 1)
    other.socket.sendall(other.encrypt(PREFIX.pack(1, size) + lane))
    other.socket.close()
    tracemalloc.start()
    try:
        with pytest.raises(Oversize, match=message):
            own.receive(1, COLLECTIVE, 16)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [0, 30_000])
def test_early_messages_share_one_limit_which_reading_them_frees(sessions, monkeypatch, size):
    monkeypatch.setattr(allowance, "EARLY_BYTES", 3 * (size + 513) - 1)
    sender, receiver = map(mailbox, sessions(), (1, 0))

    def overtake(count):
        for lane in [*[DIRECT] * count, COLLECTIVE]:
            sender.send(1, lane, [noise(size)])
        receiver.receive(0, COLLECTIVE, size)
        return [len(receiver.receive(0, DIRECT, size)[1]) for _ in range(count)]

    assert overtake(3) == overtake(3) == [size] * 3
    with pytest.raises(Oversize):
        overtake(4)


def test_every_altered_byte_is_found_although_the_link_then_falls_idle(sessions, monkeypatch):
    """The bytes of a record's length included, which leave its reader waiting for more."""
    monkeypatch.setattr(tls, "_IDLE_SECONDS", 0.002)
    record_size = 5 + PREFIX.size + 1 + 4 + 17
    for place, bit in [(place, bit) for place in range(record_size) for bit in (0x01, 0x20)]:
        with ExitStack() as cleanup:
            one, other = sessions(cleanup)
            TlsTransport(one, 1, Allowance(), one.renew).send(DIRECT, [noise(4)])
            record = bytearray(other.socket.recv(record_size, socket.MSG_WAITALL))
            record[place] ^= bit
            other.feed(record)
            other.socket.settimeout(30)
            reader = FrameReader(other, 0, Allowance(), None)
            for _ in range(2):
                with pytest.raises(LinkDamaged, match="link with rank 0"):
                    reader.receive()
            other.socket.close()
            one.socket.shutdown(socket.SHUT_RDWR)


def frames_by_hand(stream, most):
    """The frames of a stream, and the error that must end them."""
    frames = []
    while len(stream) >= 10:
        header_size, size = (
            int.from_bytes(stream[:2], "little"),
            int.from_bytes(stream[2:10], "little"),
        )
        header, rest = stream[10 : 10 + header_size], stream[10 + header_size :]
        if len(header) == header_size and size > most:
            return frames, Oversize
        if len(header) < header_size or len(rest) < size:
            break
        if header_size or size:
            frames.append((header, rest[:size]))
        stream = rest[size:]
    return frames, LinkLost


def test_fuzzed_frames_are_read_exactly_or_refused(sessions, monkeypatch):
    monkeypatch.setattr(allowance, "EARLY_BYTES", 300)
    chance, endings = random.Random(0), set()
    for _ in range(300):
        stream = bytearray()
        for _ in range(chance.randrange(1, 5)):
            header, body = (chance.randbytes(chance.choice([0, 1, 9, 200])) for _ in range(2))
            stream += PREFIX.pack(len(header), len(body)) + header + body
        for _ in range(chance.randrange(4)):
            at = chance.randrange(min(len(stream) + 1, chance.choice([12, 1000])))
            stream[at : at + chance.randrange(3)] = chance.randbytes(chance.randrange(3))
        expected, ending = frames_by_hand(bytes(stream), 300)
        endings.add(ending)
        with ExitStack() as cleanup:
            one, other = sessions(cleanup)
            cut = chance.randrange(len(stream) + 1)
            one.socket.sendall(one.encrypt(stream[:cut]) + one.encrypt(stream[cut:]))
            one.socket.close()
            reader = FrameReader(other, 0, Allowance(), None)
            read = [reader.receive() for _ in expected]
            assert [(header, body.tobytes()) for header, body in read] == expected
            with pytest.raises(ending):
                reader.receive()
    assert endings == {Oversize, LinkLost}
