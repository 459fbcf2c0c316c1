"""Buffers for shares, and wrapping a share without ceremony."""

import math
from collections.abc import Sequence
from typing import Any

import crypten.communicator
import numpy as np
import torch
from crypten.encoder import FixedPointEncoder

CPU = torch.device("cpu")
_HUGE_PAGE_ELEMENTS = 2**19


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
