"""Finds the input sizes that an export baked in, by comparing it with torch on other sizes.

A loop over time steps or a `len(x)` is traced as a constant. The result would be wrong without
any sign for another size, so the converted model is made to refuse one.
"""

import warnings
from collections import defaultdict

import torch
from torch import Tensor

from mpcpack.models import signatures
from mpcpack.models.graph import ConvertedModel
from mpcpack.models.tracing import Traceable


def _resized(example: Tensor, axis: int | None, size: int) -> Tensor:
    """Floats are drawn afresh, since a dummy is often torch.empty(). Integers may be indices."""
    if axis is not None:
        example = example.index_select(axis, torch.arange(size) % example.shape[axis])
    return torch.rand_like(example) if example.is_floating_point() else example.clone()


def _agrees(original: Traceable, converted: ConvertedModel, inputs: list[Tensor]) -> bool | None:
    """None if torch itself does not take these inputs."""
    try:
        expected = original(*(tensor.clone() for tensor in inputs))
    except Exception:  # the user's own code, which may refuse in any way
        return None
    found: dict[str, Tensor] = {}
    try:
        signatures.describe(converted(*inputs), "output", found)
    except (ValueError, IndexError, RuntimeError):
        return False
    return len(found) == len(expected) and all(map(_close, found.values(), expected))


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    actual, expected = (x.double().nan_to_num(0, 0, 0) for x in (actual, expected))
    return not actual.numel() or bool(
        (actual - expected).abs().max() <= 1e-3 * expected.abs().max() + 1e-6
    )


def pin_baked_sizes(original: Traceable, converted: ConvertedModel) -> None:
    """Inputs that agree in the size of an axis, as ids and their mask do, are varied together."""
    groups = defaultdict(list)
    for name, example in original.inputs.items():
        for axis, size in enumerate(example.shape):
            groups[axis, size].append(name)
    baked = []
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for (axis, size), names in groups.items():
            for other in dict.fromkeys([size + 1, 2 * size] if size else []):
                inputs = [
                    _resized(example, axis if name in names else None, other)
                    for name, example in original.inputs.items()
                ]
                if (agrees := _agrees(original, converted, inputs)) is not None:
                    baked += [] if agrees else [(name, axis) for name in names]
                    break
    for entry in converted.program.inputs:
        entry.pinned = [axis for name, axis in baked if name == entry.name]
