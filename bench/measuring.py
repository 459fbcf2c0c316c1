"""What the benchmarks of launching, messages and growth share."""

import statistics
import time
from collections.abc import Callable


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def print_row(work: str, *cells: str) -> None:
    print(f"{work:44}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def print_ratio(
    work: str, peer: float, ours: float, *, faster: float = 0, within: float = 0
) -> None:
    """One row, against a target of so many times `faster`, or of taking `within` so many times."""
    ratio = peer / ours if faster else ours / peer
    met = ratio >= faster if faster else ratio <= within
    target = f">= {faster}x" if faster else f"<= {within}x"
    times = (f"{seconds * 1e3:,.2f} ms" for seconds in (peer, ours))
    print_row(work, *times, f"{ratio:.2f}x", target, "met" if met else "MISSED")
