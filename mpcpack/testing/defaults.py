"""What the pytest plugin and the unittest base class agree on."""

from collections.abc import Callable
from typing import Any

TIMEOUT = 300  # seconds; without a limit, one test that hangs would end the whole run


def body_of(test: Callable[..., Any]) -> Callable[..., Any]:
    """What runs in the ranks: of a Hypothesis test, the function that takes one example."""
    return vars(test)["hypothesis"].inner_test if is_property_test(test) else test


def is_property_test(test: object) -> bool:
    return getattr(test, "is_hypothesis_test", False) is True
