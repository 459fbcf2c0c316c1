"""Runs the tests of a MultiProcessTestCase with the plugin's options, harness and reports."""

from typing import TYPE_CHECKING, Any

import pytest

from mpcpack.runtime.processes.pool import Pool
from mpcpack.testing.case import MultiProcessTestCase, RankTest
from mpcpack.testing.plugin import marker
from mpcpack.testing.plugin.flags import SETTINGS

if TYPE_CHECKING:
    from mpcpack.testing.plugin.controller.running import Trial


def take_over(item: pytest.Function, trial: "Trial") -> None:
    case = item.instance
    if not isinstance(case, MultiProcessTestCase):
        return

    def run_on_ranks(test: RankTest, given: dict[str, Any], pool: Pool) -> None:
        __tracebackhide__ = True
        trial.plan = marker.plan_for(item, given)
        trial.run_body(test, {}, pool)

    case._mpc_options = {
        **item.config.stash[SETTINGS].defaults,
        **case._mpc_options,
        **trial.marked,
    }
    case._mpc_run = run_on_ranks
