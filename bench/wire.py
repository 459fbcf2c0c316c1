"""Times what step checks cost, and how closely a simulated network keeps to its figures."""

import statistics
import time

from measuring import print_ratio, print_row

import mpcpack


def timed(work: str, repeats: int, size: int = 16) -> float:
    import crypten
    import torch

    x = crypten.cryptensor(torch.rand(size))
    step = {"products": lambda: x * x, "softmax": lambda: x.softmax(0), "reveals": x.get_plain_text}
    crypten.communicator.get().barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        step[work]()
    return time.perf_counter() - start


def checks(transport: str) -> None:
    with (
        mpcpack.Parties(transport=transport, checks=False) as off,
        mpcpack.Parties(transport=transport) as on,
    ):
        for work, repeats in (("products", 300), ("softmax", 3)):
            turns = [[max(p.run(timed, work, repeats)) for p in (off, on)] for _ in range(41)]
            # A shared machine changes speed between turns by more than the checks cost.
            middle = sorted(turns, key=lambda turn: turn[1] / turn[0])[len(turns) // 2]
            print_ratio(f"{repeats} {work}, {transport}", *middle, within=1.15)


def network(name: str, repeats: int, size: int) -> None:
    """The time that the network adds to the same job without one, beside the estimate."""
    with mpcpack.Parties() as direct, mpcpack.Parties(network=name) as slowed:
        turns = [
            [max(p.run(timed, "reveals", repeats, size)) for p in (direct, slowed)]
            for _ in range(5)
        ]
        predicted = slowed.cost.estimate(name) * repeats / (repeats + 1)  # less the barrier
    added = statistics.median(slow - fast for fast, slow in turns)
    cells = f"{predicted * 1e3:,.1f} ms", f"{added * 1e3:,.1f} ms", f"{added / predicted - 1:+.1%}"
    verdict = "met" if abs(added / predicted - 1) <= 0.15 else "MISSED"
    print_row(f"{repeats} reveals of {size:,} values, {name}", *cells, "within 15%", verdict)


if __name__ == "__main__":
    print_row("step checks", "off", "on", "ratio", "target")
    checks("gloo")
    checks("shm")
    print_row("simulated network", "predicted", "added", "error", "target")
    network("lan", 500, 16)
    network("lan", 50, 100_000)
    network("wan", 20, 16)
    network("wan", 20, 100_000)
