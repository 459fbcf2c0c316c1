"""Finds the step whose small error a later step magnifies.

The plain run is repeated with its first k steps giving their simulated results. The least k that
spoils the outcome is the origin. A run with that one error then shows where the error grows.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from mpcpack.numerics.comparison.agreement import Deviation, Tolerance, largest_excess
from mpcpack.numerics.comparison.floats import FLOATS, Floats, computing_in_floats
from mpcpack.numerics.comparison.program import Outcome
from mpcpack.numerics.comparison.recommendation import Calibration
from mpcpack.numerics.comparison.stepping import Step, stepping
from mpcpack.numerics.ranges.approximations import FAR_OFF, RELATIVE_TOLERANCE
from mpcpack.numerics.simulation.simulator import simulating
from mpcpack.runtime.ranges.findings import CallSite, Finding

_LEAST_GAIN = 4

Trace = dict[Any, tuple[CallSite, torch.Tensor]]


@dataclass(frozen=True, kw_only=True)
class Magnification(Finding):
    """The operation magnifies an error of size `value`, which `origin` made."""

    origin: CallSite

    def __str__(self) -> str:
        sources = dict.fromkeys(each.site.source for each in (self.origin, self))
        lines = [
            f"{self.operation} at {self.where}: {self.problem}",
            *(f"    {source}" for source in sources if source),
            f"  remedy:      {self.remedy}",
        ]
        return "\n".join(lines)


class _Replays:
    def __init__(self, calibration: Calibration, floats: Floats) -> None:
        self._calibration, self._floats = calibration, floats
        self.simulated: dict[Any, torch.Tensor] = {}

        def note(step: Step, result: Any) -> None:
            if not torch.is_tensor(result):
                self.simulated[step.key] = result.share.double() / result.encoder.scale

        with simulating(calibration.settings, calibration.world_size), stepping(note):
            calibration.program.run()

    def run(self, spoiled: Container[Any] = ()) -> tuple[Outcome, Trace]:
        """A plain run in which the given steps have their simulated results."""
        trace: Trace = {}

        def note(step: Step, result: torch.Tensor) -> None:
            simulated, values = self.simulated.get(step.key), result.data.as_subclass(torch.Tensor)
            if simulated is None or simulated.shape != values.shape or not values.numel():
                return
            if step.key in spoiled and values.is_floating_point() and 0 not in values.stride():
                values.copy_(simulated)
            trace[step.key] = step.place, values.to(torch.float64, copy=True)

        calibration = self._calibration
        with (
            simulating(calibration.settings, calibration.world_size),
            computing_in_floats(self._floats),
            stepping(note),
        ):
            return calibration.program.run(), trace


def _gains(errors: Iterable[tuple[CallSite, float]]) -> dict[CallSite, float]:
    """By how much each place raised the largest error so far, over all of its calls."""
    gains: dict[CallSite, float] = defaultdict(lambda: 1.0)
    largest = 0.0
    for place, error in errors:
        if error > largest > 0:
            gains[place] *= error / largest
        largest = max(largest, error)
    return gains


def _magnifier(steps: list[tuple[CallSite, Deviation]]) -> tuple[CallSite, str] | None:
    """A step may enlarge the error, or cancel the value and leave the error standing."""
    sizes = [(place, each.errors.max().item()) for place, each in steps]
    shares = [(place, each.excess(Tolerance(1e-9, 1)).max().item()) for place, each in steps]
    for errors, measure in (sizes, ""), (shares, " beside the value"):
        gains = _gains(errors)
        if (total := math.prod(gains.values())) >= _LEAST_GAIN:
            growth = f"{total:.3g} times as large{measure}" if total < math.inf else "infinite"
            return max(gains, key=gains.__getitem__), growth
    return None


def _search(replays: _Replays, tolerance: Tolerance) -> list[Finding]:
    plain, exact = replays.run()
    keys = list(exact)

    def spoils(last: int) -> bool:
        return largest_excess(plain, replays.run(set(keys[: last + 1]))[0], tolerance) > 1

    if (first := bisect_left(range(len(keys)), True, key=spoils)) == len(keys):
        return []
    _, spoiled = replays.run({keys[first]})
    steps = [
        (exact[key][0], Deviation("", exact[key][1], spoiled[key][1]))
        for key in keys[first:]
        if key in spoiled
    ]
    origin, error = steps[0]
    is_small = error.excess(Tolerance(FAR_OFF, RELATIVE_TOLERANCE)).max() <= 1
    if not is_small or not (found := _magnifier(steps)):
        return []
    (place, growth), size = found, error.errors.max().item()
    problem = (
        f"it magnifies the error of {size:.3g} that {origin.operation} at {origin.where} left, "
        f"which becomes {growth}"
    )
    remedy = (
        f"Reorder the formula so that {origin.operation} works on the scaled values or is not "
        "needed, or make it more accurate: Comparison.recommend() searches the settings."
    )
    where = place.operation, place.site, place.layer
    return [Magnification(*where, "magnification", size, None, problem, remedy, origin=origin)]


def find_magnification(calibration: Calibration, tolerance: Tolerance) -> list[Finding]:
    """One finding, or none if no small error explains the results."""
    for floats in FLOATS:
        # The program may not run on these floats, or may reject the values that are put in.
        with suppress(Exception):
            return _search(_Replays(calibration, floats), tolerance)
    return []
