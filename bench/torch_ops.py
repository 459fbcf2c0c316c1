"""Times repeated torch calls on secrets beside the primitives that they stand for, and a sort.

    python bench/torch_ops.py

Two parties on the native engine and shared memory, with step checks on. The operands are 8x8, so
that the time is nearly all Python's. The two ways take turns, and each gets its median.
"""

import statistics
import time

import crypten
import torch
from measuring import median_seconds, print_row
from torch.nn import functional

import mpcpack
from mpcpack.secret import arithmetic, comparisons, curves, layout, norms, powers

TARGET = 0.2e-3
REPEATS = 300
SORTED = 4096

# A call, and its primitives.
WORK = {
    "torch.add(x, y)": (torch.add, arithmetic.add),
    "x ** 2": (lambda x, y: x**2, lambda x, y: arithmetic.mul(x, x)),
    "2 / x": (lambda x, y: 2 / x, lambda x, y: powers.divide(2, x)),
    "torch.exp(x)": (lambda x, y: torch.exp(x), lambda x, y: powers.exp(x)),
    "F.gelu(x)": (lambda x, y: functional.gelu(x), lambda x, y: curves.gelu(x)),
    "x.T": (lambda x, y: x.T, lambda x, y: x.t()),
    "torch.maximum(x, y)": (torch.maximum, comparisons.maximum),
    "F.linear(x, y, x)": (
        lambda x, y: functional.linear(x, y, x),
        lambda x, y: arithmetic.add(arithmetic.matmul(x, arithmetic.transposed(y)), x),
    ),
    "x.std(1)": (
        lambda x, y: x.std(1),
        lambda x, y: arithmetic.mul(
            norms.length(layout.gather_axes(arithmetic.sub(x, arithmetic.mean(x, [1])), [1])),
            7**-0.5,
        ),
    ),
}


def medians(ways):
    operands = [crypten.cryptensor(torch.rand(8, 8) + 1) for _ in range(2)]
    seconds = [[], []]
    for _ in range(REPEATS + 1):
        for way, times in zip(ways, seconds, strict=True):
            start = time.perf_counter()
            way(*operands)
            times.append(time.perf_counter() - start)
    return seconds[0][0], *(statistics.median(times[1:]) for times in seconds)


def sort():
    crypten.cryptensor(torch.randn(SORTED)).sort()


def main():
    with mpcpack.Parties(2, engine="native", transport="shm") as parties:
        parties.run(medians, (torch.sub, arithmetic.sub))  # warms up
        print_row("", "first call", "repeated", "primitives", "overhead", "<= 0.2 ms")
        for work, ways in WORK.items():
            first, call, primitives = parties.run(medians, ways)[0]
            times = (
                f"{each * 1e3:.3f} ms" for each in (first, call, primitives, call - primitives)
            )
            print_row(work, *times, "met" if call - primitives <= TARGET else "MISSED")
        seconds, cost = median_seconds(lambda: parties.run(sort), 5), parties.cost
        print(
            f"\nsort of {SORTED:,}: {cost.rounds} rounds, {cost.bytes / SORTED:,.0f} bytes an "
            f"element, {seconds * 1e3:.0f} ms"
        )


if __name__ == "__main__":
    main()
