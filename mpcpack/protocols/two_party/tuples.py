"""Makes the correlated randomness that CrypTen's own protocols ask of a provider.

Those that are left on the native engine are for tensors shared by xor, and for `crypten.rand`.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from crypten.mpc.primitives import ArithmeticSharedTensor, BinarySharedTensor
from crypten.mpc.provider.provider import TupleProvider

from mpcpack.compat.fast.shares import shared

if TYPE_CHECKING:  # every job loads this file, and few need the rest
    from mpcpack.protocols.two_party.operations import TwoParty

Size = Sequence[int]


def _shared(kind: type, share: np.ndarray, size: Size, device: Any) -> Any:
    return shared(kind, torch.from_numpy(share).reshape(size).to(device))


class TwoPartyTuples(TupleProvider):
    NAME = "2PC"
    _operations: Callable[[], "TwoParty"]

    def using(self, operations: Callable[[], Any]) -> Self:
        """Not a part of `__init__`, which is called again to empty the caches."""
        self._operations = operations
        return self

    def _random(self, size: Size) -> np.ndarray:
        return self._operations().link.private.draw(tuple(size) or 1)

    def generate_additive_triple(
        self, size0: Size, size1: Size, op: str, device: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        a, b = self._random(size0), self._random(size1)
        c = self._operations().multiply(a, b, 0, op, options)
        size = () if len(size0) == len(size1) == (op == "matmul") else c.shape
        parts = (a, size0), (b, size1), (c, size)
        return tuple(_shared(ArithmeticSharedTensor, own, size, device) for own, size in parts)

    def square(self, size: Size, device: Any = None) -> tuple[Any, ...]:
        root = self._random(size)
        parts = root, self._operations().multiply(root, root)
        return tuple(_shared(ArithmeticSharedTensor, part, size, device) for part in parts)

    def generate_binary_triple(
        self, size0: Size, size1: Size, device: Any = None
    ) -> tuple[Any, ...]:
        a, b, size = self._random(size0), self._random(size1), np.broadcast_shapes(size0, size1)
        c = self._operations().bitwise_and(a, b)
        parts = (a, size0), (b, size1), (c, size)
        return tuple(_shared(BinarySharedTensor, own, size, device) for own, size in parts)

    def B2A_rng(self, size: Size, device: Any = None) -> tuple[Any, ...]:
        bits = self._random(size).reshape(-1) & 1
        parts = (
            (ArithmeticSharedTensor, self._operations().from_xor(bits)),
            (BinarySharedTensor, bits),
        )
        return tuple(_shared(kind, own, size, device) for kind, own in parts)
