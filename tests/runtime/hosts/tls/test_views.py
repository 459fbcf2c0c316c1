"""All that the dealer and each peer receive, as values change that they should not know."""

import json
import pickle
import random
from collections import defaultdict
from functools import partial

import crypten
import crypten.communicator as comm
import numpy as np
import pytest
import torch

from mpcpack import DesyncError, current_party
from mpcpack.runtime.hosts.tls import gate, links, mesh
from mpcpack.wire.checks import equality
from mpcpack.wire.steps import current_steps

ALICE, BOB, DEALER = range(3)
# A rank's first call may come while its peer's launcher still has the port.
EARLY_RANK = {"protocol": gate.PROTOCOL, "purpose": gate.DATA, "facts": {}}


def tapped(fn, folder, *args):
    """Runs `fn`, and writes down each message that this party sends meanwhile and afterwards."""
    mailbox, rank = current_steps("").mailbox, current_party().rank
    file = folder / f"sent-{rank}"
    file.write_bytes(b"")

    def noting(peer, send, header, parts):
        with file.open("ab") as opened:
            pickle.dump((peer, header, b"".join(part.tobytes() for part in parts)), opened)
        send(header, parts)

    for peer, link in mailbox.links.items():
        link.send = partial(noting, peer, link.send)
    return fn(*args)


@pytest.fixture
def views(sides, monkeypatch):
    """Runs a job. Gives its results, and each member's notes and messages by their sender.

    The dealer may leave before a party's last note, so its view has all that was posted for it too.
    """
    notes, admit, receive = defaultdict(list), gate.Gate._admit, links.Link.receive
    post = mesh.Mesh.post

    async def admitting(self, link, expected):
        link.holder = self._roster.rank
        await admit(self, link, expected)

    async def receiving(link):
        if note := await receive(link):
            said = {k: v for k, v in note.items() if k not in ("id", "joined")}
            if said != EARLY_RANK:
                notes[link.holder].append(said)
        return note

    def posting(self, for_parties, for_dealer):
        if self._roster.rank != DEALER:
            notes[DEALER].append(json.loads(json.dumps(for_dealer)))
        post(self, for_parties, for_dealer)

    monkeypatch.setattr(mesh.Mesh, "post", posting)
    monkeypatch.setattr(gate.Gate, "_admit", admitting)
    monkeypatch.setattr(links.Link, "receive", receiving)

    def run(fn, *args):
        notes.clear()
        folder, messages = sides.folder, defaultdict(list)
        results = sides.run(lambda: tapped(fn, folder, *args))
        for sender in (ALICE, BOB):
            with (folder / f"sent-{sender}").open("rb") as file:
                while file.peek():
                    peer, header, body = pickle.load(file)
                    messages[sender, peer].append((header, body))
        return results, dict(notes), messages

    return run


def statements(notes):
    """What was ever said, less who had come by when."""
    pairs = [pair for note in notes for pair in note.items()]
    return {json.dumps(pair) for pair in pairs if pair[0] != "missing"}


def secret(*values):
    return crypten.cryptensor(torch.tensor(values))


def test_the_dealer_gets_the_same_whatever_the_parties_open(views):
    def job(count):
        opened = int(secret(float(count)).get_plain_text())
        x = secret(*range(100, 200)) * 1.0
        for _ in range(opened % 5):
            comm.get().barrier()
        x = x.roll(opened)[opened - 50 : opened - 46] / opened
        return (x * x + opened).relu().get_plain_text().tolist()

    (results, notes, messages), (others, other_notes, other_messages) = (
        views(job, 73),
        views(job, 91),
    )
    assert results[ALICE] != others[ALICE]
    assert statements(notes[DEALER]) == statements(other_notes[DEALER])
    assert messages[ALICE, DEALER] == other_messages[ALICE, DEALER] != []
    assert messages[BOB, DEALER] == []
    assert "program" not in str(notes[DEALER])
    assert "program" in str(notes[BOB])


