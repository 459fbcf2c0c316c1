"""Keeps the ranges that a run's operations saw, and its findings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from mpcpack.runtime.ranges.findings import PRECISION, CallSite, Finding, Interval
from mpcpack.runtime.ranges.rules import Array, largest

MOST_BITS = 32
# A run that fails this often, or more, gets a finding.
LIKELY = 0.01
# Any large tensor has a few values near zero. Losing this share of its values is a sign.
MANY = 0.1
# Below this many units, rounding changes a value by more than 5%.
FEW_UNITS = 20


@dataclass(frozen=True)
class Range(CallSite):
    """The values that one operation saw, over all of its calls.

    `low` and `high` bound an approximation's input, and any other operation's result. `headroom`
    is the number of bits by which the tightest step inside could grow and still fit the ring.
    """

    low: float = math.inf
    high: float = -math.inf
    valid: Interval | None = None
    headroom: float = math.inf
    calls: int = 0


class Traced(NamedTuple):
    """One call's numbers. `exact` is what torch makes of its operands."""

    place: CallSite
    result: Array
    exact: Array
    operands: Sequence[Array]


def below_precision(place: CallSite, what: str, value: float, precision: int) -> Finding:
    remedy = "Scale the values up first"
    if (bits := math.ceil(-math.log2(abs(value))) + 5) <= MOST_BITS:
        remedy += f", or run with config={ ({PRECISION: bits}) }"
    problem = f"the {what} is below the precision of {precision} fractional bits, and is lost"
    valid = (2.0**-precision, 2.0 ** (63 - precision))
    return place.finding("precision", value, valid, problem, remedy + ".")


@dataclass
class RangeLog:
    trace: list[Traced] | None = None
    ranges: dict[CallSite, Range] = field(default_factory=dict)
    approximations: set[str] = field(default_factory=set)
    # Losses of precision that are only to blame if the result turns out wrong.
    suspects: dict[CallSite, Finding] = field(default_factory=dict)
    # Once an operation has produced nonsense, later ones would be blamed for their input.
    spoiled: bool = False
    _found: dict[CallSite, Finding] = field(default_factory=dict)
    _failures: dict[CallSite, float] = field(default_factory=dict)  # expected, in truncation

    @property
    def truncation_probability(self) -> float:
        return -math.expm1(-sum(self._failures.values()))

    @property
    def findings(self) -> list[Finding]:
        if self.spoiled or (probability := self.truncation_probability) < LIKELY:
            return list(self._found.values())
        seen = self._range(place := max(self._failures, key=self._failures.__getitem__))
        value = max(seen.low, seen.high, key=abs)
        limit = abs(value) * LIKELY / sum(self._failures.values())
        problem = f"truncation fails with probability {probability:.2g} per run, with a huge error"
        remedy = 'Scale the operands down first, or use fewer fractional bits or engine="native".'
        finding = place.finding("truncation", value, (-limit, limit), problem, remedy)
        return [*self._found.values(), replace(finding, probability=probability)]

    def add(self, finding: Finding) -> None:
        if not self.spoiled:
            self._found[CallSite(finding.operation, finding.site, finding.layer)] = finding
            self.spoiled = True

    def _range(self, place: CallSite) -> Range:
        return self.ranges.get(place) or Range(place.operation, place.site, place.layer)

    def saw(self, call: Traced, values: Array) -> None:
        if self.trace is not None:
            self.trace.append(call)
        if values.size:
            seen = self._range(call.place)
            low, high = min(seen.low, float(values.min())), max(seen.high, float(values.max()))
            self.ranges[call.place] = replace(seen, low=low, high=high, calls=seen.calls + 1)

    def bounded(self, place: CallSite, values: Array, limit: float) -> None:
        headroom = math.log2(limit) - math.log2(size) if (size := abs(largest(values))) else 64
        if headroom < (seen := self._range(place)).headroom:
            self.ranges[place] = replace(seen, valid=(-limit, limit), headroom=headroom)

    def rounded(self, place: CallSite, what: str, values: Array, bits: int, vital: bool) -> None:
        """Records values that are rounded to `bits`. Losing all of a vital one is a fault."""
        units = np.abs(values[np.isfinite(values)]) * 2.0**bits
        if self.spoiled or (units == units.round()).all():
            return
        lost = (units > 0) & (units < 1)
        if units.max() < FEW_UNITS or lost.sum() >= MANY * np.count_nonzero(units):
            size = units.max() if units.max() < FEW_UNITS else units[lost].max()
            finding = below_precision(place, what, size / 2.0**bits, bits)
            is_fault = vital and units.max() < 1
            (self._found if is_fault else self.suspects).setdefault(place, finding)

    def truncated(self, place: CallSite, elements: Array) -> None:
        """CrypTen's division fails when a uniform share and the value add up across the ring."""
        failures = -float(np.log1p(-np.abs(elements.astype(float)) / 2.0**64).sum())
        self._failures[place] = self._failures.get(place, 0) + failures
