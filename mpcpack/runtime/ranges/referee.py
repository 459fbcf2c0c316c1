"""The launcher's half: adds up the ranks' shares of each step's operands, and judges them."""

import time
from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from mpcpack.errors import RangeError
from mpcpack.packing.nested import leaves
from mpcpack.runtime.ranges import rules
from mpcpack.runtime.ranges.findings import Finding
from mpcpack.runtime.ranges.rules import Array
from mpcpack.runtime.shipping.calls import unpack_reply

# A rank that took a step alone, or whose peer is stuck, goes on after this long.
_PATIENCE = 1.0
_WAY_OUT = "To let values wrap around, pass check_overflow=False."


class Sighting(NamedTuple):
    """One rank's side of a step: its shares and the public operands, or else folds of shares."""

    step: Any  # None at the end of a block of `checking_ranges`
    operands: list[tuple[bytes, tuple[int, ...]]]
    folds: list[tuple[bytes, float]]  # each with the size from which the operands are wanted


@dataclass(eq=False)
class Share:
    """A party's share of a secret. Where the shares have met, it is their sum."""

    elements: Array
    bits: int
    dtype: Any = None


class Entry(NamedTuple):
    """A call of a method of the log that one block of `checking_ranges` keeps."""

    block: int
    blank_log: Any
    method: Callable[..., None]
    arguments: tuple[Any, ...]

    def shares(self) -> list[Share]:
        return list(dict.fromkeys(x for x in leaves(self.arguments) if isinstance(x, Share)))


class Sightings(NamedTuple):
    """The keys are equal on all ranks that took the same step on the same secrets."""

    by_key: dict[Hashable, Sighting | bytes]  # the bytes are a packed Entry
    handles_shares: bool
    asks: bool


class Ruling(NamedTuple):
    """All that a rank is told."""

    stop: bool
    wanted: list[Hashable]  # the steps whose folds did not clear them
    is_final: bool
    findings: dict[int, list[Finding]]  # of each block of `checking_ranges`


def overflow_error(finding: Finding) -> RangeError:
    return RangeError(f"{finding}\n{_WAY_OUT}" if finding.kind == "overflow" else str(finding))


def _total(shares: Iterator[bytes]) -> Array:
    return reduce(np.add, (np.frombuffer(share, np.int64) for share in shares))


class Referee:
    """Serves one job."""

    def __init__(self, world_size: int) -> None:
        self._finding: Finding | None = None
        self._unmatched: list[dict[Hashable, Any]] = [{} for _ in range(world_size)]
        self._doubts: list[Hashable] = []  # all of them came before the finding
        self._wanted: set[Hashable] = set()
        self._asking: dict[int, float] = {}
        self._handles_shares = False
        self._logs: dict[int, Any] = {}
        self._told: dict[int, list[Finding]] = {}

    def take(self, rank: int, sightings: Sightings) -> None:
        self._handles_shares |= sightings.handles_shares
        self._unmatched[rank] |= sightings.by_key
        for key, sighting in sightings.by_key.items():
            if all(key in own for own in self._unmatched):
                sides = [self._pop(own, key) for own in self._unmatched]
                if isinstance(sighting, bytes):
                    self._enter([unpack_reply(side, []) for side in sides])
                else:
                    self._judge(key, sides)
        if sightings.asks:
            self._asking[rank] = time.monotonic() + _PATIENCE

    def rulings(self, ended: Set[int]) -> list[tuple[int, Ruling]]:
        """For those of the waiting ranks that can go on."""
        asking, parties = self._asking, set(range(len(self._unmatched)))
        if self._doubts and asking.keys() == parties:
            ruling = Ruling(False, self._doubts, False, {})
            self._wanted, self._doubts, self._asking = set(self._doubts), [], {}
            return [(rank, ruling) for rank in asking]
        ready, nobody_is_to_come = [], parties <= asking.keys() | ended
        for rank, deadline in list(asking.items()):
            is_final = nobody_is_to_come or not (self._unmatched[rank] or self._doubts)
            if is_final or time.monotonic() > deadline:
                stop = is_final and self._finding is not None
                ready.append((rank, Ruling(stop, [], is_final, self._told)))
                del asking[rank]
        return ready

    def conclude(self) -> None:
        __tracebackhide__ = True
        if self._finding is not None:
            raise overflow_error(self._finding) from None

    @staticmethod
    def _pop(unmatched: dict[Hashable, Any], key: Hashable) -> Any:
        while (earlier := next(iter(unmatched))) != key:  # a step that not all ranks took
            del unmatched[earlier]
        return unmatched.pop(key)

    def _enter(self, sides: list[Entry]) -> None:
        for first, *others in zip(*(side.shares() for side in sides), strict=True):
            first.elements = reduce(np.add, (other.elements for other in others), first.elements)
        block, blank_log, method, arguments = sides[0]
        method(log := self._logs.setdefault(block, blank_log), *arguments)
        self._told[block] = log.findings

    def _judge(self, key: Hashable, sides: list[Sighting]) -> None:
        if self._finding is not None and key not in self._wanted:
            return  # it worked on nonsense
        step, own, folds = sides[0]
        for place, (_, most) in enumerate(folds):
            if abs(rules.largest(_total(side.folds[place][0] for side in sides))) >= most:
                self._doubts.append(key)
                return
        if not own:
            return
        operands = [
            np.frombuffer(data).reshape(shape)
            if step.operand_bits[place] is None
            else _total(side.operands[place][0] for side in sides).reshape(shape)
            for place, (data, shape) in enumerate(own)
        ]
        finding = rules.fault_in(step, numbers := rules.decoded(step, operands))
        if finding and not (self._handles_shares and rules.is_masked(step, numbers)):
            self._finding, self._wanted = finding, set()
