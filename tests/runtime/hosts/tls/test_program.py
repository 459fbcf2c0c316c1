"""What the digest of a program covers, and what it leaves out."""

import functools

import pytest

from mpcpack.runtime.hosts.program import program_digests
from mpcpack.runtime.scripts import Script

FILES = {
    "main.py": "import json, pack.model\nprint(1)\n",
    "pack/__init__.py": "",
    "pack/model.py": "def build():\n    from . import layers\n",
    "pack/layers.py": "WIDTH = 3\n",
    "private.py": "SALARY = 1\n",
}


@pytest.mark.parametrize("script", [Script("main.py", (), False), Script("main", (), True)])
@pytest.mark.parametrize(
    ("file", "text", "changed"),
    [
        ("main.py", FILES["main.py"].replace("1", "2"), ["program"]),
        ("main.py", "\ufeff" + FILES["main.py"].replace("\n", "\r\n"), []),
        ("pack/layers.py", "WIDTH = 4\n", ["program's module pack.layers"]),
        ("private.py", "SALARY = 2\n", []),
    ],
)
def test_a_script_is_covered_with_the_modules_that_it_imports_from_its_folder(
    tmp_path, monkeypatch, script, file, text, changed
):
    digests = []
    for host, files in (("ours", FILES), ("theirs", {**FILES, file: text})):
        (tmp_path / host / "pack").mkdir(parents=True)
        monkeypatch.chdir(tmp_path / host)
        for name, content in files.items():
            (tmp_path / host / name).write_bytes(content.encode())
        digests.append(program_digests(script))
    assert len(digests[0]) == 4
    assert [name for name in digests[0] if digests[0][name] != digests[1][name]] == changed


def closing_over(value, helper):
    def job(argument):
        return helper(value)

    return job


def double(x):
    return 2 * x


def triple(x):
    return 3 * x


def test_a_function_is_covered_with_its_helpers_and_without_its_data():
    digest = program_digests(closing_over(1, double))
    assert program_digests(functools.partial(closing_over(2, double), "secret")) == digest
    assert program_digests(closing_over(1, triple)) != digest


def test_code_without_source_of_its_own_is_covered_by_its_bytecode():
    same = [program_digests(eval("lambda x: x + 1")), program_digests(lambda x: x + 1)]
    assert same[0] == same[1] != program_digests(lambda x: x + 2)
