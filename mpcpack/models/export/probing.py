"""Checks an export against torch, in plaintext, since exporters go wrong without any sign.

They drop settings that ONNX lacks, and they trace a loop over time steps as a constant.
"""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mpcpack.errors import ConversionError
from mpcpack.models import signatures
from mpcpack.models.export.exporters import quietly
from mpcpack.models.export.tracing import Traceable
from mpcpack.models.graph import ConvertedModel


class _NoFusedAttention(TorchFunctionMode):
    """Under any mode torch skips its fused attention, which zeroes padding and is not traced."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **kwargs or {})


def _resized(example: Tensor, axis: int | None, size: int) -> Tensor:
    """Floats are drawn afresh, since a dummy is often torch.empty(). Integers may be indices."""
    if axis is not None:
        example = example.index_select(axis, torch.arange(size) % example.shape[axis])
    return torch.rand_like(example) if example.is_floating_point() else example.clone()


def _agrees(original: Traceable, converted: ConvertedModel, inputs: list[Tensor]) -> bool | None:
    """None if torch itself does not take these inputs, or gives a random result."""
    with torch.no_grad(), quietly():
        generator = torch.get_rng_state()
        try:
            with _NoFusedAttention():
                expected = original(*(tensor.clone() for tensor in inputs))
        except Exception:  # the user's own code, which may refuse in any way
            return None
        if not torch.equal(generator, torch.get_rng_state()):
            return None
        found: dict[str, Tensor] = {}
        with suppress(ValueError, IndexError, RuntimeError):
            named = dict(zip(converted.input_names, inputs, strict=True))
            signatures.describe(converted.run(named), "output", found)
    return len(found) == len(expected) and all(map(_close, found.values(), expected))


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape or not actual.numel():
        return actual.shape == expected.shape
    actual, expected = (x.double().nan_to_num(0, 0, 0) for x in (actual, expected))
    return bool((actual - expected).abs().max() <= 2e-3 * expected.abs().max() + 1e-4)


def check_faithful(original: Traceable, converted: ConvertedModel) -> None:
    inputs = [_resized(example, None, 0) for example in original.inputs.values()]
    if _agrees(original, converted, inputs) is False:
        raise ConversionError(
            "Torch's ONNX export of this model computes something else than the model does. "
            "Either a layer has a setting that the exporter drops, such as AvgPool2d's "
            "divisor_override with ceil_mode, or the model changes its own state when it is "
            "called. Convert its layers one by one to find which."
        )
    if not all(_agrees(original, converted, other) for other in original.other_inputs()):
        raise ConversionError(
            "Torch's ONNX export of this model is right only for the sizes that it was traced "
            "with. A newer torch or transformers may export it for all."
        )


def pin_baked_sizes(original: Traceable, converted: ConvertedModel) -> None:
    """Makes the model refuse another size for each axis along which it departs from torch.

    Inputs that agree in the size of an axis, as ids and their mask do, are varied together.
    """
    groups = defaultdict(list)
    for name, example in original.inputs.items():
        for axis, size in enumerate(example.shape):
            groups[axis, size].append(name)
    baked = []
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
