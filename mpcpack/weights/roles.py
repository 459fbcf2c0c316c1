"""Which values a stage may leave as they are: what is public, and a BatchNorm's statistics."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from mpcpack.weights.tree import Position, Tree

_STATISTIC = re.compile(r"(?:running|moving)_(mean|var)(?:iance)?\b|(num_batches)_tracked$")


def statistics(tree: Tree) -> dict[int, str]:
    """Each "mean", "var" and "num_batches". Noise relies on this, so it must read no value."""
    found = {}
    for index, (tensor, place) in enumerate(zip(tree.tensors, tree.places, strict=True)):
        is_counter = tensor.dtype is torch.int64 and not tensor.dim()
        if match := _STATISTIC.search(place.name):
            if is_counter or match[1]:
                found[index] = match[1] or match[2]
        elif is_counter and index >= 4 and place.pair is None and type(place.path[-1]) is int:
            # In a list of a state dict's values, a BatchNorm is four vectors and its counter.
            shapes = {each.shape for each in tree.tensors[index - 4 : index]}
            if list(map(len, shapes)) == [1]:
                found |= {index - 2: "mean", index - 1: "var", index: "num_batches"}
    return found


def to_quantize(tree: Tree) -> list[int]:
    """Not statistics: a variance spans many magnitudes, and its root divides the mean's error."""
    weights, exact = tree.weights(), set(statistics(tree))
    widths = {size for i in weights if tree.tensors[i].dim() > 1 for size in tree.tensors[i].shape}
    for index in weights[1:]:  # under any other names, as in an ONNX file
        mean, variance = tree.tensors[index - 1 : index + 1]
        fits = variance.dim() == 1 and len(variance) in widths and mean.shape == variance.shape
        if fits and not tree.places[index].batched and (variance >= 0).all():
            exact |= {index - 1, index}
    return [index for index in weights if index not in exact and tree.tensors[index].numel()]


def names_of(public: Any) -> tuple[str, ...]:
    is_list = isinstance(public, Iterable) and not isinstance(public, str)
    return tuple(map(str, public if is_list else [public]))


def _is_class_label(value: Any, place: Position) -> bool:
    if not place.is_label:
        return False
    if isinstance(value, torch.Tensor):
        is_whole = not (value.is_floating_point() or value.is_complex() or value.is_quantized)
        return is_whole and (place.batched or value.numel() == 1)
    return np.asarray(value).dtype.kind in "biuSU" and (place.batched or np.size(value) == 1)


def to_protect(tree: Tree, stage: str, public: tuple[str, ...], able: list[int]) -> list[int]:
    """Those of the tensors `able` that are not public. Any other such value is refused."""
    counters = [index for index, role in statistics(tree).items() if role == "num_batches"]
    private = {
        index: place
        for index, (value, place) in enumerate(tree.leaves())
        if not (value is None or index in counters or _is_class_label(value, place))
        and not any(f"{place.name}.".startswith(f"{name}.") for name in public)
    }
    places = [private[index] for index in sorted(private.keys() - able)[:8]]
    if places and places[0].path:
        remedy = "Convert it to a dense float32 tensor"
        if places[0].is_label:
            remedy = "The second item of a pair is taken for labels, so pass weights as a dict"
        raise TypeError(
            f"{stage} cannot protect {places[0]}, which would travel as it is. {remedy}. "
            f"Or, if anyone may read it, give {stage} public={[place.name for place in places]}."
        )
    if places or not private:
        raise TypeError(
            f"{stage} found no tensor that it can protect. Convert the data first, with "
            "torch.as_tensor(data).float() for example."
        )
    return list(private)
