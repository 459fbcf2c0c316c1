"""Recommends precision and iteration settings under which a program meets a tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from mpcpack.numerics.comparison.agreement import (
    Tolerance,
    deviations,
    largest_error,
    largest_excess,
)
from mpcpack.numerics.comparison.program import Outcome, Program
from mpcpack.numerics.comparison.tuning import FEWEST_BITS, finer_precisions, tune_iterations
from mpcpack.numerics.ranges.domains import APPROXIMATIONS
from mpcpack.numerics.ranges.findings import LIKELY
from mpcpack.numerics.ranges.monitor import monitoring
from mpcpack.numerics.settings import ENGINE, PRECISION, Settings
from mpcpack.numerics.simulation.simulator import simulating

_SEEDS = range(4)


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
    risk: float


@dataclass(frozen=True)
class Calibration:
    """A program, its exact results, and the approximations that it uses."""

    program: Program
    plain: Outcome
    settings: Settings
    world_size: int
    approximations: frozenset[str]
    too_large: bool  # its values need fewer fractional bits, not more

    def _excess(self, settings: Settings, tolerance: Tolerance) -> float:
        """Counts the spread between draws of the noise once more, since a real run draws afresh."""
        excesses = []
        for seed in _SEEDS:
            outcome = self.program.run_simulated(settings, self.world_size, seed)
            excesses.append(largest_excess(self.plain, outcome, tolerance))
            if excesses[-1] > 1:
                return excesses[-1]
        return max(2 * max(excesses) - min(excesses), 1.1 * max(excesses))

    def _attempt(self, start: Settings, tolerance: Tolerance) -> _Attempt:
        names = {name for used in self.approximations for name in APPROXIMATIONS[used].settings}
        trial = tune_iterations(start, names, lambda settings: self._excess(settings, tolerance))
        with simulating(trial.settings, self.world_size), monitoring() as range_log:
            range_log.spoiled = True  # only the risk is wanted, and findings take time to word
            error = largest_error(self.plain, self.program.run())
        risk = range_log.truncation_probability
        if start[ENGINE] == "native":  # it cannot fail inside its ranges, and may outside them
            risk = float(any(each.headroom < 0 for each in range_log.ranges.values()))
        return _Attempt(trial.changes(self.settings), trial.excess, error, risk)

    def _attempts(self, tolerance: Tolerance) -> Iterator[_Attempt]:
        if self.too_large:
            for bits in range(self.settings[PRECISION], FEWEST_BITS - 1, -2):
                yield (attempt := self._attempt(self.settings | {PRECISION: bits}, tolerance))
                if attempt.risk < LIKELY / 16:  # fewer bits would only add error
                    return
        else:
            for start in finer_precisions(self.settings, step=2):
                yield (attempt := self._attempt(start, tolerance))
                if attempt.excess <= 1:  # more bits would only add risk
                    return

    def recommend(self, tolerance: Tolerance) -> Recommendation:
        if not all(each.plain.isfinite().all() for each in deviations(self.plain, self.plain)):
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
        if any(each.excess <= 1 for each in tried):
            text += (
                f" Those that are accurate enough fail in truncation in over {LIKELY:.0%} of runs."
            )
        return Recommendation(None, error, risk, text)
