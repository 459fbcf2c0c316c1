"""Measures how time grows with parties and tensor size, and memory with the number of jobs."""

import os
import time

from measuring import median_seconds, print_row

import mpcpack


def relu_seconds(size: int, repeats: int) -> float:
    import crypten
    import torch

    return median_seconds(crypten.cryptensor(torch.randn(size)).relu, repeats)


def small_product() -> None:
    import crypten
    import torch

    x = crypten.cryptensor(torch.ones(4))
    (x * x).get_plain_text()


def footprint() -> tuple[float, int]:
    """This process's resident mebibytes and open descriptors."""
    with open("/proc/self/statm") as statm:
        pages = int(statm.read().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir("/proc/self/fd"))


def by_parties() -> None:
    print_row("parties; ReLU of 256 values", "start", "gloo", "shm", "rounds", "bytes")
    mpcpack.launch(os.getpid)
    for world_size in (2, 4, 8, 16):
        cells = []
        for transport in ("gloo", "shm"):
            start = time.perf_counter()
            with mpcpack.Parties(world_size, transport=transport) as parties:
                if not cells:
                    cells.append(time.perf_counter() - start)
                cells.append(max(parties.run(relu_seconds, 256, 9)))
                parties.run(relu_seconds, 256, 1)
        times = (f"{seconds * 1e3:,.1f} ms" for seconds in cells)
        print_row(str(world_size), *times, str(parties.cost.rounds), f"{parties.cost.bytes:,}")


def by_size() -> None:
    print_row("values; ReLU, two parties", "gloo", "shm")
    with mpcpack.Parties() as gloo, mpcpack.Parties(transport="shm") as shm:
        for size in (10**3, 10**4, 10**5, 10**6):
            times = (max(parties.run(relu_seconds, size, 5)) for parties in (gloo, shm))
            print_row(f"{size:,}", *(f"{seconds * 1e3:,.1f} ms" for seconds in times))


def by_jobs() -> None:
    print_row("jobs on one Parties", "caller MiB", "descriptors", "rank MiB", "descriptors")
    with mpcpack.Parties() as parties:
        for job in range(1, 10_001):
            parties.run(small_product)
            if job in (100, 1_000, 5_000, 10_000):
                (own, own_open), (rank, rank_open) = footprint(), parties.run(footprint)[0]
                print_row(f"{job:,}", f"{own:.1f}", str(own_open), f"{rank:.1f}", str(rank_open))


if __name__ == "__main__":
    by_parties()
    by_size()
    by_jobs()
