import json
import os
import subprocess
import sys

import pytest
import xxhash
import zstandard
from click.testing import CliRunner

from mpcpack.cli import main
from mpcpack.errors import PackError
from mpcpack.weights import apply_delta, create_delta

TUNED = {"a": b"tuned a", "sub": {"b": b"tuned b"}}


@pytest.fixture(autouse=True)
def delta(tmp_path, write, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base = write("base", {"a": b"base a, the longer", "sub": {"b": b"base b"}})
    create_delta(base, write("tuned", TUNED), "delta")
    return tmp_path / "delta"


@pytest.fixture
def refused(tmp_path, contents):
    """Applies the delta, expecting an error and no change on disk."""

    def run(match, out="out", error=PackError, **options):
        before = contents(tmp_path)
        with pytest.raises(error, match=match):
            apply_delta("base", "delta", out, **options)
        assert contents(tmp_path) == before

    return run


def rewrite_manifest(delta, change):
    data = delta.read_bytes()
    start = len(data) - 24 - int.from_bytes(data[-24:-16], "little")
    manifest = json.loads(zstandard.decompress(data[start:-24]))
    change(manifest)
    frame = zstandard.compress(json.dumps(manifest).encode())
    body = data[:start] + frame + len(frame).to_bytes(8, "little")
    delta.write_bytes(body + xxhash.xxh3_128_digest(body))


@pytest.mark.parametrize("other", [b"base a, the longeR", b"short", None])
def test_a_wrong_base_is_refused(tmp_path, refused, other):
    (tmp_path / "base/a").unlink()
    if other:
        (tmp_path / "base/a").write_bytes(other)
    refused("Wrong base.*'a'")


def test_base_files_that_the_delta_does_not_use_may_differ(tmp_path, contents):
    (tmp_path / "base/README").write_text("added later")
    apply_delta("base", "delta", "out")
    assert contents(tmp_path / "out") == TUNED


def test_every_truncation_and_every_flipped_byte_is_refused(delta, refused):
    whole = delta.read_bytes()
    for place in range(len(whole)):
        delta.write_bytes(whole[:place])
        refused("not a delta|truncated or damaged")
        delta.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        refused("not a delta|truncated or damaged|damaged or malformed|Upgrade")


@pytest.mark.parametrize("name", ["../escaped", "{tmp}/escaped", "sub/../../escaped", ".", "a\0"])
@pytest.mark.parametrize("section", ["files", "base", "folders"])
def test_entries_cannot_point_outside_their_folder(tmp_path, delta, refused, name, section):
    def change(manifest):
        path = name.format(tmp=tmp_path)
        manifest[section][0] = (
            path if section == "folders" else manifest[section][0] | {"name": path}
        )

    rewrite_manifest(delta, change)
    refused("points outside")


@pytest.mark.parametrize(
    "change",
    [
        {"spans": [[7, 0, 1000]]},
        {"spans": [[7, 9, 0]]},
        {"spans": [[-1]]},
        {"spans": [[1 << 60]]},
        {"spans": [[3, 0, 0]]},
        {"spans": [[7, 0, 0, "F16", "F32"]]},
        {"spans": [[7, 0, 0, "I8", "F32"]]},
        {"digest": "0"},
        {"name": "sub/b"},
        {"name": "sub/b/c"},
    ],
    ids=str,
)
def test_a_manifest_that_contradicts_itself_is_refused(delta, refused, change):
    rewrite_manifest(delta, lambda manifest: manifest["files"][0].update(change))
    refused("damaged")


def test_an_output_is_replaced_only_on_request_and_then_whole(tmp_path, write, refused, contents):
    write("out", {"stale": b"x"})
    refused("--force", error=FileExistsError)
    apply_delta("base", "delta", "out", overwrite=True)
    assert contents(tmp_path / "out") == TUNED
    assert sorted(os.listdir()) == ["base", "delta", "out", "tuned"]


def test_an_interrupted_apply_keeps_the_old_output(write, refused):
    def interrupt_at_the_end(done, total):
        if done == total:
            raise KeyboardInterrupt

    write("out", {"old": b"x"})
    refused(None, error=KeyboardInterrupt, overwrite=True, progress=interrupt_at_the_end)


@pytest.mark.parametrize("out", ["base", "base/a", "base/sub", "delta", "."])
def test_not_even_force_replaces_an_input(refused, out):
    refused("would replace the input", out, FileExistsError, overwrite=True)


def test_create_does_not_replace_an_input():
    with pytest.raises(FileExistsError, match="would replace the input"):
        create_delta("base", "tuned", "tuned/a", overwrite=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.symlink_to(".."), "links to a folder that holds it"),
        (lambda path: path.symlink_to("missing"), "link to nothing"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_entries_that_cannot_be_read_to_an_end_are_named(tmp_path, make, message):
    make(tmp_path / "tuned/sub/odd")
    with pytest.raises((PackError, OSError), match=f"odd.*{message}"):
        create_delta("base", "tuned", "second")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("create base tuned -o delta", "--force"),
        ("create missing tuned -o out", "missing does not exist"),
        ("apply base tuned/a -o out", "not a delta"),
        ("apply tuned delta -o out", "Wrong base"),
        ("apply base/a delta -o out", "needs a folder"),
        ("apply base delta -o no/such/out", "does not exist"),
    ],
)
def test_the_command_fails_with_one_line(line, message):
    result = CliRunner().invoke(main, ["delta", *line.split()])
    assert result.exit_code == 1
    (error,) = result.output.splitlines()
    assert message in error


def test_the_commands_report_draw_a_bar_and_import_no_torch(tmp_path, contents):
    script = """
import sys
from mpcpack.cli import main
main("delta create base tuned -o delta --force".split(), standalone_mode=False)
main("delta apply base delta -o out".split(), standalone_mode=False)
assert "torch" not in sys.modules
"""
    terminal = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, env=terminal, check=True
    )
    assert "sub/b  bytes 6 to 7" in done.stdout
    assert "100%" in done.stderr
    assert contents(tmp_path / "out") == TUNED
