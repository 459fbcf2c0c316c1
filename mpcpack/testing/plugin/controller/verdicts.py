"""Turns the ways in which the ranks ended into the one outcome of a test."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pytest

from mpcpack.errors import DesyncError, PartyError, RangeError
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.processes.failures import Failure, format_frames
from mpcpack.testing.plugin.messages import Ending
from mpcpack.testing.plugin.tracebacks import users_traceback


class Verdict(NamedTuple):
    """`error` is for pytest to raise and classify; the rest replaces its account of that."""

    error: BaseException
    place: tuple[str, int] | None = None  # of a skip
    longrepr: Any = None  # a rank's traceback, with the other ranks' as sections


def _names(ranks: Sequence[int]) -> str:
    *others, last = sorted(ranks)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def _grouped(endings: dict[int, list[Ending]]) -> list[dict[int, Ending]]:
    """Failures of one type at one line, in the order in which they arrived."""
    groups: dict[tuple[Any, ...], dict[int, Ending]] = {}
    for rank, own in endings.items():
        for ending in own:
            if ending.kind == "failed":
                groups.setdefault((ending.place, ending.raised), {}).setdefault(rank, ending)
    return list(groups.values())


def _longrepr(groups: list[dict[int, Ending]], deaths: list[Failure], world_size: int) -> Any:
    longrepr = groups[0][min(groups[0])].detail
    for place, group in enumerate(groups):
        shown = group[min(group)]
        lines = [str(shown.detail)] if place else []
        if not place:
            lines.append(f"The traceback above is from rank {min(group)} of {world_size}.")
        lines += [
            f"On rank {rank}: {ending.text.splitlines()[0]}"
            for rank, ending in sorted(group.items())
            if ending.text.splitlines()[0] != shown.text.splitlines()[0]
        ]
        title = f"{'also ' if place else ''}failed on {_names(list(group))}"
        longrepr.addsection(title, "\n".join(lines))
    for death in deaths:
        lines = [death.report.summary, *format_frames(death.report.frames)]
        longrepr.addsection(
            f"also failed on {party_name(death.rank, world_size)}", "\n".join(lines)
        )
    return longrepr


def _failure(
    groups: list[dict[int, Ending]],
    failures: Sequence[Failure],
    world_size: int,
) -> Verdict:
    deaths = [failure for failure in failures if failure.report.kind == "died"]
    in_order = sorted(failures, key=lambda failure: failure.rank)
    raised = [failure.error for failure in in_order if failure.report.kind == "raised"]
    first = groups[0][min(groups[0])]
    # xfail(raises=...) sees this exception, so it may stand for all only if they are of one type.
    cause: BaseException = PartyError(first.text, min(groups[0]))
    if raised and not deaths and len(set(map(type, raised))) == 1:
        if isinstance(raised[0], Exception):
            cause = raised[0]
        elif first.raised == pytest.fail.Exception.__name__:
            cause = pytest.fail.Exception(first.text.removeprefix("Failed: "))
    live = [ending.live for group in groups for ending in group.values() if ending.live]
    # Hypothesis tells one bug from another by the last line of the traceback.
    cause.__traceback__ = users_traceback(live[0] if live else cause.__traceback__)
    return Verdict(cause, longrepr=_longrepr(groups, deaths, world_size))


def judge(
    error: PartyError | None,
    endings: dict[int, list[Ending]],
    failures: Sequence[Failure],
    world_size: int,
) -> Verdict | None:
    """None if the test passed. A failure on any rank outranks a skip on another."""
    if isinstance(error, RangeError):  # only the launcher knows the cause
        return Verdict(error.with_traceback(None))
    if groups := _grouped(endings):
        return _failure(groups, failures, world_size)
    early = {ending.kind: ending for rank in sorted(endings)[::-1] for ending in endings[rank]}
    # Ranks that wait for one that has skipped are not at fault.
    if error is not None and not (early and isinstance(error, DesyncError) and not failures):
        return Verdict(error.with_traceback(None))
    if ending := early.get("exit"):
        return Verdict(pytest.exit.Exception(ending.text, ending.detail))
    if ending := early.get("rejected"):
        from hypothesis.errors import UnsatisfiedAssumption

        return Verdict(UnsatisfiedAssumption(ending.text))
    if ending := early.get("xfailed"):
        return Verdict(pytest.xfail.Exception(ending.text))
    if ending := early.get("skipped"):
        return Verdict(pytest.skip.Exception(ending.text), ending.place)
    return None
