import itertools
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import reduce
from operator import getitem

import crypten
import pytest
import torch

from mpcpack import launch, load_shares, save_shares
from mpcpack.errors import DesyncError, PackError, PartyError
from mpcpack.packing.values import pack_document, unpack_document


def rank():
    return crypten.communicator.get().get_rank()


def secret(number):
    return crypten.cryptensor(torch.tensor([float(number)]))


def save(folder, number=1):
    save_shares(secret(number), str(folder).format(rank=rank()))


def load(folder):
    return load_shares(str(folder).format(rank=rank())).get_plain_text().item()


@pytest.fixture
def refused(warm):
    """Checks that every party raises the same error, and that they can go on together."""

    def check(kind, words, step, *args, world_size=2, **options):
        def job():
            with pytest.raises(kind) as caught:
                step(*args)
            return str(caught.value), secret(3).get_plain_text().item()

        (outcome,) = set(warm(world_size, **options).run(job))
        assert words in outcome[0]
        assert outcome[1] == 3

    return check


def test_each_party_has_one_private_file(warm, tmp_path):
    for number in (1, 2):
        warm(2).run(save, tmp_path / "save", number)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"save": 0o700, "rank-0.shares": 0o600, "rank-1.shares": 0o600}
    assert warm(2).run(load, tmp_path / "save") == [2, 2]


def test_files_from_different_saves_are_refused(warm, tmp_path, refused):
    warm(2).run(save, tmp_path)
    old = (tmp_path / "rank-1.shares").read_bytes()
    warm(2).run(save, tmp_path)
    (tmp_path / "rank-1.shares").write_bytes(old)
    refused(PackError, "different saves", load, tmp_path)


def test_a_seed_does_not_repeat_the_name_of_a_save(tmp_path, refused):
    for name, number in (("a", 1), ("b", 2)):
        launch(save, tmp_path / name, number, seed=0)
    shutil.copy(tmp_path / "b/rank-1.shares", tmp_path / "a")
    refused(PackError, "different saves", load, tmp_path / "a")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: shutil.copy(path.with_name("rank-0.shares"), path), "shares of rank 0"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "truncated"),
        (os.remove, "rank 1 is missing"),
    ],
)
def test_one_partys_bad_file_stops_all(warm, tmp_path, refused, damage, words):
    warm(2).run(save, tmp_path)
    damage(tmp_path / "rank-1.shares")
    refused(PackError, words, load, tmp_path)


@pytest.mark.parametrize(("saved", "loaded"), [(2, 3), (3, 2)])
def test_another_world_size_is_refused(warm, tmp_path, refused, saved, loaded):
    warm(saved).run(save, tmp_path)
    refused(PackError, f"world_size={saved}", load, tmp_path, world_size=loaded)


def test_another_precision_is_refused(tmp_path, refused):
    launch(save, tmp_path, config={"encoder.precision_bits": 20})
    refused(PackError, "precision of 20 bits", load, tmp_path)


def test_no_save_at_all_is_file_not_found(tmp_path, refused):
    refused(FileNotFoundError, "No party has saved", load, tmp_path / "nothing")


def test_no_model_changes_unless_it_fits_on_every_party(warm, tmp_path, refused):
    def load_into_misfit():
        model = crypten.nn.Linear(2 + rank(), 1)
        try:
            load_shares(tmp_path, model)
        finally:
            assert not model.encrypted

    warm(2).run(lambda: save_shares(crypten.nn.Linear(2, 1).encrypt(), tmp_path))
    refused(PackError, "weight is [1, 2] there and [1, 3] here", load_into_misfit)
    refused(TypeError, "CrypTen or torch module", load_shares, tmp_path, "model")
    refused(TypeError, "Pass one model", load_shares, tmp_path, [])


