"""Recommends precision and iteration settings under which a program meets a tolerance."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mpcpack.numerics.comparison.agreement import Gap, Tolerance
from mpcpack.numerics.comparison.program import Outcome, Program
from mpcpack.numerics.ranges.approximations import APPROXIMATIONS
from mpcpack.numerics.ranges.monitor import monitoring
from mpcpack.numerics.ranges.range_log import LIKELY, MOST_BITS, RangeLog
from mpcpack.numerics.settings import ENGINE, Settings
from mpcpack.numerics.simulator import simulating
from mpcpack.runtime.ranges.findings import PRECISION

_SEEDS = range(4)
# CrypTen's own product needs twice the fractional bits, and these leave room for values up to 128.
_CRYPTENS_MOST_BITS = 28
_MOST_ADDED = 12  # iterations
_PATIENCE = 2
_NONSENSE = 1e4  # the size of what a diverging approximation gives says nothing about progress

Trial = tuple[float, Settings]  # an error as a multiple of the tolerance, and its settings


def _raised(start: Trial, name: str, excess: Callable[[Settings], float]) -> Trial:
    """Adds iterations for as long as that helps. Each may double the noise too."""
    best, misses = start, 0
    for added in range(1, _MOST_ADDED + 1):
        settings = start[1] | {name: start[1][name] + added}
        misses += _NONSENSE >= (error := excess(settings)) >= 0.98 * best[0]
        if error < 0.98 * best[0] and error <= _NONSENSE:
            best, misses = (error, settings), 0
        if best[0] <= 1 or misses == _PATIENCE:
            break
    return best


def tune(base: Settings, names: Iterable[str], excess: Callable[[Settings], float]) -> Trial:
    """Counts near `base` whose excess is at most 1, or else the best ones found."""
    best, left = (excess(base), base), sorted(names)
    while best[0] > 1 and left:
        trials = {name: _raised(best, name, excess) for name in left}
        if trials[name := min(left, key=lambda name: trials[name][0])] is best:
            break
        best = trials[name]
        left.remove(name)
    return best


@dataclass(frozen=True)
class Recommendation:
    """`config` holds the settings to change, or is None if none meets the tolerance.

    `max_error` and `truncation_probability` are simulated under `config`, or else under the
    closest settings that were found. A recommendation is true if it has a config.
    """

    config: Settings | None
    max_error: float
    truncation_probability: float
    _text: str = field(repr=False)

    def __bool__(self) -> bool:
        return self.config is not None

    def __str__(self) -> str:
        return self._text


class _Attempt(NamedTuple):
    changes: Settings
    excess: float
    error: float
    risk: float  # of a failed truncation, or 1 for an overflow


@dataclass(frozen=True)
class Calibration:
    """A program, its exact results, and those of CrypTen's approximations that it uses."""

    program: Program
    plain: Outcome
    settings: Settings
    world_size: int
    approximations: frozenset[str]

    def monitored(self, changes: Settings, traces: bool = False) -> tuple[Outcome, RangeLog]:
        with simulating(self.settings | changes, self.world_size), monitoring(traces) as monitor:
            return self.program.run(), monitor.log

    def _excess(self, settings: Settings, tolerance: Tolerance) -> float:
        """Counts the spread between draws of the noise once more, since a real run draws afresh."""
        excesses = []
        for seed in _SEEDS:
            with simulating(settings, self.world_size, seed):
                excesses.append(Gap(self.plain, self.program.run()).excess(tolerance))
            if excesses[-1] > 1:
                return excesses[-1]
        return max(2 * max(excesses) - min(excesses), 1.1 * max(excesses))

    def _attempt(self, bits: int, tolerance: Tolerance) -> _Attempt:
        names = {f"functions.{n}" for x in self.approximations for n in APPROXIMATIONS[x].settings}
        start = self.settings | {PRECISION: bits}
        excess, tuned = tune(start, names, lambda settings: self._excess(settings, tolerance))
        changes = {key: value for key, value in tuned.items() if value != self.settings[key]}
        outcome, log = self.monitored(changes)
        overflows = any(each.headroom <= 0 for each in log.ranges.values())
        risk = 1.0 if overflows else log.truncation_probability
        return _Attempt(changes, excess, Gap(self.plain, outcome).error, risk)

    def _attempts(self, tolerance: Tolerance) -> Iterator[_Attempt]:
        """Fewer bits while the values are too large, or more while they are not."""
        bits = self.settings[PRECISION]
        most = MOST_BITS if self.settings[ENGINE] == "native" else _CRYPTENS_MOST_BITS
        yield (attempt := self._attempt(bits, tolerance))
        too_large = attempt.risk >= LIKELY
        for other in range(bits - 2, 1, -2) if too_large else range(bits + 2, most + 1, 2):
            try:
                yield (attempt := self._attempt(other, tolerance))
            except ValueError:  # an input or a constant does not fit with so many bits
                return
            if attempt.risk < LIKELY / 16 if too_large else attempt.risk >= LIKELY:
                return

    def recommend(self, tolerance: Tolerance) -> Recommendation:
        if Gap(self.plain, self.plain).error == math.inf:
            text = f"No setting meets {tolerance}: the plain result holds NaN or infinity."
            return Recommendation(None, math.inf, math.nan, text)
        tried = []
        for attempt in self._attempts(tolerance):
            changes, excess, error, risk = attempt
            if excess <= 1 and risk < LIKELY:
                subject = f"config={changes} meets" if changes else "The present settings meet"
                text = f"{subject} {tolerance}, with a largest error of {error:.3g} in simulation."
                return Recommendation(changes, error, risk, text)
            tried.append(attempt)
        changes, _, error, risk = min(tried, key=lambda each: (each.risk >= LIKELY, each.excess))
        text = (
            f"No setting meets {tolerance}. The closest is config={changes}, "
            f"with a largest error of {error:.3g}."
        )
        if any(each.risk >= LIKELY for each in tried):
            text += " With more bits, results overflow or fail in truncation."
        return Recommendation(None, error, risk, text)
