"""What every protocol here has: the peer, and two sources of randomness."""

import math
from collections.abc import Sequence
from contextlib import nullcontext

import crypten.communicator
import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from mpcpack.compat.keystreams import Keys, Keystream
from mpcpack.protocols.two_party.loops import Encrypt, Words
from mpcpack.wire.steps import setting_up


def _words(array: np.ndarray) -> np.ndarray:
    octets = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return (np.pad(octets, (0, -len(octets) % 8)) if len(octets) % 8 else octets).view(np.int64)


def pack(bits: np.ndarray) -> np.ndarray:
    return _words(np.packbits(bits, bitorder="little"))


def unpack(words: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    bits = np.unpackbits(words.view(np.uint8), count=math.prod(shape), bitorder="little")
    return bits.reshape(shape)


class Link:
    def __init__(self, keys: Keys) -> None:
        if keys.world_size != 2:
            raise ValueError(
                f'provider="2PC" is for two parties, not for {keys.world_size}. '
                'Use provider="TTP", which adds a dealer.'
            )
        self.is_first = keys.rank == 0
        self.private = Keystream(keys.pairs[keys.rank], "two parties, private")
        self.common = Keystream(keys.pairs[1 - keys.rank], "two parties, common")
        self._tweaks: list[Encrypt] = []

    def exchange(self, array: np.ndarray, setup: bool = False) -> np.ndarray:
        """The peer's array of the same shape and type, in one round."""
        with setting_up() if setup else nullcontext():
            return self._swap(_words(array)).view(array.dtype)[: array.size].reshape(array.shape)

    def _swap(self, words: np.ndarray) -> np.ndarray:
        both = crypten.communicator.get().all_gather(torch.from_numpy(words))
        return both[self.is_first].numpy()

    def exchange_bits(self, bits: np.ndarray) -> np.ndarray:
        """The same for ones and zeros, which travel 64 to a word."""
        return unpack(self.exchange(pack(bits)), bits.shape)

    def exchange_digits(self, digits: np.ndarray) -> np.ndarray:
        """The same for a row of bytes under 16."""
        pairs = np.append(digits, np.zeros(len(digits) % 2, np.uint8)).reshape(2, -1)
        packed = self.exchange(pairs[0] | pairs[1] << 4)
        return np.concatenate([packed & 15, packed >> 4])[: len(digits)]

    def random(self, *shape: int) -> Words:
        return self.private.draw(shape).view(np.uint64)

    def random_bits(self, *shape: int) -> np.ndarray:
        return unpack(self.random(-(-math.prod(shape) // 64)), shape)

    def next_tweak(self) -> Encrypt:
        """AES under a new key that both know. The key is the tweak of the hash built on it."""
        if not self._tweaks:  # several at once cost little more than one, with a cold cache
            keys = (algorithms.AES(key.tobytes()) for key in self.common.draw((16, 2)))
            self._tweaks = [Cipher(key, modes.ECB()).encryptor().update_into for key in keys]
        return self._tweaks.pop()

    def halves(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The half of the last axis for which this party chooses, and that for which it offers."""
        size = -(-values.shape[-1] // 2)
        front, back = values[..., :size], values[..., values.shape[-1] - size :]
        return (front, back) if self.is_first else (back, front)

    def joined(self, chosen: np.ndarray, offered: np.ndarray, count: int) -> np.ndarray:
        """The results for two `halves`, which overlap if `count` is odd, in their first order."""
        front, back = (chosen, offered) if self.is_first else (offered, chosen)
        return np.concatenate([front, back[..., count % 2 :]], axis=-1)
