"""Turns the ways in which the ranks ended into one error, which carries its own account."""

from collections.abc import Sequence
from typing import Any, NoReturn

import pytest

from mpcpack.errors import DesyncError, PartyError, RangeError
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.processes.failures import Failure, format_frames
from mpcpack.testing.plugin import tracebacks
from mpcpack.testing.plugin.flags import SETTINGS
from mpcpack.testing.plugin.rank.endings import Ending, Subtest, ways_out

_FIXTURE_HINT = (
    "This fixture ran in the test process, where CrypTen has no parties. "
    "Give it a `party` argument, and it runs in every rank."
)


def _verdict(error: BaseException, longrepr: Any = None) -> BaseException:
    """`error` is for pytest to classify, after it has passed through Hypothesis or unittest."""
    vars(error)["_mpc_verdict"] = longrepr, len(getattr(error, "__notes__", ()))
    return error


def fail(complaint: str) -> NoReturn:
    __tracebackhide__ = True
    raise _verdict(pytest.fail.Exception(complaint, pytrace=False)) from None


class _Spelt(str):
    """The repr of a value that stayed in a rank."""

    __repr__ = str.__str__


def report_subtest(subtests: Any, subtest: Subtest, verdict: BaseException | None) -> None:
    with subtests.test(subtest.message, **{name: _Spelt(x) for name, x in subtest.parameters}):
        if verdict is not None:
            raise verdict


def _account_of(error: BaseException, item: pytest.Item) -> Any:
    """What takes the place of the traceback that pytest saw in this process, if anything does."""
    if "_mpc_verdict" in vars(error):
        longrepr, own_notes = vars(error)["_mpc_verdict"]
        raised = pytest.ExceptionInfo.from_exception(error)
        longrepr = longrepr or tracebacks.draw(raised, tracebacks.start_of(item))
        added = getattr(error, "__notes__", [])[own_notes:]
        if added and not isinstance(longrepr, tuple):
            longrepr.addsection("example", "\n".join(added))
        return longrepr
    if not isinstance(error, BaseExceptionGroup):
        return None
    # Hypothesis raises a group when it has found distinct bugs.
    first, *others = each = [_account_of(member, item) for member in error.exceptions]
    if not all(hasattr(longrepr, "addsection") for longrepr in each):
        return None
    for number, other in enumerate(others, 2):
        first.addsection(f"failure {number} of {len(each)}", str(other), "=")
    return first


def amend(
    item: pytest.Item, report: pytest.TestReport, call: pytest.CallInfo[None], seed: int | None
) -> None:
    """Puts the ranks' account in the report. `seed` is one that the test has set for its ranks."""
    if raised := call.excinfo:
        report.longrepr = _account_of(raised.value, item) or report.longrepr
    if report.failed:
        add = getattr(report.longrepr, "addsection", lambda *both: report.sections.append(both))
        if call.when == "setup" and raised and "Crypten not initialized" in str(raised.value):
            add("hint", _FIXTURE_HINT)
        own = "" if seed is None else f"The test sets seed={seed} for its ranks. "
        add("seed", f"{own}Replay with --mpc-seed={item.config.stash[SETTINGS].seed}")


def _names(group: list[Ending]) -> str:
    *others, last = [str(ending.rank) for ending in group]
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


def _grouped(failed: list[Ending]) -> list[list[Ending]]:
    """Failures of one type at one line, in the order in which they arrived, and each by rank."""
    groups: dict[tuple[Any, ...], dict[int, Ending]] = {}
    for ending in failed:
        groups.setdefault((ending.place, ending.raised), {}).setdefault(ending.rank, ending)
    return [[group[rank] for rank in sorted(group)] for group in groups.values()]


def _failure(failed: list[Ending], failures: Sequence[Failure], world_size: int) -> BaseException:
    """One rank's traceback, with the other ranks' as sections."""
    first = (groups := _grouped(failed))[0][0]
    origin = f"The traceback above is from rank {first.rank} of {world_size}."
    for group in groups:
        headlines = {ending.rank: ending.text.splitlines()[0] for ending in group}
        shown = headlines[group[0].rank]
        lines = [origin if group[0] is first else str(group[0].detail)]
        lines += [f"On rank {rank}: {text}" for rank, text in headlines.items() if text != shown]
        title = f"{'' if group[0] is first else 'also '}failed on {_names(group)}"
        first.detail.addsection(title, "\n".join(lines))
    for death in (deaths := [each for each in failures if each.report.kind == "died"]):
        text = "\n".join([death.report.summary, *format_frames(death.report.frames)])
        first.detail.addsection(f"also failed on {party_name(death.rank, world_size)}", text)

    in_order = sorted(failures, key=lambda failure: failure.rank)
    raised = [failure.error for failure in in_order if failure.report.kind == "raised"]
    # xfail(raises=...) sees this exception, so it may stand for all only if they are of one type.
    cause: BaseException = PartyError(first.text, first.rank)
    if raised and not deaths and len(set(map(type, raised))) == 1:
        if isinstance(raised[0], Exception):
            cause = raised[0]
        elif first.raised == pytest.fail.Exception.__name__:
            cause = pytest.fail.Exception(first.text.removeprefix("Failed: "))
    # Hypothesis tells one bug from another by the last line of the traceback.
    trace = next((ending.live for ending in failed if ending.live), cause.__traceback__)
    return _verdict(cause.with_traceback(tracebacks.users_traceback(trace)), first.detail)


def judge(
    error: PartyError | None, endings: list[Ending], failures: Sequence[Failure], world_size: int
) -> BaseException | None:
    """None if the test passed. A failure on any rank outranks a skip on another."""
    failed = [ending for ending in endings if ending.kind == "failed"]
    if failed and not isinstance(error, RangeError):  # whose cause only the launcher knows
        return _failure(failed, failures, world_size)
    # Ranks that wait for one that has skipped are not at fault.
    if error is not None and not (endings and isinstance(error, DesyncError) and not failures):
        return _verdict(error.with_traceback(None))
    if not endings:
        return None
    kinds = ways_out()
    ending = min(endings, key=lambda each: (list(kinds).index(each.kind), each.rank))
    if ending.kind == "exit":
        return _verdict(pytest.exit.Exception(ending.text, ending.detail))
    skip = (*ending.place, f"Skipped: {ending.text}") if ending.kind == "skipped" else None
    return _verdict(kinds[ending.kind](ending.text), skip)