def test_other_hosts_learn_only_the_type_of_an_error(warm, tmp_path):
    (tmp_path / "acme-merger-1").touch()

    def job():
        with pytest.MonkeyPatch.context() as patch:
            for module in ("agreement", "store"):
                patch.setattr(f"mpcpack.models.shares.{module}.between_hosts", lambda: True)
            with pytest.raises(OSError) as saving:
                save(tmp_path / "acme-merger-{rank}")
            with pytest.raises(FileNotFoundError):
                load(tmp_path / "acme-merger-{rank}")
        return str(saving.value)

    parties = warm(2, record=True)
    elsewhere, there = parties.run(job)
    assert "acme-merger-1 is a file" in there and elsewhere.startswith("On rank 1: ")
    seen = b"".join(event.value.numpy().tobytes() for event in parties.transcript[0])
    assert b"OSError" in seen and b"acme" not in seen and "acme" not in elsewhere


def test_a_model_of_the_users_own_class_needs_an_instance(warm, tmp_path, refused):
    class Own(crypten.nn.Linear):
        pass

    warm(2).run(lambda: save_shares(Own(2, 1).encrypt(), tmp_path))
    refused(TypeError, "your own code", load_shares, tmp_path)
    assert warm(2).run(lambda: load_shares(tmp_path, Own(2, 1)).encrypted) == [True, True]


@pytest.mark.parametrize(
    ("kind", "words", "value", "folder"),
    [
        (
            TypeError,
            "On rank 1: Cannot store object",
            lambda: [secret(2), [1, object()][rank()]],
            "",
        ),
        (PackError, "different things", lambda: [secret(2), secret(2)][: rank() + 1], ""),
        (PackError, "broadcast_size=True", lambda: secret(2).repeat(2 + rank()), ""),
        (OSError, "is a file", lambda: secret(2), "rank-1.shares"),
    ],
)
def test_a_save_that_fails_on_one_party_fails_on_all(
    warm, tmp_path, refused, kind, words, value, folder
):
    warm(2).run(save, tmp_path)
    refused(kind, words, lambda: save_shares(value(), tmp_path / (folder if rank() else "")))
    assert warm(2).run(load, tmp_path) == [1, 1]
    assert not list(tmp_path.glob(".*.pending/*"))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (lambda: secret(3) * (2 + rank()), "different public values"),
        (lambda: {"best": [[secret(3), secret(4)][rank()]]}, "different secrets"),
        (lambda: crypten.nn.Linear(2, 1).encrypt(src=rank()), "different secrets"),
    ],
)
def test_what_step_checks_would_not_open_is_not_saved(warm, tmp_path, value, words):
    warm(2).run(save, tmp_path)
    with pytest.raises(DesyncError, match=rf"(?s)save_shares\(value.*{words}"):
        warm(2).run(lambda: save_shares(value(), tmp_path))
    assert sorted(os.listdir(tmp_path)) == ["rank-0.shares", "rank-1.shares"]
    assert warm(2).run(load, tmp_path) == [1, 1]


def save_and_die(folder, number, victim, last_step):
    """Kills `victim` just before its `last_step`th call that changes the disk."""
    steps = itertools.count()

    def mortal(call):
        def wrapper(*args, **kwargs):
            if next(steps) == last_step:
                os.kill(os.getpid(), signal.SIGKILL)
            return call(*args, **kwargs)

        return wrapper

    if rank() == victim:
        os.replace, os.fsync, os.rmdir = map(mortal, (os.replace, os.fsync, os.rmdir))
    save(folder, number)


@pytest.mark.parametrize("victim", [pytest.param(0, marks=pytest.mark.slow), 1])
def test_a_kill_at_any_step_leaves_a_whole_save(warm, tmp_path, victim):
    outcomes = []
    for step in itertools.count():
        folder = tmp_path / f"{step}" / "disk-{rank}"
        warm(2).run(save, folder, 1)
        try:
            launch(save_and_die, folder, 2, victim, step)
        except PartyError:
            outcomes += set(warm(2).run(load, folder))
        else:
            break
    # The first five steps write the pending file. A kill at the rename may fall either way.
    assert outcomes[:5] == [1] * 5
    assert outcomes[5] in (1, 2)
    assert outcomes[6:] == [2, 2]


