"""AES in counter mode, from which every mask comes, and the keys that a party holds."""

import hashlib
import os
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

KEY_BYTES = 16
_BLOCK = 16
_ZEROS = memoryview(bytes(1 << 17))  # small enough to stay in the cache


def new_key() -> bytes:
    return os.urandom(KEY_BYTES)


def key_from_seed(seed: int) -> bytes:
    return derive(b"", f"seed {seed}")


def derive(key: bytes, purpose: str) -> bytes:
    """A key for one purpose. It shows nothing of `key`, or of the key for any other."""
    return hashlib.blake2b(purpose.encode(), key=key, digest_size=KEY_BYTES).digest()


class Keystream:
    """Whoever holds the same key and purpose, and draws the same sizes, gets the same bytes."""

    device = torch.device("cpu")  # CrypTen's dealer asks its generators for this

    def __init__(self, key: bytes, purpose: str) -> None:
        self._key, self._purpose = key, purpose
        self._cipher: Any = None
        self.position = 0
        _streams.add(self)

    def fill(self, array: np.ndarray) -> np.ndarray:
        """Overwrites a contiguous array with the next bytes, and returns it."""
        size = array.nbytes
        if not size:
            return array
        encrypt = (self._cipher or self._start()).update_into
        target = array.data.cast("B")
        for start in range(0, size, len(_ZEROS)):
            encrypt(_ZEROS[: size - start], target[start:])
        self.position += size
        return array

    def draw(self, shape: int | Sequence[int]) -> np.ndarray:
        return self.fill(np.empty(shape, np.int64))

    def mix_into(self, array: np.ndarray, combine: np.ufunc) -> None:
        """Combines the next words into a contiguous array, a piece at a time."""
        flat, size = array.reshape(-1), len(_ZEROS) // 8
        for start in range(0, len(flat), size):
            part = flat[start : start + size]
            combine(part, self.draw(len(part)), out=part)

    def skip(self, size: int) -> None:
        self.position += size
        self._cipher = None

    def _start(self) -> Any:
        block, offset = divmod(self.position, _BLOCK)
        key, counter = derive(self._key, self._purpose), block.to_bytes(_BLOCK, "big")
        self._cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
        self._cipher.update(_ZEROS[:offset])
        return self._cipher

    def __reduce__(self) -> Any:
        raise TypeError("A keystream cannot be copied: both copies would give the same masks.")


_streams: "weakref.WeakSet[Keystream]" = weakref.WeakSet()


def _part_from_parent() -> None:
    """One salt for all, so that the streams which a lone party has twice still cancel."""
    salt = new_key().hex()
    for stream in _streams:
        stream._key, stream._cipher = derive(stream._key, salt), None
    if keys := Keys.current:  # for the streams that have not been made yet
        keys.pairs = {peer: derive(key, salt) for peer, key in keys.pairs.items()}


os.register_at_fork(after_in_child=_part_from_parent)


class Keys:
    """A party's own key, and the one that it has in common with each other process."""

    current: "Keys | None" = None

    def __init__(self, rank: int, world_size: int, own: bytes, pairs: Mapping[int, bytes]) -> None:
        self.rank, self.world_size = rank, world_size
        self.pairs = {**pairs, rank: own}

    @cached_property
    def streams(self) -> dict[str, Keystream]:
        """What stands for the generators of these names in `crypten.generators`."""
        rank, before = self.rank, (self.rank - 1) % self.world_size
        return {
            "local": Keystream(self.pairs[rank], "local"),
            "prev": Keystream(self.pairs[before], f"zeros after {before}"),
            "next": Keystream(self.pairs[(rank + 1) % self.world_size], f"zeros after {rank}"),
        }

    @cached_property
    def zero_streams(self) -> list[tuple[Keystream, bool]]:
        """The streams of a sharing of zero, and whether this party adds or subtracts each.

        With its two neighbours' streams alone, as in CrypTen, those two could unmask a party.
        """
        if self.world_size == 2:  # both know the one stream, and a second would hide nothing more
            return [(self.streams["prev" if self.rank else "next"], bool(self.rank))]
        distant = [
            (Keystream(self.pairs[peer], "zeros"), peer < self.rank)
            for peer in range(self.world_size)
            if 1 < (peer - self.rank) % self.world_size < self.world_size - 1
        ]
        return [(self.streams["prev"], True), (self.streams["next"], False), *distant]
