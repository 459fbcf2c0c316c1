"""The first screen of the manual's page on hosts, typed as it stands, each side in its folder."""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[4] / "docs" / "hosts.md"


def first_block(kind):
    return re.search(rf"^```{kind}\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)[1]


@pytest.mark.slow
def test_strangers_get_from_nothing_to_a_result(sides, tmp_path):
    *typed, shown = first_block("console").splitlines()
    commands = {name: command.split() for name, command in (line.split("$") for line in typed)}
    roster = re.sub(
        r"(\w+)\.example:7001", lambda at: f"127.0.0.1:{sides.ports[at[1]]}", first_block("toml")
    )
    python = [sys.executable, "-m"]
    for name in commands:
        (tmp_path / name).mkdir()
        subprocess.run([*python, "mpcpack", "keygen", name], cwd=tmp_path / name, check=True)
        (tmp_path / name / "roster.toml").write_text(roster)
    for name in commands:
        for other in commands.keys() - {name}:
            shutil.copy(tmp_path / name / f"{name}.crt", tmp_path / other)
    for name in ("alice", "bob"):
        (tmp_path / name / "richer.py").write_text(first_block("python notest"))
    with ExitStack() as cleanup:
        started = []
        for name, command in commands.items():
            process = subprocess.Popen(
                [*python, *command], cwd=tmp_path / name, stdout=subprocess.PIPE, text=True
            )
            started.append(cleanup.enter_context(process))
            cleanup.callback(process.kill)
        printed = [process.communicate(timeout=300)[0] for process in started]
    assert printed == [f"{shown.replace('rank 0', 'rank 1')}\n", f"{shown}\n"]
    assert [process.returncode for process in started] == [0, 0]
