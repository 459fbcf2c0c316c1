"""Buffers for shares, and wrapping one, where CrypTen encodes and shares an empty list first."""

import math
from collections.abc import Sequence
from typing import Any

import crypten.communicator
import numpy as np
import torch
from crypten.encoder import FixedPointEncoder
from crypten.mpc import MPCTensor

from mpcpack.compat.patching import Patch

CPU = torch.device("cpu")
_HUGE_PAGE_ELEMENTS = 2**19
_overhead = Patch("tensor-overhead", "Each result began as a shared empty list.", "speed-up")


def is_first_party() -> bool:
    """Rank 0 alone adds public values to its share."""
    return crypten.communicator.get().get_rank() == 0


def empty(size: Sequence[int]) -> torch.Tensor:
    # NumPy asks Linux for huge pages, which makes the first touch of a large buffer far cheaper.
    if math.prod(size) >= _HUGE_PAGE_ELEMENTS:
        return torch.from_numpy(np.empty(size, np.int64))
    return torch.empty(size, dtype=torch.int64, device=CPU)


def shared(kind: type, share: torch.Tensor, encoder: Any = None) -> Any:
    """An ArithmeticSharedTensor or BinarySharedTensor, of whole numbers unless given an encoder."""
    result: Any = object.__new__(kind)
    result.encoder = encoder or FixedPointEncoder(0)
    result._tensor = share
    return result


def wrapped(inner: Any, ptype: Any) -> MPCTensor:
    result = object.__new__(MPCTensor)
    result.requires_grad, result.grad, result.grad_fn = False, None, None
    result._tensor, result.ptype = inner, ptype
    return result


@_overhead.instead(MPCTensor, "shallow_copy")
def shallow_copy(self: MPCTensor) -> MPCTensor:
    """Returns a copy that uses the same share."""
    return wrapped(self._tensor, self.ptype)


_overhead.sets(MPCTensor, shape=property(lambda self: self._tensor._tensor.size()))
_overhead.sets(MPCTensor, dim=lambda self: self._tensor._tensor.dim())
