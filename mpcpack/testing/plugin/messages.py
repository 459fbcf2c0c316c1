"""What the test process and the harness in a rank say to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType, ModuleType
from typing import Any, Literal, NamedTuple

from mpcpack.testing.plugin.tracebacks import SourceLine, Style


@dataclass(eq=False, repr=False)
class RankFixture:
    """Stands in the test process for a fixture that each rank sets up for itself."""

    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"<fixture {self.name!r}, which has a value only in the ranks>"


def attributes_of(test: Callable[..., Any]) -> dict[str, Any]:
    """What travels on the instance of a test that is a method."""
    if isinstance(test, MethodType):
        return {} if isinstance(test.__self__, type) else getattr(test.__self__, "__dict__", {})
    return vars(test)["given"] if hasattr(test, "test_method") else {}  # a RankTest


class Patch(NamedTuple):
    """A change that a fixture made with monkeypatch, to be made again in each rank."""

    module: ModuleType
    path: tuple[str, ...]  # the attributes that lead from the module to the target
    is_item: bool
    key: Any
    value: tuple[Any, ...]  # empty for a deletion


class Orders(NamedTuple):
    """How a rank is to run a job, and to report on it."""

    fixtures: list[RankFixture]
    patches: list[Patch]
    warning_filters: list[Any]
    log_levels: dict[str, int]
    coverage: dict[str, Any] | None
    check_ranges: bool
    verbosity: int  # of assertions
    place: SourceLine  # of the test, for a failure that has no line of its own
    style: Style | None  # how to show a failure; None leaves that to PartyError
    trace: bool


class Ending(NamedTuple):
    """The test did not return on this rank. Sent as a question: should the debugger open?"""

    kind: Literal["failed", "skipped", "xfailed", "exit"]
    raised: str  # the exception's type
    text: str
    place: SourceLine
    detail: Any = None  # the traceback as pytest formats it, or the exit code


class Comparison(NamedTuple):
    """A question: how does pytest explain that this comparison in an assertion is false?"""

    op: str
    left: Any
    right: Any


class Warned(NamedTuple):
    text: str
    category: type[Warning]
    file: str
    line: int


class Logged(NamedTuple):
    record: dict[str, Any]


class Property(NamedTuple):
    name: str
    value: Any