def test_the_dealer_is_not_told_how_a_party_failed(views):
    def job(count):
        return [1 / count][1] if current_party().rank else comm.get().barrier()

    (errors, notes, _), (_, other_notes, _) = views(job, 0), views(job, 1)
    assert statements(notes[DEALER]) == statements(other_notes[DEALER])
    assert [error.rank for error in errors] == [BOB] * 3
    assert ["ZeroDivisionError" in str(error) for error in errors] == [True, True, False]


MISTAKES = {
    "factor": lambda x, mine: (x * float(mine)).relu().get_plain_text(),
    "index": lambda x, mine: x[mine % 7].get_plain_text(dst=0),
    "never opened": lambda x, mine: ((x + mine) * x).share,
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_parties_learn_only_that_their_public_values_differ(views, mistake):
    def job(salaries):
        mistake(secret(*map(float, range(7))), salaries[current_party().rank])

    (errors, notes, messages), (_, other_notes, other_messages) = (
        views(job, salaries) for salaries in ((52_000, 48_000), (61_000, 48_000))
    )
    assert [type(error) for error in errors] == [DesyncError] * 3
    assert "different public values or indices" in str(errors[BOB])
    assert "test_views.py" not in str(errors[DEALER])

    def reports(notes):
        return {json.dumps(note["report"][1:]) for note in notes[BOB] if note.get("report")}

    assert reports(notes) == reports(other_notes) != set()
    sent, other_sent = messages[ALICE, BOB], other_messages[ALICE, BOB]
    assert [header for header, _ in sent] == [header for header, _ in other_sent]
    assert [header[-1:] for header, _ in sent[-2:]] == [b"?"] * 2  # and so no share after the test


def test_what_the_equality_test_sends_is_fresh_and_on_the_curve():
    def is_on_curve(u):
        return pow(u**3 + 486662 * u * u + u, 2**254 - 10, 2**255 - 19) == 1

    sent = []

    def echo(notes):
        sent.append(notes[1])
        return notes

    for digest in [b"same", b"same", *(bytes([number]) for number in range(40))]:
        assert not equality.all_equal(digest, 0, [1], echo)
    assert len(set(sent)) == len(sent)
    assert all(is_on_curve(int.from_bytes(point, "little")) for point in sent[::2])


def test_each_host_draws_its_own_numbers_and_a_desync_says_to_seed(sides):
    def draw():
        common = torch.rand(1, generator=crypten.generators["global"][torch.device("cpu")])
        own = torch.rand(1).item(), np.random.rand(), random.random()
        # The state that a known seed gives could be found by trying all 2^32.
        replayed = torch.rand(1, generator=torch.Generator().manual_seed(torch.initial_seed()))
        torch.manual_seed(0)
        secret(1.0, 2.0, 3.0)[torch.randperm(3)].get_plain_text()
        return common.item(), own, replayed.item()

    (common, own, replayed), (their_common, theirs, _), _ = sides.run(draw)
    assert common == their_common
    assert not {*own} & {*theirs, replayed}
    errors = sides.run(lambda: secret(*range(30))[torch.randperm(30)].get_plain_text())
    assert "torch.manual_seed(0)" in str(errors[ALICE])


def test_what_opens_secrets_or_fixes_masks_is_refused(sides):
    def job():
        x, refused = secret(1.0), []
        for mode, call in [
            ("debug_mode", lambda: repr(x)),
            ("validation_mode", lambda: x.relu()),
            ("debug_mode", lambda: crypten.manual_seed(1, 2, 3)),
        ]:
            with crypten.cfg.temp_override({f"debug.{mode}": True}):
                with pytest.raises(RuntimeError, match="refused between hosts") as caught:
                    call()
                refused.append(str(caught.value).split()[0])
        return refused, comm.get().get_communication_stats()["rounds"]

    names = ["cfg.debug.debug_mode", "cfg.debug.validation_mode", "crypten.manual_seed"]
    assert sides.run(job)[BOB] == (names, 0)
    with pytest.raises(ValueError, match="debug_mode is refused between hosts"):
        sides.start("alice", config={"debug.debug_mode": True}).result()
