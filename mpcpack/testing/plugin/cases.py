"""Runs the tests of a MultiProcessTestCase with the plugin's options, harness and reports."""

from typing import TYPE_CHECKING, Any

import pytest

from mpcpack.runtime.crew import Crew
from mpcpack.testing.plugin import marker
from mpcpack.testing.plugin.flags import SETTINGS

if TYPE_CHECKING:
    from mpcpack.testing.case import RankTest
    from mpcpack.testing.plugin.running import Trial


def take_over(item: pytest.Function, trial: "Trial") -> None:
    case: Any = item.instance

    def run_on_ranks(test: "RankTest", given: dict[str, Any], crew: Crew) -> None:
        __tracebackhide__ = True
        trial.plan = marker.plan_for(item, given)
        trial.run_body(test, {}, trial.plan.options, crew)

    case._options = {**item.config.stash[SETTINGS].defaults, **case._options, **trial.marked}
    case._run_on_ranks = run_on_ranks
