"""A `Subset` refers to its whole dataset, and so does a loader that samples a part of one.

Inside `per_rank`, the other ranks' rows stay behind.
"""

import copy
import operator
import pickle
from itertools import pairwise
from typing import Any

import numpy
import torch
from torch.utils import data

from mpcpack.packing.values import pack_values
from mpcpack.runtime.random_state import random_state


class _Rows:
    """Some rows of a tensor, array, list or dataset, under the numbers that they have in it."""

    def __init__(self, whole: Any, numbers: list[int], is_array: bool) -> None:
        numbers = sorted({range(len(whole))[number] for number in numbers})
        self._places = {number: place for place, number in enumerate(numbers)}
        self._rows: Any = whole[numbers] if is_array else [whole[number] for number in numbers]
        self.shape = whole.shape if is_array else (len(whole),)

    def __len__(self) -> int:
        return self.shape[0]

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return self._rows[self._place(index[0]), *index[1:]]
        return self._rows[self._place(index)]

    def _place(self, index: Any) -> Any:
        index = index.tolist() if hasattr(index, "tolist") else index
        if isinstance(index, slice):
            index = range(len(self))[index]
        if isinstance(index, list | range):
            return [self._place(number) for number in index]
        if isinstance(index, bool) or (place := self._places.get(range(len(self))[index])) is None:
            raise LookupError(f"Row {index} is not in this rank's Subset, so per_rank left it out.")
        return place

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"per_rank sent only the rows of this rank's Subset, which have no {name!r}. "
            "Select them first, with [subset.indices]."
        )


def reduce_subset(obj: Any) -> Any:
    """What a pickler's `reducer_override` should give: NotImplemented if this is no Subset."""
    if issubclass(type(obj), data.Subset) and "_narrowed" not in vars(obj):
        part = _only(obj, range(len(obj.indices)))
    elif type(obj) is data.DataLoader and (indices := _sampled(obj)) is not None:
        part = copy.copy(obj)
        vars(part).update(dataset=_only(obj.dataset, indices), _iterator=None)
    else:
        return NotImplemented
    return part.__reduce_ex__(pickle.DEFAULT_PROTOCOL)


def _sampled(loader: Any) -> Any:
    """The rows that a loader reads, if it reads the same ones in every epoch and names them."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is data.BatchSampler:
        sampler = sampler.sampler
    return sampler.indices if type(sampler) is data.SubsetRandomSampler else None


def _only(whole: Any, indices: Any) -> Any:
    numbers = [operator.index(index) for index in indices]
    if isinstance(whole, torch.Tensor | numpy.ndarray):
        return _Rows(whole, numbers, is_array=True)
    part: Any = copy.copy(whole)
    if type(whole) is data.TensorDataset:
        part.tensors = tuple(_only(tensor, numbers) for tensor in whole.tensors)
    elif type(whole) is data.StackDataset and isinstance(whole.datasets, dict):
        part.datasets = {key: _only(dataset, numbers) for key, dataset in whole.datasets.items()}
    elif type(whole) is data.StackDataset:
        part.datasets = tuple(_only(dataset, numbers) for dataset in whole.datasets)
    elif type(whole) is data.ConcatDataset:
        numbers = [range(len(whole))[number] for number in numbers]
        spans = pairwise([0, *whole.cumulative_sizes])
        part.datasets = [
            _only(dataset, [number - start for number in numbers if start <= number < end])
            for dataset, (start, end) in zip(whole.datasets, spans, strict=True)
        ]
    elif isinstance(whole, data.Subset):
        part.dataset = _only(whole.dataset, [whole.indices[number] for number in numbers])
        part._narrowed = True
    else:
        before = pack_values(random_state())
        part = _Rows(whole, numbers, is_array=False)
        if pack_values(random_state()) != before:
            raise TypeError(
                f"per_rank reads a Subset's rows once, and a {type(whole).__name__} draws them at "
                "random. Pass it without its random transforms, and apply those on the rank"
            )
    return part
