import os
import random
from pathlib import Path

import numpy as np
import pytest

from mpcpack.weights import apply_delta, create_delta
from mpcpack.weights.deltas.trees import BLOCK_BYTES

GOLDEN = Path(__file__).parent / "golden"


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


@pytest.mark.parametrize(
    ("base_size", "tuned_size"),
    [(0, 0), (0, 7), (7, 0), (1001, 1001), (5003, 999), (999, 5003), (BLOCK_BYTES + 1,) * 2],
)
def test_files_of_any_two_sizes_come_back(round_trip, base_size, tuned_size):
    report = round_trip(noise(base_size, 1), noise(tuned_size, 2))
    assert report.unmatched_bytes == max(0, tuned_size - base_size)


def test_report_locates_the_readable_tail(round_trip, tmp_path):
    head, tail = noise(300, 1), noise(100, 2)
    report = round_trip(noise(300), head + tail)
    assert [(part.start, part.size) for part in report.unmatched] == [(300, 100)]
    assert "bytes 300 to 400" in str(report)
    stored = (tmp_path / "delta").read_bytes()
    assert tail in stored
    assert head[:16] not in stored


def test_folders_keep_empty_and_oddly_named_entries(round_trip):
    odd = os.fsdecode(b"caf\xe9\n")
    tuned = {"a": {"b": {}, "empty": b""}, "a.": b"1", odd: b"new"}
    report = round_trip({"a": b"a file here", "unused": b"x"}, tuned)
    assert str(report).encode().count(b"\n") == 1 + len(report.unmatched)


def test_raw_shards_cut_at_other_places_are_laid_end_to_end(round_trip):
    data = noise(120_000)
    base = {f"part-{n}.bin": data[n * 10_000 : (n + 1) * 10_000] for n in range(12)}
    tuned = {"part-00001-of-00002.bin": data[:77_777], "part-00002-of-00002.bin": data[77_777:]}
    report = round_trip(base, tuned)
    assert not report.unmatched
    assert report.delta_bytes < 2000


def test_a_renamed_copy_of_a_base_file_is_not_published(round_trip):
    report = round_trip({"vocab.txt": noise(999), "b": b"x"}, {"tokens": {"list": noise(999)}})
    assert not report.unmatched


@pytest.mark.parametrize("folder_side", ["base", "tuned"])
def test_a_lone_file_is_matched_with_the_largest_file_of_a_folder(round_trip, folder_side):
    sides = {"base": noise(9000) + b"a", "tuned": noise(9000) + b"b"}
    sides[folder_side] = {"config": b"{}", "weights": sides[folder_side]}
    assert round_trip(**sides).delta_bytes < 1000


def test_floats_in_an_unknown_format_are_split_into_planes(round_trip):
    base = np.random.default_rng(0).standard_normal(100_000).astype("<f4")
    tuned = base.view("<u4") ^ np.frombuffer(noise(100_000), np.uint8)
    assert round_trip(b"odd" + base.tobytes(), b"odd" + tuned.tobytes()).delta_bytes < 101_000


def test_links_as_in_a_hub_snapshot_become_files(tmp_path, write, contents):
    blobs = write("blobs", {"1": noise(500), "2": noise(600)})
    base, tuned, out = write("base", {}), write("tuned", {}), tmp_path / "out"
    (base / "model").symlink_to("../blobs/1")
    (tuned / "model").symlink_to("../blobs/2")
    (blobs / "2").chmod(0o755)
    create_delta(base, tuned, tmp_path / "delta")
    apply_delta(base, tmp_path / "delta", out)
    assert contents(out) == {"model": noise(600)}
    assert not (out / "model").is_symlink()
    assert os.access(out / "model", os.X_OK)


def test_progress_rises_to_its_total(tmp_path, write):
    base, tuned = write("base", noise(100)), write("tuned", {"a": noise(70), "b": noise(300)})
    created, applied = [], []
    create_delta(base, tuned, tmp_path / "d", progress=lambda *step: created.append(step))
    apply_delta(base, tmp_path / "d", tmp_path / "o", progress=lambda *step: applied.append(step))
    for steps in (created, applied):
        assert len(steps) > 2
        assert steps == sorted(steps)
        assert steps[-1][0] == steps[-1][1]


def test_a_version_1_delta_still_applies(tmp_path, contents):
    apply_delta(GOLDEN / "base", GOLDEN / "v1.delta", tmp_path / "out")
    assert contents(tmp_path / "out") == contents(GOLDEN / "tuned")


def test_hidden_files_are_left_out_and_listed_unless_asked_for(write, contents, tmp_path):
    visible = {"weights": b"new", "part": {}}
    tuned = {**visible, ".env": b"TOKEN=1", ".git": {"config": b"url"}, "part": {".netrc": b"x"}}
    base, folder = write(".base", {"weights": b"old", ".env": b"TOKEN=0"}), write(".tuned", tuned)
    for hidden, expected in [(False, visible), (True, tuned)]:
        report = create_delta(base, folder, tmp_path / "delta", hidden=hidden, overwrite=True)
        apply_delta(base, tmp_path / "delta", tmp_path / "out", overwrite=True)
        assert contents(tmp_path / "out") == expected
        assert report.left_out == (() if hidden else (".env", ".git", "part/.netrc"))
        assert ("\n  .git\n" in str(report)) != hidden
