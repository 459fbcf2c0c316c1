"""Tensors as the bodies of messages."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from mpcpack.wire.transports.interface import Bytes


def on_cpu(tensor: Any) -> torch.Tensor:
    """The data of a tensor, a parameter or CrypTen's CUDA wrapper."""
    if type(tensor) is torch.Tensor and tensor.is_cpu and not tensor.requires_grad:
        return tensor
    data = getattr(tensor, "data", None)
    if not isinstance(data, torch.Tensor):
        raise TypeError(f"The communicator sends torch tensors, not {type(tensor).__name__}.")
    return data.cpu()


def placed_like(result: torch.Tensor, original: Any) -> Any:
    """`result` in the type and on the device of the tensor that it was computed from."""
    if type(original) is torch.Tensor and original.is_cpu and not original.requires_grad:
        return result
    placed = original.clone()
    placed.data.copy_(result)
    return placed


def to_bytes(tensor: torch.Tensor) -> Bytes:
    if tensor.dtype is torch.int64:  # nearly every message, and NumPy's views are the cheaper
        return tensor.numpy().ravel().view(np.uint8)
    flat = tensor.resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()


def from_bytes(body: Bytes, likes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Splits a body into tensors shaped as `likes`. They may be views of it."""
    tensors, start = [], 0
    for like in likes:
        end = start + like.nbytes
        if end > len(body):
            break
        if like.dtype is torch.int64 and start % 8 == 0:
            tensors.append(torch.from_numpy(body[start:end].view(np.int64).reshape(like.shape)))
        else:
            tensors.append(torch.empty(like.shape, dtype=like.dtype))
            to_bytes(tensors[-1])[:] = body[start:end]
        start = end
    if start != len(body) or len(tensors) != len(likes):
        raise RuntimeError(
            f"A message of {len(body):,} bytes arrived where {describe(likes)} was expected. "
            "Run with checks=True to see where the parties went separate ways."
        )
    return tensors


@lru_cache(maxsize=4096)
def describe_one(dtype: torch.dtype, shape: tuple[int, ...]) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{','.join(map(str, shape))}]"


def describe(tensors: Sequence[torch.Tensor]) -> str:
    return " ".join([describe_one(tensor.dtype, tensor.shape) for tensor in tensors])
