"""Batches of (features, labels) on their way from NumPy to torch, whole or one sample at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpcpack.weights.tree import batch_size, map_values, tensor_view


def as_tensors(data: Any) -> Any:
    """The same data, with each numeric NumPy array replaced by a tensor on the array's memory.

    Only an array that torch cannot view is copied: read-only, reversed or of the other byte order.
    """

    def convert(value: Any, _: object) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        tensor = tensor_view(value.astype(value.dtype.newbyteorder("="), copy=False))
        return value if tensor is None else tensor

    return map_values(convert, data)


def split_samples(batch: Any) -> list[tuple[Any, Any]]:
    """One (features, label) pair for each sample of a batch, as tensors on the batch's memory."""
    size = batch_size(batch) if isinstance(batch, list | tuple) and len(batch) == 2 else None
    if size is None:
        raise ValueError(
            "Expected a batch (features, labels) of tensors or arrays that have the same length "
            "along their first axis."
        )
    features, labels = as_tensors(batch)
    if isinstance(features, Mapping):
        features = [{key: part[row] for key, part in features.items()} for row in range(size)]
    elif isinstance(features, list | tuple):
        features = list(zip(*features, strict=True))
    return list(zip(features, labels, strict=True))
