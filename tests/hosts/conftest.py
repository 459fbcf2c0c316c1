import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Root in CI has all that these tests need, so a skip there would hide that none ran."""
    report = yield
    if report.skipped and os.environ.get("CI") and os.geteuid() == 0:
        report.outcome, report.longrepr = "failed", f"As root in CI: {report.longrepr[2]}"
    return report
