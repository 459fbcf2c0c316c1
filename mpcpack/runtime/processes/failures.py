"""Turns what went wrong in the ranks into one error that names the cause."""

import codecs
import linecache
import re
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from mpcpack.errors import DesyncError, PartyError, PartyTimeout, RefusedElsewhere
from mpcpack.runtime.identity import party_name
from mpcpack.runtime.messages import Failed, Frame
from mpcpack.wire.sites import is_library_file

_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_SHOWN_FRAMES = 12
_SIGNAL_HINTS = {
    signal.SIGKILL: ". If nobody killed it, the system may have run out of memory",
    signal.SIGSEGV: " (a segmentation fault)",
}


class Activity(Enum):
    """What a rank was doing when the time ran out, the likeliest cause of that first."""

    STOPPED = "does not answer; it may have been stopped"
    RUNNING = "was running"
    WAITING = "was waiting for a message"
    RETURNED = "had returned"


Doing = tuple[Activity, list[Frame]]


@dataclass(frozen=True)
class Failure:
    rank: int
    report: Failed
    error: BaseException | None = None
    exit_code: int | None = None

    @property
    def is_echo(self) -> bool:
        return self.report.kind == "link lost" or isinstance(self.error, RefusedElsewhere)

    @property
    def likeness(self) -> tuple[object, ...]:
        """Equal for ranks that failed in the same way at the same line."""
        return self.report.kind, type(self.error), self.exit_code, *user_frames(self.report.frames)


def parse_stack(dump: str) -> list[Frame]:
    """The frames that faulthandler wrote, outermost first. It escapes all that is not ASCII."""

    def unescape(text: str) -> str:
        return codecs.decode(text, "unicode_escape") if "\\" in text else text

    found = _DUMPED_FRAME.findall(dump)
    return [(unescape(file), int(line), unescape(name)) for file, line, name in reversed(found)]


def user_frames(frames: Sequence[Frame]) -> list[Frame]:
    return [frame for frame in frames if not is_library_file(frame[0])]


def format_frames(frames: Sequence[Frame]) -> list[str]:
    lines = []
    for file, line, name in (user_frames(frames) or frames[-1:])[-_SHOWN_FRAMES:]:
        lines.append(f'  File "{file}", line {line}, in {name}')
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    return lines


def describe_exit(exit_code: int | None) -> str:
    if exit_code is None:
        return "died together with the fork server"
    if exit_code >= 0:
        return f"exited with code {exit_code} before it returned"
    try:
        number = signal.Signals(-exit_code)
    except ValueError:
        return f"was killed by signal {-exit_code}"
    return f"was killed by {number.name}{_SIGNAL_HINTS.get(number, '')}"


def first_failure(failures: Sequence[Failure]) -> Failure:
    """The cause among the failures. Of ranks that failed alike, the lowest stands for all."""
    first = min(failures, key=lambda failure: (failure.is_echo, failure.report.time))
    alike = [failure for failure in failures if failure.likeness == first.likeness]
    return min(alike, key=lambda failure: failure.rank)


def party_error(failures: Sequence[Failure], world_size: int) -> PartyError:
    first = first_failure(failures)
    lines = [f"{party_name(first.rank, world_size)} {first.report.summary}"]
    lines += format_frames(first.report.frames)
    others = [f for f in failures if f is not first and f.report.kind in ("raised", "died")]
    others.sort(key=lambda failure: failure.rank)
    if alike := [party_name(f.rank, world_size) for f in others if f.likeness == first.likeness]:
        lines.append(f"The same happened on {', '.join(alike)}.")
    for failure in others:
        if failure.likeness != first.likeness:
            summary = failure.report.summary.partition("\n")[0]
            lines.append(f"Then {party_name(failure.rank, world_size)} {summary}")
    kind = DesyncError if isinstance(first.error, DesyncError) else PartyError
    error = kind("\n".join(lines), first.rank)
    error.__cause__ = first.error
    return error


def timeout_error(
    seconds: float, doing: Mapping[int, Doing], title: Callable[[int], str]
) -> PartyTimeout:
    lines = [f"the parties did not finish within {seconds:g} s"]
    for rank, (activity, stack) in sorted(doing.items()):
        lines += [f"{title(rank)} {activity.value}", *format_frames(stack)]
    lines.append("If the job is only slow, pass a larger timeout.")
    culprit = min(doing, key=lambda rank: (list(Activity).index(doing[rank][0]), rank))
    return PartyTimeout("\n".join(lines), culprit)
