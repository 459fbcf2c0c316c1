"""What a supervisor and its ranks say to each other. Each is the note of one channel message."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

from mpcpack.wire.checks.status import Progress, Report
from mpcpack.wire.conditions import Fault, StepOptions
from mpcpack.wire.cost import Ledger
from mpcpack.wire.records import Event, Span

Frame = tuple[str, int, str]  # file, line, function

LogHandler = tuple[str, int, str | None, str | None]  # a stream's name or a path, level, formats


@dataclass(frozen=True)
class Seat:
    """A process's place among the others. It holds for the life of the process."""

    rank: int
    world_size: int
    has_dealer: bool
    transport: str
    master_addr: str
    master_port: int
    join_timeout: float

    @property
    def all_local(self) -> bool:
        """Whether one caller started every rank."""
        return self.transport != "tls"

    @property
    def processes(self) -> int:
        return self.world_size + self.has_dealer

    @property
    def peers(self) -> list[int]:
        return [peer for peer in range(self.processes) if peer != self.rank]


class Environment(NamedTuple):
    """What a forked child would have inherited from the caller."""

    environment: dict[bytes, bytes]
    directory: str
    path: list[str]
    argv: list[str]
    log_level: int
    log_handlers: list[LogHandler]
    threads: int
    blocked_modules: list[str]
    has_terminal: bool


class Job(NamedTuple):
    """The body is the shipped call."""

    number: int
    seed: int | None
    config: dict[str, Any]
    environment: Environment
    steps: StepOptions
    check_overflow: bool


class Word(Enum):
    RELAY = auto()  # in place of a job: from now on the caller runs this rank, through this process
    READY = auto()  # the process has joined the others
    DEALER_NEEDED = auto()  # rank 0 has a first request, and the dealer has not got the job yet


class Returned(NamedTuple):
    """The body is the result, and the values of the transcript."""

    progress: Progress
    ledger: Ledger
    events: list[Event] | None
    timeline: list[Span] | None
    unused_faults: list[Fault]
    reusable: bool


class Failed(NamedTuple):
    """The body is the exception, if it could be packed."""

    kind: Literal["raised", "died", "out of step", "link lost"]
    time: float
    summary: str
    frames: list[Frame]
    progress: Progress | None = None
    lost_peer: int | None = None


class Notice(NamedTuple):
    """The body is for the console. If it `asks`, the supervisor sends the console's answer."""

    asks: bool = False


class Prompt(NamedTuple):
    """A debugger's output. If it `asks`, the supervisor answers with a line; else it is over."""

    text: str
    asks: bool


class Answer(NamedTuple):
    """To a probe, which says whether it wants the report. It is about the rank's latest job."""

    job: int
    status: Progress | Report
