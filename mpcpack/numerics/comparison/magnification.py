"""Finds the call whose small error a later call magnifies.

The run is simulated again on the native engine with more bits, which leaves next to no error. The
two traces then show by how much each call's result is further off than its operands were.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from mpcpack.numerics.comparison.agreement import Tolerance
from mpcpack.numerics.comparison.recommendation import Calibration
from mpcpack.numerics.ranges.range_log import MOST_BITS, Traced
from mpcpack.numerics.settings import ENGINE
from mpcpack.runtime.ranges.findings import PRECISION, CallSite, Finding
from mpcpack.runtime.ranges.rules import Array

_LEAST_GAIN = 4
_MORE_BITS = 10


@dataclass(frozen=True, kw_only=True)
class Magnification(Finding):
    """The operation magnifies an error of size `value`, which `origin` made."""

    origin: CallSite


def _error(values: Array, right: Array, *, relative: bool = False) -> float:
    return float((np.abs(values - right) / (np.abs(right) + 1e-9) ** relative).max(initial=0))


def _magnifier(pairs: list[tuple[Traced, Traced]], tolerance: Tolerance) -> list[Finding]:
    """A call may enlarge the error, or cancel the value and leave the error standing."""
    for relative in (False, True):
        gains: dict[CallSite, float] = defaultdict(lambda: 1.0)
        first: dict[CallSite, tuple[int, float]] = {}
        spoiled = set()
        for index, (own, fine) in enumerate(pairs):
            operands = list(zip(own.operands, fine.operands, strict=True))
            if before := max((_error(*each, relative=relative) for each in operands), default=0):
                gains[own.place] *= max(
                    _error(own.exact, fine.exact, relative=relative) / before, 1
                )
                first.setdefault(own.place, (index, max(_error(*each) for each in operands)))
                if not np.allclose(own.exact, fine.exact, tolerance.rtol, tolerance.atol):
                    spoiled.add(own.place)
        place = max(spoiled, key=gains.__getitem__, default=None)
        if place is None or gains[place] < _LEAST_GAIN:
            continue
        index, size = first[place]
        made = [(own.place, _error(own.result, own.exact)) for own, _ in pairs[: max(index, 1)]]
        origin, _ = min(made, key=lambda each: abs(math.log((each[1] + 1e-30) / size)))
        problem = (
            f"it magnifies the error that {origin.operation} at {origin.where} left, which "
            f"becomes {gains[place]:.3g} times as large{' beside the value' * relative}"
        )
        remedy = (
            f"Reorder the formula so that {origin.operation} works on the scaled values or is not "
            "needed, or make it more accurate: Comparison.recommend() searches the settings."
        )
        finding = place.finding("magnification", size, None, problem, remedy)
        return [Magnification(**vars(finding), origin=origin)]
    return []


def find_magnification(calibration: Calibration, tolerance: Tolerance) -> list[Finding]:
    """One finding, or none if no small error explains the results."""
    bits = min(calibration.settings[PRECISION] + _MORE_BITS, MOST_BITS)
    own = calibration.monitored({}, traces=True)[1]
    try:
        fine = calibration.monitored({ENGINE: "native", PRECISION: bits}, traces=True)[1]
    except ValueError:  # an input or a constant does not fit with so many bits
        return []
    pairs = []
    for pair in zip(own.trace or (), fine.trace or (), strict=False):
        if len({(x.place, *(each.shape for each in (x.exact, *x.operands))) for x in pair}) > 1:
            break  # the engines' gradients, or a branch on an opened value
        pairs.append(pair)
    return [] if fine.spoiled else _magnifier(pairs, tolerance)
