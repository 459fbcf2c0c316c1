"""The pytest plugin, a unittest base class, and assertions for MPC code."""

from typing import TYPE_CHECKING

from mpcpack._lazy import lazy_names

if TYPE_CHECKING:
    from mpcpack.testing.budget import cost_budget
    from mpcpack.testing.case import MultiProcessTestCase
    from mpcpack.testing.leaks import assert_no_leak, public_output
    from mpcpack.testing.plaintext import assert_matches_plaintext

__all__ = [
    "MultiProcessTestCase",
    "assert_matches_plaintext",
    "assert_no_leak",
    "cost_budget",
    "public_output",
]

__getattr__ = lazy_names(
    __name__,
    {
        "budget": "cost_budget",
        "case": "MultiProcessTestCase",
        "leaks": "assert_no_leak public_output",
        "plaintext": "assert_matches_plaintext",
    },
)
