"""Turns the ranks' reports into a DesyncError that says who did what, where."""

from collections import Counter
from collections.abc import Mapping, Sequence

from mpcpack.errors import DesyncError
from mpcpack.wire.checks.status import Operand, Report, Step, left_messages, stuck_ranks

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


def explain(reports: Mapping[int, Report], *, between_hosts: bool = False) -> DesyncError:
    reports = dict(sorted(reports.items()))
    found = _lost_message(reports) or _different_collectives(reports) or _unfit_message(reports)
    found = found or _unequal_fingerprints(reports) or _standstill(reports)
    return DesyncError(f"{found}\n{_SEED_HINT}", found.rank) if between_hosts else found


def _unequal_fingerprints(reports: Mapping[int, Report]) -> DesyncError | None:
    steps = {rank: own.steps[-1] for rank, own in reports.items() if own.unequal and own.steps}
    if not steps:
        return None
    rows, hint = [_step_row(*pair) for pair in steps.items()], [_UNEQUAL_HINT]
    # Only this host's report has operands.
    if sites := {one.site: None for own in reports.values() for one in reversed(own.operands)}:
        latest = [(str(site), site.source) for site in sites][:5]
        hint += ["The last lines with public values here:", *_aligned(latest[::-1])]
    return _separate_ways(steps[min(steps)].number, rows, "\n".join(hint), min(steps))


def _lost_message(reports: Mapping[int, Report]) -> DesyncError | None:
    for sender, report in reports.items():
        for step in report.steps:
            if step.number == report.dropped:
                rows = [
                    _step_row(rank, step) if rank == sender else _present_row(rank, theirs)
                    for rank, theirs in reports.items()
                ]
                hint = f'What rank {sender} sent was lost, as the "drop" fault asked.'
                return _separate_ways(step.number, rows, hint, sender)
    return None


def _different_collectives(reports: Mapping[int, Report]) -> DesyncError | None:
    by_place: dict[int, dict[int, Step]] = {}
    for rank, report in reports.items():
        for step in report.steps:
            if step.collective:
                by_place.setdefault(step.collective, {})[rank] = step
    for _, steps in sorted(by_place.items()):
        views = {rank: (step.label, step.subject, step.provider) for rank, step in steps.items()}
        if len(set(views.values())) > 1:
            usual = Counter(views.values()).most_common(1)[0][0]
            odd = next(rank for rank, view in views.items() if view != usual)
            rows = [
                _step_row(rank, steps[rank]) if rank in steps else _present_row(rank, report)
                for rank, report in reports.items()
            ]
            return _separate_ways(steps[odd].number, rows, _cause(steps, reports), odd)
    return None


def _cause(steps: Mapping[int, Step], reports: Mapping[int, Report]) -> str:
    def differ(values: Mapping[int, object]) -> str:
        listed = ", ".join(f"rank {rank}: {value}" for rank, value in values.items())
        return listed if len(set(values.values())) > 1 else ""

    labels = {step.label for step in steps.values()}
    if providers := differ({rank: step.provider for rank, step in steps.items()}):
        return f"The parties use different providers ({providers}). Pass provider= to the job."
    if len({label.partition("[")[0].rpartition(" ")[0] or label for label in labels}) > 1:
        return _calls_hint(list(steps.values()))
    if len(labels) > 1:
        return _SHAPE_HINT
    if bits := differ({rank: step.subject.precision for rank, step in steps.items()}):
        return (
            f"The parties differ in precision ({bits} bits). All must use the same precision= "
            "and encoder.precision_bits."
        )
    if len({step.subject.secrets for step in steps.values()}) > 1:
        return _SECRETS_HINT
    return "\n".join([_OPERANDS_HINT, *_first_different_operands(reports)])


def _calls_hint(steps: list[Step]) -> str:
    reveals = any(
        "get_plain_text" in step.site.source
        and "reduce" in step.label
        and step.label.count("[") == 1
        for step in steps
    )
    return _REVEAL_HINT if reveals else _SAME_CALLS_HINT


def _first_different_operands(reports: Mapping[int, Report]) -> list[str]:
    by_number: dict[int, dict[int, Operand]] = {}
    for rank, report in reports.items():
        for operand in report.operands:
            by_number.setdefault(operand.number, {})[rank] = operand
    for _, applied in sorted(by_number.items()):
        if len({(operand.op, operand.digest) for operand in applied.values()}) > 1:
            rows = [
                (f"rank {rank}", operand.op, str(operand.site), operand.site.source)
                for rank, operand in applied.items()
            ]
            return ["The first public values that differ:", *_aligned(rows)]
    return []


def _unfit_message(reports: Mapping[int, Report]) -> DesyncError | None:
    for rank, report in reports.items():
        if report.mismatch is not None:
            sender, number = report.mismatch
            rows = [_step_row(rank, report.steps[-1])]
            if sender in reports:
                sent = [step for step in reports[sender].steps if step.number == number]
                rows += [_step_row(sender, step) for step in sent[:1]]
            hint = (
                f"What rank {sender} sent is not what rank {rank} expected. Both ends must agree "
                "on the call, the shape and the dtype."
            )
            return _separate_ways(report.steps[-1].number, sorted(rows), hint, rank)
    return None


def _standstill(reports: Mapping[int, Report]) -> DesyncError:
    progress = {rank: report.progress for rank, report in reports.items()}
    rows = {rank: _present_row(rank, report) for rank, report in reports.items()}
    waiting = sorted(rank for rank in stuck_ranks(progress) if not progress[rank].finished)
    if waiting:
        steps = [reports[rank].steps[-1] for rank in waiting if reports[rank].steps]
        awaited = [(rank, need[0]) for rank in waiting for need in progress[rank].waiting]
        gone = [(rank, peer) for rank, peer in awaited if progress[peer].finished]
        if gone:
            rank, culprit = gone[0]
            hint = f"Rank {culprit} returned while rank {rank} waits for it. {_calls_hint(steps)}"
        else:
            culprit = waiting[0]
            circle = ", ".join(f"rank {rank} for rank {peer}" for rank, peer in awaited)
            hint = f"The parties wait for each other: {circle}. {_calls_hint(steps)}"
    elif left := left_messages(progress):
        sender, culprit = left[0]
        steps = list(reports[sender].steps[-1:])
        if steps:
            rows[sender] = _step_row(sender, steps[0])
        hint = (
            f"Rank {culprit} returned without receiving what rank {sender} sent. "
            f"{_calls_hint(steps)}"
        )
    else:  # the step at fault is no longer in anyone's report
        culprit, steps, hint = min(reports), [], _SAME_CALLS_HINT
    number = min((step.number for step in steps), default=None)
    return _separate_ways(number, list(rows.values()), hint, culprit)


def _step_row(rank: int, step: Step) -> Row:
    return f"rank {rank}", step.label, str(step.site), step.site.source


def _present_row(rank: int, report: Report) -> Row:
    if report.progress.waiting and report.steps:
        return _step_row(rank, report.steps[-1])
    state = "returned" if report.progress.finished else "running"
    last = f"after {report.steps[-1].site}" if report.steps else "before any step"
    return f"rank {rank}", state, last, ""


def _aligned(rows: Sequence[Row]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _separate_ways(number: int | None, rows: list[Row], hint: str, rank: int) -> DesyncError:
    title = "the parties went separate ways" + (f" at step {number}" if number else "")
    return DesyncError("\n".join([title, *_aligned(rows), hint]), rank)
