"""What a join costs, beside a sort and the AUC of as many secret scores.

    python bench/tables.py                 100,000 rows on each side
    python bench/tables.py 100000 1000000  each size, and its growth from the first

Each table has a text key and two columns, and half of the keys match. Bytes are both directions
between the parties. Memory is the peak of the largest party, in a pool of its own.
"""

import argparse
import resource
import time

import crypten
import numpy
import torch

import mpcpack


def table(rank, rows):
    numbers = numpy.random.default_rng(rank).permutation(rows) + rank * (rows // 2)
    keys = [f"customer{number}@example.org" for number in numbers]
    return {"email": keys, f"number{rank}": numbers, f"amount{rank}": numbers / 4}


def join(rows):
    own = table(mpcpack.current_party().rank, rows)

    def work():
        joined = mpcpack.join_tables(own, on="email")
        return torch.stack([joined.found.sum(), joined["number0"].sum(), joined["number1"].sum()])

    common = numpy.arange(rows // 2, rows)
    return work, torch.tensor([len(common), common.sum(), common.sum()])


def scores(rows):
    generator = torch.Generator().manual_seed(0)
    labels = torch.rand(rows, generator=generator).round()
    return (torch.randn(rows, generator=generator) * 1024 + 512 * labels).round() / 1024, labels


def sort(rows):
    plain, _ = scores(rows)
    secret = crypten.cryptensor(plain)
    return lambda: torch.sort(secret).values[::1000], plain.sort().values[::1000]


def area(score, label):
    ordered = label[torch.argsort(score, stable=True)]
    positives = label.sum()
    return (ordered * (1 - ordered).cumsum(0)).sum() / positives / (len(label) - positives)


def auc(rows):
    secrets = [crypten.cryptensor(plain) for plain in scores(rows)]
    return lambda: area(*secrets), area(*scores(rows))


def timed(prepare, rows):
    work, expected = prepare(rows)
    crypten.communicator.get().barrier()
    start = time.perf_counter()
    result = work().get_plain_text()
    seconds = time.perf_counter() - start
    torch.testing.assert_close(result.double(), expected.double(), rtol=0, atol=1e-4)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(prepare, rows, provider):
    with mpcpack.Parties(2, provider=provider) as parties:
        parties.run(timed, prepare, 100)
        seconds, memory = map(max, zip(*parties.run(timed, prepare, rows), strict=True))
        cost = parties.cost
    print(
        f"{prepare.__name__:6}{provider:>9}{rows:>11,}{cost.rounds:>8,}{cost.bytes / 1e6:>9,.0f} MB"
        f"{seconds:>8.2f} s{memory / 1e6:>7,.0f} MB",
        flush=True,
    )
    return numpy.array([seconds, cost.bytes])


def main(sizes):
    first, *larger = sizes
    print(
        f"{'work':6}{'provider':>9}{'rows':>11}{'rounds':>8}{'bytes':>12}{'time':>10}{'memory':>10}"
    )
    joined, ordered, ranked = (measure(work, first, "TTP") for work in (join, sort, auc))
    measure(join, first, "2PC")
    growth = {rows: measure(join, rows, "TTP") / joined for rows in larger}
    print(f"The join is {ordered[0] / joined[0]:.1f} times as fast as the sort.")
    print(f"The AUC takes {ranked[1] / ordered[1]:.1f} times the sort's bytes.")
    for rows, (seconds, traffic) in growth.items():
        print(f"{rows:,} rows take {seconds:.1f} times the time and {traffic:.1f} times the bytes.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sizes", nargs="*", type=int, default=[100_000])
    main(parser.parse_args().sizes)
