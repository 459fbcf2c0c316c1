"""Turns the ranks' reports into a DesyncError that says who did what, where."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from mpcpack._text import table
from mpcpack.errors import DesyncError
from mpcpack.wire.checks.status import Operand, Report, Step, left_messages, stuck_ranks
from mpcpack.wire.sites import UNKNOWN_SITE

_REVEAL_HINT = (
    "Every party must call get_plain_text(). To reveal to one party, call "
    "get_plain_text(dst=0) on all of them."
)
_SAME_CALLS_HINT = (
    "Every party must make the same calls in the same order, with the same src and dst. "
    "Look for code that only some ranks run."
)
_SHAPE_HINT = (
    "The parties' tensors differ in shape or dtype. A party that is not the source of a secret "
    "must pass a placeholder of the same shape, or all must pass broadcast_size=True."
)
_SECRETS_HINT = (
    "The parties hold shares of different secrets here. Every party must create, index and "
    "combine encrypted tensors in the same way, with the same src, shapes and grad mode. If "
    "only its source knows a secret's shape, all must share it with broadcast_size=True."
)
_OPERANDS_HINT = (
    "The parties applied different public values to a shared tensor. A value that only one party "
    "knows must be encrypted first: crypten.cryptensor(value, src=owner)."
)
_UNEQUAL_HINT = (
    "The parties applied different public values or indices, or hold shares of different secrets. "
    "Nothing was opened, and they learnt only that they differ. A value that only one party knows "
    "must be encrypted first: crypten.cryptensor(value, src=owner). `mpcpack run` shows the line."
)
_SEED_HINT = (
    "Each host draws its own random numbers. If all must draw the same, as for a shuffle, seed the "
    "generator alike on all: torch.manual_seed(0), numpy.random.seed(0) or random.seed(0)."
)

Row = tuple[str, ...]
Reports = Mapping[int, Report]
Finding = tuple[dict[int, Step], str, int]  # the steps at fault by rank, a hint, and whom to name
Entry = TypeVar("Entry", Step, Operand)


def explain(reports: Reports, *, between_hosts: bool = False) -> DesyncError:
    reports = dict(sorted(reports.items()))
    found = _lost_message(reports) or _different_collectives(reports) or _unfit_message(reports)
    steps, hint, culprit = found or _unequal_fingerprints(reports) or _standstill(reports)
    at = f" at step {(steps.get(culprit) or min(steps.values())).number}" if steps else ""
    rows = [("", *_row(rank, report, steps.get(rank))) for rank, report in reports.items()]
    lines = [f"the parties went separate ways{at}", *table(rows), hint]
    return DesyncError("\n".join([*lines, _SEED_HINT] if between_hosts else lines), culprit)


def _lost_message(reports: Reports) -> Finding | None:
    for sender, report in reports.items():
        for step in report.steps:
            if step.number == report.dropped:
                hint = f'What rank {sender} sent was lost, as the "drop" fault asked.'
                return {sender: step}, hint, sender
    return None


def _first_difference(
    entries: Mapping[int, Iterable[Entry]], view: Callable[[Entry], tuple[int, object]]
) -> dict[int, Entry]:
    """`view` gives an entry's place, and what all ranks should have in that place."""
    by_place: dict[int, dict[int, Entry]] = {}
    for rank, own in entries.items():
        for entry in own:
            by_place.setdefault(view(entry)[0], {})[rank] = entry
    places = (at for _, at in sorted(by_place.items()))
    return next((at for at in places if len(set(map(view, at.values()))) > 1), {})


def _different_collectives(reports: Reports) -> Finding | None:
    def view(step: Step) -> tuple[int, object]:
        return step.collective, step._replace(number=0, site=UNKNOWN_SITE)

    taken = {rank: [one for one in own.steps if one.collective] for rank, own in reports.items()}
    if not (steps := _first_difference(taken, view)):
        return None
    ((usual, _),) = Counter(map(view, steps.values())).most_common(1)
    return steps, _cause(steps, reports), next(r for r, one in steps.items() if view(one) != usual)