def test_a_half_committed_save_outlives_the_crash_of_the_next(warm, tmp_path):
    def save_but_fail_to_rename(number):
        def failing(source, target, replace=os.replace):
            if str(target).endswith("rank-1.shares"):
                raise OSError("disk unplugged")
            replace(source, target)

        os.replace = failing
        save(tmp_path, number)

    warm(2).run(save, tmp_path, 1)
    with pytest.raises(PartyError, match="disk unplugged"):
        launch(save_but_fail_to_rename, 2)
    with pytest.raises(PartyError):
        launch(save_and_die, tmp_path, 3, 1, 3)
    assert warm(2).run(load, tmp_path) == [2, 2]

    warm(2).run(save, tmp_path, 4)
    assert sorted(os.listdir(tmp_path)) == ["rank-0.shares", "rank-1.shares"]


def test_of_two_jobs_that_save_at_once_one_is_refused(warm, tmp_path, refused, wait_until):
    def save_slowly():
        def held_up(*args, replace=os.replace):
            (tmp_path / "started").touch()
            wait_until((tmp_path / "go").exists)
            replace(*args)

        os.replace = held_up
        save(tmp_path / "save", 2)

    warm(2).run(save, tmp_path / "save", 1)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(launch, save_slowly)
        assert wait_until((tmp_path / "started").exists)
        try:
            refused(PackError, "Another job is saving", save, tmp_path / "save", 3)
        finally:
            (tmp_path / "go").touch()
        first.result()
    assert warm(2).run(load, tmp_path / "save") == [2, 2]


def test_racing_jobs_always_leave_a_whole_save(warm, tmp_path):
    def race(number):
        loaded = []
        for attempt in range(25):
            folder = tmp_path / str(attempt)
            with suppress(PackError):
                save(folder, number)
                loaded.append(attempt)
        return loaded

    jobs = warm(2), warm(2, seed=0)
    with ThreadPoolExecutor() as pool:
        saved = list(pool.map(lambda job, number: job.run(race, number)[0], jobs, (1, 2)))
    outcomes = warm(2).run(lambda: [load(tmp_path / str(attempt)) for attempt in range(25)])[0]
    assert all(attempt in saved[int(number) - 1] for attempt, number in enumerate(outcomes))


def set_in(document, path, value):
    *parents, last = path
    reduce(getitem, parents, document)[last] = value


@pytest.mark.parametrize(
    ("path", "value", "words"),
    [
        (("value", 1, 0, 1), 7, "item 7 of 3 shares"),
        (("value", 1, 0, 1), -1, "item -1 of 3 shares"),
        (("value", 1, 0, 1), 1, "does not use"),
        (("shares", 0, "sharing"), "boolean", "neither arithmetic nor binary"),
        (("shares", 0, "sharing"), "binary", "ranks 0 and 1"),
        (("shares", 0, "share"), torch.ones(5, dtype=torch.int64), "ranks 0 and 1"),
        (("shares", 0, "share"), torch.ones(1), "int64"),
        (("shares", 0, "precision_bits"), 10**12, "precision"),
        (("models", 0, "structure", "weights", "weight", "shape"), [2**20] * 2, "more weights"),
        (("save",), ["a list"], "which save"),
    ],
)
def test_nonsense_behind_a_good_checksum_is_refused_on_all(
    warm, tmp_path, refused, path, value, words
):
    warm(2).run(lambda: save_shares([secret(1), crypten.nn.Linear(2, 1).encrypt()], tmp_path))
    file = tmp_path / "rank-1.shares"
    document = unpack_document(file.read_bytes(), "shares")
    set_in(document, path, value)
    file.write_bytes(pack_document("shares", document))
    refused(PackError, words, load_shares, tmp_path)
