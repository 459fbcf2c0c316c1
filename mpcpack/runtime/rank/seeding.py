"""Seeds every generator at the start of a job.

On several hosts, each process draws its own seeds, from the OS or from its seed option, and sends
only those that the protocol shares. The ranks of one caller all get one seed, and work out what
they would have been sent.
"""

import hashlib
import os
import random
import struct

import crypten
import numpy.random  # NumPy loads it lazily; here the fork server does so for all ranks
import torch

from mpcpack.runtime.messages import Seat
from mpcpack.wire.mailbox import SERVICE, Mailbox


def _draw(seed: int | None, rank: int, count: int) -> list[int]:
    size = 8 * count
    drawn = (
        os.urandom(size)
        if seed is None
        else hashlib.shake_128(b"%d/%d" % (seed, rank)).digest(size)
    )
    return list(struct.unpack(f"<{count}Q", drawn))


def _send(mailbox: Mailbox, peer: int, seeds: list[int]) -> None:
    mailbox.send(peer, SERVICE + struct.pack(f"<{len(seeds)}Q", *seeds), [])
    mailbox.settle(peer)


def _receive(mailbox: Mailbox, peer: int) -> list[int]:
    packed = mailbox.receive(peer, SERVICE)[0][1:]
    return list(struct.unpack(f"<{len(packed) // 8}Q", packed))


def seed_dealer(mailbox: Mailbox, seat: Seat, seed: int | None) -> list[int]:
    seeds = _draw(seed, seat.rank, seat.world_size)
    if not seat.all_local:
        for rank, shared in enumerate(seeds):
            _send(mailbox, rank, [shared])
    return seeds


def seed_party(mailbox: Mailbox, seat: Seat, seed: int | None) -> int | None:
    """Returns the seed that this party shares with the dealer, if there is one."""
    rank, world_size = seat.rank, seat.world_size
    with_next, local, *common = _draw(seed, rank, 4)
    following, preceding = (rank + 1) % world_size, (rank - 1) % world_size
    if seat.all_local or world_size == 1:
        with_previous = with_next if world_size == 1 else _draw(seed, preceding, 4)[0]
        common = _draw(seed, 0, 4)[2:] if rank else common
    else:
        _send(mailbox, following, [with_next])
        for peer in range(1, world_size) if rank == 0 else ():
            _send(mailbox, peer, common)
        (with_previous,) = _receive(mailbox, preceding)
        common = _receive(mailbox, 0) if rank else common

    seeds = {"prev": with_previous, "next": with_next, "local": local, "global": common[0]}
    for name, generators in crypten.generators.items():
        for generator in generators.values():
            generator.manual_seed(seeds[name])
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(common[1])
    torch.default_generator.manual_seed(common[1])  # torch.manual_seed formats a whole stack
    # torch keeps the low 32 bits and NumPy has the same generator, so NumPy gets the high ones.
    numpy.random.seed(common[1] >> 32)
    random.seed(common[1])
    if not seat.has_dealer:
        return None
    if seat.all_local:
        return _draw(seed, world_size, world_size)[rank]
    return _receive(mailbox, world_size)[0]
