"""Sessions run in this process where that is faithful, so that they share one fork server."""

import textwrap

# pytester forgets the modules that a session imported, and these do not load twice.
import crypten  # noqa: F401
import hypothesis.strategies  # noqa: F401
import numpy.random  # noqa: F401
import pytest

import mpcpack.testing.plugin.controller.running  # noqa: F401

HEADER = "import logging, os, sys, time, warnings\nimport pytest\n"
TORCH = "import crypten, torch\n"


@pytest.fixture
def write(pytester):
    """Writes a test module with the usual imports."""

    def write(source, name="test_it"):
        imports = HEADER + TORCH * ("crypten." in source or "torch." in source)
        return pytester.makepyfile(**{name: imports + textwrap.dedent(source)})

    return write


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs a session with this plugin alone. `.reports` has each test's deciding report."""
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.delenv("CI", raising=False)

    def run(*arguments):
        alone = ["--disable-plugin-autoload", "-p", "mpc", "-Wdefault"]
        result = pytester.runpytest_inprocess(*alone, *arguments)
        result.reports = {}
        for report in getattr(result.reprec, "getreports", lambda _: [])(
            "pytest_runtest_logreport"
        ):
            if report.when == "call" or not report.passed:
                result.reports.setdefault(report.head_line, report)
        result.outcomes = {name: report.outcome for name, report in result.reports.items()}
        return result

    return run
