"""The cost table and files, in the process that gets every report."""

from typing import Any

import pytest

from mpcpack._text import table
from mpcpack.testing.plugin.controller import costs
from mpcpack.testing.plugin.flags import Flags

_SHOWN_TESTS = 20


class CostSummary:
    def __init__(self, config: pytest.Config, settings: Flags) -> None:
        self._config, self._settings = config, settings
        self._costs: dict[str, costs.Record] = {}
        self._passed: dict[str, costs.Record] = {}
        # Reading both files now reports a bad one before the tests have run.
        costs.recorded(config)
        if settings.cost_save and settings.cost_save.exists():
            costs.load(settings.cost_save)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (facts := getattr(report, "mpc", None)) and facts["cost"] is not None:
            self._costs[facts["test"]] = facts["cost"]
            if report.passed:
                self._passed[facts["test"]] = facts["cost"]

    def pytest_sessionfinish(self) -> None:
        if self._settings.cost_save and self._passed:
            costs.save(self._settings.cost_save, self._passed)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        settings, write = self._settings, terminalreporter.write_line
        if settings.show_cost and self._costs:
            terminalreporter.section("MPC cost")
            for line in self._table():
                write(line)
        if settings.cost_compare:
            compared = sum(bool(costs.earlier(self._config, *each)) for each in self._costs.items())
            line = f"mpc: compared the cost of {_tests(compared)} with {settings.cost_compare}"
            unknown = len(self._costs) - compared
            write(f"{line}; it has no record of {_tests(unknown)}" if unknown else line)
        if settings.cost_save:
            write(f"mpc: saved the cost of {_tests(len(self._passed))} to {settings.cost_save}")

    def _table(self) -> list[str]:
        ranked = sorted(self._costs.items(), key=lambda e: (-e[1]["bytes"], -e[1]["rounds"], e[0]))
        shown = len(ranked) if self._config.get_verbosity() > 0 else _SHOWN_TESTS
        groups = [(test, [cost]) for test, cost in ranked[:shown]]
        if rest := [cost for _, cost in ranked[shown:]]:
            groups.append((f"{len(rest)} more; -v lists them", rest))
        groups.append(("total", list(self._costs.values())))
        rows = [("rounds", "bytes", "test")]
        for name, group in groups:
            rounds, size = (sum(cost[field] for cost in group) for field in ("rounds", "bytes"))
            rows.append((f"{rounds:,}", f"{size:,}", name))
        return table(rows, right=(0, 1))


def _tests(count: int) -> str:
    return f"{count} test{'' if count == 1 else 's'}"
