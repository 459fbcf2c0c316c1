"""Parties as threads, so that a protocol can run thousands of times and be watched from inside."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import NamedTuple

import numpy as np
import pytest

from mpcpack.compat.keystreams import Keystream, key_from_seed
from mpcpack.protocols.with_dealer.dealer import Dealer
from mpcpack.protocols.with_dealer.operations import WithDealer
from mpcpack.protocols.with_dealer.supply import OwnDealer


class Run(NamedTuple):
    result: object
    opened: list
    received: list  # by rank 0, from the other parties
    dealt: list  # to rank 0
    masks: int


class Table:
    def __init__(self, parties, unmasked):
        self.barrier = threading.Barrier(parties, timeout=60)
        self.shares = [None] * parties
        self.unmasked = unmasked
        self.opened, self.received, self.dealt = [], [], []


class Seated(WithDealer):
    def __init__(self, rank, keys, table):
        super().__init__(keys[rank], OwnDealer(Dealer(keys)) if rank == 0 else None, len(keys) == 2)
        self.rank, self.table, self.masks = rank, table, 0

    def random(self, shape):
        self.masks += 1
        return super().random(shape) * (self.masks != self.table.unmasked)

    def dealt(self, shape):
        share = super().dealt(shape)
        if self.rank == 0:
            self.table.dealt.append(share.copy())
        return share

    def open(self, *shares, xor=False):
        table, combine = self.table, np.bitwise_xor if xor else np.add
        table.shares[self.rank] = [share.copy() for share in shares]
        table.barrier.wait()
        opened = [reduce(combine, column).copy() for column in zip(*table.shares, strict=True)]
        if self.rank == 0:
            table.opened += [each.copy() for each in opened]
            table.received += [share for own in table.shares[1:] for share in own]
        table.barrier.wait()
        return opened


def add_up(parts):
    if isinstance(parts[0], tuple | list):
        return [add_up(column) for column in zip(*parts, strict=True)]
    return reduce(np.add, parts)


def run_among(parties, protocol, *secrets, seed=0, unmasked=None, **flags):
    """Shares the int64 arrays and runs `protocol(party, *shares)`. Mask `unmasked` is zero."""
    keys = [key_from_seed(100 * seed + rank) for rank in range(parties)]
    table, stream = Table(parties, unmasked), Keystream(key_from_seed(seed), "inputs")
    seats = [Seated(rank, keys, table) for rank in range(parties)]
    shares = [[stream.draw(secret.shape) for secret in secrets] for _ in seats[1:]]
    shares.append([secret - sum(own[i] for own in shares) for i, secret in enumerate(secrets)])

    def play(seat):
        vars(seat).update(flags)
        try:
            return protocol(seat, *shares[seat.rank])
        except threading.BrokenBarrierError:
            return None
        except BaseException:
            table.barrier.abort()
            raise

    with ThreadPoolExecutor(parties) as threads:
        results = list(threads.map(play, seats))
    return Run(add_up(results), table.opened, table.received, table.dealt, seats[0].masks)


@pytest.fixture(scope="session")
def among():
    return run_among
