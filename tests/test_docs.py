"""The examples in the manual run, and its links lead somewhere."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
HAS_TESTS = re.compile(r"^(def test_|class Test)", re.MULTILINE)


def examples(page):
    return "\n".join(EXAMPLE.findall(page.read_text()))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page) and not HAS_TESTS.search(examples(page))],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    script = tmp_path / "example.py"
    script.write_text(examples(page))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", ModuleType("__main__"))
    exec(compile(script.read_text(), script, "exec"), vars(sys.modules["__main__"]))


def test_the_example_tests_pass(pytester):
    sources = {
        f"test_{page.stem}": examples(page) for page in PAGES if HAS_TESTS.search(examples(page))
    }
    pytester.makepyfile(**sources)
    result = pytester.runpytest_subprocess()
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= len(sources) > 0


def test_links_lead_to_files_and_the_readme_lists_every_page():
    linked = {
        (page, (page.parent / target).resolve())
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    }
    assert [(page.name, target.name) for page, target in linked if not target.exists()] == []
    assert set(PAGES[1:]) <= {target for page, target in linked if page == PAGES[0]}
