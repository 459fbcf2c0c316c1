"""What the test process and the harness in a rank say to each other."""

from collections.abc import Callable
from types import MethodType, ModuleType, TracebackType
from typing import Any, Literal, NamedTuple

from mpcpack.testing.plugin.tracebacks import SourceLine, Style


class RankFixture:
    """Stands in the test process for a fixture that each rank sets up for itself."""

    def __init__(
        self, name: str, function: Callable[..., Any], arguments: dict[str, Any] | None = None
    ) -> None:
        self.name, self.function, self.arguments = name, function, arguments or {}

    def __repr__(self) -> str:
        return f"<fixture {self.name!r}, which has a value only in the ranks>"


def attributes_of(test: Callable[..., Any]) -> dict[str, Any]:
    """What travels on the instance of a test that is a method."""
    if isinstance(test, MethodType):
        return {} if isinstance(test.__self__, type) else getattr(test.__self__, "__dict__", {})
    return vars(test)["given"] if hasattr(test, "test_method") else {}  # a RankTest


class Patch(NamedTuple):
    """A change that a fixture made with MonkeyPatch or mock, to be made again in each rank."""

    tool: str
    module: ModuleType
    path: tuple[str | tuple[Any], ...]  # attributes, and keys in tuples, that lead to the target
    is_item: bool
    key: Any
    value: tuple[Any, ...]  # empty for a deletion

    def __str__(self) -> str:
        steps = (*self.path, (self.key,) if self.is_item else self.key)
        spelt = (f".{step}" if isinstance(step, str) else f"[{step[0]!r}]" for step in steps)
        return self.module.__name__ + "".join(spelt)


class Example(NamedTuple):
    """The job is, or belongs to, one example of a Hypothesis test."""

    timed: bool


class Orders(NamedTuple):
    """How a rank is to run a job, and to report on it."""

    world_size: int
    shared: list[RankFixture]  # those that the rank already holds
    fixtures: list[RankFixture]
    patches: list[Patch]
    warning_filters: list[Any]
    log_levels: dict[str, int]
    coverage: dict[str, Any] | None
    check_ranges: bool
    options: dict[str, Any]  # those that an assertion inside the rank takes over
    verbosity: int  # of assertions
    place: SourceLine  # of the test, for a failure that has no line of its own
    style: Style | None  # how to show a failure; None leaves that to PartyError
    trace: bool
    inline_rank: int | None
    example: Example | None


class Subtest(NamedTuple):
    """One `with subtests.test(...)`. Sent alone if it passed on this rank."""

    message: str | None
    parameters: tuple[tuple[str, str], ...]  # each name with its value's repr
    occurrence: int  # among those that are described alike


class Ending(NamedTuple):
    """The test did not return on this rank. Sent as a question: should the debugger open?"""

    kind: Literal["failed", "skipped", "xfailed", "exit", "rejected"]
    raised: str  # the exception's type
    text: str
    place: SourceLine
    detail: Any = None  # the traceback as pytest formats it, or the exit code
    subtest: Subtest | None = None  # the part that ended, if not the whole test
    live: TracebackType | None = None  # from the inline rank, whose frames pytest can debug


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


class Noted(NamedTuple):
    """What the test passed to Hypothesis's `note`."""

    text: str


class Observed(NamedTuple):
    """What else Hypothesis keeps of an example."""

    seconds: float
    events: dict[str, Any]
    targets: dict[str, float]


class Draw(NamedTuple):
    """A question: what is the example's nth value from `st.data()`?"""

    number: int
    strategy: Any
    label: Any
