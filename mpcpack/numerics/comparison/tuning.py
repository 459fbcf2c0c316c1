"""Searches for the smallest change of settings that makes a computation accurate enough."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from mpcpack.numerics.settings import Settings

# More of these only converges further, so the search starts high and then takes back what it can.
_GENEROUS = {
    "functions.reciprocal_nr_iters": 20,
    "functions.sqrt_nr_iters": 14,
    "functions.log_iterations": 6,
}
# Each further one of these also doubles the noise, so the best count depends on the precision.
_SWEPT = {
    "functions.exp_iterations": range(4, 21),
    "functions.log_exp_iterations": range(4, 17),
    "functions.trig_iterations": range(6, 21),
    "functions.erf_iterations": range(1, 17),
}
_PATIENCE = 2
_NONSENSE = 1e4


@dataclass(frozen=True)
class Trial:
    """Settings, and their error as a multiple of the tolerance."""

    settings: Settings
    excess: float

    def changes(self, base: Settings) -> Settings:
        return {key: value for key, value in self.settings.items() if value != base[key]}


Excess = Callable[[Settings], float]


def _sweep(best: Trial, name: str, excess: Excess) -> Trial:
    """Walks up and then down from the present count, for as long as that still helps."""
    start, counts = best.settings[name], _SWEPT[name]
    for direction in (range(start + 1, counts.stop), range(start - 1, counts.start - 1, -1)):
        misses = 0
        for count in direction:
            if best.excess <= 1 or misses == _PATIENCE:
                break
            settings = best.settings | {name: count}
            trial = Trial(settings, excess(settings))
            # A diverging approximation gives nonsense, whose size says nothing about progress.
            diverges = count > start and min(trial.excess, best.excess) > _NONSENSE
            misses = 0 if diverges or trial.excess < 0.9 * best.excess else misses + 1
            best = min(best, trial, key=lambda each: each.excess)
    return best


def _trimmed(best: Trial, base: Settings, name: str, excess: Excess) -> Trial:
    start, found = base[name], best.settings[name]
    for count in range(start, found, 1 if found > start else -1):
        settings = best.settings | {name: count}
        if (trial := Trial(settings, excess(settings))).excess <= 1:
            return trial
    return best


def tune_iterations(base: Settings, names: Iterable[str], excess: Excess) -> Trial:
    """Iteration counts near `base` whose excess is at most 1, or else the best ones found."""
    best = Trial(base, excess(base))
    names = sorted(names)
    if best.excess <= 1 or not names:
        return best
    generous = base | {
        name: max(base[name], _GENEROUS[name]) for name in names if name in _GENEROUS
    }
    tuned = best if generous == base else Trial(generous, excess(generous))
    for name in names:
        if name in _SWEPT:
            tuned = _sweep(tuned, name, excess)
    if tuned.excess > 1:
        return min(best, tuned, key=lambda trial: trial.excess)
    for name in names:
        tuned = _trimmed(tuned, base, name, excess)
    return tuned