def _cause(steps: Mapping[int, Step], reports: Reports) -> str:
    def differ(field: str) -> str:
        values = {rank: getattr(step, field) for rank, step in steps.items()}
        listed = ", ".join(f"rank {rank}: {value}" for rank, value in values.items())
        return listed if len(set(values.values())) > 1 else ""

    labels = {step.label for step in steps.values()}
    if providers := differ("provider"):
        return f"The parties use different providers ({providers}). Pass provider= to the job."
    if len({label.partition("[")[0].rpartition(" ")[0] or label for label in labels}) > 1:
        return _calls_hint(steps)
    if len(labels) > 1:
        return _SHAPE_HINT
    if bits := differ("precision"):
        return (
            f"The parties differ in precision ({bits} bits). All must use the same precision= "
            "and encoder.precision_bits."
        )
    if differ("secrets"):
        return _SECRETS_HINT
    applied = {rank: report.operands for rank, report in reports.items()}
    first = _first_difference(applied, lambda one: (one.number, (one.op, one.digest)))
    rows = [(f"rank {r}", one.op, str(one.site), one.site.source) for r, one in first.items()]
    return _with_table(_OPERANDS_HINT, "The first public values that differ:", rows)


def _calls_hint(steps: Mapping[int, Step]) -> str:
    opening = [one for one in steps.values() if "reduce" in one.label and one.label.count("[") == 1]
    reveals = any("get_plain_text" in step.site.source for step in opening)
    return _REVEAL_HINT if reveals else _SAME_CALLS_HINT


def _unfit_message(reports: Reports) -> Finding | None:
    for rank, report in reports.items():
        if report.mismatch is not None:
            sender, number = report.mismatch
            theirs = reports[sender].steps if sender in reports else ()
            sent = [(sender, step) for step in theirs if step.number == number]
            hint = (
                f"What rank {sender} sent is not what rank {rank} expected. Both ends must agree "
                "on the call, the shape and the dtype."
            )
            return dict([(rank, report.steps[-1]), *sent]), hint, rank
    return None


def _unequal_fingerprints(reports: Reports) -> Finding | None:
    if not (steps := _last_steps(reports, [rank for rank, own in reports.items() if own.unequal])):
        return None
    # Only this host's report has operands.
    sites = {one.site: None for own in reports.values() for one in reversed(own.operands)}
    latest = [(str(site), site.source) for site in sites][4::-1]
    hint = _with_table(_UNEQUAL_HINT, "The last lines with public values here:", latest)
    return steps, hint, min(steps)


def _standstill(reports: Reports) -> Finding:
    progress = {rank: report.progress for rank, report in reports.items()}
    if waiting := sorted(rank for rank in stuck_ranks(progress) if not progress[rank].finished):
        steps = _last_steps(reports, waiting)
        awaited = [(rank, need[0]) for rank in waiting for need in progress[rank].waiting]
        if gone := [(rank, peer) for rank, peer in awaited if progress[peer].finished]:
            rank, culprit = gone[0]
            what = f"Rank {culprit} returned while rank {rank} waits for it"
        else:
            circle = ", ".join(f"rank {rank} for rank {peer}" for rank, peer in awaited)
            what, culprit = f"The parties wait for each other: {circle}", waiting[0]
    elif left := left_messages(progress):
        sender, culprit = left[0]
        steps = _last_steps(reports, [sender])
        what = f"Rank {culprit} returned without receiving what rank {sender} sent"
    else:  # the step at fault is no longer in anyone's report
        return {}, _SAME_CALLS_HINT, min(reports, default=0)
    return steps, f"{what}. {_calls_hint(steps)}", culprit


def _last_steps(reports: Reports, ranks: Iterable[int]) -> dict[int, Step]:
    return {rank: step for rank in ranks for step in reports[rank].steps[-1:]}


def _row(rank: int, report: Report, at_fault: Step | None) -> Row:
    """A rank's step at fault, or else what it is doing."""
    last = report.steps[-1] if report.steps else None
    if step := at_fault or (last if report.progress.waiting else None):
        return f"rank {rank}", step.label, str(step.site), step.site.source
    state = "returned" if report.progress.finished else "running"
    return f"rank {rank}", state, f"after {last.site}" if last else "before any step", ""


def _with_table(hint: str, title: str, rows: Sequence[Row]) -> str:
    return "\n".join([hint, title, *table([("", *row) for row in rows])]) if rows else hint
