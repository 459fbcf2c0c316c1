"""Which implementation of the five operations a party uses: that of the config's provider."""

from collections.abc import Iterator
from contextlib import contextmanager

import crypten

from mpcpack.compat.fast.config import setting
from mpcpack.compat.keystreams import Keys
from mpcpack.protocols.operations import Operations
from mpcpack.protocols.with_dealer.dealer import Dealer
from mpcpack.protocols.with_dealer.operations import WithDealer
from mpcpack.protocols.with_dealer.supply import OwnDealer, RemoteDealer
from mpcpack.wire.steps import Steps

_of_the_job: dict[str, Operations] = {}
_dealt_by_rank_0: tuple[Keys, Operations] | None = None


@contextmanager
def providing(operations: dict[str, Operations]) -> Iterator[None]:
    """Inside the block, each of these serves the provider of its name."""
    global _of_the_job
    before, _of_the_job = _of_the_job, operations
    try:
        yield
    finally:
        _of_the_job = before


def for_job(keys: Keys, steps: Steps) -> dict[str, Operations]:
    if keys.world_size not in keys.pairs:
        return {}
    supply = RemoteDealer(steps) if keys.rank == 0 else None
    return {"TTP": WithDealer(keys.pairs[keys.world_size], supply)}


def current() -> Operations:
    provider = setting("mpc", "provider")
    if provider in _of_the_job:
        return _of_the_job[provider]
    if provider != "TFP":
        crypten.mpc.get_default_provider().square((1,))  # its error says what to do
        raise ValueError('The native engine takes the provider "TFP", "TTP" or "2PC".')
    return _first_party()


def _first_party() -> Operations:
    global _dealt_by_rank_0
    if (keys := Keys.current) is None:
        raise RuntimeError("CrypTen is not initialized. Call crypten.init() first.")
    if _dealt_by_rank_0 is None or _dealt_by_rank_0[0] is not keys:  # seeded anew
        supply = None
        if keys.rank == 0:
            supply = OwnDealer(Dealer([keys.pairs[rank] for rank in range(keys.world_size)]))
        _dealt_by_rank_0 = keys, WithDealer(keys.pairs[0], supply)
    return _dealt_by_rank_0[1]
