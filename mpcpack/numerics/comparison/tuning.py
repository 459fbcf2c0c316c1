"""Searches for the iteration counts with which CrypTen's approximations are accurate enough."""

from collections.abc import Callable, Iterable

from mpcpack.numerics.settings import Settings

_MOST_ADDED = 12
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
