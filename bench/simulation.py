"""Times `mpcpack.simulate` beside plain CrypTen on gloo, on work that is heavy in comparisons.

    python bench/simulation.py

The peer's time is that of the slower of two running parties, so it leaves out their start-up.
Ours is the whole call to `simulate`. Both include encrypting and decrypting.
"""

import statistics
import time

import plain_crypten
import torch

REPEATS = 5


def sort(x):
    """Odd-even transposition sort down the rows."""
    import crypten

    rows = list(x.unbind(0))
    for sweep in range(len(rows)):
        for left in range(sweep % 2, len(rows) - 1, 2):
            excess = (rows[left] - rows[left + 1]).relu()
            rows[left], rows[left + 1] = rows[left] - excess, rows[left + 1] + excess
    return crypten.stack(rows)


WORK = {
    "relu 16x16": (lambda x: x.relu(), (16, 16)),
    "relu 512x512": (lambda x: x.relu(), (512, 512)),
    "argmax 64x100": (lambda x: x.argmax(1), (64, 100)),
    "max_pool2d 8x16x16": (lambda x: x.max_pool2d(2), (1, 8, 16, 16)),
    "sort 8x100": (sort, (8, 100)),
}


def timed(run):
    """The median time of `run`, and a checksum of its result."""
    result = run()
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    weights = torch.arange(result.numel(), dtype=torch.float64)
    return statistics.median(seconds), (result.flatten().round() * weights).sum().item()


def sample(shape):
    """Distinct whole numbers of both signs, so that there are no ties to break at random."""
    count = torch.Size(shape).numel()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    return (order - min(count // 2, 100)).float().reshape(shape)


def peer():
    import crypten

    @crypten.mpc.run_multiprocess(2)
    def parties():
        torch.set_num_threads(1)
        return {
            name: timed(lambda fn=fn, x=x: fn(crypten.cryptensor(x)).get_plain_text())
            for name, (fn, shape) in WORK.items()
            for x in [sample(shape)]
        }

    by_rank = parties()
    return {name: max(rank[name] for rank in by_rank) for name in WORK}


def main():
    import mpcpack

    peer_results = plain_crypten.call(peer)
    torch.set_num_threads(1)
    print(f"{'work':<20}{'CrypTen ms':>12}{'simulate ms':>13}{'ratio':>8}")
    for name, (fn, shape) in WORK.items():
        x = sample(shape)
        ours, checksum = timed(lambda fn=fn, x=x: mpcpack.simulate(fn, x))
        theirs, peer_checksum = peer_results[name]
        if checksum != peer_checksum:
            raise SystemExit(f"{name}: the simulation and CrypTen give different results")
        print(f"{name:<20}{theirs * 1e3:>12.1f}{ours * 1e3:>13.2f}{theirs / ours:>8.1f}")


if __name__ == "__main__":
    main()
