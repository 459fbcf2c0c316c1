"""Runs the tests of a MultiProcessTestCase with the plugin's options, harness and reports."""

from collections.abc import Callable
from typing import Any

import pytest

from mpcpack.testing.case import MultiProcessTestCase, RankTest
from mpcpack.testing.defaults import laid_over
from mpcpack.testing.plugin.flags import SETTINGS


def take_over(
    item: pytest.Function,
    marked: Callable[[], dict[str, Any]],
    run: Callable[[RankTest, dict[str, Any]], None],
) -> None:
    case = item.instance
    if not isinstance(case, MultiProcessTestCase):
        return

    given = laid_over(case._mpc_options, marked())
    case._mpc_options = laid_over(item.config.stash[SETTINGS].defaults, given)
    case._mpc_run = run
