"""Agrees the keys of a job, and seeds the generators that programs draw from.

Of each two processes, the lower rank derives their key from a root of its own, which comes from the
OS or from its seed option, and sends it over their link. The ranks of one caller all get one seed,
and work out what they would have been sent.
"""

import os
import random
import struct

import crypten
import numpy.random  # NumPy loads it lazily; here the fork server does so for all ranks
import torch

from mpcpack.compat.keystreams import KEY_BYTES, Keys, derive, key_from_seed, new_key
from mpcpack.runtime.messages import Seat
from mpcpack.wire.mailbox import SERVICE, Mailbox

_TWISTER_WORDS = 624
_TORCH_HEADER_BYTES = 24  # the seed and two positions come before the words


def agree_keys(mailbox: Mailbox, seat: Seat, seed: int | None) -> tuple[Keys, bytes]:
    """This process's keys, and one that all have in common."""
    rank, root = seat.rank, new_key() if seed is None else key_from_seed(seed)
    pairs = {peer: derive(root, f"{min(rank, peer)} and {max(rank, peer)}") for peer in seat.peers}
    common = derive(root, "all")
    for peer in () if seat.all_local else seat.peers:
        if peer > rank:
            public = common if rank == 0 and peer < seat.world_size else b""
            mailbox.send(peer, SERVICE + pairs[peer] + public, [])
            mailbox.settle(peer)
            continue
        sent = mailbox.receive(peer, SERVICE, 0)[0].removeprefix(SERVICE)
        if len(sent) < KEY_BYTES:
            raise RuntimeError(f"rank {peer} sent a key of only {len(sent)} bytes")
        pairs[peer] = sent[:KEY_BYTES]
        common = sent[KEY_BYTES:] if peer == 0 else common
    return Keys(rank, seat.world_size, derive(root, f"{rank} alone"), pairs), common


def _seed(key: bytes, purpose: str) -> int:
    return int(struct.unpack_from("<Q", derive(key, purpose))[0])


def seed_party(keys: Keys, common: bytes, *, alike: bool) -> None:
    """No mask comes from these. Unless they are `alike`, no peer knows what the libraries draw."""
    Keys.current = keys
    rank, before = keys.rank, (keys.rank - 1) % keys.world_size
    seeds = {
        "prev": _seed(keys.pairs[before], f"generator after {before}"),
        "next": _seed(keys.pairs[(rank + 1) % keys.world_size], f"generator after {rank}"),
        "local": _seed(keys.pairs[rank], "generator"),
        "global": _seed(common, "generator"),
    }
    for name, generators in crypten.generators.items():
        for generator in generators.values():
            generator.manual_seed(seeds[name])
    seed = _seed(common if alike else keys.pairs[rank], "libraries")
    if torch.cuda.is_available():
        torch.cuda.manual_seed_all(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed formats a whole stack
    # torch keeps the low 32 bits and NumPy has the same generator, so NumPy gets the high ones.
    numpy.random.seed(seed >> 32)
    random.seed(seed)
    if not alike:
        _seed_in_full()


def _seed_in_full() -> None:
    """A seed of 32 bits can be searched, so each twister's whole state comes from the OS."""
    random.seed()
    numpy.random.seed()
    state = torch.get_rng_state()
    words = numpy.frombuffer(os.urandom(4 * _TWISTER_WORDS), numpy.uint32)
    state.numpy()[_TORCH_HEADER_BYTES:].view(numpy.uint64)[:_TWISTER_WORDS] = words
    torch.set_rng_state(state)
