"""What a rank tells its supervisor about where it stands in the protocol."""

from collections.abc import Mapping
from typing import NamedTuple

from mpcpack.wire.sites import Site

# (peer, "sent" or "received", n): the peer's count of messages with this rank must reach n.
Need = tuple[int, str, int]


class Step(NamedTuple):
    number: int
    collective: int  # its place among the collective steps; 0 for a direct message
    label: str
    site: Site
    provider: str = ""
    # The shared tensors that it is about, told by their public history alone.
    secrets: int = 0
    operands: int = 0
    precision: int = 0


class Operand(NamedTuple):
    """A public value that was applied to a shared tensor."""

    number: int
    op: str
    digest: int
    site: Site


class Progress(NamedTuple):
    """Counts only, so that it tells another host nothing that the messages themselves do not."""

    finished: bool
    waiting: tuple[Need, ...]
    sent: tuple[int, ...]
    received: tuple[int, ...]
    unread: tuple[int, ...]
    collectives: int
    history: int  # a digest of the collective steps so far; between hosts, without fingerprints


class Report(NamedTuple):
    """The detail that explains a failure. It leaves a rank only after one."""

    progress: Progress
    steps: tuple[Step, ...]
    operands: tuple[Operand, ...]
    mismatch: tuple[int, int] | None  # the sender and step of a direct message that did not fit
    dropped: int | None  # the step whose messages a fault made this rank lose
    unequal: bool = False  # between hosts: the fingerprints differed at the last step


def stuck_ranks(progress: Mapping[int, Progress]) -> set[int]:
    """The ranks that have finished, or wait for something that can never happen.

    The snapshots need not be simultaneous. The first of these ranks to move would need a message
    that another of them had not sent when it stopped, so none can be the first.
    """
    stuck = {rank for rank, own in progress.items() if own.finished or own.waiting}

    def may_move(rank: int) -> bool:
        return any(
            peer not in stuck or getattr(progress[peer], counter)[rank] >= count
            for peer, counter, count in progress[rank].waiting
        )

    while moving := set(filter(may_move, stuck)):
        stuck -= moving
    return stuck


def left_messages(progress: Mapping[int, Progress]) -> list[tuple[int, int]]:
    """Each (sender, receiver) with a message that the receiver finished without reading."""
    return [
        (sender, receiver)
        for receiver, own in progress.items()
        if own.finished
        for sender, theirs in progress.items()
        if sender in own.unread or theirs.sent[receiver] > own.received[sender]
    ]


def out_of_step(progress: Mapping[int, Progress]) -> bool:
    """Whether these snapshots prove that the ranks are not running the same protocol."""
    if any(not progress[rank].finished for rank in stuck_ranks(progress)):
        return True
    histories = {(own.collectives, own.history) for own in progress.values()}
    return len(histories) > len({count for count, _ in histories}) or bool(left_messages(progress))
