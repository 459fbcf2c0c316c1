"""Arithmetic modulo 2^64 that a party does alone."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
import torch

from mpcpack.compat.fast import products
from mpcpack.compat.fast.products import PRODUCTS
from mpcpack.compat.patching import wants_speed_ups


def c_module(name: str) -> Any:
    """None if no compiler built it, or if speed-ups are off."""
    with suppress(ImportError):
        return import_module(name) if wants_speed_ups() else None


def shifted(words: np.ndarray, shift: int) -> np.ndarray:
    return (words.view(np.uint64) >> np.uint64(shift)).view(np.int64)


def bilinear(op: str, x: np.ndarray, y: np.ndarray, options: dict[str, Any]) -> np.ndarray:
    """One of CrypTen's products, or "gram" for x times the transpose of y, modulo 2^64."""
    if op == "mul":
        return x * y
    if op == "gram":
        return np.einsum("...ai,...bi->...ab", x, y)
    result = products.product(op, torch.from_numpy(x), torch.from_numpy(y), **options)
    return np.atleast_1d(result.numpy())


def result_shape(op: str, x: np.ndarray, y: np.ndarray, options: dict[str, Any]) -> Sequence[int]:
    if op not in (*PRODUCTS, "gram"):
        raise ValueError(f"{op!r} is not a product.")
    if op == "gram":
        return (*np.broadcast_shapes(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2])
    if op == "mul" and x.shape == y.shape:
        shape: Sequence[int] = x.shape
    elif op == "mul":  # torch's error for shapes that do not fit is the expected one
        shape = torch.broadcast_tensors(torch.from_numpy(x), torch.from_numpy(y))[0].shape
    else:
        shape = products.product_size(op, torch.from_numpy(x), torch.from_numpy(y), **options)
    return tuple(shape) or (1,)
