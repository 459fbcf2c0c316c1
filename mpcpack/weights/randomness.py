"""Randomness that the other parties cannot repeat.

The global generators of torch, NumPy and `random` start equal on every rank, so noise drawn from
them could be subtracted again.
"""

import math
import os

import numpy as np
import torch

from mpcpack.weights.codec import whole_number

_REDRAWN = 2.0**-10


class Entropy:
    """The operating system's random bytes, or a repeatable stream if there is a seed."""

    def __init__(self, seed: int | None) -> None:
        self._seeded = None
        if seed is not None:
            self._seeded = np.random.default_rng(whole_number("seed", seed, 0))

    def _words(self, shape: torch.Size) -> np.ndarray:
        size = 8 * math.prod(shape)
        data = os.urandom(size) if self._seeded is None else self._seeded.bytes(size)
        return np.frombuffer(data, "<u8")

    def uniform(self, shape: torch.Size) -> torch.Tensor:
        """float64 values in [0, 1)."""
        return torch.from_numpy((self._words(shape) >> 11) * 2.0**-53).reshape(shape)

    def _sign_and_tail(self, shape: torch.Size) -> tuple[torch.Tensor, torch.Tensor]:
        """A fair sign, and a probability in (0, 1] that has 53 random bits however small it is."""
        words = self._words(shape)
        sign, tail = (words & 1) * 2.0 - 1, ((words >> 1) + 0.5) * 2.0**-63
        signs, tails = torch.from_numpy(sign).reshape(shape), torch.from_numpy(tail).reshape(shape)
        if count := int((far := tails < _REDRAWN).sum()):
            tails[far] = _REDRAWN * self._sign_and_tail(torch.Size([count]))[1]
        return signs, tails

    def normal(self, shape: torch.Size) -> torch.Tensor:
        sign, tail = self._sign_and_tail(shape)
        return sign * torch.special.ndtri(tail / 2)

    def laplace(self, shape: torch.Size) -> torch.Tensor:
        sign, tail = self._sign_and_tail(shape)
        return sign * tail.log()
