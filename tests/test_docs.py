"""The examples in the manual run and print what it shows, and its links lead somewhere.

A page's `python` blocks are one program, those inside HTML comments included, and its `text output`
blocks must be in what that prints, in order. `...` stands for any text. Spacing and the places
that messages name (`example.py:9`) may differ. A `python failing` block is a test that must fail.
"""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HAS_TESTS = re.compile(r"^(def test_|class Test)", re.MULTILINE)


def blocks(page, kind):
    return re.findall(rf"^```{kind}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples(page):
    return "\n".join(blocks(page, "python"))


def loosely(text):
    text = re.sub(r"\w+\.py:\d+", "FILE:LINE", text)
    return re.sub(r"([-_])\1+", r"\1\1", " ".join(text.split()))


def assert_shows_what_was_printed(page, printed):
    rest = f" {loosely(printed)} "
    for shown in blocks(page, "text output"):
        pattern = ".*?".join(map(re.escape, f" {loosely(shown)}".split("...")))
        found = re.search(f"{pattern}(?= )", rest)
        assert found, f"{page.name} shows\n\n{shown}\nbut its examples print\n\n{printed}"
        rest = rest[found.end() :]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and not HAS_TESTS.search(examples(page))],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, capsys):
    script = tmp_path / "example.py"
    script.write_text(examples(page))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    exec(compile(script.read_text(), script, "exec"), vars(sys.modules["__main__"]))
    assert_shows_what_was_printed(page, capsys.readouterr().out)


def test_the_example_tests_pass_or_fail_as_shown(pytester):
    pages = [page for page in PAGES if HAS_TESTS.search(examples(page))]
    failing = [source for page in pages for source in blocks(page, "python failing")]
    pytester.makepyfile(
        **{f"test_{page.stem}": examples(page) for page in pages},
        **{f"test_failing_{number}": source for number, source in enumerate(failing)},
    )
    result = pytester.runpytest_subprocess("-rfE")
    outcomes = result.parseoutcomes()
    problems = [line for line in result.outlines if line.startswith(("FAILED ", "ERROR "))]
    assert [line.partition(".py")[0] for line in problems] == [
        f"FAILED test_failing_{number}" for number in range(len(failing))
    ]
    assert outcomes["passed"] >= len(pages) > 0
    for page in set(pages) - {PAGES[0]}:
        assert_shows_what_was_printed(page, result.stdout.str())


def test_every_output_has_an_example_behind_it():
    for page in PAGES[1:]:
        assert examples(page) or not blocks(page, "text output"), page.name
        unmarked = re.search(r"^```python\n((?!```).*\n)*```\s*```text\n", page.read_text(), re.M)
        assert not unmarked, f"{page.name}: mark what an example prints as ```text output"
    in_the_manual = [shown for page in PAGES[1:] for shown in blocks(page, "text output")]
    assert set(blocks(PAGES[0], "text output")) <= set(in_the_manual)


def test_links_lead_to_files_and_the_readme_lists_every_page():
    linked = {
        (page, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    }
    assert [(page.name, target.name) for page, target in linked if not target.exists()] == []
    assert set(PAGES[1:]) <= {target for page, target in linked if page == PAGES[0]}
